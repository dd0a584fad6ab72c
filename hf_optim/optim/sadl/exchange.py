"""Averaging the ranks' changes of the weights at one bit each, with error feedback, while training goes on.

The model holds the consensus θ, and rank r trains at θ + e_r, where e_r is its unsent change. In a round:

    q_r = signs(e_r)        one bit for each weight, and one scale for each block
    θ   ← θ + mean(q_r)
    e_r ← e_r − q_r         what the signs missed stays in the rank's weights, and goes out in a later round

Two ranks swap their messages. With more, that traffic would grow with their number. So each averages one shard of all
the messages, and relays the result as signs too, with error feedback of its own, as 1-bit Adam does (Tang, 2021).
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import cache
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_optim.optim.precision import add_scaled, derive_seed, flattened, working_dtype
from hf_optim.optim.sadl.pieces import chunk_size, cut

FORMAT_VERSION = 1
BLOCK = 256
_SIGN_BYTES = BLOCK // 8
# A round's bytes, with each block's bfloat16 scale, as a share of an all-reduce in float32.
SHARE_OF_A_ROUND = (_SIGN_BYTES + 2) / (4 * BLOCK)
# A block's mean size is the scale with the least error, but the weights move on while it travels. Aiming further
# keeps the consensus from trailing. Any factor below 2 shrinks the error.
OVERSHOOT = 1.3
# Trainer's default, and more than NCCL's.
_TIMEOUT = timedelta(minutes=30)

Arrival = Callable[[], Tensor]


def encode(blocks: Tensor, counts: Tensor | int = BLOCK) -> Tensor:
    """(blocks, 256) numbers as (blocks, 34) bytes: the signs, then the scale. `counts` leaves out padding zeros."""
    scales = torch.linalg.vector_norm(blocks, 1, dim=1, keepdim=True).mul_(OVERSHOOT / counts).bfloat16()
    # Eight booleans are one int64, and this product gathers their bits in its top byte.
    signs = ((blocks > 0).view(torch.int64) * 0x0102040810204080 >> 56).to(torch.uint8)
    return torch.cat([signs, scales.view(torch.uint8)], 1)


@cache
def _signs_by_byte(device: torch.device, dtype: torch.dtype) -> Tensor:
    byte = torch.arange(256)
    return ((byte[:, None] >> byte[:8] & 1) * 2 - 1).to(device, dtype)


def decode(message: Tensor, dtype: torch.dtype) -> Tensor:
    """The (blocks, 256) numbers that a message stands for."""
    table = _signs_by_byte(message.device, dtype)
    signs = nn.functional.embedding(message[:, :_SIGN_BYTES].int(), table).view(-1, BLOCK)
    return signs.mul_(message[:, _SIGN_BYTES:].contiguous().view(torch.bfloat16))


def decode_mean(messages: Tensor, dtype: torch.dtype) -> Tensor:
    """The mean of (ranks, blocks, 34) messages, which is the same to the last bit on every rank."""
    return decode(messages.flatten(0, 1), dtype).view(len(messages), -1, BLOCK).mean(0)


class Link:
    """Starts collectives. Each returns a function that waits for the result, with one row for each sender."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def all_gather(self, message: Tensor) -> Arrival:
        result = message.new_empty(self.size, *message.shape)
        return _after(dist.all_gather(list(result), message, self._group, async_op=True), result)

    def all_to_all(self, shards: Tensor) -> Arrival:
        result = torch.empty_like(shards)
        return _after(dist.all_to_all_single(result, shards, group=self._group, async_op=True), result)


def _after(work: Any, result: Tensor) -> Arrival:
    def arrival() -> Tensor:
        work.wait()
        return result

    return arrival


_links: WeakKeyDictionary[dist.ProcessGroup, Link] = WeakKeyDictionary()


def link_beside(group: dist.ProcessGroup | None) -> Link | None:
    """A link among the group's ranks, or None for a single rank. All of them must ask together.

    It has a process group of its own. On the given one, the token count that Trainer gathers at every step would wait
    behind our messages, and nothing would overlap.
    """
    parent: Any = dist.group.WORLD if group is None else group
    if dist.get_world_size(parent) == 1:
        return None
    if parent not in _links:
        ranks = dist.get_process_group_ranks(parent)
        _links[parent] = Link(dist.new_group(ranks, _TIMEOUT, use_local_synchronization=parent is not dist.group.WORLD))
    return _links[parent]


class Exchange:
    """One rank's unsent changes of `weights`, and the round that is on its way. All ranks make the same calls.

    Nothing is changed until a round arrives. So a checkpoint need not wait for it: a resumed run sends it again.
    """

    def __init__(self, weights: Sequence[Tensor], link: Link) -> None:
        self.weights, self._link = list(weights), link
        # Each weight starts a new block, so that it shares no scale with another.
        self._sizes = [-(-weight.numel() // BLOCK) * BLOCK for weight in weights]
        shard = -(-sum(self._sizes) // BLOCK // link.size)
        self._dtype = working_dtype(weights[0])
        self._blocks = weights[0].new_zeros(shard * link.size, BLOCK, dtype=self._dtype)
        parts = self._blocks.view(-1)[: sum(self._sizes)].split(self._sizes)
        self.unsent = [part[: weight.numel()].view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
        self._padding = [part[weight.numel() :] for part, weight in zip(parts, weights, strict=True)]
        counts = torch.full((len(self._blocks), 1), BLOCK, dtype=self._dtype)
        for end, padding in zip(accumulate(self._sizes), self._padding, strict=True):
            if len(padding):
                counts[end // BLOCK - 1] -= len(padding)
        self._counts = counts.to(self._blocks.device)
        # What the relayed signs have missed of this rank's shard of the mean.
        self._unrelayed = self._blocks.new_zeros(shard if link.size > 2 else 0, BLOCK)
        self._sent: Tensor | None = None
        self._stages: Iterator[None] = iter(())
        self._seed = self._stage = 0

    def send(self, seed: int) -> None:
        """Start a round, after finishing the last one. `seed` rounds half-precision weights."""
        self.finish()
        parts = [encode(self._blocks[rows], self._counts[rows]) for rows in self._chunks(len(self._blocks))]
        self._start(torch.cat(parts), seed)

    def advance(self) -> None:
        """Wait for what is on its way, and relay or apply it. A round takes two calls, or one on two ranks."""
        self._stage += 1
        next(self._stages, None)

    def finish(self) -> None:
        while self._sent is not None:
            self.advance()

    def _start(self, message: Tensor, seed: int) -> None:
        self._sent, self._seed, self._stage = message, seed, 0
        self._stages = self._round(message)
        next(self._stages)

    def _round(self, sent: Tensor) -> Iterator[None]:
        """Yields whenever a message is on its way, so that the caller can take a step meanwhile."""
        link = self._link
        if link.size == 2:
            arrival = link.all_gather(sent)
            yield
            messages = arrival()
        else:
            arrival = link.all_to_all(sent.view(link.size, len(self._unrelayed), -1))
            yield
            shards, chunks = arrival(), self._chunks(len(self._unrelayed), link.size)
            relayed = torch.cat([encode(self._to_relay(shards, rows)) for rows in chunks])
            arrival = link.all_gather(relayed)
            yield
            messages = arrival().view(1, *sent.shape)
            for rows in chunks:  # computed again, since keeping it would take another buffer
                self._unrelayed[rows] = self._to_relay(shards, rows).sub_(decode(relayed[rows], self._dtype))
        self._apply(messages, sent)
        self._sent = None

    def _to_relay(self, shards: Tensor, rows: slice) -> Tensor:
        return decode_mean(shards[:, rows], self._dtype).add_(self._unrelayed[rows])

    def _apply(self, messages: Tensor, sent: Tensor) -> None:
        chunks = self._chunks(sum(self._sizes) // BLOCK)
        bounds = [(rows.start * BLOCK, rows.stop * BLOCK) for rows in chunks]
        with flattened(self.weights) as weights:
            for rows, pieces in zip(chunks, cut(self._sizes, bounds), strict=True):
                self._blocks[rows].sub_(decode(sent[rows], self._dtype))
                mean = decode_mean(messages[:, rows], self._dtype).view(-1)
                targets = [weights[index][span] for index, span, _ in pieces]  # without their padding
                changes = [mean[piece.place][: len(target)] for piece, target in zip(pieces, targets, strict=True)]
                seeds = [derive_seed(self._seed, index, span.start) for index, span, _ in pieces]
                add_scaled(targets, changes, 1.0, seeds)
        torch._foreach_zero_(self._padding)

    def _chunks(self, blocks: int, copies: int = 1) -> list[slice]:
        """Runs of blocks that are small enough to be decoded `copies` times over."""
        length = max(1, chunk_size(self._blocks) // BLOCK // copies)
        return [slice(start, min(start + length, blocks)) for start in range(0, blocks, length)]

    def state_dict(self) -> dict[str, Any]:
        """All but `unsent`, which the optimizer stores with each parameter."""
        link = self._link
        state = {"rank": link.rank, "world_size": link.size, "blocks": sum(self._sizes) // BLOCK}
        return state | {"unrelayed": self._unrelayed, "sent": self._sent, "seed": self._seed, "stage": self._stage}

    def resume(self, state: dict[str, Any]) -> None:
        """Take up a saved round. On another number of ranks it is left out, and its changes are still in `unsent`."""
        if (state["world_size"], state["blocks"]) != (self._link.size, sum(self._sizes) // BLOCK):
            return
        if state["rank"] == self._link.rank:
            self._unrelayed = state["unrelayed"]
        if state["sent"] is not None:
            self._start(state["sent"], state["seed"])
            for _ in range(state["stage"]):
                self.advance()
