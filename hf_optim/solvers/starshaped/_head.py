"""The torch head."""

import math
from typing import Any, Self

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from hf_optim._options import COUNT, POSITIVE, optional
from hf_optim.solvers._inputs import as_tensor
from hf_optim.solvers.starshaped._estimator import StarshapedClassifier
from hf_optim.solvers.starshaped._fans import Fan, check_fan
from hf_optim.solvers.starshaped._likelihood import SCORE_FLOOR

_LN_2 = math.log(2)


class StarshapedHead(nn.Module):
    """A layer that gives each point's score f_a, which is above 1 outside the star. Its loss is not convex.

    Args:
        fan: Of dimension d.
        in_features: If given, a learned linear `projection` takes that many features to d.
        rate: The λ of `loss`. The default, ln 2, puts the boundary at a probability of ½.

    Attributes:
        log_a: The parameter ln a, which starts at 0.
        center: A parameter in the space of the inputs, which starts at 0. `requires_grad_(False)` holds it.
        projection: A `Linear` without a bias, or the identity.
        rate: As given.
    """

    def __init__(self, fan: Fan, *, in_features: int | None = None, rate: float = _LN_2) -> None:
        super().__init__()
        check_fan(fan)
        optional(COUNT).check("in_features", in_features)
        POSITIVE.check("rate", rate)
        count, dimension = fan.rays.shape
        self._fan, self.rate = fan, rate
        self.log_a = nn.Parameter(torch.zeros(count))
        self.center = nn.Parameter(torch.zeros(in_features or dimension))
        self.projection = nn.Identity() if in_features is None else nn.Linear(in_features, dimension, bias=False)

    @classmethod
    def from_estimator(cls, estimator: StarshapedClassifier) -> Self:
        """A head with the `star_score` of a fitted `estimator`. Its projection starts as the whitening."""
        check_is_fitted(estimator, "a_")
        with torch.random.fork_rng(devices=[]):
            head = cls(estimator.fan_, in_features=estimator.n_features_in_)
        head.rate = estimator.rate_ or head.rate
        state = {"center": torch.tensor(estimator.center_), "projection.weight": torch.tensor(estimator.whitening_).T}
        head.load_state_dict({**state, "log_a": torch.tensor(estimator.a_).log()})
        return head

    def forward(self, features: Tensor) -> Tensor:
        """The scores (...) of `features` of the shape (..., in_features or d), in at least float32."""
        if features.shape[-1:] != self.center.shape:
            raise ValueError(f"The head takes {len(self.center)} features, but got the shape {tuple(features.shape)}.")
        points = features - self.center
        if isinstance(self.projection, nn.Linear):
            points = points.to(self.projection.weight.dtype)
        points = self.projection(points)
        # In half precision, points would fall into the wrong cone.
        with torch.autocast(points.device.type, enabled=False):
            flat = points.reshape(-1, points.shape[-1]).to(torch.promote_types(points.dtype, torch.float32))
            indices, weights = self._fan._locate(flat)
            return (weights * self.log_a.to(flat.dtype).exp()[indices]).sum(1).reshape(points.shape[:-1])

    def loss(self, scores: Tensor, labels: Any) -> Tensor:
        """The mean negative log-likelihood of `labels`, 0 for inside and 1 for outside, given the head's `scores`."""
        labels = as_tensor("labels", labels).to(scores.device)
        if labels.shape != scores.shape or ((labels != 0) & (labels != 1)).any():
            raise ValueError(f"`labels` must hold 0s and 1s, in the shape of the scores, {tuple(scores.shape)}.")
        exponent = self.rate * scores
        return torch.where(labels == 1, -torch.log(-torch.expm1(-exponent - SCORE_FLOOR)), exponent).mean()

    def extra_repr(self) -> str:
        """The fan and the rate, for printing the module."""
        return f"{self._fan}, rate={self.rate:.3g}"
