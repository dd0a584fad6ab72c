"""The text rows that PaZOTrainer reads itself: text to learn, and choices to rank."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from hf_optim.data.errors import brief
from hf_optim.scoring.architecture import base_model, context_length, continues_text, has_masked_head, virtual_tokens
from hf_optim.scoring.engine import Engine
from hf_optim.scoring.rendering import Encoded, Encoder, Example, template_kwargs_of
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

Row = Mapping[str, Any]
_Inputs = dict[str, Any]
_MASK = "<mask>"
NO_LABEL = -1  # as in GLUE's test splits
_MODEL_INPUTS = {"input_ids", "inputs_embeds", "pixel_values", "input_features"}
_LABEL_MISSING = "`label` is missing or −1. Use a split with labels; in a recipe, set `dataset_test_split`."


class _Outcome(NamedTuple):
    """The summed loss of a batch and, for choices, each row's log-probabilities."""

    loss: Tensor
    log_probs: Tensor | None = None


class _Row(NamedTuple):
    tokens: Encoded
    label: int
    was_cut: bool


class TextTask:
    """Collates rows, and gives their loss. A batch's `counts` are what each row adds to the loss's divisor."""

    columns: ClassVar[tuple[str, ...]]

    def __init__(self, model: nn.Module, tokenizer: Any, max_length: int | None) -> None:
        self._tokenizer = tokenizer
        context = context_length(base_model(model).config)
        reserved = virtual_tokens(getattr(model, "active_peft_config", None))
        tables = (module for name, module in model.named_modules() if name.endswith("position_embeddings"))
        if context and (padding := getattr(next(tables, None), "padding_idx", None)) is not None:
            context -= padding + 1  # RoBERTa counts its positions from there
        limits = (max_length, context and min(context, tokenizer.model_max_length) - reserved)
        self._limit = min((limit for limit in limits if limit), default=1 << 30)

    def check(self, rows: Iterable[Row], name: str, needs_labels: bool = True) -> None:
        """Find a bad row now, and not hours into training. Without `needs_labels`, all rows or none may have one."""
        cut, is_labelled = 0, True
        for index, row in enumerate(tqdm(rows, f"Checking the {name} rows", delay=2)):
            try:
                encoded = self._encode(row)
                if index == 0 and not needs_labels:
                    is_labelled = encoded.label != NO_LABEL
                if (encoded.label != NO_LABEL) != is_labelled:
                    raise ValueError(_LABEL_MISSING if is_labelled else "it has a `label`, but row 0 has none.")
            except ValueError as error:
                raise ValueError(f"Row {index} of the {name} data: {error}") from None
            cut += encoded.was_cut
        if cut:
            logger.warning("%d %s rows are cut to %d tokens, by `max_length` or the context.", cut, name, self._limit)

    def __call__(self, rows: list[Row]) -> _Inputs:
        raise NotImplementedError

    def outcome(self, model: nn.Module, inputs: _Inputs) -> _Outcome:
        raise NotImplementedError

    def _encode(self, row: Row) -> _Row:
        raise NotImplementedError

    def _cells(self, row: Row) -> list[Any]:
        if empty := [name for name in self.columns if row.get(name) is None and name != "label"]:
            raise ValueError(f"`{empty[0]}` is missing. Each row needs {', '.join(self.columns)}.")
        if "prompt" in self.columns and not isinstance(row["prompt"], str | list):
            raise ValueError(f"`prompt` is {brief(row['prompt'])}, but must be text or a list of messages.")
        cells = (row.get(name) for name in self.columns)
        return [cell.tolist() if isinstance(cell, Tensor | np.ndarray | np.generic) else cell for cell in cells]


class _CausalTask(TextTask):
    def __init__(self, model: nn.Module, tokenizer: Any, max_length: int | None) -> None:
        super().__init__(model, tokenizer, max_length)
        self._encoder, self._engine = Encoder(tokenizer), Engine(model)
        self._packer = self._engine.packer

    def __getstate__(self) -> dict[str, Any]:
        """A data loader's worker needs no model."""
        return {**vars(self), "_engine": None}

    def _fitted(self, example: Example, label: int = 0) -> _Row:
        """Truncate the prompt first, from its start, down to half the limit; then the completions, from their end."""
        prompt, completions = self._encoder.encode(example)
        longest = max(map(len, completions))
        kept = prompt[-max(self._limit - longest, self._limit // 2, 1) :]
        tokens = Encoded(kept, [ids[: max(self._limit - len(kept), 1)] for ids in completions])
        return _Row(tokens, label, len(prompt) + longest > self._limit)


class Completions(_CausalTask):
    """The mean cross-entropy of the completions' tokens."""

    columns: ClassVar[tuple[str, ...]] = ("prompt", "completion")

    def _encode(self, row: Row) -> _Row:
        prompt, completion = self._cells(row)
        return self._fitted(Example(prompt, [completion], template_kwargs_of(row)))

    def __call__(self, rows: list[Row]) -> _Inputs:
        tokens = self._packer([self._encode(row).tokens for row in rows])
        return {"counts": tokens.is_scored.sum(1), "tokens": tokens}

    def outcome(self, model: nn.Module, inputs: _Inputs) -> _Outcome:
        return _Outcome(-self._engine(inputs["tokens"], model).logps.sum())


class Texts(Completions):
    """The same over all tokens but the first, as in TRL's SFT. A long row loses its end."""

    columns = ("text",)

    def _example(self, row: Row) -> Example:
        (text,) = self._cells(row)
        if not isinstance(text, str):
            raise ValueError(f"`text` is {brief(text)}, but must be text.")
        return Example(text, [""])

    def _encode(self, row: Row) -> _Row:
        prompt, (completion,) = self._encoder.encode(self._example(row))
        ids = prompt + completion
        return _Row(Encoded(ids[:1], [ids[1 : max(self._limit, 2)]]), 0, len(ids) > self._limit)


class Conversations(Texts):
    columns = ("messages",)

    def _example(self, row: Row) -> Example:
        (turns,) = self._cells(row)
        if not (isinstance(turns, list) and len(turns) > 1 and all(isinstance(turn, Mapping) for turn in turns)):
            raise ValueError(f"`messages` is {brief(turns)}, but must be a list of at least two messages.")
        return Example(turns[:-1], [turns[-1:]], template_kwargs_of(row))


class CausalChoices(_CausalTask):
    """A choice's score is the mean log-probability of its tokens, as in MeZO."""

    columns = ("prompt", "choices", "label")

    def _encode(self, row: Row) -> _Row:
        prompt, choices, label = self._cells(row)
        label = label_index(choices, label)
        texts = choices if isinstance(prompt, str) else [[{"role": "assistant", "content": text}] for text in choices]
        # As unfinished completions, the choices get no EOS token.
        example = Example(prompt, texts, template_kwargs_of(row), unfinished=frozenset(range(len(texts))))
        return _distinct(self._fitted(example, label))

    def __call__(self, rows: list[Row]) -> _Inputs:
        encoded = [self._encode(row) for row in rows]
        return {**_choice_inputs(encoded), "tokens": self._packer([row.tokens for row in encoded])}

    def outcome(self, model: nn.Module, inputs: _Inputs) -> _Outcome:
        tokens = inputs["tokens"]
        # Choices of one token are read at one position, where the vocabulary's normaliser cancels.
        scores = self._engine(tokens, model, normalize=tokens.is_scored.shape[1] > 1)
        return _choose(scores.logps / scores.num_tokens, inputs)


class MaskedChoices(TextTask):
    """A choice's score is its logit at the prompt's mask."""

    columns = ("prompt", "choices", "label")

    def _encode(self, row: Row) -> _Row:
        prompt, choices, label = self._cells(row)
        label, tokenizer = label_index(choices, label), self._tokenizer
        text = prompt.replace(_MASK, tokenizer.mask_token) if isinstance(prompt, str) else ""
        ids = tokenizer(text, verbose=False).input_ids
        if ids.count(tokenizer.mask_token_id) != 1:
            raise ValueError(f"a masked language model needs a `prompt` with one {_MASK}, got {brief(prompt)}.")
        words = tokenizer(list(choices), add_special_tokens=False).input_ids
        if long := [text for text, word in zip(choices, words, strict=True) if len(word) != 1]:
            raise ValueError(f"the choice {long[0]!r} must be one token. Choose another word, or add a leading space.")
        excess, mask_at = max(len(ids) - self._limit, 0), ids.index(tokenizer.mask_token_id)
        # Cut the longer side first, far from the mask, and the tokens that open and close the text stay.
        before, after = max(mask_at - 1, 0), max(len(ids) - mask_at - 2, 0)
        left = min(max((excess + before - after + 1) // 2, 0), excess, before)
        right = min(excess - left, after)
        kept = [*ids[:1], *ids[1 + left : len(ids) - 1 - right], *ids[1:][-1:]]
        return _distinct(_Row(Encoded(kept, words), label, excess > 0))

    def __call__(self, rows: list[Row]) -> _Inputs:
        encoded = [self._encode(row) for row in rows]
        prompts = [torch.tensor(row.tokens.prompt_ids) for row in encoded]
        return {
            **_choice_inputs(encoded),
            "input_ids": pad_sequence(prompts, batch_first=True, padding_value=self._tokenizer.pad_token_id),
            "attention_mask": pad_sequence([torch.ones_like(ids) for ids in prompts], batch_first=True),
            "words": torch.tensor([word for row in encoded for (word,) in row.tokens.completion_ids]),
        }

    def outcome(self, model: nn.Module, inputs: _Inputs) -> _Outcome:
        is_mask = inputs["input_ids"] == self._tokenizer.mask_token_id

        def at_masks(grid: Tensor) -> Tensor:
            # A prompt-learning adapter's tokens come first.
            return grid[:, -is_mask.shape[1] :][is_mask.to(grid.device)]

        def keep_masks(module: nn.Module, args: Any, output: Any) -> None:
            output.last_hidden_state = at_masks(output.last_hidden_state)[:, None]

        # The head then runs on the masks alone.
        with base_model(model).base_model.register_forward_hook(keep_masks):
            logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        rows = inputs["offered"].nonzero()[:, 0].to(logits.device)
        return _choose(logits[rows, 0, inputs["words"].to(logits.device)], inputs)


def label_index(choices: Any, label: Any) -> int:
    are_texts = isinstance(choices, list | tuple) and all(isinstance(text, str) and text for text in choices)
    if not are_texts or len(choices) < 2:
        raise ValueError(f"`choices` must be a list of at least two texts, got {brief(choices)}.")
    if label is None:
        return NO_LABEL
    if isinstance(label, int) and NO_LABEL <= label < len(choices):
        return int(label)
    matches = [index for index, text in enumerate(choices) if isinstance(label, str) and text.strip() == label.strip()]
    if len(matches) != 1:
        raise ValueError(f"`label` must be one of the choices {choices}, or its index from 0; got {brief(label)}.")
    return matches[0]


def _distinct(row: _Row) -> _Row:
    if len(set(map(tuple, row.tokens.completion_ids))) < len(row.tokens.completion_ids):
        raise ValueError("two of its `choices` have the same tokens. Change one, or raise `max_length`.")
    return row


def _choice_inputs(rows: list[_Row]) -> _Inputs:
    sizes = torch.tensor([len(row.tokens.completion_ids) for row in rows])
    return {
        "counts": torch.ones_like(sizes),
        "answers": torch.tensor([row.label for row in rows]),
        "offered": torch.arange(int(sizes.max())) < sizes[:, None],
    }


def _choose(scores: Tensor, inputs: _Inputs) -> _Outcome:
    offered, answers = inputs["offered"].to(scores.device), inputs["answers"].to(scores.device)
    grid = torch.full(offered.shape, -torch.inf, device=scores.device).masked_scatter(offered, scores.float())
    log_probs = grid.log_softmax(1)
    return _Outcome(-log_probs.gather(1, answers[:, None].clamp(min=0)).sum(), log_probs)


def task_for(row: Any, model: nn.Module) -> Callable[[nn.Module, Any, int | None], TextTask] | None:
    """How to read rows like this one; None if they are for the model itself, as in Trainer."""
    if not isinstance(row, Mapping) or not _MODEL_INPUTS.isdisjoint(row):
        return None
    base, is_causal = base_model(model), continues_text(model)
    if is_causal and not row.keys() & {"completion", "choices", "chosen"} and row.keys() & {"messages", "text"}:
        return Conversations if "messages" in row else Texts
    if "prompt" not in row:
        return None
    is_masked = has_masked_head([type(base).__name__]) and "choices" in row
    if not is_masked and not is_causal:
        raise ValueError(
            f"Text rows need a causal language model, or a masked one for choices, and not a {type(base).__name__}. "
            "Tokenise the rows as you would for Trainer."
        )
    if "choices" in row:
        return MaskedChoices if is_masked else CausalChoices
    if "completion" in row and "label" not in row:
        return Completions
    raise ValueError(
        f"The rows have the columns {list(row)}. PaZOTrainer reads text, messages, prompt + completion, or prompt + "
        "choices + label. For preference feedback, put `PaZOMixin` on `PROTrainer`."
    )
