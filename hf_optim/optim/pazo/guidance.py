"""Guided steps: a low-rank, preconditioned step for each linear layer that `taps.py` reads.

With inputs x and output gradients g, a linear layer's gradient is Σ g xᵀ. Only Vᵀ Σ g xᵀ is kept, where the few columns
of V follow the main directions of g. The Hessian is taken to be the inputs' second moment, as in K-FAC, and that to be
a diagonal plus the outer product of their mean. Layers of one shape are stacked, so the operations do not grow with
their number.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_optim.optim.pazo.noise import normal
from hf_optim.optim.pazo.taps import Layout, Taps, is_transposed, shape_of
from hf_optim.optim.precision import add_scaled, derive_seed, without_autocast, working_dtype
from hf_optim.optim.state import Slot
from hf_optim.utils.shards import is_distributed, own_rows

# Guided steps lower their batch's loss by about this many times the relative rate, the head's and the body's together.
RATE_RATIO = 30.0
_RANK = 16
_TRACKING = 2.0  # how far V turns towards a step's gradients
_MOMENT_STEPS = 50  # over which the inputs' moments are averaged
_DECREASE_STEPS = 500  # the same for the usual decrease. It forgets slowly, or steps would grow as the loss flattens
_WARMUP_STEPS = 10
_DAMPING = 0.1  # of the mean variance, added to each
# The inputs' mean weighs as much as this share of their dimensions. As just one of them, a bias would take too long.
_MEAN_SHARE = 0.2
_LARGEST_STEP = 4.0  # in usual decreases of the loss
# Float32 elements of a temporary.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 20, 1 << 25


def preconditioned(gradient: Tensor, mean: Tensor, square: Tensor) -> Tensor:
    """gradient · (D + m mᵀ / k)⁻¹, for the inputs' mean m and damped variances D, where k is the mean's weight.

    `gradient` is (layers, rank, inputs), and the inputs' `mean` and mean `square` are (layers, 1, inputs).
    """
    variance = (square - mean.square()).clamp(min=0)
    # The second term is for inputs that never vary, and the third for those that are all zero.
    diagonal = variance + _DAMPING * variance.mean(-1, True) + 1e-5 * square.mean(-1, True) + 1e-30
    scaled_mean = mean / diagonal
    along_mean = (gradient * scaled_mean).sum(-1, True)
    weight = _MEAN_SHARE * mean.shape[-1] + (mean * scaled_mean).sum(-1, True)
    return gradient / diagonal - along_mean / weight * scaled_mean  # Sherman and Morrison's formula


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """Zero for a layer that no gradient has reached."""
    return torch.where(bottom > 0, top / bottom, 0.0)


class _Stack:
    """Linear layers of one shape: their running `state`, and the sums over this step's tokens."""

    def __init__(self, linear: nn.Module, slots: list[Slot], is_head: bool, state: dict[str, Tensor], seed: int):
        self.slots, self.is_head, self._state, self._is_transposed = slots, is_head, state, is_transposed(linear)
        weight, count, (outputs, inputs) = slots[0].part, len(slots), shape_of(linear)
        self._chunk = _CPU_CHUNK if weight.is_cpu else _ACCELERATOR_CHUNK
        like: dict[str, Any] = {"device": weight.device, "dtype": working_dtype(weight)}
        if not state:
            state["moments"] = torch.zeros(count, 2 * inputs + 1, **like)
            state["decrease"] = torch.zeros(count, 1, 1, **like)
            state["steps"] = torch.zeros(count, 1, 1, **like)
            if not is_head:  # which is small, and gets its whole gradient
                noise = normal(seed, 0, outputs * _RANK, weight.device).view(outputs, _RANK).to(**like)
                state["basis"] = torch.linalg.qr(noise).Q.repeat(count, 1, 1)
        state.update({name: value.to(**like) for name, value in state.items()})  # a loaded state may be on the CPU
        rank = outputs if is_head else state["basis"].shape[-1]
        sizes = [rank * inputs, 0 if is_head else outputs * rank, 2 * inputs + 1]
        self.sums = torch.zeros(count, sum(sizes), **like)  # one tensor, for one exchange between the ranks
        gradient, self._turn, self._moments = self.sums.split(sizes, 1)
        self._gradient = gradient.view(count, rank, inputs)

    @torch.no_grad()
    def record(self, index: int, inputs: Tensor, gradients: Tensor) -> None:
        inputs, gradients = inputs.reshape(-1, inputs.shape[-1]), gradients.reshape(-1, gradients.shape[-1])
        tokens = max(1, self._chunk // inputs.shape[1])
        with without_autocast(inputs):
            for x, g in zip(inputs.split(tokens), gradients.split(tokens), strict=True):
                x, g = x.to(self.sums), g.to(self.sums)
                projected = g if self.is_head else g @ self._state["basis"][index]
                self._gradient[index].addmm_(projected.T, x)
                if not self.is_head:
                    self._turn[index].view(g.shape[1], -1).addmm_(g.T, projected)
                # Tokens count by their gradient, so padding and prompts do not count at all.
                weights = g.square().sum(1)
                self._moments[index] += torch.cat([weights @ x, weights @ x.square(), weights.sum(0, True)])

    def update(self, share: float, seeds: list[int]) -> None:
        """Each layer steps so far that its batch's loss usually falls by `share` times its rate, to first order."""
        state = self._state
        # A step that brings a layer no gradient, as a flat metric does, leaves its averages alone.
        is_reached = (self._moments[:, -1] > 0).view(-1, 1, 1)
        state["steps"] += is_reached
        blend, slow_blend = (is_reached / state["steps"].clamp(1, steps) for steps in (_MOMENT_STEPS, _DECREASE_STEPS))
        moments = state["moments"].lerp_(self._moments, blend[:, 0])[:, None]
        direction = preconditioned(self._gradient, *_ratio(moments[..., :-1], moments[..., -1:]).chunk(2, -1))
        decrease = (self._gradient * direction).sum((1, 2), True)
        usual = state["decrease"].lerp_(decrease, slow_blend).maximum(decrease / _LARGEST_STEP)
        rates = torch.tensor([share * float(slot.group["lr"]) for slot in self.slots], dtype=usual.dtype, device="cpu")
        rates = rates.to(usual.device, non_blocking=True).view(-1, 1, 1) * (state["steps"] / _WARMUP_STEPS).clamp(max=1)
        direction *= _ratio(rates, usual)
        self._descend(direction, seeds)
        if not self.is_head:  # Oja's rule
            turn = self._turn.view(state["basis"].shape)
            turn = _ratio(turn, turn.abs().amax((1, 2), True))  # or its squares might underflow
            state["basis"] = torch.linalg.qr(state["basis"] + _TRACKING * _ratio(turn, _norms(turn))).Q

    def _descend(self, direction: Tensor, seeds: list[int]) -> None:
        """weight ← weight − V · direction, on this rank's rows, a slice of all the layers at a time."""
        left, right = (direction, None) if self.is_head else (self._state["basis"], direction)
        if self._is_transposed:
            left, right = direction.mT, None if self.is_head else left.mT
        left, weights = left[:, own_rows(self.slots[0].weight)], [slot.part.detach() for slot in self.slots]
        height = max(1, self._chunk // (len(weights) * weights[0].shape[1]))
        for first in range(0, len(weights[0]), height):
            rows = slice(first, first + height)
            change = (left[:, rows] if right is None else left[:, rows] @ right).contiguous()
            its_seeds = [derive_seed(seed, first) for seed in seeds]
            add_scaled([weight[rows] for weight in weights], change.unbind(), -1.0, its_seeds)


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(matrices, keepdim=True)


class Guide:
    """One step's guidance. `states` holds the running averages, which are the same on all ranks."""

    def __init__(self, layout: Layout, slots: dict[Tensor, Slot], states: dict[str, Any], seed: int) -> None:
        alike: dict[Any, list[Any]] = defaultdict(list)
        linears: list[Any] = [*layout.head, *(writer for writers in layout.writers.values() for writer in writers)]
        for linear in linears:
            weight = linear.weight
            alike[linear in layout.head, type(linear), weight.shape, weight.dtype, weight.device].append(linear)
        self._layout, self._stacks = layout, []
        self.passes = 2 if layout.writers else 1
        self.weights = {linear.weight for linear in linears}
        self.suffices = layout.suffices(slots)
        self._places: dict[nn.Module, tuple[_Stack, int]] = {}
        for (is_head, *_), members in alike.items():
            its_slots = [slots[linear.weight] for linear in members]
            state = states.setdefault(" ".join(str(slot.position) for slot in its_slots), {})
            self._stacks.append(stack := _Stack(members[0], its_slots, is_head, state, derive_seed(seed, "basis")))
            self._places |= {linear: (stack, index) for index, linear in enumerate(members)}

    def taps(self) -> Taps:
        """For one micro-batch."""
        return Taps(self._layout, self._record)

    def _record(self, linear: nn.Module, inputs: Tensor, gradients: Tensor) -> None:
        stack, index = self._places[linear]
        stack.record(index, inputs, gradients)

    def average_over_ranks(self) -> None:
        if is_distributed():
            for stack in self._stacks:
                dist.all_reduce(stack.sums.div_(dist.get_world_size()))

    def largest_sum(self) -> float:
        """Zero if no gradient has come, and not finite if one has overflowed."""
        return sum(float(stack.sums.abs().amax()) for stack in self._stacks)

    def update(self, seed_of: Callable[[Slot], int]) -> None:
        """The head and the body share the rate equally, and so do the layers of each."""
        counts = {True: len(self._layout.head), False: len(self._places) - len(self._layout.head)}
        parts = sum(count > 0 for count in counts.values())
        for stack in self._stacks:
            with without_autocast(stack.sums):
                stack.update(RATE_RATIO / parts / counts[stack.is_head], [seed_of(slot) for slot in stack.slots])
