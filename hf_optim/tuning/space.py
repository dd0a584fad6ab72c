"""Search spaces, as Optuna's distributions."""

import json
import math
import os
import re
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, product, repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_optim.scoring.fingerprint import digest_files
from hf_optim.utils.imports import require
from hf_optim.utils.options import NUMBER, SWITCH
from hf_optim.utils.secrets import recordable

Params = dict[str, Any]
# For each parameter its value, or the index of its choice. Choices may be any objects; points are always numbers.
Point = dict[str, float]
# A point and its reward, which is None while it runs.
Tried = tuple[Point, float | None]
SamplerFactory = Callable[[int], Any]
# Ranges and choices by name, or the `hp_space` of `Trainer.hyperparameter_search`.
SpaceLike = Mapping[str, Any] | Callable[[Any], Params]

_RANGE_KEYS = ("low", "high", "log", "step")
_EXPONENT = re.compile(r"[-+]?\d+\.?\d*e[-+]?\d+", re.IGNORECASE)
_REDRAWS = 5
# So many calls of an `hp_space` find its branches.
_TRACES = 256


def import_optuna() -> Any:
    return require("optuna", extra="tuning", purpose="Tuning")


class Space:
    """Each entry is an Optuna distribution, a list of choices, or a mapping of `low`, `high`, `log` and `step`.

    Of an `hp_space`, the entries are what it asks its trial for, and the parameters are what it returns.
    """

    def __init__(self, entries: SpaceLike) -> None:
        self._hp_space = entries if callable(entries) else None
        returned: list[str] = []
        if callable(entries):
            entries, returned = _traced(entries)
        if not isinstance(entries, Mapping) or not all(isinstance(name, str) for name in entries):
            raise ValueError(f"A space maps each parameter's name to its range or choices, got {entries!r}.")
        self.names = list(dict.fromkeys([*entries, *returned]))
        self.distributions: dict[str, Any] = {}
        self._choices: dict[str, Sequence[Any]] = {}
        for name, entry in entries.items():
            try:
                self._add(name, entry)
            except ValueError as error:
                raise ValueError(f"The space of `{name}` is not valid: {error}") from None

    def _add(self, name: str, entry: Any) -> None:
        kinds = import_optuna().distributions
        entry = entry.choices if isinstance(entry, kinds.CategoricalDistribution) else entry
        if isinstance(entry, list | tuple | range | np.ndarray):
            given = entry.tolist() if isinstance(entry, np.ndarray) else entry
            self._choices[name] = choices = list(given if self._hp_space else map(as_number, given))
            if len({repr(choice) for choice in choices}) < len(choices):
                raise ValueError(f"a choice appears twice in {choices}. List each once.")
            entry = kinds.CategoricalDistribution(range(len(choices)))
        elif isinstance(entry, Mapping):
            entry = _range(entry)
        elif not isinstance(entry, kinds.BaseDistribution):
            raise ValueError(f"give a list of choices or a range such as {{low: 0.1, high: 1.0}}, not {entry!r}.")
        self.distributions[name] = entry

    def describe(self) -> dict[str, Any]:
        """In JSON's types, and as the constructor takes it."""
        return {
            name: plain(self._choices[name])
            if name in self._choices
            else {key: getattr(distribution, key) for key in _RANGE_KEYS}
            for name, distribution in self.distributions.items()
        }

    def file_digests(self) -> dict[str, str]:
        """Digests of the files and folders among each parameter's choices, such as local models and data."""
        paths = {name: [Path(c) for c in choices if _is_path(c)] for name, choices in self._choices.items()}
        return {name: digest_files(_files_of(found)) for name, found in paths.items() if found}

    def params(self, point: Point) -> Params:
        values = {name: self._choices[name][int(x)] if name in self._choices else x for name, x in point.items()}
        return values if self._hp_space is None else dict(self._hp_space(import_optuna().trial.FixedTrial(values)))

    def shown(self, point: Point) -> Iterator[tuple[str, Any, Any]]:
        """Each name, value and distribution for Optuna's plots: choices as they are, but without secrets."""
        for name, x in point.items():
            if name not in self._choices:
                yield name, x, self.distributions[name]
                continue
            safe = [recordable_params({name: choice})[name] for choice in plain(self._choices[name])]
            labels = [json.dumps(choice) if isinstance(choice, list | dict) else choice for choice in safe]
            yield name, labels[int(x)], import_optuna().distributions.CategoricalDistribution(labels)

    def covers(self, earlier: Mapping[str, Any]) -> bool:
        """Whether it is the space that was described as `earlier`, perhaps with wider ranges."""
        then, now = recordable_params(earlier), recordable_params(self.describe())
        return then.keys() == now.keys() and all(
            then[name] == now[name] or _is_wider(now[name], then[name]) for name in now
        )

    def reference(self, highest: Container[str] = (), within: Mapping[str, Any] | None = None) -> Point:
        """Each number's lowest value, or its `highest`, and the first of other choices.

        The ranges are those of the description `within`, if there is one.
        """
        point, ranges = {}, within or self.describe()
        for name in self.distributions:
            pick, choices = max if name in highest else min, self._choices.get(name)
            if choices is None:
                point[name] = pick(ranges[name]["low"], ranges[name]["high"])
            else:
                point[name] = choices.index(pick(choices)) if all(map(NUMBER.holds, choices)) else 0
        return point

    def extremes(self) -> Iterator[tuple[str, Any]]:
        """Every choice, and both ends of every range."""
        for name, distribution in self.distributions.items():
            yield from ((name, value) for value in self._choices.get(name) or (distribution.low, distribution.high))

    @property
    def size(self) -> float:
        """The number of points; infinite with a continuous range."""
        axes = list(map(self._axis, self.distributions))
        return math.inf if None in axes else math.prod(len(axis) for axis in axes if axis is not None)

    def pool(self, size: int, seed: int) -> list[Point]:
        """Up to `size` distinct points that cover the space evenly."""
        points = list(self._grid()) if self.size <= size else self._sobol(size, seed)
        if self._hp_space is None:
            return points
        # Points that differ only in a branch that is not taken give the same parameters.
        return list({repr(self.params(point)): point for point in points}.values())

    def pool_beyond(self, earlier: Mapping[str, Any], size: int, seed: int) -> list[Point]:
        """The points of a new pool that lie outside the narrower ranges of `earlier`."""
        ranges = {name: entry for name, entry in earlier.items() if isinstance(entry, Mapping)}
        for factor in (1, 16):  # a pool may miss a thin margin
            pool = self.pool(factor * size, seed)
            beyond = [p for p in pool if any(not r["low"] <= p[name] <= r["high"] for name, r in ranges.items())]
            if beyond:
                break
        return beyond

    def _sobol(self, size: int, seed: int) -> list[Point]:
        optuna = import_optuna()
        points: dict[tuple[float, ...], Point] = {}
        with quiet_optuna():
            sampler = optuna.samplers.QMCSampler(scramble=True, seed=seed, warn_independent_sampling=False)
            study = optuna.create_study(sampler=sampler)
            study.add_trial(self._as_trial(self._draw(optuna.samplers.RandomSampler(seed), []), 0.0))  # names the space
            while len(points) < size:
                point = study.ask(self.distributions).params
                points[tuple(point.values())] = point
        return list(points.values())

    def suggest(self, sampler: SamplerFactory, seed: Sequence[int], tried: Sequence[Tried]) -> Point:
        """A point not yet tried. It depends on nothing but the arguments, so a resumed search goes on as it would."""
        taken, rng = [point for point, _ in tried], np.random.default_rng([*seed, len(tried)])
        # A sampler that has converged on a finite space keeps offering the same points.
        factories = chain(repeat(sampler, _REDRAWS), repeat(import_optuna().samplers.RandomSampler))
        draws = (self._draw(factory(int(rng.integers(2**31))), tried) for factory in factories)
        return next(point for point in draws if point not in taken)

    def encode(self, points: Sequence[Point]) -> NDArray[np.float64]:
        """Rows in the unit cube: ranges by their bounds, in the logarithm where they say so, and choices one-hot."""
        columns = []
        for name, distribution in sorted(self.distributions.items()):
            values = np.array([point[name] for point in points], dtype=np.float64)
            if name in self._choices:
                columns += [values == index for index in range(len(self._choices[name]))]
                continue
            low, high = distribution.low, distribution.high
            if distribution.log:
                low, high, values = np.log(low), np.log(high), np.log(values)
            columns.append(np.clip((values - low) / ((high - low) or 1), 0, 1))
        return np.column_stack(columns).astype(np.float64)

    def _draw(self, sampler: Any, tried: Sequence[Tried]) -> Point:
        with quiet_optuna():
            study = import_optuna().create_study(sampler=sampler, direction="maximize")
            study.add_trials([self._as_trial(point, reward) for point, reward in tried])
            return study.ask(self.distributions).params

    def _as_trial(self, point: Point, reward: float | None) -> Any:
        trials = import_optuna().trial
        state = trials.TrialState.RUNNING if reward is None else trials.TrialState.COMPLETE
        return trials.create_trial(state=state, params=point, distributions=self.distributions, value=reward)

    def _axis(self, name: str) -> range | None:
        """The numbers of a parameter's values, if they can be counted."""
        entry = self.distributions[name]
        if name in self._choices:
            return range(len(self._choices[name]))
        if entry.single():
            return range(1)
        return None if entry.step is None else range(round((entry.high - entry.low) / entry.step) + 1)

    def _grid(self) -> Iterator[Point]:
        for numbers in product(*(self._axis(name) or () for name in self.distributions)):
            yield {
                name: number if name in self._choices else min(entry.low + number * (entry.step or 0), entry.high)
                for (name, entry), number in zip(self.distributions.items(), numbers, strict=True)
            }


def _traced(hp_space: Callable[[Any], Params]) -> tuple[dict[str, Any], list[str]]:
    """The distributions that it asks for in any of its branches, and the names that it returns."""
    optuna = import_optuna()
    distributions: dict[str, Any] = {}
    names: dict[str, Any] = {}
    with quiet_optuna():
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(_TRACES):
        trial = study.ask()
        params = hp_space(trial)
        if not isinstance(params, Mapping):
            raise TypeError(f"An `hp_space` must return a dict of parameters, not {type(params).__name__}.")
        names.update(params)
        for name, distribution in trial.distributions.items():
            if distributions.setdefault(name, distribution) != distribution:
                raise ValueError(f"The `hp_space` asks for `{name}` with several ranges. Give each its own name.")
    return distributions, list(names)


def _is_wider(now: Any, then: Any) -> bool:
    """Whether both describe ranges of one kind, and the first holds every value of the second."""
    if not (isinstance(now, Mapping) and isinstance(then, Mapping)):
        return False
    kinds = [(entry["log"], entry["step"], type(entry["low"])) for entry in (now, then)]
    steps = (then["low"] - now["low"]) / now["step"] if now["step"] else 0
    is_on_grid = math.isclose(steps, round(steps), abs_tol=1e-8)
    return kinds[0] == kinds[1] and is_on_grid and now["low"] <= then["low"] and then["high"] <= now["high"]


def as_number(value: Any) -> Any:
    """YAML reads 1e-3 as text, also in a list."""
    if type(value) is list:
        return list(map(as_number, value))
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def plain(value: Any) -> Any:
    """Convert to JSON's types. Other objects become their `repr`, without a memory address."""
    return json.loads(json.dumps(value, default=lambda item: re.sub(r" at 0x\w+", "", repr(item))))


def reportable(names: Iterable[str]) -> list[str]:
    """The parameters whose choices are recorded as they are: to report them is what a study is for."""
    return [name for name in names if not name.startswith(("env.", "model_init_kwargs."))]


def recordable_params(params: Mapping[str, Any]) -> Params:
    """A configuration, or a described space, as it may be written down."""
    return recordable(params, reportable(params))


def _is_path(choice: Any) -> bool:
    """A bare word, such as "linear", is no path even if a folder has that name."""
    has_form = isinstance(choice, os.PathLike) or (isinstance(choice, str) and re.search(r"\w[/.]|/\w", choice))
    return bool(has_form) and os.path.exists(choice)  # noqa: PTH110 (`Path.exists` raises for a long text)


def _files_of(paths: Iterable[Path]) -> Iterator[Path]:
    """Cards, checkpoints and caches come and go beside a model or data, and do not change it."""
    for path in paths:
        for file in (path, *path.rglob("*")):
            is_ignored = any(
                re.match(r"[._]|checkpoint-|cache-|hf_optim_", part) for part in file.relative_to(path).parts
            )
            if file.is_file() and not is_ignored and (file == path or file.name not in ("README.md", "report.png")):
                yield file


def _range(entry: Mapping[str, Any]) -> Any:
    if set(entry) - set(_RANGE_KEYS) or not {"low", "high"} <= set(entry):
        raise ValueError(f"a range has `low` and `high`, and may have `log` or `step`; got the keys {list(entry)}.")
    numbers = {key: as_number(entry[key]) for key in ("low", "high", "step") if key != "step" or entry.get(key)}
    for key, value in numbers.items():
        NUMBER.check(key, value)
    SWITCH.check("log", entry.get("log", False))
    kinds = import_optuna().distributions
    kind = kinds.IntDistribution if all(isinstance(x, int) for x in numbers.values()) else kinds.FloatDistribution
    return kind(**numbers, log=entry.get("log", False))


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Optuna announces every study, and calls its quasi-random sampler experimental."""
    optuna = import_optuna()
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
