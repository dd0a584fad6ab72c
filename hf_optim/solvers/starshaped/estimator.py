"""The scikit-learn estimator and the torch head."""

import math
import warnings
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from hf_optim.solvers.common import Array, as_array, as_tensor
from hf_optim.solvers.starshaped.fans import Fan, by_label, check_fan
from hf_optim.solvers.starshaped.fitting import (
    SCORE_FLOOR,
    ExactResult,
    LikelihoodResult,
    best_threshold,
    fit_exact,
    fit_likelihood,
)
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, POSITIVE, SWITCH, one_of, optional

_MIN_VARIANCE = 1e-6
_MUCH_NEARER = 0.75
_LN_2 = math.log(2)


class StarshapedClassifier(ClassifierMixin, BaseEstimator):
    """One class lies inside a starshaped polyhedron, and the other outside it.

    With z = (x − center_) @ whitening_, a point is inside where f_a = `fan_.coefficients(z) @ a_` is at most 1.

    The likelihood is P(outside | x) = 1 − exp(−λ f_a). `star_score` gives f_a, and `likelihood_proba` that model's
    probabilities. `predict_proba` gives 2^(−f_a) for the inside class, which agrees with `predict` but is not
    calibrated. During the fit of "zero_one", Ctrl-C takes effect only at `max_seconds`.

    Args:
        fan: A `Fan`; "kite"; "type_b"; or a number of evenly spaced rays in the plane. "auto" means 8 of those in the
            plane, and the kite elsewhere.
        inside: The label of the class that surrounds the centre. By default the smaller of the two, unless the
            other lies much nearer to its mean.
        center: "mean" of the inside class, "origin", or a point.
        whiten: Give the inside class unit covariance first, turning the axes as little as possible.
        loss: "likelihood", which is concave; or "zero_one", for the fewest errors on up to 1,000 points.
        rate: The likelihood's λ, to which the size of the fitted star is proportional.
            By default, the one with the fewest training errors.
        ridge: The likelihood's penalty ridge/2 · ‖λa‖². It draws the star outward, most where points are few.
        max_steps: Maximum number of steps of the fit. With None, only `max_seconds` limits it.
        max_seconds: Time limit of the fit. By default 60 for "zero_one", and no limit for the likelihood.
        progress: Show a bar in a long fit.

    Attributes:
        a_: One for each ray: the inverse of the star's reach along it.
        vertices_: The star's vertex on each ray, in the units of X.
        rate_: λ, or None for "zero_one".
        result_: The fit's own result. The likelihood's is for λ = 1, and holds the test of `uniqueness`.
        classes_: The two labels, in order.
        fan_: The `Fan` that was used.
        inside_: The label of the inside class.
        center_: The centre, in the units of X.
        whitening_: (d, d); the identity without `whiten`.
    """

    def __init__(
        self,
        fan: Fan | str | int = "auto",
        *,
        inside: Any = None,
        center: Any = "mean",
        whiten: bool = True,
        loss: str = "likelihood",
        rate: float | None = None,
        ridge: float = 0.0,
        max_steps: int | None = 1000,
        max_seconds: float | None = None,
        progress: bool = True,
    ) -> None:
        self.fan, self.inside, self.center, self.whiten = fan, inside, center, whiten
        self.loss, self.rate, self.ridge = loss, rate, ridge
        self.max_steps, self.max_seconds, self.progress = max_steps, max_seconds, progress

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the star to the points `X`, (m, d), and their labels `y`, of two classes. Returns the estimator."""
        self._check_options()
        X, y = validate_data(self, X, y, dtype=np.float64)
        self.classes_, self.inside_ = _two_classes(y, self.inside)
        self.fan_ = _resolved_fan(self.fan, X.shape[1])
        if self.inside is None and isinstance(self.center, str) and self.center == "mean":
            self.inside_ = self.classes_[int(_is_inverted(X, y == self.inside_, self.whiten))]
        own = X[y == self.inside_]
        self.center_ = _resolved_center(self.center, own)
        self.whitening_ = _whitening(own, X.std(0)) if self.whiten else np.eye(X.shape[1])
        problem = self.fan_, (X - self.center_) @ self.whitening_, y != self.inside_
        budget: dict[str, Any] = {"max_steps": self.max_steps, "progress": self.progress}
        if self.max_seconds is not None:  # otherwise each fit keeps its own default
            budget["max_seconds"] = self.max_seconds
        self.result_: ExactResult | LikelihoodResult
        if self.loss == "zero_one":
            self.result_, self.rate_ = fit_exact(*problem, **budget), None
        else:
            self.result_ = fit_likelihood(*problem, ridge=self.ridge, **budget)
            self.rate_ = self.rate or best_threshold(*(rows @ self.result_.x for rows in by_label(*problem)))
        self.a_ = self.result_.x / (self.rate_ or 1)
        self.vertices_ = self.center_ + self.fan_.rays / self.a_[:, None] @ np.linalg.inv(self.whitening_)
        if (reason := self.result_.stop_reason) != "converged":
            warnings.warn(f"The fit reached `{reason}` before its optimum. Raise it.", ConvergenceWarning, stacklevel=2)
        return self

    def star_score(self, X: Any) -> Array:
        """f_a of each row of `X`: 0 at the centre and 1 on the boundary, and linear on each line from the centre."""
        return self._coefficients(X) @ self.a_

    def decision_function(self, X: Any) -> Array:
        """f_a − 1 of each row of `X`, negated if the second class is inside: positive stands for `classes_[1]`."""
        return (self.star_score(X) - 1) * (1 if self.inside_ == self.classes_[0] else -1)

    def predict(self, X: Any) -> NDArray[Any]:
        """The label of each row of `X`."""
        is_outside = self.star_score(X) > 1
        return self.classes_[(is_outside == (self.inside_ == self.classes_[0])).astype(int)]

    def predict_proba(self, X: Any) -> Array:
        """For each row of `X` and each class. The inside has 2^(−f_a), ½ on the boundary. It is not calibrated."""
        return self._in_class_order(np.exp2(-self.star_score(X)))

    def likelihood_proba(self, X: Any) -> Array:
        """The model's own probabilities for each row of `X`, whatever the `rate`. The inside has exp(−λ·f_a)."""
        scores = self.star_score(X)
        if self.rate_ is None:
            raise ValueError("A star fitted with `loss='zero_one'` has no likelihood. Use `predict_proba`.")
        return self._in_class_order(np.exp(-self.rate_ * scores))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _coefficients(self, X: Any) -> Any:
        check_is_fitted(self, "a_")
        X = validate_data(self, X, dtype=np.float64, reset=False)
        return self.fan_.coefficients((X - self.center_) @ self.whitening_)

    def _in_class_order(self, inside: Array) -> Array:
        return np.where(self.classes_ == self.inside_, inside[:, None], 1 - inside[:, None])

    def _check_options(self) -> None:
        one_of("likelihood", "zero_one").check("loss", self.loss)
        optional(POSITIVE).check("rate", self.rate)
        NOT_NEGATIVE.check("ridge", self.ridge)
        SWITCH.check("whiten", self.whiten)
        if self.loss == "zero_one" and (self.rate or self.ridge):
            raise ValueError(
                "`rate` and `ridge` have no effect with `loss='zero_one'`. Remove them, or use `loss='likelihood'`."
            )


def _two_classes(y: NDArray[Any], inside: Any) -> tuple[NDArray[Any], Any]:
    check_classification_targets(y)
    classes = np.unique(y)
    if len(classes) > 2:
        raise ValueError("Only binary classification is supported. Use `OneVsRestClassifier`, with `inside=1`.")
    if len(classes) < 2:
        raise ValueError("`y` holds one class. A star needs examples from inside and from outside.")
    one_of(*classes.tolist(), None).check("inside", inside)
    return classes, classes[0 if inside is None else classes.tolist().index(inside)]


def _is_inverted(X: Array, is_inside: NDArray[np.bool_], whiten: bool) -> bool:
    """Whether the class taken as outside lies much nearer to the inside class's mean than that class itself."""
    points = X - X[is_inside].mean(0)
    distances = np.linalg.norm(points @ _whitening(X[is_inside], X.std(0)) if whiten else points, axis=1)
    return bool(np.median(distances[~is_inside]) < _MUCH_NEARER * np.median(distances[is_inside]))


def _resolved_fan(fan: Any, dimension: int) -> Fan:
    if isinstance(fan, str):
        one_of("auto", "kite", "type_b").check("fan", fan)
        if fan == "auto" and dimension == 2:
            return Fan.regular(8)
        return Fan.type_b(dimension) if fan == "type_b" else Fan.kite(dimension)
    if not isinstance(fan, Fan | int | np.integer):
        raise ValueError(f"`fan` must be a name, a number of rays or a Fan, such as `Fan(rays)`, got {fan!r:.80}.")
    fan = fan if isinstance(fan, Fan) else Fan.regular(int(fan))
    if fan.rays.shape[1] != dimension:
        raise ValueError(f"`fan` has {fan.rays.shape[1]} dimensions, but X has {dimension} features. Make them agree.")
    return fan


def _resolved_center(center: Any, inside: Array) -> Array:
    if not isinstance(center, str):
        return as_array("center", center, inside.shape[1:]).copy()
    one_of("mean", "origin").check("center", center)
    return inside.mean(0) if center == "mean" else np.zeros(inside.shape[1])


def _whitening(inside: Array, overall: Array) -> Array:
    """Scales each feature, then applies the symmetric inverse root of their correlations."""
    spread = np.maximum(inside.std(0), _MIN_VARIANCE**0.5 * overall)
    spread[spread <= 1e-14 * np.abs(inside).max(0)] = 1
    scaled = (inside - inside.mean(0)) / spread
    variances, axes = np.linalg.eigh(scaled.T @ scaled / len(inside))
    # A direction in which the class does not vary is left as it is.
    return axes / np.sqrt(np.where(variances > _MIN_VARIANCE, variances, 1)) @ axes.T / spread[:, None]


class StarshapedHead(nn.Module):
    """A layer that gives each point's score f_a, which is above 1 outside the star. Its loss is not convex.

    Start it with `from_estimator`, or try several seeds.

    Args:
        fan: A fan in d dimensions.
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
