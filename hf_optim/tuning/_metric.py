"""Which metric a study follows, and how it becomes a score."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from hf_optim._options import NUMBER, SWITCH, WHOLE, Rule, optional
from hf_optim.tuning._scores import ScoreScale

_FALLING = ("loss", "nll", "perplexity", "ppl", "error", "wer", "cer", "mse", "mae", "rmse", "brier", "ece", "runtime")
# Options that change what the loss is, and not only how low it gets.
_LOSS_OPTIONS = (
    *("beta", "alpha", "loss_type", "loss_weights", "fusion", "clip_probabilities", "label_smoothing", "ld_alpha"),
    *("label_smoothing_factor", "desirable_weight", "undesirable_weight", "f_divergence_type"),
)
_SHARES = re.compile(r"accura|precision|recall|f1|auc|exact_match|_map$")
_BOUNDS = Rule(
    lambda pair: (
        isinstance(pair, tuple | list) and len(pair) == 2 and all(map(NUMBER.holds, pair)) and pair[0] < pair[1]
    ),
    "two numbers, the lower one first",
)


def metric_settings(
    metric: str | None, greater_is_better: bool | None, bounds: tuple[float, float] | None, seed: int
) -> dict[str, Any]:
    """Checked, and as a study stores them."""
    metric = "eval_loss" if metric is None else metric
    if not isinstance(metric, str):
        raise ValueError(f"`metric` must be a name such as 'eval_loss', got {metric!r}.")
    optional(SWITCH).check("greater_is_better", greater_is_better)
    WHOLE.check("seed", seed)
    optional(_BOUNDS).check("bounds", bounds)
    if greater_is_better is None:
        greater_is_better = metric.lower().replace("/", "_").rsplit("_", 1)[-1] not in _FALLING
    metric = metric if metric.startswith("eval_") else f"eval_{metric}"
    return {"metric": metric, "greater_is_better": greater_is_better, "bounds": bounds, "seed": seed}


def losses_differ(trainers: Iterable[Mapping[str, Any]], tuned: Iterable[str]) -> bool:
    """Whether trials would each have a loss of their own, judged by the trainers' identities and the tuned names."""
    trainers = list(trainers)
    kinds = {repr([trainer["class"], *map(trainer["args"].get, _LOSS_OPTIONS)]) for trainer in trainers}
    options = {"source_models", *(name for trainer in trainers for name in _LOSS_OPTIONS if name in trainer["args"])}
    return len(kinds) > 1 or any(name.partition(".")[0] in options for name in tuned)


def unlike_losses() -> ValueError:
    return ValueError(
        "The trials have different losses, so the lowest `eval_loss` need not be the best model. Set `metric`, for "
        "example to `eval_preference_accuracy`, or to `eval_loss` if you know that they compare."
    )


def scale_for(baseline: float | None, settings: dict[str, Any]) -> ScoreScale:
    """From the user's bounds, else from 0 and 1 for an accuracy, or from 0 and the untrained value for a loss."""
    is_rising, bounds = settings["greater_is_better"], settings["bounds"]
    if bounds is not None:
        return ScoreScale(bounds, bounds, greater_is_better=is_rising)
    # A margin is 0 before training too, and has no upper bound.
    if (
        baseline is not None
        and is_rising
        and (0 < baseline <= 1 or (baseline == 0 and _SHARES.search(settings["metric"])))
    ):
        return ScoreScale((0, 1), (0, 1))
    if baseline is not None and not is_rising and baseline > 0:
        return ScoreScale((0, baseline), (0, math.inf), greater_is_better=False)
    raise ValueError(
        f"`{settings['metric']}` is {'not finite' if baseline is None else f'{baseline:g}'} before training, which "
        "does not tell its range. Give that as `bounds`, such as [0, 1] for an accuracy."
    )


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
