"""What every search does around a trial, and its picture."""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from tqdm.auto import tqdm

from hf_optim.tuning.space import recordable_params
from hf_optim.tuning.study import Observation, Study
from hf_optim.utils.files import DISK_ERRORS, atomic_path, write_text
from hf_optim.utils.imports import require
from hf_optim.utils.logging import STYLE, get_logger
from hf_optim.utils.secrets import safe_text

logger = get_logger(__name__)

_BEST_NAME, _TIED_NAME = "best", "tied"
_FULL_DISK_BYTES = 2**24
_PICTURE_NAME = "study.png"


class _Outcome(NamedTuple):
    """`save` writes the model to a folder."""

    value: float | None
    seconds: float
    save: Callable[[Path], None] | None = None
    error: str | None = None


class Recorder:
    """Times a trial, survives its failure, records it in `study.json` and keeps the best model.

    Files are written before `study.json` names them and deleted only after that, so a kill anywhere loses nothing.
    """

    def __init__(self, study: Study, folder: Path | None, bar: Any) -> None:
        self.study, self._folder, self._bar = study, folder, bar
        self._activity = ""
        self._save()

    def attempt(self, name: str, run: Callable[[], tuple[float, Callable[[Path], None] | None]]) -> _Outcome:
        self._activity, start = name, time.perf_counter()
        self.report("")
        try:
            value, save = run()
            if not math.isfinite(value):
                raise FloatingPointError(f"`{self.study.settings['metric']}` is {value}.")
        except Exception as error:
            if self._is_disk_error(error):
                raise
            message = safe_text(f"{type(error).__name__}: {error}".strip())
            logger.warning("%s failed, and the search goes on. %.300s", name.capitalize(), message)
            return _Outcome(None, time.perf_counter() - start, error=message)
        return _Outcome(value, time.perf_counter() - start, save)

    def record(self, seen: Observation, outcome: _Outcome) -> None:
        self.study.observations.append(seen)
        if self._folder is not None and self.study._leader is seen and outcome.save is not None:
            outcome.save(self._pending())
        self._save()
        self._bar.update(min(seen.cost, self._bar.total - self._bar.n))

    def report(self, detail: str) -> None:
        best = self.study._leader
        parts = [f"{self.study._superlative} {best.value:.4g}" if best else "", self._activity, detail]
        self._bar.set_postfix_str(", ".join(filter(None, parts)), refresh=False)
        self._bar.update(0)

    def finish(self, stop_reason: str | None) -> Study:
        self.study.stop_reason = stop_reason
        self._save()
        if self.study._leader is None:
            cause = next((f" The first error was {seen.error}" for seen in self.study.observations), "")
            raise ValueError(f"No trial gave a result. Correct the space, and choose another `output_dir`.{cause}")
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
            place = self._folder / (_BEST_NAME if best else _TIED_NAME)
            other = self._folder / (_TIED_NAME if best else _BEST_NAME)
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
        for unrecorded in self._folder.glob("_best-*"):
            shutil.rmtree(unrecorded)

    def _pending(self) -> Path:
        """Where the best model waits until the journal names it."""
        best = self.study._leader
        assert self._folder is not None and best is not None
        return self._folder / f"_best-{best.trial}-{best.segment}"

    def _is_disk_error(self, error: BaseException | None) -> bool:
        """A full disk must end the search: every later trial would fail, and count as a bad configuration."""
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


# `study.png`: what each trial reached, and what the search had gained at each cost.


def require_plotting() -> Any:
    return require("matplotlib", extra="tuning", purpose="Drawing a study")


def draw_study(study: Study, folder: Path, utilities: Sequence[float] | None = None) -> None:
    """Without `utilities` cost is free, and the utility is the best score."""
    matplotlib = require_plotting()
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10, 3.8), layout="constrained")
        left, right = figure.subplots(1, 2)
        draw_trials = _draw_curves if study.pool else _draw_arms
        draw_trials(left, study)
        left.set_ylabel(study.settings["metric"])
        _clip_outliers(left, study)
        _draw_utility(right, study, utilities)
        for axes in (left, right):
            axes.xaxis.set_major_locator(MaxNLocator(nbins=8, integer=True))
            axes.grid(alpha=0.25)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(fontsize="small", framealpha=0.95)
        with atomic_path(folder / _PICTURE_NAME) as scratch:
            figure.savefig(scratch, dpi=100)


def _draw_curves(axes: Any, study: Study) -> None:
    best = study.best
    for trial in dict.fromkeys(seen.trial for seen in study.observations):
        points = [(0, study.baseline), *((s.segment, s.value) for s in study.observations if s.trial == trial)]
        is_best = best is not None and trial == best.trial
        style = {"color": "C0", "zorder": 3, "label": f"trial {trial}"} if is_best else {"color": "grey", "alpha": 0.5}
        axes.plot(*zip(*points, strict=True), marker=".", **style)
    if best is not None:
        axes.plot(best.segment, best.value, "*", color="C3", markersize=13, zorder=4, label="best")
    axes.set(title="Learning curves", xlabel="segment")


def _draw_arms(axes: Any, study: Study) -> None:
    for number, arm in enumerate(study.settings["arms"]):
        own = [seen for seen in study.observations if seen.arm == arm]
        trials, values = [s.trial for s in own if s.value is not None], [s.value for s in own if s.value is not None]
        failures = f", {len(own) - len(values)} failed" if len(values) < len(own) else ""
        # The space keeps a name that starts with an underscore in the legend.
        axes.plot(trials, values, "o", color=f"C{number}", label=f" {arm} ({len(own)} tried{failures})")
        records = list(accumulate(values, max if study.settings["greater_is_better"] else min))
        axes.step(trials, records, where="post", color=f"C{number}", alpha=0.5)
    if (best := study.best) is not None:
        axes.plot(best.trial, best.value, "*", color="black", markersize=13, zorder=4, label="best")
    axes.set(title="Trials of each arm", xlabel="trial")


def _clip_outliers(axes: Any, study: Study) -> None:
    """A diverged run would flatten all the others."""
    values = sorted(seen.value for seen in study.observations if seen.value is not None)
    sign = -1 if study.settings["greater_is_better"] else 1
    best, worst = (values[0], values[-1]) if sign > 0 else (values[-1], values[0])
    usual = max(abs(value - best) for value in (values[len(values) // 2], study.baseline or best))
    if usual and abs(worst - best) > 4 * usual:
        axes.set_ylim(sorted([best - sign * 0.2 * usual, best + sign * 4 * usual]))


def _draw_utility(axes: Any, study: Study, utilities: Sequence[float] | None) -> None:
    spent = list(accumulate(seen.cost for seen in study.observations))
    lowest = min(seen.score for seen in study.observations if seen.score is not None)
    records = list(accumulate((lowest if seen.score is None else seen.score for seen in study.observations), max))
    axes.step(spent, records, where="post", color="grey", linestyle="--", label="best score")
    axes.plot(spent, records if utilities is None else utilities, marker=".", color="C0", label="utility")
    axes.set(title="Utility against cost", xlabel=study.settings["cost"])
