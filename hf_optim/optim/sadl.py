"""SADL (Chen, Li and Banerjee, NeurIPS 2025): adaptive steps from sketched updates.

The vector is cut into blocks, and all get the same thin random matrix R with E[R Rᵀ] = I, after a random sign on each
element that keeps their noise apart. For SRHT, R holds just the sampled columns of the Hadamard matrix. So sketching
is one matrix product, with a few dozen operations per element, and no transform is ever computed whole.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_optim.optim.base import Replicas, by_group, first_non_finite, gradient
from hf_optim.optim.perturbing import PerturbingOptimizer
from hf_optim.optim.precision import (
    AdamTensors,
    adam_moments,
    adam_options,
    adamw_update,
    add_scaled,
    derive_seed,
    flattened,
    split_adamw_update,
    zeros_for,
)
from hf_optim.optim.state import Group, Parameters, Slot, usual_groups
from hf_optim.utils.options import ADAM_RULES, COUNT, POSITIVE, SWITCH, Rule, one_of, optional
from hf_optim.utils.shards import is_distributed

# A block sends at least this many numbers, so rounding their count misses the asked share by at most 3%.
_MIN_WIDTH = 16
# Elements handled at once: enough to keep the threads or an accelerator busy, yet few enough for a CPU's last cache.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 21, 1 << 24

_SHARE = Rule(lambda value: POSITIVE.holds(value) and 1e-5 <= value <= 1, "the share of numbers sent, from 1e-5 to 1")
_LOCAL_LR = 0.01
SHARDING_OBSTACLE = (
    "it saves the exchange of gradients, but sharding sends all weights in every pass. Use DDP, or another optimizer"
)


def hadamard_columns(size: int, columns: Tensor) -> Tensor:
    """Those columns of the Walsh-Hadamard matrix, whose `size` is a power of two."""
    matrix = torch.ones(1, len(columns))
    for bit in range(size.bit_length() - 1):
        matrix = torch.cat([matrix, matrix * (1 - 2 * (columns >> bit & 1))])
    return matrix


def _signs(count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(2, (count,), generator=generator, dtype=torch.float32) * 2 - 1


def _power_of_two(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()


def _block_matrix(kind: str, rows: int, width: int, seed: int, turn: int = 0) -> Tensor:
    """R, of shape (rows, width). For SRHT, successive turns under one seed take disjoint columns while any are left."""
    generator = torch.Generator().manual_seed(seed)
    if kind == "gaussian":
        return torch.randn(rows, width, generator=generator) / math.sqrt(width)
    signs = _signs(rows, generator)[:, None]
    if kind == "count_sketch":
        return torch.zeros(rows, width).scatter_(1, torch.randint(width, (rows, 1), generator=generator), signs)
    size = _power_of_two(rows)
    columns = torch.randperm(size, generator=generator)[(torch.arange(width) + turn * width) % size]
    return hadamard_columns(size, columns)[:rows] * signs / math.sqrt(width)


@lru_cache(maxsize=1)
def _sign_table(length: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Each chunk reads a random window of this: drawing a sign per element would cost more than all the rest."""
    return _signs(2 * length, torch.Generator().manual_seed(0)).to(device, dtype)


class _Piece(NamedTuple):
    """The elements `span` of flattened tensor number `tensor`, which lie at `place` in their chunk."""

    tensor: int
    span: slice
    place: slice


class _Chunk(NamedTuple):
    matrix: Tensor
    signs: Tensor
    pieces: list[_Piece]
    numbers: int  # in its part of the sketch


class Sketch:
    """One random linear sketch of tensors, read as one long vector. `like` gives the device and dtype to work in."""

    def __init__(
        self, sizes: Sequence[int], compression: float, kind: str, seed: int, like: Tensor, turn: int = 0
    ) -> None:
        total, block = sum(sizes), _block_size(compression)
        length = max(block, min(_CPU_CHUNK if like.is_cpu else _ACCELERATOR_CHUNK, _power_of_two(total)))
        whole = total - total % block
        bounds = [(start, min(start + length, whole)) for start in range(0, whole, length)]
        bounds += [(whole, total)] if whole < total else []  # a shorter block, with a matrix of its own
        table, matrices = _sign_table(length, like.device, like.dtype), {}
        self._chunks = []
        for (start, end), pieces in zip(bounds, _cut(sizes, bounds), strict=True):
            rows = min(block, end - start)
            if rows not in matrices:
                # An exact sketch needs all the columns of a block that is padded to a power of two.
                width = _block_width(_power_of_two(rows) if compression == 1 else rows, compression)
                matrices[rows] = _block_matrix(kind, rows, width, derive_seed(seed, rows), turn).to(like)
            signs = table[derive_seed(seed, "signs", start) % length :][: end - start]
            self._chunks.append(_Chunk(matrices[rows], signs, pieces, (end - start) // rows * matrices[rows].shape[1]))
        self._buffer = like.new_empty(length)

    def compress(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """The sketch of flat tensors, the paper's sk. None stands for zeros."""
        parts = []
        for chunk in self._chunks:
            for index, span, place in chunk.pieces:
                if (tensor := tensors[index]) is None:
                    self._buffer[place] = 0
                else:
                    torch.mul(tensor[span], chunk.signs[place], out=self._buffer[place])
            parts.append((self._buffer[: len(chunk.signs)].view(-1, len(chunk.matrix)) @ chunk.matrix).flatten())
        return torch.cat(parts)

    def expand(self, sketch: Tensor, project: bool = False) -> Iterator[tuple[list[_Piece], Tensor]]:
        """The paper's desk, chunk by chunk: its pieces, and their values, which the next chunk overwrites.

        With `project`, an SRHT's result is shrunk from an unbiased estimate to the orthogonal projection.
        """
        for chunk, blocks in self._blocks(sketch):
            rows, width = chunk.matrix.shape
            values = self._buffer[: len(chunk.signs)]
            blocks = blocks * (width / _power_of_two(rows)) if project else blocks
            torch.mm(blocks, chunk.matrix.T, out=values.view(-1, rows))
            yield chunk.pieces, values.mul_(chunk.signs)

    def variances(self, sketch: Tensor) -> Iterator[Tensor]:
        """Chunk by chunk, about the variance of each element of `expand`: its block's mean squared sketch."""
        for chunk, blocks in self._blocks(sketch):
            yield blocks.square().mean(1).repeat_interleave(len(chunk.matrix))

    def _blocks(self, sketch: Tensor) -> Iterator[tuple[_Chunk, Tensor]]:
        for chunk, part in zip(self._chunks, sketch.split([chunk.numbers for chunk in self._chunks]), strict=True):
            yield chunk, part.view(-1, chunk.matrix.shape[1])


def _block_size(compression: float) -> int:
    return _power_of_two(_MIN_WIDTH / compression)


def _block_width(rows: int, compression: float) -> int:
    return max(1, round(rows * compression))


def turns_to_cover(compression: float) -> int:
    """How many turns of an SRHT it takes to use every column."""
    block = _block_size(compression)
    return math.ceil(block / _block_width(block, compression))


def _cut(sizes: Sequence[int], bounds: list[tuple[int, int]]) -> Iterator[list[_Piece]]:
    index = used = 0
    for start, end in bounds:
        pieces, filled = [], 0
        while filled < end - start:
            count = min(sizes[index] - used, end - start - filled)
            pieces.append(_Piece(index, slice(used, used + count), slice(filled, filled + count)))
            filled, used = filled + count, used + count
            if used == sizes[index]:
                index, used = index + 1, 0
        yield pieces


class SADL(PerturbingOptimizer):
    """Data-parallel Adam that sends a small random sketch in place of the gradient.

    In a round, each rank takes `local_steps` SGD steps and sketches their sum. The sketches are averaged in one
    all-reduce, and every rank takes the same AdamW step on the de-sketched mean. DDP's own all-reduce is switched off.
    Inside a round, the model holds the round's starting weights, except during a training pass.

    Args:
        params: A model, named parameters, parameters or groups. With the first two, vectors are not decayed.
        lr: Adam's learning rate, the paper's κ. The noise of the sketch calls for a higher one than plain Adam's.
        compression: The share of the parameter count that a round sends.
        sketch: `"srht"`, `"count_sketch"` or `"gaussian"`.
        exchange: `"updates"` is the paper's method. `"weights"` is ours: each rank runs its own AdamW, and a round
            makes the ranks' weights equal within the sketched directions. It learns far faster, but the ranks'
            weights differ a little until `flush`.
        local_steps: Optimizer steps in a round.
        local_lr: The rate of the local SGD steps, the paper's η. By default 1 for one step, and otherwise 0.01.
        split: Give the two moments half the sketch each, as the paper's algorithm does.
        amsgrad: Divide by the second moment's running maximum.
        max_grad_norm: Clip the ranks' mean update to this norm, as estimated from its sketch.
        betas: AdamW's.
        eps: AdamW's.
        weight_decay: AdamW's.
        seed: For the sketches, and the rounding of half-precision weights. It must be the same on all ranks.
    """

    _name = "sadl"
    _rules = ADAM_RULES | {
        "compression": _SHARE,
        "sketch": one_of("srht", "count_sketch", "gaussian"),
        "exchange": one_of("updates", "weights"),
        "local_steps": COUNT,
        "local_lr": optional(POSITIVE),
        "split": SWITCH,
        "amsgrad": SWITCH,
        "max_grad_norm": optional(POSITIVE),
    }
    _shared_options = tuple(_rules.keys() - {"lr", "betas", "eps", "weight_decay", "amsgrad"})

    def __init__(
        self,
        params: Parameters,
        lr: float,
        compression: float = 0.01,
        *,
        sketch: Literal["srht", "count_sketch", "gaussian"] = "srht",
        exchange: Literal["updates", "weights"] = "updates",
        local_steps: int = 1,
        local_lr: float | None = None,
        split: bool = False,
        amsgrad: bool = False,
        max_grad_norm: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "compression": compression,
            "sketch": sketch,
            "exchange": exchange,
            "local_steps": local_steps,
            "local_lr": local_lr,
            "split": split,
            "amsgrad": amsgrad,
            "max_grad_norm": max_grad_norm,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "seed": seed,
        }
        super().__init__(usual_groups(params), defaults, params)
        self._progress.update(round=0, local_step=0)
        self._replicas = Replicas(self, replace_all_reduce=True)

    def _check_options(self, options: Group) -> None:
        super()._check_options(options)
        only_for_updates = {"sketch": "srht", "local_lr": None, "split": False, "max_grad_norm": None}
        for name, default in only_for_updates.items():
            if options["exchange"] == "weights" and options[name] != default:
                raise ValueError(f"`{name}={options[name]!r}` does not work with `exchange='weights'`. Remove it.")

    def _sharding_obstacle(self, slot: Slot) -> str:
        return SHARDING_OBSTACLE

    def train(self) -> None:
        if is_distributed():
            self._replicas.search()
        super().train()

    @torch.no_grad()
    def flush(self) -> None:
        """Leave no rank's progress unsent. Call it on all ranks, at the end of training.

        This ends an unfinished round. With `exchange="weights"` it averages the weights, in one full all-reduce.
        """
        self.eval()
        if self._shared["exchange"] == "weights":
            for slot in self._trained():
                slot.weight.copy_(self._mean(zeros_for(slot.weight).copy_(slot.weight)))
        elif self._progress["local_step"]:
            # At the rates of its last step: the schedule has moved on since, often to zero.
            upcoming = [group["lr"] for group in self.param_groups]
            self._set_rates(self._progress["rates"])
            self._end_round(has_bad_gradient=False)
            self._set_rates(upcoming)

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.param_groups, rates, strict=False):
            group["lr"] = rate

    def _seed(self, slot: Slot, purpose: str = "rounding") -> int:
        # Not from the count of steps, since a rank may skip a local step alone.
        moment = self._progress["round"], self._progress["local_step"]
        return derive_seed(self._shared["seed"], purpose, slot.position, *moment)

    def _step_unperturbed(self, slots: list[Slot]) -> None:
        self._replicas.stop_searching()
        self._prepare_gradients(slots)
        options = self._shared
        exchanges_weights = options["exchange"] == "weights"
        # Where the gradients themselves are sketched, the sketch shows whether they are finite.
        sketches_gradients = not exchanges_weights and options["local_steps"] == 1
        non_finite = None if sketches_gradients else first_non_finite(slots)
        if not exchanges_weights and not sketches_gradients and non_finite is None:
            self._add_local_step(slots)
        self._progress["local_step"] += 1
        self._progress["rates"] = [float(group["lr"]) for group in self.param_groups]

        ends_round = self._progress["local_step"] >= options["local_steps"]
        if ends_round and not self._end_round(has_bad_gradient=non_finite is not None):
            non_finite = first_non_finite(slots)  # None if the fault is another rank's
            self._count_step(f"the gradient of {non_finite.name}" if non_finite else "the mean sketch")
            return
        if exchanges_weights and non_finite is None:
            self._update(slots)
        self._count_step(non_finite and f"the gradient of {non_finite.name}")

    def _end_round(self, has_bad_gradient: bool) -> bool:
        """False if a rank's contribution is not finite; then no weight changes on any rank."""
        self._progress["local_step"] = 0
        slots = self._trained()
        if len({slot.weight.device for slot in slots}) > 1:
            raise ValueError("SADL needs each rank's parameters on one device. Load the model without a `device_map`.")
        if self._shared["exchange"] == "weights":
            is_finite = self._exchange_weights(slots, has_bad_gradient)
        else:
            is_finite = self._exchange_updates(slots)
        self._progress["round"] += is_finite
        if is_finite and (wrapper := self._replicas.wrapper) is not None and _has_running_statistics(wrapper):
            wrapper.require_forward_param_sync = True  # its next pass shares rank 0's, as under plain DDP
        return is_finite

    def _sketch(self, slots: list[Slot], compression: float, *draw: int, turn: int = 0) -> Sketch:
        is_double = any(slot.weight.dtype == torch.float64 for slot in slots)
        like = slots[0].weight.new_empty(0, dtype=torch.float64 if is_double else torch.float32)
        sizes, seed = [slot.weight.numel() for slot in slots], derive_seed(self._shared["seed"], "sketch", *draw)
        return Sketch(sizes, compression, self._shared["sketch"], seed, like, turn)

    def _mean(self, tensor: Tensor) -> Tensor:
        """The mean over the ranks, in place."""
        if is_distributed():
            group = self._replicas.wrapper.process_group if self._replicas.wrapper is not None else None
            dist.all_reduce(tensor.div_(dist.get_world_size(group)), group=group)
        return tensor

    # The paper's method.

    def _local_lr(self) -> float:
        return self._shared["local_lr"] or (1.0 if self._shared["local_steps"] == 1 else _LOCAL_LR)

    def _add_local_step(self, slots: list[Slot]) -> None:
        # Summed apart from the weights, whose difference in half precision would be mostly rounding.
        for slot in slots:
            state = self.state[slot.weight]
            if "gradient_sum" not in state:
                state["gradient_sum"] = zeros_for(slot.weight)
            state["gradient_sum"].add_(gradient(slot))

    def _should_perturb(self) -> bool:
        return self._shared["exchange"] == "updates" and self._progress.get("local_step", 0) > 0

    def _perturb(self) -> None:
        moved = [slot for slot in self._trained() if "gradient_sum" in self.state.get(slot.weight, ())]
        # A copy, so that the ranks come back to exactly the same weights.
        self._unperturbed = {slot.weight: slot.weight.clone() for slot in moved}
        for slot in moved:
            add_scaled(slot.weight, self.state[slot.weight]["gradient_sum"], -self._local_lr(), self._seed(slot))

    def _restore(self) -> None:
        while self._unperturbed:
            weight, values = self._unperturbed.popitem()
            weight.copy_(values)

    def _exchange_updates(self, slots: list[Slot]) -> bool:
        options = self._shared
        sums = [
            slot.weight.grad if options["local_steps"] == 1 else self.state[slot.weight].pop("gradient_sum", None)
            for slot in slots
        ]
        flat = [None if tensor is None else tensor.reshape(-1) for tensor in sums]
        halves = 2 if options["split"] else 1
        share = options["compression"] / halves
        sketches = [self._sketch(slots, share, self._progress["round"], half) for half in range(halves)]
        means = self._mean(torch.stack([sketch.compress(flat) for sketch in sketches])).mul_(self._local_lr())
        size = means.norm().item() / math.sqrt(halves)
        if not math.isfinite(size):
            return False
        if options["max_grad_norm"] is not None and size > options["max_grad_norm"]:
            means *= options["max_grad_norm"] / size
        self._step_on_sketches(slots, sketches, means)
        return True

    def _step_on_sketches(self, slots: list[Slot], sketches: list[Sketch], means: Tensor) -> None:
        """AdamW, a chunk at a time, so that the de-sketched update never exists whole."""
        moments = []
        for slot in slots:
            state = self.state[slot.weight]
            state["step"] = state.get("step", 0) + 1
            moments.append([moment.view(-1) for moment in adam_moments(state, slot.weight, slot.group["amsgrad"])])
        squares = _floored_squares(sketches[1], means[1]) if len(sketches) > 1 else None
        with flattened([slot.weight for slot in slots]) as weights:
            for pieces, values in sketches[0].expand(means[0]):
                square = None if squares is None else next(squares)
                for index, span, place in pieces:
                    slot, its_moments = slots[index], [moment[span] for moment in moments[index]]
                    update, step = values[place].to(its_moments[0].dtype), self.state[slot.weight]["step"]
                    tensors = AdamTensors(weights[index][span], update, its_moments, step, self._piece_seed(slot, span))
                    if square is None:
                        adamw_update([tensors], **adam_options(slot.group))
                    else:
                        split_adamw_update(tensors, square[place], **adam_options(slot.group))

    def _piece_seed(self, slot: Slot, span: slice) -> int:
        return self._seed(slot, f"from {span.start}")

    # Our variant.

    def _update(self, slots: list[Slot]) -> None:
        for group, members in by_group(slots):
            adamw_update((self._adam_tensors(slot, group["amsgrad"]) for slot in members), **adam_options(group))

    def _exchange_weights(self, slots: list[Slot], has_bad_gradient: bool) -> bool:
        """Move to the ranks' mean within the sketched directions, which in turn run through a whole basis."""
        if not is_distributed():
            return not has_bad_gradient
        cycle, turn = divmod(self._progress["round"], turns_to_cover(self._shared["compression"]))
        sketch = self._sketch(slots, self._shared["compression"], cycle, turn=turn)
        with flattened([slot.weight for slot in slots]) as weights:
            own = sketch.compress(weights)
            gap = self._mean(own + (math.nan if has_bad_gradient else 0)) - own
            if not gap.isfinite().all():
                return False
            for pieces, values in sketch.expand(gap, project=True):
                for index, span, place in pieces:
                    add_scaled(weights[index][span], values[place], 1.0, self._piece_seed(slots[index], span))
        return True

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["hf_optim"]["rank"] = _rank()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        writer, step = self._progress.pop("rank"), self._progress["step"]
        if writer != _rank() and step and (self._progress["local_step"] or self._shared["exchange"] == "weights"):
            warnings.warn(
                f"Rank {_rank()} goes on from rank {writer}'s local progress, as its own at step {step} was not saved. "
                "That is sound, but does not repeat an unbroken run. To repeat it, save every rank's state, or use "
                "`exchange='updates'` and save at multiples of `local_steps`.",
                RuntimeWarning,
                stacklevel=2,
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_replicas"):  # a copy
            self._replicas = Replicas(self, replace_all_reduce=True)


def _rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def _has_running_statistics(model: nn.Module) -> bool:
    return any(getattr(module, "track_running_stats", False) for module in model.modules())


def _floored_squares(sketch: Sketch, mean: Tensor) -> Iterator[Tensor]:
    """Without the floor, the first steps divide by the root of one random number's square, and some explode."""
    for (_, values), variances in zip(sketch.expand(mean), sketch.variances(mean), strict=True):
        yield torch.maximum(values.square(), variances)
