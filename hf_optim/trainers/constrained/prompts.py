"""Retained prompts: the initial model's continuations of them, and the KL divergence from it on those.

The divergence is exact, over the whole vocabulary, and yet needs no second model and no stored logits. One pass keeps
the initial model's last hidden states on the CPU, and its head turns them back into logits, a few tokens at a time.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_layers import GradientCheckpointingLayer
from trl import is_conversational

from hf_optim.data.messages import to_text
from hf_optim.scoring.architecture import base_model, logit_transform
from hf_optim.scoring.fingerprint import digest
from hf_optim.scoring.rendering import Encoder, Example, template_kwargs_of
from hf_optim.synthesis.decoding import Draft, Sampling, generate
from hf_optim.synthesis.work import progress_bar
from hf_optim.trainers.constrained.rows import as_groups, local_batches
from hf_optim.utils.logging import get_logger
from hf_optim.utils.patching import in_eval_mode, replaced, without_cudnn_attention
from hf_optim.utils.ranks import gather_over_ranks, require_same_on_all_ranks

logger = get_logger(__name__)

_LOGITS_AT_ONCE = 2**25  # 128 MiB in float32
_SAMPLING_BATCHES = 4  # sampling keeps no activations, so it takes this many times `retained_batch_size`


def token_kl(initial_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(initial ‖ present) for each token, from logits of shape (tokens, vocabulary)."""
    initial, present = initial_logits.float().log_softmax(-1), logits.float().log_softmax(-1)
    return (initial.exp() * (initial - present)).sum(-1)


class InitialHead:
    """The output layer as it was before training. It is copied only if training or the export can change it."""

    def __init__(self, trainer: Any) -> None:
        base = base_model(trainer.model)
        self._transform, self._layer = logit_transform(base.config), base.get_output_embeddings()
        self._tokens_at_once = max(_LOGITS_AT_ONCE // base.config.get_text_config().vocab_size, 1)
        if trainer.args.export_dtype or any(weight.requires_grad for weight in self._layer.parameters()):
            self._layer = copy.deepcopy(self._layer).requires_grad_(False)

    def parts(self, tokens: int) -> Iterator[slice]:
        return (slice(start, start + self._tokens_at_once) for start in range(0, tokens, self._tokens_at_once))

    def logits(self, hidden: Tensor, layer: nn.Module | None = None) -> Tensor:
        """Through the initial layer, or another."""
        scale, softcap = self._transform
        logits = (self._layer if layer is None else layer)(hidden).float()
        if softcap is not None:
            return softcap * torch.tanh(logits * (scale / softcap))
        return logits if scale == 1 else logits * scale


class RetainedPrompts:
    """A prompt's divergence is the mean over its continuation's tokens, and a group's the mean over its prompts."""

    def __init__(self, trainer: Any, retained: Any, argument: str) -> None:
        self._trainer, self._is_limited = trainer, argument == "retained_dataset"
        self._length_limit = trainer._length_limit(trainer.args)
        groups = [self._tokenised(name, rows) for name, rows in as_groups(retained, argument).items()]
        self._prompts = [ids for group in groups for ids in group]
        self.names = [str(name) for name in retained] if isinstance(retained, Mapping) else None
        self.groups = [range(*ends) for ends in pairwise([0, *accumulate(map(len, groups))])]
        self.digest = digest(groups)
        require_same_on_all_ranks(self.digest, f"`{argument}`")
        self.continuations: list[list[int]] = []
        self._initial_hidden: list[Tensor] = []

    def __len__(self) -> int:
        return len(self._prompts)

    def _tokenised(self, name: str, rows: Dataset) -> list[list[int]]:
        trainer = self._trainer
        column = next((c for c in ("prompt", "messages", trainer.args.dataset_text_field) if c in rows.features), None)
        if column is None:
            raise ValueError(
                f"{name} has the columns {rows.column_names}, but no `prompt`. Rename one of them, or give the recipe "
                "`--retained_dataset_columns prompt=NAME`."
            )
        if self._is_limited and isinstance(rows.with_format(None)[0][column], str) and _are_chats(trainer._given_rows):
            logger.warning(
                "The training rows are chats, but the prompts of %s are strings, which get no chat template. So the "
                "limit says little about the model's answers in a chat. Write each prompt as "
                '[{"role": "user", "content": ...}].',
                name,
            )
        encoder = Encoder(trainer.processing_class, trainer.chat_template and {"chat_template": trainer.chat_template})
        prompts = []
        for index, row in enumerate(rows.with_format(None)):
            try:
                prompt = to_text(row[column], column)
                while isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
                    prompt.pop()  # the model writes its own answer
                if not prompt:
                    raise ValueError("It has no prompt. Fill it in, or remove the row.")
                ids = encoder.prompt_ids(Example(prompt, [], template_kwargs_of(row)))
            except ValueError as error:
                raise ValueError(f"Row {index} of {name}: {error}") from error
            if self._length_limit is not None and len(ids) >= self._length_limit:
                raise ValueError(
                    f"Row {index} of {name} has {len(ids)} tokens, which leaves no room for an answer within the "
                    f"{self._length_limit} that `max_length` and the model's context allow. Shorten the prompt."
                )
            prompts.append(ids)
        return prompts

    # With the initial weights in place.

    def sample(self) -> None:
        """At temperature 1, so that the tokens' divergences add up to that between the two models' answers."""
        args, model = self._trainer.args, self._trainer.model
        tokenizer = getattr(self._trainer.processing_class, "tokenizer", self._trainer.processing_class)
        own_stops = base_model(model).generation_config.eos_token_id
        stops = frozenset([tokenizer.eos_token_id, *(own_stops if isinstance(own_stops, list) else [own_stops])])
        drafts = []
        for index in sorted(range(len(self)), key=self._length, reverse=True)[args.process_index :: args.world_size]:
            prompt, room = self._prompts[index], args.max_new_tokens
            if self._length_limit is not None:
                room = min(room, self._length_limit - len(prompt))
            drafts.append(Draft(index, prompt, room, f"{args.seed}:{self.digest}:{index}", stops))
        bar = progress_bar(None if args.disable_tqdm else "Continuing the retained prompts", total=len(drafts))
        with bar, in_eval_mode(model), self._trainer.accelerator.autocast():
            for ended in generate(model, iter(drafts), Sampling(), _SAMPLING_BATCHES * args.retained_batch_size):
                bar.update(len(ended))
        shares = gather_over_ranks({draft.index: draft.ids for draft in drafts})
        found = {index: ids for share in shares for index, ids in share.items()}
        self.continuations = [found[index] for index in range(len(self))]

    @torch.no_grad()
    def keep_initial(self, head: InitialHead) -> None:
        """Each rank keeps all prompts' states, since a step may give it any of them."""
        self._head, args = head, self._trainer.args
        found: dict[int, Any] = {}
        with in_eval_mode(self._trainer.model):
            self._check_head()
            for batch in local_batches(args, range(len(self)), self._length, is_shared=False):
                sizes = [len(self.continuations[index]) for index in batch]
                found.update(zip(batch, self._hidden(batch).cpu().split(sizes), strict=True))
        self._initial_hidden = [found[index] for index in range(len(self))]

    def _check_head(self) -> None:
        base = base_model(self._trainer.model)
        ids = torch.tensor([self._prompts[0][:8]], device=base.device)
        with self._trainer.accelerator.autocast():
            ours = self._head.logits(base.base_model(input_ids=ids, use_cache=False).last_hidden_state[0])
            gap = token_kl(base(input_ids=ids, use_cache=False).logits[0], ours).mean()
        if gap > 0.01:  # far more than rounding
            raise ValueError(
                f"{type(base).__name__} transforms its logits in a way that we cannot reproduce, so `kl_limit` cannot "
                "be measured. Remove `kl_limit`, and give the retained rows a `completion` to limit their loss."
            )

    # With the present weights.

    @torch.no_grad()
    def divergences(self) -> Tensor:
        """Each prompt's, in float64 on the CPU."""
        with in_eval_mode(self._trainer.model):
            return self._pass(list(range(len(self))), None)

    @torch.enable_grad()
    def backward(self, indices: list[int], weights: Tensor) -> Tensor:
        """Add this rank's part of the gradient of Σ weight · divergence to `.grad`, and return the divergences.

        It bypasses DDP's wrapper. The step's own backward pass then averages all of `.grad` over the ranks.
        """
        by_prompt = torch.zeros(len(self))
        by_prompt[indices] = weights.float() * self._trainer.args.world_size
        with _without_dropout(self._trainer.model):
            return self._pass(indices, by_prompt)

    def group_means(self, divergences: Tensor) -> Tensor:
        return torch.stack([divergences[group.start : group.stop].mean() for group in self.groups])

    def _pass(self, indices: list[int], weights: Tensor | None) -> Tensor:
        args = self._trainer.args
        found = torch.zeros(len(self), device=args.device)
        for batch in local_batches(args, indices, self._length):
            sizes = torch.tensor([len(self.continuations[index]) for index in batch])
            token_weights = None if weights is None else (weights[batch] / sizes).repeat_interleave(sizes)
            by_token = self._token_kl(batch, token_weights)
            found[batch] = torch.stack([part.mean() for part in by_token.split(sizes.tolist())]).to(found)
        found = self._trainer.accelerator.reduce(found, "sum").cpu().double()[indices]
        if not found.isfinite().all():
            raise FloatingPointError("The KL divergence on a retained prompt is not finite. Lower the learning rate.")
        return found

    def _token_kl(self, batch: list[int], weights: Tensor | None) -> Tensor:
        """Each part's logits are freed by a backward pass of their own, which stops at the hidden states."""
        hidden, layer = self._hidden(batch), base_model(self._trainer.model).get_output_embeddings()
        initial = torch.cat([self._initial_hidden[index] for index in batch]).to(hidden)
        detached, parts = hidden.detach().requires_grad_(weights is not None), []
        for part in self._head.parts(len(hidden)):
            with self._trainer.accelerator.autocast():
                kl = token_kl(self._head.logits(initial[part]), self._head.logits(detached[part], layer))
            if weights is not None:
                kl.backward(weights[part].to(kl))
            parts.append(kl.detach())
        if hidden.requires_grad:
            hidden.backward(detached.grad)
        return torch.cat(parts)

    def _hidden(self, batch: list[int]) -> Tensor:
        """The states from which the continuations' tokens are predicted, of shape (tokens, width)."""
        base = base_model(self._trainer.model)
        rows = [torch.tensor(self._prompts[index] + self.continuations[index][:-1]) for index in batch]
        ids = pad_sequence(rows, batch_first=True).to(base.device)  # on the right, where no real token sees it
        with self._trainer.accelerator.autocast(), without_cudnn_attention():
            hidden = base.base_model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        spans = (slice(len(self._prompts[index]) - 1, len(row)) for index, row in zip(batch, rows, strict=True))
        return torch.cat([states[span] for states, span in zip(hidden.last_hidden_state, spans, strict=True)])

    def _length(self, index: int) -> int:
        return len(self._prompts[index]) + (len(self.continuations[index]) if self.continuations else 0)


def _are_chats(rows: Any) -> bool:
    return isinstance(rows, Dataset) and len(rows) > 0 and is_conversational(rows.with_format(None)[0])


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Eval mode, but with activation checkpointing, which a layer applies only in training mode."""
    with in_eval_mode(model), ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
                layer.training = True
                if isinstance(getattr(layer, "dropout", None), float):  # as in OPT
                    stack.enter_context(replaced(layer, dropout=0.0))
        yield
