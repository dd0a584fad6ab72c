"""`study.png`: what each trial reached, and what the search had gained at each cost."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from hf_optim.tuning.study import Study
from hf_optim.utils.files import atomic_path
from hf_optim.utils.imports import require
from hf_optim.utils.logging import STYLE

_PICTURE_NAME = "study.png"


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
