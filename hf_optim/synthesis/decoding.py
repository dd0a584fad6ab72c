"""Generation with a Transformers model.

A finished sequence gives its row to the next one at once, and the samples of a prompt share one pass over it.
Architectures whose cache cannot be split by row go through `generate`, in batches of like length.

Transformers' `generate_batch` has one seed for a whole call, so a sample would depend on its batch, and a resumed run
would draw others. It was slower too, on one CPU core: for 4 samples of 32 tokens from each of 4 prompts with
SmolLM2-135M-Instruct, version 5.27 took 11.0 s of processor time and this loop 8.4 s (medians of three runs).
"""

import inspect
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache, DynamicLayer, GenerationConfig

from hf_optim.scoring.architecture import base_model, packing_obstacle
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, POSITIVE_SHARE, WHOLE
from hf_optim.utils.patching import without_cudnn_attention

logger = get_logger(__name__)

# Keys and values of one sequence in each layer, of shape (heads, tokens, head size).
_Prefix = list[tuple[Tensor, Tensor]]
_SPARE_TOKENS = 64

# A nucleus nearly always lies within this many tokens, and sorting the whole vocabulary costs as much as a layer.
_SHORTLIST = 256

_PREFILL_TOKENS = 2048


class _SlotCache(Cache):
    """A key-value cache whose rows begin and end independently.

    Sequences fill the first `len(lengths)` rows, each from the left. A step writes one token to each, in place.
    """

    def __init__(self, rows: int, num_layers: int) -> None:
        super().__init__(layers=[DynamicLayer() for _ in range(num_layers)])
        self._rows = rows
        self._stores: list[list[Tensor]] = []
        self.lengths: list[int] = []

    def put(self, row: int, prefix: _Prefix) -> None:
        """Start a sequence in the row of one that has ended, or in the next free one."""
        length = prefix[0][0].shape[1]
        if not self._stores:
            self._stores = [[part.new_zeros(self._rows, len(part), 0, part.shape[2]) for part in p] for p in prefix]
        self._reserve(length)
        for stores, parts in zip(self._stores, prefix, strict=True):
            for store, part in zip(stores, parts, strict=True):
                store[row, :, :length] = part
        self.lengths[row : row + 1] = [length]

    def drop(self, row: int) -> None:
        """The last sequence takes this row."""
        length = self.lengths.pop()
        if row < (last := len(self.lengths)):
            self.put(row, [(keys[last, :, :length], values[last, :, :length]) for keys, values in self._stores])

    def advance(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The position of each row's next token, and which places that token may see."""
        self._positions = torch.tensor(self.lengths, device=device)
        self._numbers = torch.arange(len(self.lengths), device=device)
        self.lengths = [length + 1 for length in self.lengths]
        self._width = max(self.lengths)
        self._reserve(self._width)
        return self._positions[:, None], torch.arange(self._width, device=device) <= self._positions[:, None]

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        rows, positions = self._numbers.to(keys.device), self._positions.to(keys.device)
        for store, new in zip(self._stores[layer_idx], (keys, values), strict=True):
            store[rows, :, positions] = new[:, :, 0]
        return tuple(store[: len(rows), :, : self._width] for store in self._stores[layer_idx])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._width - 1

    def _reserve(self, length: int) -> None:
        capacity = self._stores[0][0].shape[2]
        if length > capacity:
            padding = (0, 0, 0, length + max(length // 4, _SPARE_TOKENS) - capacity)
            for stores in self._stores:  # a layer at a time, so that the cache never exists twice
                stores[:] = [torch.nn.functional.pad(store, padding) for store in stores]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    max_new_tokens: int = 1024
    seed: int = 0

    def __post_init__(self) -> None:
        NOT_NEGATIVE.check("temperature", self.temperature)
        POSITIVE_SHARE.check("top_p", self.top_p)
        WHOLE.check("top_k", self.top_k)
        COUNT.check("max_new_tokens", self.max_new_tokens)
        WHOLE.check("seed", self.seed)
        vars(self).update(temperature=float(self.temperature), top_p=float(self.top_p))  # 1 and 1.0 share a cache


def next_tokens(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """Temperature, then top-k, then top-p, as in Transformers. A row whose logits are not finite gives -1.

    Each row draws with its own number in `uniforms`, so that a sample does not depend on its batch.
    """
    peaks, likeliest = logits.max(1)
    if sampling.temperature == 0:
        return likeliest.where(peaks.isfinite(), -1)
    weights = (logits.float() - peaks[:, None]).div_(sampling.temperature).exp_()
    size = weights.shape[1]
    if sampling.top_k:
        top, tokens = weights.topk(min(sampling.top_k, size))
        drawn = _from_nucleus(top, tokens, sampling.top_p * top.sum(1), uniforms)
    elif sampling.top_p < 1:
        needed = sampling.top_p * weights.sum(1)
        top, tokens = weights.topk(min(_SHORTLIST, size))
        drawn = _from_nucleus(top, tokens, needed, uniforms)
        flat = (top.sum(1) < needed).nonzero()[:, 0]  # rows whose nucleus is larger than the shortlist
        if len(flat):
            drawn[flat] = _from_nucleus(*weights[flat].sort(descending=True), needed[flat], uniforms[flat])
    else:
        drawn = _inverse_cdf(weights, uniforms)[:, 0]
    return drawn.where(peaks.isfinite(), -1)


def _from_nucleus(descending: Tensor, tokens: Tensor, needed: Tensor, uniforms: Tensor) -> Tensor:
    is_kept = descending.cumsum(1) - descending < needed[:, None]
    return tokens.gather(1, _inverse_cdf(descending * is_kept, uniforms))[:, 0]


def _inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """The first index at which the running total reaches a share in (0, 1], so that a weight of 0 is never drawn."""
    totals = weights.cumsum(1)
    return torch.searchsorted(totals, uniforms[:, None] * totals[:, -1:]).clamp_(max=weights.shape[1] - 1)


@dataclass
class Draft:
    """A response under way."""

    index: int
    prompt_ids: list[int]
    limit: int
    seed: str
    stop_ids: frozenset[int] = frozenset()
    ids: list[int] = field(default_factory=list)
    rng: random.Random | None = None

    @property
    def has_stopped(self) -> bool:
        return bool(self.ids) and self.ids[-1] in self.stop_ids

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.ids) >= self.limit

    def uniform(self) -> float:
        self.rng = self.rng or random.Random(self.seed)
        return 1 - self.rng.random()


@torch.no_grad()
def generate(model: nn.Module, drafts: Iterator[Draft], sampling: Sampling, batch_size: int) -> Iterator[list[Draft]]:
    """Finish the drafts, and yield them as they end. They should come sorted by their prompts' length."""
    layers = DynamicCache(config=base_model(model).config).layers
    if obstacle := _slots_obstacle(model, layers):
        logger.warning("The model has %s, so it samples in padded batches, which is slower.", obstacle)
        while batch := list(islice(drafts, batch_size)):
            yield from _padded(model, batch, sampling)
    else:
        yield from _ContinuousBatcher(model, sampling, batch_size, len(layers)).run(drafts)


def _slots_obstacle(model: nn.Module, cache_layers: list[Any]) -> str | None:
    """Why sequences cannot begin and end independently in this model's batch; None if they can."""
    base = base_model(model)
    config = base.config
    rope = str(getattr(config, "rope_parameters", ""))
    is_stock = any(cls.__module__.startswith("transformers.models.") for cls in type(base).__mro__)
    if obstacle := packing_obstacle(model):
        return obstacle
    if config.get_text_config() is not config:
        return "a multimodal wrapper"
    if (
        {type(layer) for layer in cache_layers} != {DynamicLayer}
        or set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
        or any(getattr(config, name, None) for name in ("attention_window_size", "window_size", "keep_window_size"))
        or any(isinstance(module, nn.Conv1d) for module in base.modules())
    ):
        return "sliding windows, recurrent layers or a cache of its own"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"the {config._attn_implementation} back end"
    if not (is_stock and base.is_backend_compatible()):
        return "attention code of its own"
    if "longrope" in rope or "dynamic" in rope:  # it would tie a sample to its neighbours in the batch
        return "a RoPE that scales with the longest row"
    return None


def _extend(drafts: Sequence[Draft], logits: Tensor, sampling: Sampling) -> None:
    uniforms = torch.tensor([draft.uniform() for draft in drafts], device=logits.device)
    for draft, token in zip(drafts, next_tokens(logits, uniforms, sampling).tolist(), strict=True):
        if token < 0:
            raise FloatingPointError(
                "The model gave logits that are not finite. Its weights are damaged, or float16 overflowed: load it "
                "in bfloat16 or float32."
            )
        draft.ids.append(token)


def _left_padded(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    ids = pad_sequence([torch.tensor(ids) for ids in prompts], batch_first=True, padding_value=-1, padding_side="left")
    return ids.clamp(min=0).to(device), (ids >= 0).long().to(device)


class _ContinuousBatcher:
    def __init__(self, model: nn.Module, sampling: Sampling, batch_size: int, num_layers: int) -> None:
        self._model, self._base = model, base_model(model)
        self._sampling, self._batch_size = sampling, batch_size
        self._slots = _SlotCache(batch_size, num_layers)
        parameters = inspect.signature(self._base.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"  # before Transformers 5.27
        self._options = {"use_cache": True, **({"logits_to_keep": 1} if "logits_to_keep" in parameters else {})}

    def run(self, drafts: Iterator[Draft]) -> Iterator[list[Draft]]:
        waiting, active = self._started(drafts), list[Draft]()
        while True:
            ended = [row for row, draft in enumerate(active) if draft.is_done]
            if ended:
                yield [active[row] for row in ended]
            # Popped from the end: first the rows that have ended, then those never used.
            free = [*range(self._batch_size - 1, len(active) - 1, -1), *reversed(ended)]
            while free and (started := next(waiting, None)):
                draft, prefix = started
                if draft.is_done:
                    yield [draft]
                else:
                    row = free.pop()
                    self._slots.put(row, prefix)
                    active[row : row + 1] = [draft]
            for row in (row for row in free if row < len(active)):
                self._slots.drop(row)
                active[row] = active[-1]
                active.pop()
            if not active:
                return
            _extend(active, self._step(active), self._sampling)

    def _step(self, active: list[Draft]) -> Tensor:
        device = self._base.device
        positions, is_seen = self._slots.advance(device)
        mask = is_seen[:, None, None]
        if self._base.config._attn_implementation == "eager":
            mask = torch.zeros_like(mask, dtype=self._base.dtype).masked_fill_(~mask, torch.finfo(self._base.dtype).min)
        ids = torch.tensor([draft.ids[-1:] for draft in active], device=device)
        return self._logits(self._slots, input_ids=ids, attention_mask=mask, position_ids=positions)

    @without_cudnn_attention()  # the keys are one longer at every step
    def _logits(self, cache: Any, **inputs: Tensor) -> Tensor:
        return self._model(**inputs, **{self._cache_name: cache}, **self._options).logits[:, -1]

    def _started(self, drafts: Iterator[Draft]) -> Iterator[tuple[Draft, _Prefix]]:
        """Each draft with its first token, and the keys and values of its prompt."""
        for groups in self._prompt_batches(drafts):
            ids, mask = _left_padded([group[0].prompt_ids for group in groups], self._base.device)
            cache, positions = DynamicCache(config=self._base.config), (mask.cumsum(1) - 1).clamp(min=0)
            logits = self._logits(cache, input_ids=ids, attention_mask=mask, position_ids=positions)
            for row, group in enumerate(groups):
                own = row, slice(None), slice(-len(group[0].prompt_ids), None)
                prefix = [(layer.keys[own], layer.values[own]) for layer in cache.layers]
                _extend(group, logits[row].expand(len(group), -1), self._sampling)
                yield from ((draft, prefix) for draft in group)

    def _prompt_batches(self, drafts: Iterator[Draft]) -> Iterator[list[list[Draft]]]:
        batch: list[list[Draft]] = []
        for prompt, group in groupby(drafts, key=lambda draft: draft.prompt_ids):
            longest = len(batch[0][0].prompt_ids) if batch else 0
            is_full = len(batch) == self._batch_size or longest * (len(batch) + 1) > _PREFILL_TOKENS
            if is_full or len(prompt) < 0.8 * longest:
                yield batch
                batch = []
            batch.append(list(group))
        if batch:
            yield batch


class _ForcedTokens:
    """Makes greedy `generate` take our tokens, and stop each row at its own end."""

    def __init__(self, drafts: list[Draft], sampling: Sampling) -> None:
        self._drafts, self._sampling = drafts, sampling

    def force(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if rows := [row for row, draft in enumerate(self._drafts) if not draft.is_done]:
            _extend([self._drafts[row] for row in rows], scores[rows], self._sampling)
        tokens = torch.tensor([draft.ids[-1:] for draft in self._drafts], device=scores.device)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

    def is_done(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return torch.tensor([draft.is_done for draft in self._drafts], device=input_ids.device)


def _padded(model: Any, drafts: list[Draft], sampling: Sampling) -> Iterator[list[Draft]]:
    # Rows that have ended keep running, so one with more room left must not take the others beyond the context.
    for limit, group in groupby(drafts, key=lambda draft: draft.limit):
        batch, base = list(group), base_model(model)
        ids, mask = _left_padded([draft.prompt_ids for draft in batch], base.device)
        forced, own_config = _ForcedTokens(batch, sampling), base.generation_config
        base.generation_config = GenerationConfig()  # else its penalties and its EOS would apply
        try:
            with without_cudnn_attention():
                model.generate(
                    input_ids=ids,
                    attention_mask=mask,
                    generation_config=GenerationConfig(max_new_tokens=limit, do_sample=False, use_cache=True),
                    logits_processor=[forced.force],
                    stopping_criteria=[forced.is_done],
                    synced_gpus=False,  # under ZeRO-3 it would wait at every token for ranks that have other work
                )
        finally:
            base.generation_config = own_config
        yield batch
