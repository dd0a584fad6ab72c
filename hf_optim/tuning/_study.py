"""`study.json`: a search's settings and every observation, from which it resumes."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from filelock import FileLock, Timeout

from hf_optim._formats import read_record, write_record
from hf_optim.tuning._metric import scale_for
from hf_optim.tuning._scores import ScoreScale
from hf_optim.tuning._space import Params, Point, Space, plain

if TYPE_CHECKING:
    from hf_optim.tuning._curves import Curves

STUDY_NAME = "study.json"
FORMAT_VERSION = 1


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
        """The first observation with the best metric; None if every trial failed."""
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
        write_record(folder / STUDY_NAME, FORMAT_VERSION, asdict(self), indent=1)


def resumed_or_new(folder: Path, fresh: Study) -> Study:
    fresh.settings = plain(fresh.settings)
    if not (folder / STUDY_NAME).exists():
        if foreign := [*folder.glob("best"), *folder.glob("trials/[0-9]*")]:
            raise ValueError(f"A new study would replace {foreign[0]}. Choose another `output_dir`, or empty it.")
        return fresh
    stored = Study.load(folder)
    if changed := list(_differences(stored.settings, fresh.settings)):
        raise ValueError(
            f"{folder} holds a study that differs in {', '.join(changed[:5])}. Restore that to resume it, or choose "
            "another `output_dir`."
        )
    stored.stop_reason = None
    return stored


def _differences(stored: Any, given: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(given, dict):
        # Training arguments come and go with the versions of Transformers.
        keys = [key for key in stored if key in given] if path[-1:] == ("args",) else {**stored, **given}
        for key in keys:
            yield from _differences(stored.get(key), given.get(key), (*path, key))
    elif json.dumps(stored) != json.dumps(given) and stored != given:
        yield "`" + ".".join(key for key in path if key not in ("trainer", "args")) + "`"


@contextmanager
def sole_use_of(folder: Path) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("A study runs in one process. Start it without a launcher, or with `--num_processes 1`.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "_study.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another process is running the study in {folder}. Choose another `output_dir`.") from None
    try:
        yield
    finally:
        lock.release()
