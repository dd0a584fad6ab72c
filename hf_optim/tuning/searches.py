"""Freeze-thaw and MaxUCB searches over real trainers."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from hf_optim.tuning.arms import Arm, ArmSearch
from hf_optim.tuning.curves import CurveSampler
from hf_optim.tuning.driver import SHORTENING, Build, Driver
from hf_optim.tuning.freeze_thaw import FreezeThaw
from hf_optim.tuning.recorder import Recorder, draw_study, recording, require_plotting
from hf_optim.tuning.space import Params, Space, plain
from hf_optim.tuning.study import (
    Observation,
    Study,
    finite_or_none,
    is_new,
    losses_differ,
    metric_settings,
    resumed_or_new,
    sole_use_of,
    unlike_losses,
)
from hf_optim.tuning.utility import Utility
from hf_optim.utils.options import COUNT


def tune_freeze_thaw(
    build: Build,
    space: Mapping[str, Any],
    output_dir: str | os.PathLike[str],
    *,
    budget: float,
    segments: int = 5,
    pool_size: int = 64,
    utility: Utility = Utility(),  # noqa: B008
    cost: Literal["segments", "seconds"] = "segments",
    sampler: CurveSampler | None = None,
    max_checkpoints: int = 8,
    metric: str | None = None,
    greater_is_better: bool | None = None,
    bounds: tuple[float, float] | None = None,
    overwrite_output_dir: bool = False,
    progress: bool = True,
    seed: int = 0,
) -> Study:
    """Tune a Trainer with `FreezeThaw`, pausing and resuming its trials. Called again, it resumes the study.

    `output_dir` gets the journal `study.json`, the best model in `best`, `best.yaml` and the plot `study.png`.

    Args:
        build: Makes a new trainer, with a new model and an `eval_dataset`, from a dict of parameters.
        space: For each parameter an Optuna distribution, a list of choices, or `{"low", "high", "log", "step"}`.
        output_dir: The study's folder.
        budget: The most to spend, in the unit of `cost`.
        segments: A run is cut into so many equal parts. A trial is evaluated, and may pause, after each.
        pool_size: How many configurations are drawn from the space. Untried ones cost nothing.
        utility: What a score is worth at a given cost. The default spends the whole budget.
        cost: "segments", or wall-clock "seconds", which include building, saving and evaluating.
        sampler: The model of learning curves; by default `GaussianProcessSampler()`.
        max_checkpoints: The most paused trials kept on disk. The worst are dropped; one that is wanted again is
            trained anew to the same weights, and pays for that.
        metric: A key of `trainer.evaluate()`. By default `eval_loss`, unless the space changes what the loss is.
        greater_is_better: By default False for names that end in loss, error, perplexity and the like.
        bounds: The metric's lowest and highest values that matter. Not needed for a share or a positive loss.
        overwrite_output_dir: Replace another study in `output_dir`. The same study resumes either way.
        progress: Whether to show a bar.
        seed: Random seed for the pool, the searcher, and whatever `build` draws at random.

    Returns:
        The study, whose `best` is the winner, or None if all trials scored the same.
    """
    COUNT.check("pool_size", pool_size)
    COUNT.check("max_checkpoints", max_checkpoints)
    settings = metric_settings(metric, greater_is_better, bounds, seed)
    searched, folder = Space(space), Path(output_dir)
    if searched.size < 2:
        raise ValueError("The space has a single configuration, so there is nothing to tune. Add a range or choices.")
    make_searcher = partial(
        FreezeThaw, segments=segments, budget=budget, utility=utility, sampler=sampler, cost=cost, seed=seed
    )
    pool = searched.pool(pool_size, seed)
    make_searcher(searched.encode(pool))  # which checks its options
    require_plotting()
    with sole_use_of(folder, overwrite_output_dir):
        driver = Driver(folder, settings["metric"], seed)
        baseline, identity = driver.probe(build, searched.params(searched.reference(highest=SHORTENING)), segments)
        if metric is None and is_new(folder, overwrite_output_dir) and losses_differ([identity], space):
            raise unlike_losses()
        settings |= {"searcher": "freeze_thaw", "space": searched.describe(), "trainer": identity}
        settings |= {"segments": segments, "pool_size": pool_size, "cost": cost}
        study = resumed_or_new(
            folder, Study(settings, finite_or_none(baseline), pool), {None: searched}, overwrite_output_dir
        )
        searcher = make_searcher(searched.encode(study.pool), initial_score=study._initial_score)
        for seen in study.observations:
            searcher.tell(seen.trial, seen.score, seen.cost)
        with recording(study, folder, budget, cost, progress) as recorder:
            _keep_best_checkpoints(driver, study, max_checkpoints)
            while (trial := searcher.ask()) is not None:
                if cost == "segments" and study.spent + _segments_to_train(driver, study, trial) > budget:
                    break
                seen = _advance(driver, recorder, build, searched, trial)
                searcher.tell(trial, seen.score, seen.cost)
                _keep_best_checkpoints(driver, study, max_checkpoints)
            recorder.finish(searcher.stop_reason or "the budget cannot pay for training the next trial anew")
        _keep_best_checkpoints(driver, study, 0)
        draw_study(study, folder, [entry.utility for entry in searcher.history])
    return study


def _advance(driver: Driver, recorder: Recorder, build: Build, space: Space, trial: int) -> Observation:
    """Train one more segment of a trial, and journal it."""
    study = recorder.study
    segments, point = study.settings["segments"], study.pool[trial]
    segment, params = 1 + sum(seen.trial == trial for seen in study.observations), space.params(point)
    trained = _segments_to_train(driver, study, trial)
    run = partial(driver.train, build, params, trial, recorder.report, (segment, segments))
    outcome = recorder.attempt(f"trial {trial}, segment {segment}/{segments}", run)
    score = None if outcome.value is None else float(study._scale(outcome.value))
    cost = outcome.seconds if study.settings["cost"] == "seconds" else trained
    seen = Observation(
        trial, None, plain(params), point, segment, outcome.value, score, cost, outcome.seconds, outcome.error
    )
    recorder.record(seen, outcome)
    return seen


def _segments_to_train(driver: Driver, study: Study, trial: int) -> int:
    """One, and the earlier ones again if the trial has lost its checkpoint."""
    return 1 if driver.checkpoints(trial) else 1 + sum(seen.trial == trial for seen in study.observations)


def _keep_best_checkpoints(driver: Driver, study: Study, count: int) -> None:
    """Keep the checkpoints of the `count` best paused trials. That of an interrupted segment is deleted too."""
    segments = study.settings["segments"]
    latest = {seen.trial: seen for seen in study.observations}
    paused = [seen for seen in latest.values() if seen.score is not None and seen.segment < segments]
    paused = [seen for seen in paused if driver.checkpoints(seen.trial)]
    # The trial that just ran is the likeliest to run next.
    paused.sort(key=lambda seen: (seen is study.observations[-1], seen.score), reverse=True)
    kept = {seen.trial: (seen.segment, segments) for seen in paused[:count]}
    for trial in range(len(study.pool)):
        driver.keep_checkpoint(trial, kept.get(trial))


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
        seed: Random seed for the inner tuners, and whatever a candidate draws at random.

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
