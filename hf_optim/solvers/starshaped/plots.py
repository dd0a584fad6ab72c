"""Pictures of a fitted estimator: its star, its loss landscape, and the optimum's path as the rate varies."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.utils.validation import check_is_fitted

from hf_optim.solvers.common import as_array, axes
from hf_optim.solvers.starshaped.estimator import StarshapedClassifier
from hf_optim.solvers.starshaped.fitting import count_errors, log_likelihood
from hf_optim.utils.options import one_of

_GRID = 160


def plot_star(estimator: StarshapedClassifier, X: Any, y: Any, *, ax: Any = None) -> Any:
    """Draw the star and its rays over the points. Errors are ringed.

    Args:
        estimator: A fitted one, of two features.
        X: The points.
        y: Their labels.
        ax: Matplotlib's axes. By default, those of a new figure.

    Returns:
        The axes.
    """
    is_outside = _is_outside(estimator, X, y)
    if estimator.n_features_in_ != 2:
        raise ValueError(f"A star can be drawn for 2 features, not {estimator.n_features_in_}. Use `plot_landscape`.")
    points, ax = as_array("X", X), axes(ax)
    for label in estimator.classes_:
        side = int(label != estimator.inside_)
        name = f"{('inside', 'outside')[side]}: {label}".replace("$", r"\$")
        ax.scatter(*points[is_outside == side].T, s=9, color=f"C{side}", marker="ox"[side], linewidths=0.8, label=name)
    wrong = points[(estimator.star_score(X) > 1) != is_outside]
    ax.scatter(*wrong.T, s=40, facecolors="none", edgecolors="C3", linewidths=0.6, label=f"{len(wrong)} wrong")
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())  # an open ray's vertex is far away
    reach = estimator.vertices_ - estimator.center_
    farthest = 1e3 * np.abs(points - estimator.center_).max()
    reach = reach * np.minimum(1, farthest / np.linalg.norm(reach, axis=1, keepdims=True))
    corners = estimator.center_ + reach[np.argsort(np.arctan2(reach[:, 1], reach[:, 0]))]
    ax.fill(*corners.T, facecolor=("C0", 0.15), edgecolor="black")
    for corner in corners:
        ax.plot(*np.c_[estimator.center_, corner], color="grey", linewidth=0.5)
    ax.legend(fontsize="small")
    return ax


def plot_landscape(
    estimator: StarshapedClassifier,
    X: Any,
    y: Any,
    *,
    rays: tuple[int, int] = (0, 1),
    loss: str = "zero_one",
    ax: Any = None,
) -> Any:
    """Draw the loss as the a of two rays vary and the rest are held.

    Args:
        estimator: A fitted one.
        X: The points.
        y: Their labels.
        rays: The indices of the two.
        loss: "zero_one" for the number of errors, or "likelihood" for the log-likelihood.
        ax: Matplotlib's axes. By default, those of a new figure.

    Returns:
        The axes.
    """
    one_of("zero_one", "likelihood").check("loss", loss)
    parts, chosen = _split(estimator, X, y), _checked_rays(estimator, rays)
    ax, fitted = axes(ax), estimator.a_[chosen]
    # An open ray's a is next to 0 and a collapsed ray's is huge. Either would leave its axis empty.
    typical = 1 / max(np.median(np.r_[parts[0].data, parts[1].data]), 1e-300)
    is_collapsed = fitted > 1e3 * typical
    spans = 3 * np.where(is_collapsed, 3 * typical, np.maximum(fitted, 0.1 * typical))
    first, second = (np.linspace(0.5, _GRID - 0.5, _GRID) * span / _GRID for span in spans)
    held = estimator.a_ * ~np.isin(np.arange(len(estimator.a_)), chosen)
    bases, columns = [rows @ held for rows in parts], [rows[:, chosen].toarray() for rows in parts]

    def line(height: float) -> Any:
        pairs = np.stack([first, np.full(_GRID, height)])
        inside, outside = (base[:, None] + own @ pairs for base, own in zip(bases, columns, strict=True))
        if loss == "zero_one":
            return (inside > 1).sum(0) + (outside <= 1).sum(0)
        return log_likelihood((estimator.rate_ or 1) * inside, (estimator.rate_ or 1) * outside)

    values = np.array([line(height) for height in second])
    if loss == "zero_one":
        image = ax.pcolormesh(first, second, values, cmap="viridis_r")
    else:
        image = ax.contourf(
            first, second, values, np.linspace(np.quantile(values, 0.1), values.max() + 1e-9, 13), extend="min"
        )
    label = "errors" if loss == "zero_one" else f"log-likelihood at λ = {estimator.rate_ or 1:.2g}"
    ax.figure.colorbar(image, ax=ax, label=label, format="%.5g")
    # An arrow at the edge points to a fit that lies beyond it.
    marker = ">" if is_collapsed[0] else "^" if is_collapsed[1] else "*"
    ax.plot(*np.minimum(fitted, spans), marker, color="C3", markersize=11, clip_on=False, scalex=False, scaley=False)
    ax.set(xlabel=f"a of ray {chosen[0]}", ylabel=f"a of ray {chosen[1]}")
    return ax


def plot_rate_path(
    estimator: StarshapedClassifier,
    X: Any,
    y: Any,
    *,
    rates: Any = None,
    rays: tuple[int, int] | None = None,
    ax: Any = None,
) -> Any:
    """Draw the errors of the likelihood's optimum a(λ) = a(1)/λ against λ.

    Args:
        estimator: A fitted one, with `loss="likelihood"`.
        X: The points.
        y: Their labels.
        rates: The values of λ. By default, from a quarter of the fitted one to four times it.
        rays: Draw the path itself, in the plane of these two rays' a. That may be the axes of `plot_landscape`.
        ax: Matplotlib's axes. By default, those of a new figure.

    Returns:
        The axes.
    """
    parts = _split(estimator, X, y)
    if estimator.rate_ is None:
        raise ValueError("A star fitted with `loss='zero_one'` has no rate. Fit it with `loss='likelihood'`.")
    default = estimator.rate_ * np.geomspace(0.25, 4, 200 if rays is None else 5)
    rates = np.sort(as_array("rates", default if rates is None else rates, ("rates",)))
    if rates[0] <= 0:
        raise ValueError(f"`rates` must be positive, got {rates[0]}.")
    if rays is not None:
        path, ax = estimator.result_.x[_checked_rays(estimator, rays)] / rates[:, None], axes(ax)
        ax.plot(*path.T, ".-", color="C3", scalex=not ax.has_data(), scaley=not ax.has_data())
        for rate, place in zip(rates, path, strict=True):
            box = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
            ax.annotate(f"λ = {rate:.2g}", place, (6, -9), textcoords="offset points", fontsize="small", bbox=box)
        ax.set(xlabel=f"a of ray {rays[0]}", ylabel=f"a of ray {rays[1]}")
        return ax
    ax = axes(ax)
    left_out, let_in = count_errors(parts[0] @ estimator.result_.x, parts[1] @ estimator.result_.x, rates)
    for name, errors in {"inside, left out": left_out, "outside, let in": let_in, "all": left_out + let_in}.items():
        ax.plot(rates, errors, label=name, **({"color": "black"} if name == "all" else {}))
    ax.axvline(estimator.rate_, color="grey", linestyle=":")
    ax.set(xlabel="rate λ", ylabel="errors")
    ax.legend(fontsize="small")
    return ax


def _is_outside(estimator: StarshapedClassifier, X: Any, y: Any) -> NDArray[np.bool_]:
    check_is_fitted(estimator, "a_")
    if np.shape(y) != (len(X),) or not np.isin(y, estimator.classes_).all():
        raise ValueError(f"`y` must hold one of the labels {estimator.classes_.tolist()} for each row of X.")
    return np.asarray(y) != estimator.inside_


def _split(estimator: StarshapedClassifier, X: Any, y: Any) -> tuple[csr_array, csr_array]:
    is_outside, rows = _is_outside(estimator, X, y), estimator._coefficients(X)
    return rows[~is_outside], rows[is_outside]


def _checked_rays(estimator: StarshapedClassifier, rays: Any) -> list[int]:
    if np.shape(rays) != (2,) or len(set(rays) & set(range(len(estimator.a_)))) != 2:
        raise ValueError(f"`rays` must be two different indices from 0 to {len(estimator.a_) - 1}, got {rays!r}.")
    return [int(ray) for ray in rays]
