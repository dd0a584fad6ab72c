"""What a search has found, and how its metric becomes a score."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_optim.tuning.curves import Curves
from hf_optim.tuning.space import Params, Point, Space
from hf_optim.tuning.storage import read_study
from hf_optim.utils.options import NUMBER, SWITCH, WHOLE, Rule, optional

_LOWER_IS_BETTER = (
    "loss",
    "nll",
    "perplexity",
    "ppl",
    "error",
    "wer",
    "cer",
    "mse",
    "mae",
    "rmse",
    "brier",
    "ece",
    "runtime",
)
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


@dataclass(frozen=True)
class ScoreScale:
    """A sigmoid that is nearly straight between the soft bounds, stretched to reach 0 and 1 at the hard ones.

        g(v) = sigmoid(2·(v − soft₀)/(soft₁ − soft₀) − 1),  y = (g(v) − g(hard₀))/(g(hard₁) − g(hard₀))

    The score is y, or 1 − y for a loss. A value that is not finite scores 0.

    Args:
        soft: The range in which the metric is expected. For a loss, 0 and the loss before training.
        hard: The range that it cannot leave.
        greater_is_better: False for a loss.
    """

    soft: tuple[float, float]
    hard: tuple[float, float] = (-math.inf, math.inf)
    _: KW_ONLY
    greater_is_better: bool = True

    def __post_init__(self) -> None:
        for name in ("soft", "hard"):
            bounds = getattr(self, name)
            is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
            if not (is_pair and all(isinstance(bound, Real) for bound in bounds) and bounds[0] < bounds[1]):
                raise ValueError(f"The `{name}` bounds must be two numbers, the lower one first; got {bounds!r}.")
            object.__setattr__(self, name, (float(bounds[0]), float(bounds[1])))
        if not all(map(math.isfinite, self.soft)) or self.soft[0] < self.hard[0] or self.soft[1] > self.hard[1]:
            raise ValueError(f"The soft bounds {self.soft} must be finite and lie within the hard ones, {self.hard}.")

    def __call__(self, values: ArrayLike) -> NDArray[np.float64]:
        """The score of each of the metric's `values`."""
        values = np.asarray(values, dtype=np.float64)
        low, high = self._squashed(np.array(self.hard))
        rising = np.clip((self._squashed(values) - low) / (high - low), 0.0, 1.0)
        return np.where(np.isfinite(values), rising if self.greater_is_better else 1 - rising, 0.0)

    def _squashed(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        # tanh is the sigmoid up to a stretch that cancels, and it cannot overflow.
        return np.tanh((values - self.soft[0]) / (self.soft[1] - self.soft[0]) - 0.5)


# Which metric a study follows, and how it becomes a score.


def metric_settings(
    metric: str | None, greater_is_better: bool | None, bounds: tuple[float, float] | None, seed: int
) -> dict[str, Any]:
    """Check the metric's options, and return them as a study stores them."""
    metric = "eval_loss" if metric is None else metric
    if not isinstance(metric, str):
        raise ValueError(f"`metric` must be a name such as 'eval_loss', got {metric!r}.")
    optional(SWITCH).check("greater_is_better", greater_is_better)
    WHOLE.check("seed", seed)
    optional(_BOUNDS).check("bounds", bounds)
    if greater_is_better is None:
        greater_is_better = metric.lower().replace("/", "_").rsplit("_", 1)[-1] not in _LOWER_IS_BETTER
    metric = metric if metric.startswith("eval_") else f"eval_{metric}"
    return {"metric": metric, "greater_is_better": greater_is_better, "bounds": bounds, "seed": seed}


def losses_differ(trainers: Iterable[Mapping[str, Any]], tuned: Iterable[str]) -> bool:
    """Whether trials would each have a loss of their own, judged by the trainers' identities and the tuned names."""
    trainers = list(trainers)
    if any(trainer["class"] == "MATAgentTrainer" for trainer in trainers):  # each trial may end on another loss
        return True
    kinds = {repr([trainer["class"], *map(trainer["args"].get, _LOSS_OPTIONS)]) for trainer in trainers}
    options = {"source_models", *(name for trainer in trainers for name in _LOSS_OPTIONS if name in trainer["args"])}
    return len(kinds) > 1 or any(name.partition(".")[0] in options for name in tuned)


def unlike_losses() -> ValueError:
    return ValueError(
        "The trials have different losses, so the lowest `eval_loss` need not be the best model. Set `metric`, for "
        "example to `eval_preference_accuracy` (`eval_map` for MAT-Agent), or to `eval_loss` if you know that they "
        "compare."
    )


def _scale_for(baseline: float | None, settings: dict[str, Any]) -> ScoreScale:
    """From the user's bounds, else from 0 and 1 for an accuracy, or from 0 and the untrained value for a loss."""
    greater_is_better, bounds = settings["greater_is_better"], settings["bounds"]
    if bounds is not None:
        return ScoreScale(bounds, bounds, greater_is_better=greater_is_better)
    # A margin is 0 before training too, and has no upper bound.
    if baseline is not None and greater_is_better:
        if 0 < baseline <= 1 or (baseline == 0 and _SHARES.search(settings["metric"])):
            return ScoreScale((0, 1), (0, 1))
    elif baseline is not None and baseline > 0:
        return ScoreScale((0, baseline), (0, math.inf), greater_is_better=False)
    raise ValueError(
        f"`{settings['metric']}` is {'not finite' if baseline is None else f'{baseline:g}'} before training, which "
        "does not tell its range. Give that as `bounds`, such as [0, 1] for an accuracy."
    )


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


# The study.


@dataclass(frozen=True)
class Observation:
    """One evaluation of one trial.

    Attributes:
        trial: The trial's number. In freeze-thaw search, its place in the pool.
        arm: Its arm's name in MaxUCB; else None.
        params: Its configuration.
        point: The same with each choice as its index.
        segment: How many segments of its run it had trained; always 1 in MaxUCB.
        value: The metric; None if the trial failed.
        score: The metric as the searcher saw it; None if the trial failed.
        cost: In the study's unit: segments, seconds or trials.
        seconds: The wall-clock time.
        error: Why it failed.
    """

    trial: int
    arm: str | None
    params: Params
    point: Point
    segment: int
    value: float | None
    score: float | None
    cost: float
    seconds: float
    error: str | None = None


@dataclass
class Study:
    """What a search has found. `Study.load(output_dir)` reads one that has ended, or is under way.

    Attributes:
        settings: What must stay the same for the study to resume.
        baseline: The metric before training.
        pool: Freeze-thaw's configurations, as points.
        observations: In the order in which they were made.
        stop_reason: None while it is under way.
    """

    settings: dict[str, Any]
    baseline: float | None = None
    pool: list[Point] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    stop_reason: str | None = None

    @property
    def best(self) -> Observation | None:
        """The first observation with the best metric; None if every trial failed, or all scored the same."""
        return None if self._is_tie else self._leader

    @property
    def _is_tie(self) -> bool:
        """Trials compare at the same segment: one that only trained for longer has shown nothing."""
        by_segment = defaultdict(list)
        for seen in self.observations:
            if seen.value is not None:
                by_segment[seen.segment].append(seen.value)
        compared = [values for values in by_segment.values() if len(values) > 1]
        return bool(compared) and all(math.isclose(min(values), max(values)) for values in compared)

    @property
    def _leader(self) -> Observation | None:
        """The first observation with the best metric, also in a tie."""
        sign = 1 if self.settings["greater_is_better"] else -1
        succeeded = [(sign * seen.value, seen) for seen in self.observations if seen.value is not None]
        return max(succeeded, key=lambda pair: pair[0])[1] if succeeded else None

    @property
    def spent(self) -> float:
        """The sum of the costs."""
        return sum(seen.cost for seen in self.observations)

    @property
    def curves(self) -> Curves:
        """A freeze-thaw study as a past study, for a curve sampler to learn from."""
        if not self.pool:
            raise ValueError(
                "Only a freeze-thaw study has learning curves; this one is MaxUCB's. Read its `observations`."
            )
        return self._curves_in(Space(self.settings["space"]))

    def _curves_in(self, space: Space) -> Curves:
        scores = np.full((len(self.pool), self.settings["segments"]), np.nan)
        for seen in self.observations:
            scores[seen.trial, seen.segment - 1] = seen.score or 0.0
        return Curves(space.encode(self.pool), scores, self._initial_score)

    @property
    def _has_former_defaults(self) -> bool:
        """A study that began as a `study.json` of version 1 goes on with the searchers' defaults of that time."""
        return self.settings.get("migrated", False)

    @property
    def _superlative(self) -> str:
        return "highest" if self.settings["greater_is_better"] else "lowest"

    @property
    def _scale(self) -> ScoreScale:
        return _scale_for(self.baseline, self.settings)

    def _check_scale(self) -> None:
        """Refuse a metric of unknown range. Once the study is stored, `bounds` could no longer be added."""
        _scale_for(self.baseline, self.settings)

    @property
    def _initial_score(self) -> float | None:
        return None if self.baseline is None else float(self._scale(self.baseline))

    @classmethod
    def load(cls, output_dir: str | os.PathLike[str], *, storage: str | None = None) -> Self:
        """The study in `output_dir`. If that was run with a database's URL as `storage`, give it here too."""
        fields = read_study(Path(output_dir), storage)
        try:
            return cls(**{**fields, "observations": [Observation(**seen) for seen in fields["observations"]]})
        except TypeError as error:
            raise ValueError(f"The study in {output_dir} is damaged ({error}). Restore it.") from error
