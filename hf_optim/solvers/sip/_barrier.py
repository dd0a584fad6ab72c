"""The dynamic barrier. Throughout, a is the objective's gradient, b the constraint's, and the step is −γ(a + λb)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

KINDS = ("proportional", "two_sided", "decaying", "theory")
# A shorter b points nowhere, and λ would overflow.
FLAT = 1e-12
_DECAY = 1.001


def inner(left: Sequence[Tensor], right: Sequence[Tensor]) -> float:
    """Over all the tensors together, in float32 or better."""
    parts = []
    for u, v in zip(left, right, strict=True):
        dtype = torch.promote_types(u.dtype, torch.float32)
        parts.append((u.to(dtype) * v.to(dtype)).sum().to(left[0].device))
    return sum(torch.stack(parts).tolist())


def multiplier(slope: float, norm: float, speed: float) -> float:
    """The least λ ≥ 0 for which d = −a − λb has ⟨b, d⟩ ≤ −speed · ‖b‖, given `slope` = ⟨a, b⟩ and `norm` = ‖b‖."""
    return max(0.0, speed * norm - slope) / norm**2 if norm > FLAT else 0.0


def proportional_travel(violation: float, norm: float, share: float, most: float) -> float:
    """How far down b a step must go to remove `share` of the violation, to first order.

    Inside the limit it is negative: the step may use up that share of the room.
    """
    return min(most, share * violation / max(norm, FLAT))


@dataclass(frozen=True)
class Barrier:
    kind: str
    speed: float
    share: float
    step_size: float
    horizon: int | None

    def multiplier(self, step: int, violation: float, slope: float, norm: float) -> float:
        if violation <= 0 and self.kind != "two_sided":
            return 0.0
        return multiplier(slope, norm, self._speed_at(step, violation, norm))

    def _speed_at(self, step: int, violation: float, norm: float) -> float:
        if self.kind in ("proportional", "two_sided"):
            return proportional_travel(violation, norm, self.share, self.speed * self.step_size) / self.step_size
        scale = self.horizon ** (1 / 3) if self.kind == "theory" and self.horizon else 1.0
        return self.speed * scale / (step + 2) ** _DECAY
