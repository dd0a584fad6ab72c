"""A scoring pass over a data set: cached, resumable, and shared between ranks."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
import xxhash
from torch import Tensor
from tqdm.auto import tqdm

from hf_optim.scoring.engine import Engine
from hf_optim.scoring.fingerprint import digest
from hf_optim.scoring.rendering import Encoded
from hf_optim.utils.cache import Journal
from hf_optim.utils.ranks import is_first_on_host, maximum_over_ranks, rank_and_world_size, require_same_on_all_ranks

FORMAT_VERSION = 1

# Rows are read a block at a time, so that memory does not grow with the data set.
_BLOCK_ROWS = 4096
_IDLE_ROW = Encoded([0], [[0]])
CPU_BATCH_TOKENS = 1536
ACCELERATOR_BATCH_TOKENS = 16384


def sequence_keys(example: Encoded) -> list[str]:
    """A key per completion. Token ids already reflect the text, tokenizer, template and length limit."""
    prompt = example.prompt_ids
    return [
        xxhash.xxh3_128_hexdigest(struct.pack(f"<{1 + len(prompt) + len(ids)}I", len(prompt), *prompt, *ids))
        for ids in example.completion_ids
    ]


def score_cache(root: Path, model_key: str) -> Journal[float]:
    """One model's scores on disk: a journal from sequence key to summed log-probability."""
    return Journal(root / "scores" / f"v{FORMAT_VERSION}" / model_key)


@dataclass(frozen=True)
class ScoringPass:
    """Scores rows with one model, which is opened only if the cache lacks some of them.

    Attributes:
        model_key: A digest of all that a score depends on, apart from the token ids.
        batch_size: Rows per call to the model; None fills a token budget that suits the device.
        is_sharded: The model's weights are split over the ranks, so all must call it equally often.
    """

    model_key: str
    open_engine: Callable[[], AbstractContextManager[Engine]]
    cache_dir: Path
    device: torch.device
    batch_size: int | None = None
    is_sharded: bool = False

    def __call__(self, rows: Iterable[Encoded], total: int, name: str) -> tuple[Tensor, Tensor]:
        """The summed log-probability and the length of every completion, in order, on every rank."""
        rank, world_size = rank_and_world_size()
        cache = score_cache(self.cache_dir, self.model_key)
        known: dict[str, float] = {}
        keys: list[str] = []
        lengths: list[int] = []
        engine = None
        with ExitStack() as stack:
            progress = stack.enter_context(tqdm(desc=f"Scoring {name}", total=total, delay=1, disable=rank > 0))
            for block in _blocks(rows):
                row_keys = [sequence_keys(row) for row in block]
                block_keys = [key for group in row_keys for key in group]
                require_same_on_all_ranks(digest(block_keys), "rows")
                known |= _from_any_rank(block_keys, cache)
                missing = [index for index, group in enumerate(row_keys) if not all(key in known for key in group)]
                progress.update(len(block) - len(missing))
                batches = self._batches(missing, block)
                for start in range(0, len(batches), world_size):
                    turn = batches[start : start + world_size]
                    for indices in turn[rank : rank + 1]:
                        engine = engine or stack.enter_context(self.open_engine())
                        scores = self._score(engine, [block[index] for index in indices])
                        batch_keys = [key for index in indices for key in row_keys[index]]
                        cache.add({k: s for k, s in zip(batch_keys, scores, strict=True) if k not in known})
                    if self.is_sharded and rank >= len(turn):
                        engine = engine or stack.enter_context(self.open_engine())
                        self._score(engine, [_IDLE_ROW])
                    progress.update(sum(map(len, turn)))
                known |= _from_any_rank(block_keys, cache)
                keys += block_keys
                lengths += [len(ids) for row in block for ids in row.completion_ids]
            engine = None
        if world_size > 1 and is_first_on_host():
            # Hosts without a shared file system each end up with all the scores.
            score_cache(self.cache_dir, self.model_key).add(known)
        return torch.tensor([known[key] for key in keys], dtype=torch.float64), torch.tensor(lengths)

    def _batches(self, indices: list[int], block: list[Encoded]) -> list[list[int]]:
        """Longest first: rows of like length pad little, and a batch that does not fit in memory fails early."""
        budget = CPU_BATCH_TOKENS if self.device.type == "cpu" else ACCELERATOR_BATCH_TOKENS
        ordered = sorted(indices, key=lambda index: -block[index].length)
        batches, start = [], 0
        while start < len(ordered):
            size = self.batch_size or max(budget // block[ordered[start]].length, 1)
            batches.append(ordered[start : start + size])
            start += size
        return batches

    def _score(self, engine: Engine, rows: list[Encoded]) -> list[float]:
        with torch.no_grad():
            scores = engine(engine.packer(rows)).logps.tolist()
        if not all(map(math.isfinite, scores)):
            raise FloatingPointError(
                f"{engine.name} gave a log-probability that is not finite. Its weights are damaged, or float16 "
                "overflowed: load it in bfloat16 or float32."
            )
        return scores


def _blocks(rows: Iterable[Encoded]) -> Iterator[list[Encoded]]:
    iterator = iter(rows)
    while block := list(islice(iterator, _BLOCK_ROWS)):
        yield block


def _from_any_rank(keys: list[str], cache: Journal[float]) -> dict[str, float]:
    own = torch.tensor([cache.entries.get(key, -math.inf) for key in keys], dtype=torch.float64)
    return {key: score for key, score in zip(keys, maximum_over_ranks(own).tolist(), strict=True) if score > -math.inf}
