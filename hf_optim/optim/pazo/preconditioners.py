"""PaZO's preconditioners. Each shapes the random direction u = z / √S, and learns S from the measured losses."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_optim.optim.pazo.noise import Direction, normal, spans
from hf_optim.optim.precision import derive_seed, working_dtype, zeros_for
from hf_optim.optim.state import Slot

Hessian = Tensor | Sequence[Tensor] | Mapping[str, Tensor]
Directions = dict[Tensor, Direction]

_BOUND = 10.0  # S stays between its inverse and this
_MODULATION = 0.5  # the share by which a tensor's noise variance is raised or lowered at random
_BURN_IN = 20  # directions to measure before S starts to move
_RESET_INTERVAL = 1000
_STATISTICS_RATE = 0.05  # of the curvature's running mean and variance


class Measurement(NamedTuple):
    """Along direction number `draw`: gᵀu and, if the unperturbed loss was measured, the curvature uᵀHu."""

    draw: int
    projected_grad: float
    curvature: float


class Preconditioner:
    """S = 1, which is MeZO. A view of an optimizer's state, made afresh for each step."""

    needs_unperturbed_loss = False
    learns_before_update = False
    default_rate: float | None = None

    def __init__(self, slots: list[Slot], state: Any, progress: dict[str, Any], seed: int, rate: float | None) -> None:
        self._slots, self._state, self._progress, self._base_seed = slots, state, progress, seed
        self._rate = (self.default_rate or 0.0) if rate is None else rate

    def _seed(self, slot: Slot, draw: int) -> int:
        return derive_seed(self._base_seed, "probe", draw, slot.position)

    def directions(self, draw: int) -> Directions:
        return {slot.weight: Direction(self._seed(slot, draw)) for slot in self._slots}

    def learn(self, measurement: Measurement) -> None:
        pass


class _Blocks(Preconditioner):
    """Perturbs one block of tensors at a time, with S its share of the trace of the Fisher matrix.

    The projected gradient then measures that block alone, so S is known after a few dozen steps. Every block has
    the same curvature along its direction, and the sharpest no longer limits the learning rate of all.
    """

    default_rate = 0.05

    @cached_property
    def _shares(self) -> dict[int, float]:
        """The S of this step's directions, by their number."""
        return {}

    @cached_property
    def _blocks(self) -> dict[str, list[Slot]]:
        """Tensors with the same role in different layers; without names, those of the same shape."""
        blocks: dict[str, list[Slot]] = {}
        for slot in self._slots:
            role = re.sub(r"(?<![^.])\d+(?=\.)", "*", slot.name) if "param_names" in slot.group else None
            blocks.setdefault(role or str(list(slot.weight.shape)), []).append(slot)
        return blocks

    def _turn(self, draw: int) -> tuple[str, list[Slot], float]:
        """The block that is perturbed, and its S."""
        blocks, known = self._blocks, self._progress.setdefault("blocks", {})
        name = list(blocks)[draw % len(blocks)]
        seen = [known[key] for key in blocks if key in known]
        typical = sum(trace for _, trace in seen) / max(len(seen), 1)
        if not typical > 0:
            return name, blocks[name], 1 / len(blocks)

        def estimate(key: str) -> float:
            # The mean over blocks counts as one more sample: one may be tiny by chance, and LoRA's A starts with none.
            count, trace = known.get(key, (0, 0.0))
            return (count * trace + typical) / (count + 1)

        return name, blocks[name], estimate(name) / sum(map(estimate, blocks))

    def directions(self, draw: int) -> Directions:
        _, slots, share = self._turn(draw)
        self._shares[draw] = share
        return {slot.weight: Direction(self._seed(slot, draw), share**-0.5) for slot in slots}

    def learn(self, measurement: Measurement) -> None:
        name, known = self._turn(measurement.draw)[0], self._progress["blocks"]
        count, trace = known.get(name, (0, 0.0))
        sample = measurement.projected_grad**2 * self._shares[measurement.draw]
        if self._rate > 0:
            count = min(count + 1, 1 / self._rate)
            known[name] = (count, trace + (sample - trace) / count)


class _CurvatureFeedback(Preconditioner):
    """Raises S where the noise was large when the curvature came out high, until S follows the Hessian's diagonal."""

    needs_unperturbed_loss = True
    default_rate = 0.01

    def learn(self, measurement: Measurement) -> None:
        count, progress = measurement.draw + 1, self._progress
        mean, variance = progress.get("curvature_mean", 0.0), progress.get("curvature_variance", 0.0)
        error, spread = measurement.curvature - mean, math.sqrt(variance) + 1e-30
        if count > _BURN_IN:
            self._adapt(measurement.draw, max(-3.0, min(3.0, error / spread)), max(mean, 0.0) / spread)
            self._normalise(reset=count % _RESET_INTERVAL == 0)
        weight = max(1 / count, _STATISTICS_RATE)
        progress["curvature_mean"] = mean + weight * error
        progress["curvature_variance"] = (1 - weight) * (variance + weight * error**2)

    @property
    def _size(self) -> int:
        return sum(slot.weight.numel() for slot in self._slots)

    def _adapt(self, draw: int, surprise: float, level: float) -> None:
        """`surprise` is the curvature's z-score, and `level` its mean in standard deviations."""
        raise NotImplementedError

    def _normalise(self, reset: bool) -> None:
        """To a mean of 1, so that MeZO's learning rate carries over. Without signal S wanders, hence the reset."""
        raise NotImplementedError


class _PerTensor(_CurvatureFeedback):
    """One S for each tensor. Each direction has more noise on a random half of them."""

    def _sign(self, slot: Slot, draw: int) -> int:
        return 2 * (derive_seed(self._seed(slot, draw), "sign") & 1) - 1

    def directions(self, draw: int) -> Directions:
        def scale(slot: Slot) -> float:
            curvature = self._state[slot.weight].setdefault("curvature", 1.0)
            return math.sqrt((1 + _MODULATION * self._sign(slot, draw)) / curvature)

        return {slot.weight: Direction(self._seed(slot, draw), scale(slot)) for slot in self._slots}

    def _adapt(self, draw: int, surprise: float, level: float) -> None:
        size = self._size
        for slot in self._slots:
            change = surprise * self._sign(slot, draw) - _MODULATION * level * slot.weight.numel() / size
            # Bounded, since `level` is huge where the curvature hardly varies.
            self._state[slot.weight]["curvature"] *= math.exp(max(self._rate * change, -50.0))

    def _normalise(self, reset: bool) -> None:
        mean = sum(self._state[slot.weight]["curvature"] * slot.weight.numel() for slot in self._slots) / self._size
        for state in (self._state[slot.weight] for slot in self._slots):
            state["curvature"] = 1.0 if reset else max(1 / _BOUND, min(_BOUND, state["curvature"] / mean))


class _ElementWise(Preconditioner):
    """One S for each weight, in float32."""

    def _curvature(self, slot: Slot) -> Tensor:
        state = self._state[slot.weight]
        if "curvature" not in state:
            state["curvature"] = zeros_for(slot.weight).fill_(1)
        return state["curvature"]

    def directions(self, draw: int) -> Directions:
        return {slot.weight: Direction(self._seed(slot, draw), 1.0, self._curvature(slot)) for slot in self._slots}

    def _with_squared_noise(self, draw: int) -> Any:
        """S and z², chunk by chunk."""
        for slot in self._slots:
            flat, seed = self._curvature(slot).view(-1), self._seed(slot, draw)
            for span in spans(len(flat), flat.device):
                yield flat[span], normal(seed, span.start, span.stop - span.start, flat.device).to(flat.dtype).square_()


class _PerElement(_ElementWise, _CurvatureFeedback):
    def _adapt(self, draw: int, surprise: float, level: float) -> None:
        for curvature, squares in self._with_squared_noise(draw):
            curvature.mul_(squares.sub_(1).mul_(self._rate * surprise / math.sqrt(2)).exp_())

    def _normalise(self, reset: bool) -> None:
        curvatures = [self._curvature(slot) for slot in self._slots]
        mean = float(sum(curvature.sum().to(curvatures[0].device) for curvature in curvatures)) / self._size
        for curvature in curvatures:
            if reset:
                curvature.fill_(1)
            else:
                curvature.div_(mean).clamp_(1 / _BOUND, _BOUND)


class _HiZOO(_ElementWise):
    """S ← (1 − a) S + a · ½ |c| · S z², and the step uses the new S."""

    needs_unperturbed_loss = True
    learns_before_update = True
    default_rate = 1e-8

    def learn(self, measurement: Measurement) -> None:
        for curvature, squares in self._with_squared_noise(measurement.draw):
            curvature.mul_(squares.mul_(self._rate * abs(measurement.curvature) / 2).add_(1 - self._rate))


class Given(Preconditioner):
    """u = H^(−order) z for a known Hessian. `operator` comes from `hessian_operator`."""

    operator: Tensor | dict[Tensor, Tensor]

    def directions(self, draw: int) -> Directions:
        plain = super().directions(draw)
        if isinstance(self.operator, dict):
            return {weight: direction._replace(variance=self.operator[weight]) for weight, direction in plain.items()}
        noise = torch.cat([normal(way.seed, 0, weight.numel(), self.operator.device) for weight, way in plain.items()])
        parts = (self.operator @ noise.to(self.operator.dtype)).split([weight.numel() for weight in plain])
        return {weight: plain[weight]._replace(values=part) for weight, part in zip(plain, parts, strict=True)}


def hessian_operator(hessian: Hessian, order: float, weights: Mapping[str, Tensor]) -> Tensor | dict[Tensor, Tensor]:
    """H^(−order) for a matrix, and each weight's S = H^(2 · order) for a diagonal. `weights` are in H's order."""
    sizes, first = [weight.numel() for weight in weights.values()], next(iter(weights.values()))
    if isinstance(hessian, Tensor) and hessian.shape == (sum(sizes),) * 2:
        values, vectors = torch.linalg.eigh(hessian.detach().double().cpu())
        if not (values.min() > 0 and torch.allclose(hessian, hessian.T, atol=1e-6 * values.max().item())):
            raise ValueError("`hessian` must be symmetric and positive definite. Add a multiple of the identity.")
        return ((vectors * values**-order) @ vectors.T).to(first.device, working_dtype(first))
    if isinstance(hessian, Tensor):
        hessian = hessian.flatten().split(sizes) if hessian.numel() == sum(sizes) else []
    parts = [hessian.get(name) for name in weights] if isinstance(hessian, Mapping) else list(hessian)
    diagonals = [part for part in parts if isinstance(part, Tensor)]
    if [part.numel() for part in diagonals] != sizes:
        raise ValueError(
            f"`hessian` must be a matrix of side {sum(sizes)}, or its diagonal: one vector, or a tensor for each of "
            f"the {len(sizes)} trained parameters, in a list or by name."
        )
    if not all((part > 0).all() and part.isfinite().all() for part in diagonals):
        raise ValueError("The diagonal of `hessian` must be positive and finite. Add a constant to it.")
    return {
        weight: part.detach().to(weight.device, working_dtype(weight)).pow(2 * order).contiguous()
        for weight, part in zip(weights.values(), diagonals, strict=True)
    }


PRECONDITIONERS: dict[str, type[Preconditioner]] = {
    "guided": _Blocks,  # where the steps of `guidance.py` do not suffice
    "block": _Blocks,
    "tensor": _PerTensor,
    "element": _PerElement,
    "hizoo": _HiZOO,
    "mezo": Preconditioner,
}
