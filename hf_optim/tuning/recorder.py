"""A worker's loop: what every search does around a trial."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from tqdm.auto import tqdm

from hf_optim.tuning.folder import StudyFolder
from hf_optim.tuning.resuming import untried_ranges
from hf_optim.tuning.space import Params, plain, recordable_params
from hf_optim.tuning.storage import Job
from hf_optim.tuning.study import Observation, Study
from hf_optim.utils.files import DISK_ERRORS, write_text
from hf_optim.utils.logging import get_logger
from hf_optim.utils.secrets import safe_text

logger = get_logger(__name__)

# Returns the metric, and a function that writes the model to a folder.
Run = Callable[[], tuple[float, Callable[[Path], None] | None]]

_BEST_NAME, _TIED_NAME = "best", "tied"
_FULL_DISK_BYTES = 2**24
_POLL_SECONDS = 0.25


class Recorder:
    """Hands out jobs, times them, survives their failure, records them and keeps the best model.

    Files are written before the storage names them and deleted only after that, so a kill anywhere loses only the job
    under way. Without a folder, the study is kept in memory alone.
    """

    def __init__(self, study: Study, folder: StudyFolder | None, bar: Any) -> None:
        self.study, self._folder, self._bar = study, folder, bar
        self._activity = ""
        self._exported = -1  # the number of observations that `best.yaml` stands for

    def jobs(self, choose: Callable[[list[Job]], Job | None]) -> Iterator[Job]:
        """What this worker must `run`. `choose` gets the other workers' jobs, and has the study to itself."""
        declined = None
        while True:
            with self.turn() as running:
                state = len(self.study.observations), running
                job = None if state == declined else choose(running)
                if job is not None and self._folder is not None:
                    self._folder.begin(job, self.study.observations)
            if job is not None:
                yield job
            elif running:  # their results, or their death, may call for more
                declined, self._activity = state, "waiting for other workers"
                time.sleep(_POLL_SECONDS)
            else:
                return

    def run(self, job: Job, params: Params, name: str, run: Run, score: Callable[[float], Any]) -> None:
        self._activity, start = name, time.perf_counter()
        self.report("")
        value, save, error = self._attempt(run)
        seconds = time.perf_counter() - start
        cost = seconds if self.study.settings.get("cost") == "seconds" else job.cost
        scored = None if value is None else float(score(value))
        seen = Observation(
            job.trial, job.arm, plain(params), job.point, job.segment, value, scored, cost, seconds, error
        )
        if self._folder is None:
            self.study.observations.append(seen)
            self._warn_if_failed(seen)
            return
        # Saving may take minutes, so it needs no turn. What does not lead among fewer results cannot lead among all.
        if save is not None and replace(self.study, observations=[*self.study.observations, seen])._leader is seen:
            save(self._folder.path / _pending_name(seen))
        with self.turn():
            self._folder.end(seen, len(self.study.observations))

    @contextmanager
    def turn(self) -> Iterator[list[Job]]:
        """Bring the study and its files up to date, and yield the jobs under way. The other workers wait."""
        if self._folder is None:
            self.report("")
            yield []
            return
        with self._folder.turn():
            known = len(self.study.observations)
            running = self._folder.refresh(self.study)
            for seen in self.study.observations[known:]:
                self._warn_if_failed(seen)
            self._keep_best(self._folder.path, running)
            self.report("")
            yield running

    def report(self, detail: str) -> None:
        best = self.study._leader
        parts = [f"{self.study._superlative} {best.value:.4g}" if best else "", self._activity, detail]
        self._bar.set_postfix_str(", ".join(filter(None, parts)), refresh=False)
        self._bar.update(min(self.study.spent, self._bar.total) - self._bar.n)

    def finish(self, stop_reason: str | None) -> Study:
        self.study.stop_reason, self._activity = stop_reason, ""
        with self.turn():
            if self._folder is not None:
                self._folder.stop(stop_reason)
        if self.study._leader is None:
            cause = next((f" The first error was {seen.error}" for seen in self.study.observations), "")
            raise ValueError(f"No trial gave a result. Correct the space, and choose another `output_dir`.{cause}")
        if self.study.best is None:
            logger.warning(
                "All trials scored the same `%s`, so there is no winner. Check that the parameters reach the model "
                "and its optimizer, or choose a finer metric.",
                self.study.settings["metric"],
            )
        if self._folder is not None and (names := untried_ranges(self.study)):
            logger.warning(
                "No trial has tried the new part of the range of `%s`. To search it, raise `%s` and run again.",
                "`, `".join(names),
                "budget" if self.study.pool else "trials",
            )
        return self.study

    def _attempt(self, run: Run) -> tuple[float | None, Callable[[Path], None] | None, str | None]:
        try:
            value, save = run()
            if not math.isfinite(value):
                raise FloatingPointError(f"`{self.study.settings['metric']}` is {value}.")
        except Exception as error:
            if self._is_disk_error(error):
                raise
            return None, None, safe_text(f"{type(error).__name__}: {error}".strip())
        return value, save, None

    def _warn_if_failed(self, seen: Observation) -> None:
        if seen.error is not None:
            where = f"segment {seen.segment}" if seen.arm is None else seen.arm
            logger.warning("Trial %d (%s) failed, and the search goes on. %.300s", seen.trial, where, seen.error)

    def _keep_best(self, folder: Path, running: list[Job]) -> None:
        """Any worker completes this for one that was killed at it."""
        if self._exported != len(self.study.observations):
            self._export(folder)
            self._exported = len(self.study.observations)
        being_saved = set(map(_pending_name, running))
        for pending in folder.glob("_best-*"):
            if pending.name not in being_saved:
                shutil.rmtree(pending)

    def _export(self, folder: Path) -> None:
        best, leader = self.study.best, self.study._leader
        if leader is not None:
            # In a tie the model is kept under another name, as a later trial may yet make it the winner.
            place = folder / (_BEST_NAME if best else _TIED_NAME)
            other = folder / (_TIED_NAME if best else _BEST_NAME)
            if (pending := folder / _pending_name(leader)).exists():
                for earlier in (place, other):
                    shutil.rmtree(earlier, ignore_errors=True)
                pending.rename(place)
            elif other.exists():
                other.rename(place)
        if best is None:
            for name in ("best.yaml", "best_config.yaml"):
                (folder / name).unlink(missing_ok=True)
        else:
            shown = {name: getattr(best, name) for name in ("arm", "params", "value", "trial", "segment")}
            shown["params"] = recordable_params(best.params)
            write_text(folder / "best.yaml", yaml.safe_dump(shown, sort_keys=False, allow_unicode=True))

    def _is_disk_error(self, error: BaseException | None) -> bool:
        """A full disk must end the search: every later trial would fail, and count as a bad configuration."""
        while error is not None and getattr(error, "errno", None) not in DISK_ERRORS:
            error = error.__cause__
        is_full = self._folder is not None and shutil.disk_usage(self._folder.path).free < _FULL_DISK_BYTES
        return error is not None or is_full


def _pending_name(run: Job | Observation) -> str:
    """Where a model that may be the best waits until the storage names it."""
    return f"_best-{run.trial}-{run.segment}"


@contextmanager
def recording(study: Study, folder: StudyFolder | None, budget: float, unit: str, progress: bool) -> Iterator[Recorder]:
    form = "{l_bar}{bar}| {n:.0f}/{total:.0f} {unit} [{elapsed}{postfix}]"
    options = {"desc": "Tuning", "unit": unit, "bar_format": form, "mininterval": 1, "miniters": 0}
    with tqdm(total=budget, initial=min(study.spent, budget), disable=not progress, **options) as bar:
        yield Recorder(study, folder, bar)
