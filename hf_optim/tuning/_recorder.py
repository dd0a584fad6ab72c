"""What every search does around a trial: time it, survive its failure, journal it, and keep the best model."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from tqdm.auto import tqdm

from hf_optim._files import DISK_ERRORS, write_text
from hf_optim._logging import get_logger
from hf_optim._secrets import safe_text
from hf_optim.tuning._space import recordable_params
from hf_optim.tuning._study import Observation, Study

logger = get_logger(__name__)

BEST_NAME, TIED_NAME = "best", "tied"
_FULL_DISK_BYTES = 2**24


class Outcome(NamedTuple):
    """`save` writes the model to a folder."""

    value: float | None
    seconds: float
    save: Callable[[Path], None] | None = None
    error: str | None = None


class Recorder:
    """The journal is the truth. Files are written before it and deleted after it, so a kill anywhere loses nothing."""

    def __init__(self, study: Study, folder: Path | None, bar: Any) -> None:
        self.study, self._folder, self._bar = study, folder, bar
        self._doing = ""
        self._save()

    def attempt(self, name: str, run: Callable[[], tuple[float, Callable[[Path], None] | None]]) -> Outcome:
        self._doing, start = name, time.perf_counter()
        self.report("")
        try:
            value, save = run()
            if not math.isfinite(value):
                raise FloatingPointError(f"`{self.study.settings['metric']}` is {value}.")
        except Exception as error:
            if self._is_the_disks_fault(error):
                raise
            message = safe_text(f"{type(error).__name__}: {error}".strip())
            logger.warning("%s failed, and the search goes on. %.300s", name.capitalize(), message)
            return Outcome(None, time.perf_counter() - start, error=message)
        return Outcome(value, time.perf_counter() - start, save)

    def record(self, seen: Observation, outcome: Outcome) -> None:
        self.study.observations.append(seen)
        if self._folder is not None and self.study._leader is seen and outcome.save is not None:
            outcome.save(self._pending())
        self._save()
        self._bar.update(min(seen.cost, self._bar.total - self._bar.n))

    def report(self, detail: str) -> None:
        best = self.study._leader
        parts = [f"{self.study._superlative} {best.value:.4g}" if best else "", self._doing, detail]
        self._bar.set_postfix_str(", ".join(filter(None, parts)), refresh=False)
        self._bar.update(0)

    def finish(self, stop_reason: str | None) -> Study:
        self.study.stop_reason = stop_reason
        self._save()
        if self.study._leader is None:
            cause = next((f" The first error was {seen.error}" for seen in self.study.observations), "")
            raise ValueError(f"No trial gave a result. Mend the space, and choose another `output_dir`.{cause}")
        if self.study.best is None:
            logger.warning(
                "All trials scored the same `%s`, so there is no winner. Check that the parameters reach the model "
                "and its optimizer, or choose a finer metric.",
                self.study.settings["metric"],
            )
        return self.study

    def _save(self) -> None:
        if self._folder is None:
            return
        self.study._save(self._folder)
        best = self.study.best
        if self.study._leader is not None:
            # In a tie the model is kept under another name, as a later trial may yet make it the winner.
            place, other = (self._folder / name for name in (BEST_NAME, TIED_NAME)[:: 1 if best else -1])
            if self._pending().exists():
                for earlier in (place, other):
                    shutil.rmtree(earlier, ignore_errors=True)
                self._pending().rename(place)
            elif other.exists():
                other.rename(place)
        if best is None:
            for name in ("best.yaml", "best_config.yaml"):
                (self._folder / name).unlink(missing_ok=True)
        else:
            shown = {name: getattr(best, name) for name in ("arm", "params", "value", "trial", "segment")}
            shown["params"] = recordable_params(best.params)
            write_text(self._folder / "best.yaml", yaml.safe_dump(shown, sort_keys=False, allow_unicode=True))
        for unjournalled in self._folder.glob("_best-*"):
            shutil.rmtree(unjournalled)

    def _pending(self) -> Path:
        """Where the best model waits until the journal names it."""
        best = self.study._leader
        assert self._folder is not None and best is not None
        return self._folder / f"_best-{best.trial}-{best.segment}"

    def _is_the_disks_fault(self, error: BaseException | None) -> bool:
        """Then every later trial would fail too, and be remembered as a bad configuration."""
        while error is not None and getattr(error, "errno", None) not in DISK_ERRORS:
            error = error.__cause__
        is_full = self._folder is not None and shutil.disk_usage(self._folder).free < _FULL_DISK_BYTES
        return error is not None or is_full


@contextmanager
def recording(study: Study, folder: Path | None, budget: float, unit: str, progress: bool) -> Iterator[Recorder]:
    form = "{l_bar}{bar}| {n:.0f}/{total:.0f} {unit} [{elapsed}{postfix}]"
    options = {"desc": "Tuning", "unit": unit, "bar_format": form, "mininterval": 1, "miniters": 0}
    with tqdm(total=budget, initial=min(study.spent, budget), disable=not progress, **options) as bar:
        yield Recorder(study, folder, bar)
