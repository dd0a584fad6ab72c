"""Freeze-thaw and MaxUCB searches over real trainers."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Literal

from hf_optim.tuning.arms import Arm, ArmSearch
from hf_optim.tuning.curves import CurveSampler
from hf_optim.tuning.driver import SHORTENING, Build, Driver
from hf_optim.tuning.folder import RESULTS, StudyFolder
from hf_optim.tuning.freeze_thaw import FreezeThaw
from hf_optim.tuning.past import Past, curve_sampler, listed, past_curves
from hf_optim.tuning.plot import draw_study, require_plotting
from hf_optim.tuning.recorder import recording
from hf_optim.tuning.space import Params, Space, SpaceLike
from hf_optim.tuning.storage import Job
from hf_optim.tuning.study import Study, finite_or_none, losses_differ, metric_settings, unlike_losses
from hf_optim.tuning.utility import Utility
from hf_optim.utils.folders import check_inputs
from hf_optim.utils.options import COUNT


def tune_freeze_thaw(
    build: Build,
    space: SpaceLike,
    output_dir: str | os.PathLike[str],
    *,
    budget: float,
    segments: int = 5,
    pool_size: int = 64,
    utility: Utility = Utility(),  # noqa: B008
    cost: Literal["segments", "seconds"] = "segments",
    sampler: CurveSampler | str | os.PathLike[str] | None = None,
    past: Past = None,
    max_checkpoints: int = 8,
    metric: str | None = None,
    greater_is_better: bool | None = None,
    bounds: tuple[float, float] | None = None,
    storage: str | None = None,
    overwrite_output_dir: bool = False,
    progress: bool = True,
    seed: int = 0,
) -> Study:
    """Tune a Trainer with `FreezeThaw`, pausing and resuming its trials. Called again, it resumes the study.

    `output_dir` gets Optuna's journal `study.journal`, the best model in `best`, `best.yaml` and the plot `study.png`.
    Processes that make this call at the same time share the work, and each returns the whole study.

    A study resumes with another `budget`, `utility`, `sampler` or `past`, and with wider ranges, which add to its pool.
    Another space, model, data set or training argument is refused. So is an edit of a local file among the choices, or
    one that moves the untrained model's metric by over 2%. The code of `build` is not compared, only the trainer that
    it makes of one configuration. All its trainers must have the same held-out rows.

    The driver takes over the trainer's `output_dir`, its checkpoints and `load_best_model_at_end`. A paused trial
    equals an unbroken run bit for bit, as far as the trainer's own resuming is exact: after a pause within an epoch, a
    collator that draws random numbers differs on the first batch. A trial that raises, or whose metric is not finite,
    is recorded with its error and counts against the budget. A full disk stops the study instead.

    Args:
        build: Makes a new trainer, with a new model and an `eval_dataset`, from a dict of parameters.
        space: For each parameter an Optuna distribution, a list of choices, or `{"low", "high", "log", "step"}`. Or
            an `hp_space`, as `Trainer.hyperparameter_search` takes it; `build` then gets what that returns. A range
            of two `int`s has whole values only, so write 0.0 and 1.0 for fractions.
        output_dir: The study's folder.
        budget: The most to spend, in the unit of `cost`.
        segments: A run is cut into so many equal parts. A trial is evaluated, and may pause, after each.
        pool_size: How many configurations are drawn from the space. Untried ones cost nothing.
        utility: What a score is worth at a given cost. The default spends the whole budget.
        cost: "segments", or wall-clock "seconds", which include building, saving and evaluating, and are
            summed over the workers.
        sampler: The model of learning curves: "pretrained" (the default), "gaussian_process" (the default with
            `past`), "transformer" (which is fitted to `past` and saved in `output_dir/sampler`), such a folder, or a
            `CurveSampler`. All but the first follow the paper's rule.
        past: Earlier studies to learn from, as folders or `Study` objects. They need the same metric and space, but
            their ranges may be narrower.
        max_checkpoints: The most paused trials kept on disk. The worst are dropped; one that is wanted again is
            trained anew to the same weights, and pays for that. All are deleted when the study ends.
        metric: A key of `trainer.evaluate()`. By default `eval_loss`, unless the space changes what the loss is.
        greater_is_better: By default False for names that end in loss, error, perplexity and the like.
        bounds: The metric's lowest and highest values that matter. Not needed for a share or a positive loss.
        storage: A database's URL, to keep the study there in place of the journal. The URL is never stored.
        overwrite_output_dir: Replace another study in `output_dir`, also one with narrower ranges. The same study
            resumes either way. Nothing is deleted from a database.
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
    past = listed(past)
    check_inputs(folder, [entry for entry in past if not isinstance(entry, Study)], RESULTS)
    curves = past_curves(past, searched, settings, storage)
    make_searcher = partial(FreezeThaw, segments=segments, budget=budget, utility=utility, cost=cost, seed=seed)
    pool, model = searched.pool(pool_size, seed), curve_sampler(sampler, curves, folder)
    make_searcher(searched.encode(pool), sampler=model)  # which checks its options
    require_plotting()
    with StudyFolder(folder, storage, overwrite_output_dir) as shared:
        driver, spaces = Driver(folder, settings["metric"], seed), {None: searched}
        reference = searched.reference(SHORTENING, within=shared.first_spaces(spaces)[None])
        baseline, identity = driver.probe(build, searched.params(reference), segments)
        if (shortest := searched.reference(SHORTENING)) != reference:  # a range was widened
            driver.probe(build, searched.params(shortest), segments)
        if metric is None and shared.is_new and losses_differ([identity], searched.names):
            raise unlike_losses()
        settings |= {"searcher": "freeze_thaw", "space": searched.describe(), "trainer": identity}
        settings |= {"segments": segments, "pool_size": pool_size, "cost": cost}
        fresh = Study(settings, finite_or_none(baseline), pool)
        fresh._check_scale()
        study = shared.open(fresh, spaces)
        if sampler is None and study._has_former_defaults:
            model = curve_sampler("gaussian_process", curves, folder)
        searcher = make_searcher(searched.encode(study.pool), sampler=model, initial_score=study._initial_score)
        with recording(study, shared, budget, cost, progress) as recorder:
            for job in recorder.jobs(partial(_next_segment, searcher, driver, study, budget, max_checkpoints)):
                params, part = searched.params(job.point), (job.segment, segments)
                run = partial(driver.train, build, params, job.trial, recorder.report, part)
                recorder.run(job, params, f"trial {job.trial}, segment {job.segment}/{segments}", run, study._scale)
            recorder.finish(searcher.stop_reason or "the budget cannot pay for training the next trial anew")
            with recorder.turn() as running:
                _catch_up(searcher, study)
                _keep_best_checkpoints(driver, study, 0, running)
        draw_study(study, folder, [entry.utility for entry in searcher.history])
    return study


def _next_segment(
    searcher: FreezeThaw, driver: Driver, study: Study, budget: float, max_checkpoints: int, running: list[Job]
) -> Job | None:
    _catch_up(searcher, study)
    _keep_best_checkpoints(driver, study, max_checkpoints, running)
    if (trial := searcher.ask([job.trial for job in running])) is None:
        return None
    segment = 1 + sum(seen.trial == trial for seen in study.observations)
    cost = 1 if driver.checkpoints(trial) else segment  # without its checkpoint, it starts again
    if study.settings["cost"] == "segments" and study.spent + sum(job.cost for job in running) + cost > budget:
        return None
    return Job(trial, None, study.pool[trial], segment, cost)


def _catch_up(searcher: FreezeThaw, study: Study) -> None:
    for seen in study.observations[len(searcher.history) :]:
        searcher.tell(seen.trial, seen.score, seen.cost)


def _keep_best_checkpoints(driver: Driver, study: Study, count: int, running: list[Job]) -> None:
    """Keep the checkpoints of the `count` best paused trials. That of an interrupted segment is deleted too."""
    segments = study.settings["segments"]
    idle = set(range(len(study.pool))) - {job.trial for job in running}
    latest = {seen.trial: seen for seen in study.observations if seen.trial in idle}
    paused = [seen for seen in latest.values() if seen.score is not None and seen.segment < segments]
    paused = [seen for seen in paused if driver.checkpoints(seen.trial)]
    # The trial that just ran is the likeliest to run next.
    paused.sort(key=lambda seen: (seen is study.observations[-1], seen.score), reverse=True)
    kept = {seen.trial: (seen.segment, segments) for seen in paused[:count]}
    for trial in idle:
        driver.keep_checkpoint(trial, kept.get(trial))


def tune_max_ucb(
    arms: Mapping[str, Arm],
    output_dir: str | os.PathLike[str],
    *,
    trials: int,
    alpha: float = 0.5,
    min_trials: int | None = None,
    burn_in: int = 0,
    metric: str | None = None,
    greater_is_better: bool | None = None,
    bounds: tuple[float, float] | None = None,
    storage: str | None = None,
    overwrite_output_dir: bool = False,
    progress: bool = True,
    seed: int = 0,
) -> Study:
    """Choose a method and its settings with `MaxUCB`. A trial is a whole run. Called again, it resumes the study.

    Workers, wider ranges and failures are as in `tune_freeze_thaw`.

    Args:
        arms: By name. Each `candidate` makes a new trainer, with a new model and an `eval_dataset`, from parameters.
        output_dir: The study's folder, with the same files as that of `tune_freeze_thaw`.
        trials: The number of runs, failed ones included. It may be raised later.
        alpha: The weight of exploration, as in `MaxUCB`.
        min_trials: Trials that each arm gets before the bandit decides; by default as in `MaxUCB`.
        burn_in: Trials of each arm that come first, and that the bandit ignores.
        metric: A key of `trainer.evaluate()`. It must mean the same in all arms, so the default, `eval_loss`,
            serves only arms with one loss.
        greater_is_better: By default False for names that end in loss, error, perplexity and the like.
        bounds: The metric's lowest and highest values that matter. Not needed for a share or a positive loss.
        storage: A database's URL, to keep the study there in place of the journal. The URL is never stored.
        overwrite_output_dir: Replace another study in `output_dir`, also one with narrower ranges. The same study
            resumes either way. Nothing is deleted from a database.
        progress: Whether to show a bar.
        seed: Random seed for the inner tuners, and whatever a candidate draws at random.

    Returns:
        The study, whose `best` is the winner, or None if all trials scored the same.
    """
    settings = metric_settings(metric, greater_is_better, bounds, seed)
    search, folder = ArmSearch(arms, trials, alpha, burn_in, seed, min_trials), Path(output_dir)
    if others := [name for name, arm in arms.items() if not callable(arm.candidate)]:
        raise ValueError(
            f"The arms {others} hold no function that builds a trainer. Estimators go to `MaxUCBSearchCV`."
        )
    require_plotting()
    with StudyFolder(folder, storage, overwrite_output_dir) as shared:
        driver, first = Driver(folder, settings["metric"], seed), shared.first_spaces(search.spaces)
        probes = {
            name: driver.probe(arms[name].candidate, space.params(space.reference(within=first[name])))
            for name, space in search.spaces.items()
        }
        trainers = {name: identity for name, (_, identity) in probes.items()}
        tuned = [name for space in search.spaces.values() for name in space.names]
        if metric is None and shared.is_new and losses_differ(trainers.values(), tuned):
            raise unlike_losses()
        settings |= search.settings | {"trainer": trainers}
        worst = (min if settings["greater_is_better"] else max)(baseline for baseline, _ in probes.values())
        fresh = Study(settings, finite_or_none(worst))
        fresh._check_scale()
        study = shared.open(fresh, search.spaces)
        scale = study._scale
        with recording(study, shared, trials, "trials", progress) as recorder:

            def run_trial(arm: str, params: Params, trial: int) -> tuple[float, Callable[[Path], None]]:
                return driver.train(arms[arm].candidate, params, trial, recorder.report)

            search.run(recorder, run_trial, lambda value: float(scale(value)))
        draw_study(study, folder)
    return study
