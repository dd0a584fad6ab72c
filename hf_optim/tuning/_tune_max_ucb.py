"""MaxUCB over real trainers."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from hf_optim.tuning._arms import Arm, ArmSearch
from hf_optim.tuning._driver import Driver
from hf_optim.tuning._metric import finite_or_none, losses_differ, metric_settings, unlike_losses
from hf_optim.tuning._plot import draw_study, require_plotting
from hf_optim.tuning._recorder import recording
from hf_optim.tuning._space import Params
from hf_optim.tuning._study import Study, is_new, resumed_or_new, sole_use_of


def tune_max_ucb(
    arms: Mapping[str, Arm],
    output_dir: str | os.PathLike[str],
    *,
    trials: int,
    alpha: float = 0.5,
    burn_in: int = 0,
    metric: str | None = None,
    greater_is_better: bool | None = None,
    bounds: tuple[float, float] | None = None,
    overwrite_output_dir: bool = False,
    progress: bool = True,
    seed: int = 0,
) -> Study:
    """Choose a method and its settings with `MaxUCB`. A trial is a whole run. Called again, it resumes the study.

    Args:
        arms: By name. Each `candidate` makes a new trainer, with a new model and an `eval_dataset`, from parameters.
        output_dir: The study's folder, with the same files as that of `tune_freeze_thaw`.
        trials: The number of runs, failed ones included. It may be raised later.
        alpha: The weight of exploration, as in `MaxUCB`.
        burn_in: Trials of each arm that come first, and that the bandit ignores.
        metric: A key of `trainer.evaluate()`. It must mean the same in all arms, so the default, `eval_loss`,
            serves only arms with one loss.
        greater_is_better: By default False for names that end in loss, error, perplexity and the like.
        bounds: The metric's lowest and highest values that matter. Not needed for a share or a positive loss.
        overwrite_output_dir: Replace another study in `output_dir`. The same study resumes either way.
        progress: Whether to show a bar.
        seed: Of the inner tuners, and whatever a candidate draws at random.

    Returns:
        The study, whose `best` is the winner, or None if all trials scored the same.
    """
    settings = metric_settings(metric, greater_is_better, bounds, seed)
    search, folder = ArmSearch(arms, trials, alpha, burn_in, seed), Path(output_dir)
    if others := [name for name, arm in arms.items() if not callable(arm.candidate)]:
        raise ValueError(
            f"The arms {others} hold no function that builds a trainer. Estimators go to `MaxUCBSearchCV`."
        )
    require_plotting()
    with sole_use_of(folder, overwrite_output_dir):
        driver = Driver(folder, settings["metric"], seed)
        probes = {
            name: driver.probe(arms[name].candidate, space.params(space.reference()))
            for name, space in search.spaces.items()
        }
        trainers = {name: identity for name, (_, identity) in probes.items()}
        tuned = [name for arm in arms.values() for name in arm.space]
        if metric is None and is_new(folder, overwrite_output_dir) and losses_differ(trainers.values(), tuned):
            raise unlike_losses()
        settings |= search.settings | {"trainer": trainers}
        worst = (min if settings["greater_is_better"] else max)(baseline for baseline, _ in probes.values())
        study = resumed_or_new(folder, Study(settings, finite_or_none(worst)), search.spaces, overwrite_output_dir)
        scale = study._scale
        with recording(study, folder, trials, "trials", progress) as recorder:

            def run_trial(arm: str, params: Params, trial: int) -> tuple[float, Callable[[Path], None]]:
                return driver.train(arms[arm].candidate, params, trial, recorder.report)

            search.run(recorder, run_trial, lambda value: float(scale(value)))
        draw_study(study, folder)
    return study
