"""`study.json`: a search's settings and every observation, from which it resumes."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hf_optim._formats import read_record, write_record
from hf_optim._options import SWITCH
from hf_optim._secrets import changed, recordable, safe_text
from hf_optim.reporting._record import RECORD_NAME
from hf_optim.tuning._metric import scale_for
from hf_optim.tuning._scores import ScoreScale
from hf_optim.tuning._space import Params, Point, Space, plain, recordable_params, reportable
from hf_optim.utils.folders import existing, locked, occupied, remove

if TYPE_CHECKING:
    from hf_optim.tuning._curves import Curves

STUDY_NAME = "study.json"
FORMAT_VERSION = 1
RESULTS = (STUDY_NAME, "study.png", "best", "tied", "_best-*", "best.yaml", "best_config.yaml", "trials")
# The settings that a study words itself: names and digests.
_OWN_TEXT = (
    "metric",
    "scoring",
    "searcher",
    "cost",
    "arms",
    "class",
    "train_dataset",
    "eval_dataset",
    "data",
    "cv",
    "rows",
    "tokenizer",
)
# The first release's studies lack these, and still resume.
_ADDED_LATER = ("files", "class", "rows", "tokenizer")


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
        seconds: On the clock.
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
        sign = 1 if self.settings["greater_is_better"] else -1
        ranks = [-math.inf if seen.value is None else sign * seen.value for seen in self.observations]
        return self.observations[ranks.index(max(ranks))] if max(ranks, default=-math.inf) > -math.inf else None

    @property
    def spent(self) -> float:
        """The sum of the costs."""
        return sum(seen.cost for seen in self.observations)

    @property
    def curves(self) -> "Curves":
        """A freeze-thaw study as a past study, for a curve sampler to learn from."""
        from hf_optim.tuning._curves import Curves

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
        return scale_for(self.baseline, self.settings)

    @property
    def _initial_score(self) -> float | None:
        return None if self.baseline is None else float(self._scale(self.baseline))

    @classmethod
    def load(cls, output_dir: str | os.PathLike[str]) -> Self:
        """The study whose journal is in `output_dir`."""
        file = Path(output_dir, STUDY_NAME)
        if not file.is_file():
            raise FileNotFoundError(f"{output_dir} holds no {STUDY_NAME}. Give the `output_dir` of a study.")
        with read_record(file, FORMAT_VERSION, "Restore it, or choose another `output_dir`.") as content:
            return cls(**{**content, "observations": [Observation(**seen) for seen in content["observations"]]})

    def _save(self, folder: Path) -> None:
        observations = [
            replace(seen, params=recordable_params(seen.params), error=seen.error and safe_text(seen.error))
            for seen in self.observations
        ]
        content = asdict(replace(self, settings=_recordable(self.settings), observations=observations))
        write_record(folder / STUDY_NAME, FORMAT_VERSION, content, indent=1)


@contextmanager
def sole_use_of(folder: Path, overwrite: bool = False) -> Iterator[None]:
    """Lock the folder, and refuse one that holds something else than a study."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("A study runs in one process. Start it without a launcher, or with `--num_processes 1`.")
    SWITCH.check("overwrite_output_dir", overwrite)

    def examine() -> None:
        found = existing(folder, (*RESULTS, "sampler", "config.json", "adapter_config.json", RECORD_NAME))
        if found and not overwrite and not (folder / STUDY_NAME).exists():
            raise occupied(folder, "something else than a study", found)

    with locked(folder, examine):
        yield


def is_new(folder: Path, overwrite: bool) -> bool:
    """A study that is under way is not held to checks that came after it began."""
    return overwrite or not (folder / STUDY_NAME).exists()


def resumed_or_new(folder: Path, fresh: Study, spaces: Mapping[Any, Space], overwrite: bool) -> Study:
    """The stored study, if it is the same as `fresh`. `spaces` are by arm, or under None."""
    fresh.settings = plain(fresh.settings)
    files = {f"{arm}.{name}": d for arm, space in spaces.items() for name, d in space.file_digests().items()}
    fresh.settings |= {"files": {name.removeprefix("None."): value for name, value in files.items()}}
    if (folder / STUDY_NAME).exists():
        stored = _restated(Study.load(folder))
        differences = list(_differences(_recordable(stored.settings), _recordable(fresh.settings)))
        if not differences and not _starts_alike(stored, fresh):
            differences = [f"how `{fresh.settings['metric']}` is measured ({stored.baseline} before training)"]
        if not differences:
            # The file may withhold a part of a choice, which the caller should get whole.
            seen = [replace(s, params=plain(spaces[s.arm].params(s.point))) for s in stored.observations]
            return replace(stored, observations=seen, stop_reason=None)
        if not overwrite:
            raise occupied(folder, f"a study that differs in {', '.join(differences[:5])}", existing(folder, RESULTS))
    # Only with `overwrite` is anything here. The journal goes last, so that half a study is not taken for a stranger's.
    for path in sorted(existing(folder, RESULTS), key=lambda path: path.name == STUDY_NAME):
        remove(path)
    return fresh


def first_release_defaults(folder: Path, arm: str | None) -> dict[str, Any]:
    """What a study of the first release had for the options whose defaults have changed since; else nothing."""
    study = _restated(Study.load(folder))
    args = _first_release_trainers(study).get(arm, {}).get("args", {})
    return {name: args[name] for name in ("max_length", "relative_lr") if args.get(name) is not None}


def _restated(study: Study) -> Study:
    """In today's terms, if the first release began it."""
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
    safe = [*_OWN_TEXT, *reportable(name for space in spaces for name in space)]
    return recordable(settings | {"files": {}}, safe) | {"files": settings.get("files")}


def _starts_alike(stored: Study, fresh: Study) -> bool:
    """The metric before training shows an edit of the code that measures it. Another device changes it a little."""
    if stored.baseline is None or fresh.baseline is None or fresh.settings["metric"].endswith(("runtime", "second")):
        return True
    return math.isclose(stored.baseline, fresh.baseline, rel_tol=0.02, abs_tol=1e-3)


def _differences(stored: Any, given: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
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
