"""One batch, one call to the model, head included.

The model's own `forward` runs, under hooks that last for the call. So whatever wraps it (DDP, FSDP, adapters, a
device map) sees an ordinary pass, and the model is never left patched.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_optim.scoring import architecture
from hf_optim.scoring.attention import BACK_END, CannotPack, ForwardPass, attending
from hf_optim.scoring.head import TokenScores, scores_from_hidden, target_logits
from hf_optim.scoring.hooks import (
    HeadTap,
    by_sequence,
    forward_of,
    fused_norms,
    recompute_under,
    recurrent_modules,
    replaced_forward,
)
from hf_optim.scoring.packing import Batch, Packer, spread
from hf_optim.scoring.rendering import Encoded
from hf_optim.utils.logging import get_logger
from hf_optim.utils.patching import in_eval_mode, replaced, without_cudnn_attention
from hf_optim.utils.shards import is_sharded

logger = get_logger(__name__)

_Forwards = dict[nn.Module, Callable[..., Any]]

# How far packed scores may lie from plain ones, as a share of their standard deviation.
_TOLERANCE = 0.005
# In half precision, eager attention's rounding alone moves GPT-2's by 0.09. A leak between sequences could hide in
# that, so they are also compared with each sequence alone under our own kernel.
_PLAIN_TOLERANCE, _ALONE_TOLERANCE = 0.3, 0.08


class BatchScores(NamedTuple):
    """Sums over each completion's tokens, and the router loss of a mixture of experts."""

    logps: Tensor
    num_tokens: Tensor
    entropy: Tensor
    mean_logit: Tensor
    is_top: Tensor
    log_collision: Tensor
    token_logps: Tensor  # (completions, longest completion), and not summed
    aux_loss: Tensor | None


class Engine:
    """Scores batches of token ids with one model. `packer` makes the batches that suit it.

    `aux_loss` asks a mixture of experts for its router loss. `precise` works in float64 from the logits on, for which
    those of all scored tokens are built at once. `with_collision` adds that statistic to the scores.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        pad_to_multiple_of: int | None = None,
        aux_loss: bool = False,
        precise: bool = False,
        with_collision: bool = False,
    ) -> None:
        self._model = model
        self._root = extract_model_from_parallel(model, keep_torch_compile=False)
        self._base = architecture.base_model(self._root)
        config = self._base.config
        self.name = config.name_or_path or type(self._base).__name__
        architecture.require_causal_model(self._base)
        context = architecture.context_length(config)
        reserved = architecture.virtual_tokens(getattr(self._root, "active_peft_config", None))
        self.packer = Packer(True, context and context - reserved, pad_to_multiple_of, keep_last=aux_loss)
        if obstacle := architecture.packing_obstacle(self._root):
            self._stop_packing(obstacle)
        configs = (getattr(module, "config", None) for module in self._base.modules())
        self._configs = list({id(item): item for item in configs if isinstance(item, PreTrainedConfig)}.values())
        self._recurrent = recurrent_modules(self._base.get_decoder())
        self._norms = fused_norms(self._base)
        self._compiled: _Forwards = {}
        self._aux_loss = aux_loss
        self._score_head = partial(scores_from_hidden, with_collision=with_collision)
        self.dtype = torch.float64 if precise else torch.float32
        self._transform = None if precise else architecture.logit_transform(config)
        self.is_checked = False
        architecture.keep_4bit_layout(self._base)

    @property
    def device(self) -> torch.device:
        return self._base.device

    @property
    def weights(self) -> dict[str, nn.Parameter]:
        return dict(self._root.named_parameters())

    def compile(self, **options: Any) -> None:
        """Compile the dense feed-forward blocks, whose shapes differ from batch to batch in the token count alone.

        Attention and the head have kernels of their own, and the hooks of a call would make the rest recompile.
        """
        options["dynamic"] = True
        compiled: dict[type, Callable[..., Any]] = {}  # one for all blocks of a class
        for name, module in self._base.get_decoder().named_modules():
            if name.endswith((".mlp", ".feed_forward")) and not hasattr(module, "experts"):
                kind = type(module)
                if kind not in compiled:
                    compiled[kind] = torch.compile(kind.forward, **options)
                self._compiled[module] = partial(compiled[kind], module)

    def __call__(self, batch: Batch, model: nn.Module | None = None, normalize: bool = True) -> BatchScores:
        """Score `batch`. `model` is the engine's model in its current wrapper, if that has changed since.

        Without `normalize`, `logps` are right only up to a constant for each position, and the statistics are void.
        The head then reads just the targets' rows.
        """
        self._check_vocabulary(batch)
        self.check()
        if batch.is_packed != self.packer.packs:
            batch = self.packer(batch.examples)
        batch = batch.to(self.device, non_blocking=self.device.type == "cuda")
        head = HeadTap(batch, self._transform, self.dtype, self._score_head if normalize else target_logits)
        output = self._run(self._model if model is None else model, ForwardPass(batch), head, self._aux_loss)
        is_scored = batch.is_scored.to(output["logps"].device)
        token_logps = spread(output["logps"], is_scored)
        statistics = spread(torch.stack([output[name] for name in TokenScores._fields[1:]]), is_scored).sum(-1)
        return BatchScores._make([token_logps.sum(-1), is_scored.sum(1), *statistics, token_logps, output["aux_loss"]])

    def check(self) -> None:
        """Before the first batch, compare the fast path with a plain forward pass, and give up what does not match.

        The tokens are fixed, so that all ranks of a sharded model make the same calls.
        """
        if self.is_checked:
            return
        # No autocast cache: its casts would outlive the check, and carry no gradient.
        with torch.no_grad(), in_eval_mode(self._root), _without_autocast_cache():
            examples = _trial_examples(self._base.config)
            obstacle = self._failed_trial(examples) if self.packer.packs else None
            if obstacle or not self.packer.packs:
                self._trial(self._padded(examples))  # a fault that has nothing to do with packing raises here
            if obstacle:
                self._stop_packing(obstacle)
        self.is_checked = True

    def _failed_trial(self, examples: list[Encoded]) -> str | None:
        """What the model has that keeps it from being packed, if anything."""
        if self._recurrent and any(hasattr(weight, "ds_id") for weight in self._base.parameters()):
            return "recurrent layers under ZeRO-3, whose ranks must call each layer equally often"
        current = ForwardPass(self.packer(examples).to(self.device))
        try:
            found = self._trial(current)
        except CannotPack as obstacle:
            return str(obstacle)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"code that fails on a packed row ({type(error).__name__}: {error})"
        if not current.attention_calls and not self._recurrent:
            return "no layer that uses Transformers' attention interface"
        with self._back_end("sdpa" if self._base._supports_sdpa else "eager"):
            references = [(self._trial(self._padded(examples)), _PLAIN_TOLERANCE if self._rounds else _TOLERANCE)]
        if self._rounds:
            alone = (self.packer([Encoded(prompt, [ids])]) for prompt, completions in examples for ids in completions)
            scores = [self._trial(ForwardPass(batch.to(self.device))) for batch in alone]
            references.append((torch.cat(scores), _ALONE_TOLERANCE))
        for expected, tolerance in references:
            gap = (found - expected).abs().mean()
            if gap > tolerance * expected.std() + 1e-5:
                return f"layers that score a packed row differently (by {gap:.2g} a token)"
        return None

    @property
    def _rounds(self) -> bool:
        """Whether it may compute in less than float32."""
        is_cast = torch.is_autocast_enabled(self.device.type) or is_sharded(self._root)
        return is_cast or self._base.dtype.itemsize < 4 or hasattr(self._base, "hf_quantizer")

    def _padded(self, examples: list[Encoded]) -> ForwardPass:
        return ForwardPass(replace(self.packer, packs=False)(examples).to(self.device))

    def _trial(self, current: ForwardPass) -> Tensor:
        """Each token's log-probability. The tiled head is given up if the model does more to its logits."""
        head = HeadTap(current.batch, self._transform, self.dtype, self._score_head)
        logps = self._run(self._root, current, head, aux_loss=False)["logps"]
        if head.was_transformed_as_expected():
            return logps
        self._transform = None
        return self._trial(current)

    def _stop_packing(self, obstacle: str) -> None:
        self.packer = replace(self.packer, packs=False)
        _warn_once(f"{self.name} has {obstacle}, so it is scored in padded batches, which is slower.")

    def _run(self, model: nn.Module, current: ForwardPass, head: HeadTap, aux_loss: bool) -> dict[str, Any]:
        batch = current.batch
        # A mixture of experts weights its router loss by this mask, so a shared token counts once for each sequence.
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.multiplicity, "use_cache": False}
        if batch.is_packed:
            inputs["position_ids"] = batch.position_ids
            if self._recurrent and not aux_loss:  # for these, Transformers would read a 2-D mask on the host
                inputs["attention_mask"] = batch.multiplicity[None]
        if hasattr(self._base.config.get_text_config(), "output_router_logits"):
            inputs["output_router_logits"] = aux_loss
        with ExitStack() as hooks:
            head.attach(self._base.get_output_embeddings(), hooks)
            # First in line, so that sharding hooks on the same module see the scores as its output.
            hooks.enter_context(self._root.register_forward_hook(head.replace_output, prepend=True))
            layout = partial(self._layout, current, self._forwards(batch))
            hooks.enter_context(layout(self._root))
            if torch.is_grad_enabled():
                recompute_under(layout, self._root, hooks)
            return model(**inputs)

    def _forwards(self, batch: Batch) -> _Forwards:
        """What runs in place of modules' own `forward`. One that Liger or a hook has taken over is left to them."""
        forwards = self._norms if batch.is_packed else {}
        if torch.is_grad_enabled():  # evaluation would compile a second graph, for little gain
            forwards = forwards | self._compiled
        forwards = {module: forward for module, forward in forwards.items() if "forward" not in vars(module)}
        recurrent = self._recurrent if batch.is_packed else ()
        return forwards | {module: partial(by_sequence, forward_of(module), batch) for module in recurrent}

    @contextmanager
    def _layout(self, current: ForwardPass, forwards: _Forwards, part: nn.Module) -> Iterator[None]:
        """Have a part of the model read the batch as it is laid out."""
        with ExitStack() as stack:
            stack.enter_context(without_cudnn_attention())
            if current.batch.is_packed:
                stack.enter_context(attending(current))
                stack.enter_context(self._back_end(BACK_END))
            for module in forwards.keys() & part.modules():
                stack.enter_context(replaced_forward(module, forwards[module]))
            yield

    @contextmanager
    def _back_end(self, name: str) -> Iterator[None]:
        with ExitStack() as stack:
            for config in self._configs:
                stack.enter_context(replaced(config, _attn_implementation_internal=name))
            yield

    def _check_vocabulary(self, batch: Batch) -> None:
        size = getattr(self._base.get_input_embeddings(), "num_embeddings", None)
        if size is not None and batch.largest_id >= size:
            raise ValueError(
                f"Token id {batch.largest_id} exceeds the {size} embeddings of {self.name!r}. Pass the model's own "
                "tokenizer as `processing_class`, or call `model.resize_token_embeddings(len(tokenizer))`."
            )


def _trial_examples(config: PreTrainedConfig) -> list[Encoded]:
    """Short sequences of ordinary tokens, in which a wrong position or a foreign neighbour changes every score."""
    text = config.get_text_config()
    first, generator = text.vocab_size // 16, torch.Generator().manual_seed(0)
    ids = torch.randint(first, 3 * first + 2, (24,), generator=generator, device="cpu").tolist()
    bos = getattr(text, "bos_token_id", None)
    start = [bos] if isinstance(bos, int) and 0 <= bos < text.vocab_size else []
    return [Encoded(start + ids[:3], [ids[3:9], ids[9:13]]), Encoded(start + ids[13:15], [ids[15:19], ids[19:]])]


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
