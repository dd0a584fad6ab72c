"""Fitting trees to what a controller does, and then to what it would do where the trees lead."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import r2_score
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from tqdm.auto import trange

from hf_optim.cooling.layout import Layout
from hf_optim.cooling.physics import Array
from hf_optim.cooling.plant import Plant
from hf_optim.cooling.simulation import TEMPERATURE_LIMIT, Controller, Simulation, check_controller
from hf_optim.cooling.trees import SETPOINTS, Fidelity, Node, Score, Tree, TreePolicy, features, targets
from hf_optim.cooling.workload import Workload, generate_workload
from hf_optim.utils.options import COUNT, WHOLE, Rule, optional

_MIN_SAMPLES_LEAF = 5
_GENERATED_DAYS = 28
_CUTS = (0.7, 0.85)  # between the rows that fit, select and test
_MIN_ROWS = 20
_EPISODE_STEPS = 400
_ROWS_PER_STEP = 3  # the most that a tree is fitted to, for each of `steps`
_CAUTIONS = (0.0, 0.125, 0.25, 0.5)
_POWER_TOLERANCE = 0.02
_LEVELS = Rule(lambda value: WHOLE.holds(value) and value >= 2, "a whole number of at least 2")


class Fit:
    """A regression tree, or with `levels` a decision tree over so many evenly spaced values."""

    def __init__(
        self, setpoint: str, table: Array, values: Array, *, max_depth: int, levels: int | None, seed: int
    ) -> None:
        self._setpoint = setpoint
        settings = {"max_depth": max_depth, "min_samples_leaf": _MIN_SAMPLES_LEAF, "random_state": seed}
        tenths = np.rint(10 * table)  # whole numbers survive scikit-learn's float32
        if levels is None:
            self._nodes = DecisionTreeRegressor(**settings).fit(tenths, values).tree_
            self._values, self._deviations = self._nodes.value[:, 0, 0], np.sqrt(self._nodes.impurity.clip(0))
        else:
            low, high = SETPOINTS[setpoint].bounds
            spacing = (high - low) / (levels - 1)
            classifier = DecisionTreeClassifier(**settings).fit(tenths, np.rint((values - low) / spacing).astype(int))
            self._nodes = classifier.tree_
            self._values = low + spacing * classifier.classes_[self._nodes.value[:, 0].argmax(-1)]
            self._deviations = np.zeros_like(self._values)

    def tree(self, caution: float = 0.0) -> Tree:
        """A regression tree's leaves move to the colder side by `caution` standard deviations of their own data."""
        nodes, (_, bounds, names, colder) = self._nodes, SETPOINTS[self._setpoint]
        leaves = np.clip(self._values + colder * caution * self._deviations, *bounds).round(2).tolist()

        def node(index: int) -> Node:
            if nodes.children_left[index] < 0:
                return leaves[index]
            then, otherwise = node(nodes.children_left[index]), node(nodes.children_right[index])
            if then == otherwise:
                return then
            threshold = math.floor(nodes.threshold[index]) / 10
            return {"if": names[nodes.feature[index]], "at_most": threshold, "then": then, "else": otherwise}

        return Tree(self._setpoint, node(0))


class _Run(NamedTuple):
    observations: NDArray[np.float32]
    labels: NDArray[np.float32]  # the teacher's actions
    score: Score


def distill(
    controller: Controller,
    *,
    workload: Workload | None = None,
    plant: Plant | None = None,
    max_depth: int = 8,
    levels: int | None = None,
    rounds: int = 6,
    steps: int = 24_000,
    temperature_limit: float = TEMPERATURE_LIMIT,
    seed: int = 0,
    progress: bool = True,
) -> TreePolicy:
    """Fit trees that imitate `controller`.

    The first round learns from the controller's own runs. In each later one the trees drive, and the controller's
    choices in the states that they reach join the data (DAgger). Regression trees that exceed the limit more often
    than the controller are also tried with their less certain leaves moved to the colder side.

    The first 70% of the workload fits the trees, the next 15% selects among them in closed loop, and the rest gives
    `fidelity`. Selection asks for a power within 2% of the controller's, and then for no more steps over the limit.

    LC-Opt fits trees of depth up to 17 in one pass, and weights the samples by the policy's log-probabilities. A
    `Controller` has none, so no weights are used here.

    Args:
        controller: The teacher. It is given batches of observations.
        workload: By default, four generated weeks.
        plant: By default a `ReducedOrderPlant`.
        max_depth: The maximum depth of a tree.
        levels: None for regression trees. A number gives decision trees, which choose among so many evenly spaced
            values of each setpoint's range.
        rounds: 1 for no relabelling.
        steps: How many each round collects, in episodes of 400 that run side by side.
        temperature_limit: The limit for a blade group, in °C.
        seed: Random seed for the generated workload, the episodes and the trees.
        progress: Whether to show a bar.
    """
    check_controller(controller)
    for name, value in (("max_depth", max_depth), ("rounds", rounds), ("steps", steps)):
        COUNT.check(name, value)
    optional(_LEVELS).check("levels", levels)
    WHOLE.check("seed", seed)
    if workload is None and isinstance(plant, Plant | None):
        workload = generate_workload(5 if plant is None else plant.cabinets, days=_GENERATED_DAYS, seed=seed)
    whole = Simulation(plant=plant, workload=workload, temperature_limit=temperature_limit)
    layout, rng, length = whole.layout, np.random.default_rng(seed), min(steps, _EPISODE_STEPS)
    fitting, selecting, testing = (
        Simulation(math.ceil(steps / length), plant=whole.plant, workload=part, episode_steps=length)
        for part in _split_by_time(whole.workload)
    )

    def run(site: Simulation, driver: Controller, teacher: Controller | None = None, episodes: int = 0) -> _Run:
        return _run(site, driver, teacher, temperature_limit, np.random.default_rng([seed, episodes]))

    goal = run(selecting, controller).score
    runs: list[_Run] = []
    candidates: dict[TreePolicy, Score] = {}
    driver = controller
    for index in trange(rounds, desc="Distilling", unit="round", delay=2, disable=not progress):
        runs.append(run(fitting, driver, controller if runs else None, episodes=index))
        fits = {
            name: Fit(name, table, values, max_depth=max_depth, levels=levels, seed=int(rng.integers(2**31)))
            for name, (table, values) in _samples(layout, runs, _ROWS_PER_STEP * steps, rng).items()
        }
        for caution in _CAUTIONS if levels is None else _CAUTIONS[:1]:
            driver = TreePolicy({name: fit.tree(caution) for name, fit in fits.items()}, layout)
            score = candidates[driver] = run(selecting, driver).score
            if score.share_over_limit <= goal.share_over_limit or score.power > (1 + _POWER_TOLERANCE) * goal.power:
                break
    policy = min(candidates, key=lambda candidate: _distance(candidates[candidate], goal))
    teacher_run = run(testing, controller)
    r2 = _r2(layout, teacher_run.labels, policy.act(teacher_run.observations))
    policy.fidelity = Fidelity(r2, run(testing, policy).score, teacher_run.score, float(temperature_limit))
    return policy


def _split_by_time(workload: Workload) -> list[Workload]:
    if len(workload) < _MIN_ROWS:
        raise ValueError(f"{len(workload)} rows are too few to split by time. Give `workload` {_MIN_ROWS} or more.")
    cuts = [round(share * len(workload)) for share in _CUTS]
    return list(map(Workload, np.split(workload.loads, cuts), np.split(workload.wet_bulb, cuts)))


def _run(
    site: Simulation, driver: Controller, teacher: Controller | None, limit: float, rng: np.random.Generator
) -> _Run:
    """A batch of episodes. `driver` acts, and the labels are the actions of `teacher`, or else of `driver`."""
    for controller in (driver, teacher):
        if controller is not None:
            controller.reset(site.layout)
    observation, observations, labels, scores = site.reset(rng), [], [], []
    for _ in range(site.episode_steps):
        observations.append(observation)
        action = np.array(driver.act(observation), dtype=np.float32)
        if action.shape[:-1] != (site.count,):
            raise ValueError(
                f"Given {site.count} observations, `act` returned the shape {action.shape}. Return a row for each."
            )
        labels.append(action if teacher is None else np.array(teacher.act(observation), dtype=np.float32))
        transition = site.step(action)
        observation, readings = transition.observation, transition.readings
        power = (readings.fan_power.sum() + readings.pump_power.sum()) / site.count
        scores.append((power, (readings.blades > limit).mean()))
    return _Run(np.concatenate(observations), np.concatenate(labels), Score(*np.mean(scores, axis=0).tolist()))


def _samples(layout: Layout, runs: list[_Run], most: int, rng: np.random.Generator) -> dict[str, tuple[Array, Array]]:
    """For each setpoint, the features and the teacher's values of about `most` units' steps, drawn from all runs."""
    tables: dict[str, list[Array]] = {name: [] for name in SETPOINTS}
    values: dict[str, list[Array]] = {name: [] for name in SETPOINTS}
    for run in runs:
        inputs = features(layout, run.observations)
        for name, chosen in targets(layout.decode(run.labels)).items():
            rows = rng.permutation(chosen.size)[: math.ceil(most / len(runs))]
            tables[name].append(inputs[name].reshape(chosen.size, -1)[rows])
            values[name].append(chosen.ravel()[rows])
    return {name: (np.concatenate(tables[name]), np.concatenate(values[name])) for name in SETPOINTS}


def _distance(score: Score, goal: Score) -> tuple[float, float, float]:
    """First the power beyond the tolerance, then the further steps over the limit, then the power."""
    gap = abs(score.power - goal.power)
    return max(gap - _POWER_TOLERANCE * goal.power, 0), max(score.share_over_limit - goal.share_over_limit, 0), gap


def _r2(layout: Layout, labels: NDArray[np.float32], actions: NDArray[np.float32]) -> dict[str, float]:
    """Rounded like the leaves, so that a constant that they match counts as 1."""
    wanted, given = (targets(layout.decode(rows)) for rows in (labels, actions))
    hundredths = {name: [np.rint(100 * side[name]).ravel() for side in (wanted, given)] for name in SETPOINTS}
    return {name: float(r2_score(*sides)) for name, sides in hundredths.items()}
