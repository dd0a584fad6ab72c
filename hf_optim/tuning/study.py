"""`study.json`: a search's metric, its settings and every observation, from which it resumes."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_optim.reporting.record import RECORD_NAME
from hf_optim.tuning.curves import Curves
from hf_optim.tuning.space import Params, Point, Space, plain, recordable_params, reportable
from hf_optim.utils.files import read_record, write_record
from hf_optim.utils.folders import existing, locked, occupied, remove
from hf_optim.utils.options import NUMBER, SWITCH, WHOLE, Rule, optional
from hf_optim.utils.secrets import changed, recordable, safe_text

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
_STUDY_NAME = "study.json"
_FORMAT_VERSION = 1
RESULTS = (_STUDY_NAME, "study.png", "best", "tied", "_best-*", "best.yaml", "best_config.yaml", "trials")
# Names and digests that a study writes itself, so they hold no secret.
_SAFE_SETTINGS = (
    *("metric", "scoring", "searcher", "cost", "arms", "class"),
    *("train_dataset", "eval_dataset", "data", "cv", "rows", "tokenizer"),
)
# The first release's studies lack these, and still resume.
_ADDED_LATER = ("files", "class", "rows", "tokenizer")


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
    kinds = {repr([trainer["class"], *map(trainer["args"].get, _LOSS_OPTIONS)]) for trainer in trainers}
    options = {"source_models", *(name for trainer in trainers for name in _LOSS_OPTIONS if name in trainer["args"])}
    return len(kinds) > 1 or any(name.partition(".")[0] in options for name in tuned)


def unlike_losses() -> ValueError:
    return ValueError(
        "The trials have different losses, so the lowest `eval_loss` need not be the best model. Set `metric`, for "
        "example to `eval_preference_accuracy`, or to `eval_loss` if you know that they compare."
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


# The study and its file.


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
            raise ValueError("Only a freeze-thaw study has learning curves; this one is MaxUCB's.")
        scores = np.full((len(self.pool), self.settings["segments"]), np.nan)
        for seen in self.observations:
            scores[seen.trial, seen.segment - 1] = seen.score or 0.0
        return Curves(Space(self.settings["space"]).encode(self.pool), scores, self._initial_score)

    @property
    def _superlative(self) -> str:
        return "highest" if self.settings["greater_is_better"] else "lowest"

    @property
    def _scale(self) -> ScoreScale:
        return _scale_for(self.baseline, self.settings)

    @property
    def _initial_score(self) -> float | None:
        return None if self.baseline is None else float(self._scale(self.baseline))

    @classmethod
    def load(cls, output_dir: str | os.PathLike[str]) -> Self:
        """The study whose journal is in `output_dir`."""
        file = Path(output_dir, _STUDY_NAME)
        if not file.is_file():
            raise FileNotFoundError(f"{output_dir} holds no {_STUDY_NAME}. Give the `output_dir` of a study.")
        with read_record(file, _FORMAT_VERSION, "Restore it, or choose another `output_dir`.") as content:
            return cls(**{**content, "observations": [Observation(**seen) for seen in content["observations"]]})

    def _save(self, folder: Path) -> None:
        observations = [
            replace(seen, params=recordable_params(seen.params), error=seen.error and safe_text(seen.error))
            for seen in self.observations
        ]
        content = asdict(replace(self, settings=_recordable(self.settings), observations=observations))
        write_record(folder / _STUDY_NAME, _FORMAT_VERSION, content, indent=1)


@contextmanager
def sole_use_of(folder: Path, overwrite: bool = False) -> Iterator[None]:
    """Lock the folder, and refuse one that holds something else than a study."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("A study runs in one process. Start it without a launcher, or with `--num_processes 1`.")
    SWITCH.check("overwrite_output_dir", overwrite)

    def examine() -> None:
        found = existing(folder, (*RESULTS, "sampler", "config.json", "adapter_config.json", RECORD_NAME))
        if found and not overwrite and not (folder / _STUDY_NAME).exists():
            raise occupied(folder, "something else than a study", found)

    with locked(folder, examine):
        yield


def is_new(folder: Path, overwrite: bool) -> bool:
    """A study that is under way is not held to checks that came after it began."""
    return overwrite or not (folder / _STUDY_NAME).exists()


def resumed_or_new(folder: Path, fresh: Study, spaces: Mapping[Any, Space], overwrite: bool) -> Study:
    """The stored study, if it is the same as `fresh`. `spaces` are by arm, or under None."""
    fresh.settings = plain(fresh.settings)
    files = {f"{arm}.{name}": d for arm, space in spaces.items() for name, d in space.file_digests().items()}
    fresh.settings |= {"files": {name.removeprefix("None."): value for name, value in files.items()}}
    if (folder / _STUDY_NAME).exists():
        stored = _upgraded(Study.load(folder))
        differences = list(_differences(_recordable(stored.settings), _recordable(fresh.settings)))
        if not differences and not _same_baseline(stored, fresh):
            differences = [f"how `{fresh.settings['metric']}` is measured ({stored.baseline} before training)"]
        if not differences:
            # The file may withhold a part of a choice, which the caller should get whole.
            seen = [replace(s, params=plain(spaces[s.arm].params(s.point))) for s in stored.observations]
            return replace(stored, observations=seen, stop_reason=None)
        if not overwrite:
            raise occupied(folder, f"a study that differs in {', '.join(differences[:5])}", existing(folder, RESULTS))
    # Only with `overwrite` is anything here. The journal goes last, so that half a study is not taken for a stranger's.
    for path in sorted(existing(folder, RESULTS), key=lambda path: path.name == _STUDY_NAME):
        remove(path)
    return fresh


def first_release_defaults(folder: Path, arm: str | None) -> dict[str, Any]:
    """What a study of the first release had for the options whose defaults have changed since; else nothing."""
    study = _upgraded(Study.load(folder))
    args = _first_release_trainers(study).get(arm, {}).get("args", {})
    return {name: args[name] for name in ("max_length", "relative_lr") if args.get(name) is not None}


def _upgraded(study: Study) -> Study:
    """Rename the settings of a study that the first release began."""
    for trainer in _first_release_trainers(study).values():
        args = trainer["args"]
        if trainer["class"] == "BaselineDPOTrainer":
            trainer["class"] = "DPOTrainer"
        if args.get("relative_lr", False) is None and args["learning_rate"] is not None:  # which made it absolute
            args["relative_lr"] = False
    return study


def _first_release_trainers(study: Study) -> dict[str | None, dict[str, Any]]:
    """The identity of each arm's trainer, or one under None. Empty for a later release's study."""
    settings = study.settings
    if settings.get("files") is not None or "trainer" not in settings:
        return {}
    return settings["trainer"] if "arms" in settings else {None: settings["trainer"]}


def _recordable(settings: dict[str, Any]) -> dict[str, Any]:
    spaces = settings["space"].values() if "arms" in settings else [settings["space"]]
    safe = [*_SAFE_SETTINGS, *reportable(name for space in spaces for name in space)]
    return recordable(settings | {"files": {}}, safe) | {"files": settings.get("files")}


def _same_baseline(stored: Study, fresh: Study) -> bool:
    """Another baseline means that the metric's code was edited. The tolerance allows for another device."""
    if stored.baseline is None or fresh.baseline is None or fresh.settings["metric"].endswith(("runtime", "second")):
        return True
    return math.isclose(stored.baseline, fresh.baseline, rel_tol=0.02, abs_tol=1e-3)


def _differences(stored: Any, given: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """The dotted names of the settings that differ."""
    if path[-1:] == ("args",) and isinstance(stored, dict) and isinstance(given, dict):
        # Training arguments come and go with the versions of Transformers.
        common = stored.keys() & given.keys()
        names = changed(*({name: side[name] for name in side if name in common} for side in (stored, given)))
        yield from ("`" + ".".join((*path[1:-1], name)) + "`" for name in names)
    elif isinstance(stored, dict) and isinstance(given, dict):
        for key in {**stored, **given}:
            if stored.get(key) is not None or key not in _ADDED_LATER or "space" in path:
                yield from _differences(stored.get(key), given.get(key), (*path, key))
    elif json.dumps(stored) != json.dumps(given) and stored != given:
        yield "`" + ".".join(key for key in path if key != "trainer") + "`"
