"""Cost-sensitive freeze-thaw Bayesian optimisation (Lee et al., NeurIPS 2025). It shares no code with the authors'.

`charges[n, t]` is the utility that running configuration n on to segment t would cost, beyond what is spent already.
It is infinite where that segment was run or is out of the budget's reach.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc, ndtr

from hf_optim.tuning.curves import Array, Curves, CurveSampler, as_configs
from hf_optim.tuning.features import Pool
from hf_optim.tuning.pretrained import most_valuable
from hf_optim.tuning.utility import Utility
from hf_optim.utils.files import VERSION_KEY, check_version
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, POSITIVE, WHOLE, one_of

_BETA = math.exp(-1)
_GAMMA = math.log2(5)
_SHORTLIST = 16
_SPENT = "the budget is spent"
_FORMAT_VERSION = 1


def segment_charges(
    utility: Utility, spent: float, budget: float, done: Array, segment_costs: Array, segments: int
) -> Array:
    """[N, T] charges, for configurations that have `done` segments behind them, at `segment_costs` each."""
    ahead = np.arange(1, segments + 1) - done[:, None]
    total = spent + np.maximum(ahead, 0) * segment_costs[:, None]
    charges = utility.cost(total / budget) - utility.cost(spent / budget)
    return np.where(ahead > 0, charges, np.inf)


def acquisition(futures: Array, best: float, charges: Array) -> tuple[Array, Array]:
    """Each configuration's expected gain in utility, and its chance of losing none, each at its own best horizon.

    `futures` is [n, T, samples]. Gains are averaged over the samples first and maximised over the horizon second.
    """
    reached = np.full_like(futures[:, 0], best)
    gains, probabilities = np.zeros((2, *charges.shape))
    thresholds = (best + charges).astype(futures.dtype)
    ahead = np.isfinite(charges)
    for segment in np.flatnonzero(ahead.any(0)):
        np.maximum(reached, futures[:, segment], out=reached, where=ahead[:, segment, None])
        margin = reached - thresholds[:, segment, None]
        probabilities[:, segment] = (margin >= 0).sum(1, dtype=np.int32)
        gains[:, segment] = np.maximum(margin, 0).sum(1)
    return gains.max(1) / futures.shape[2], probabilities.max(1) / futures.shape[2]


def _approximate_gain(mean: Array, deviation: Array, best: float, charges: Array) -> Array:
    """A cheap stand-in for the acquisition: the Gaussian expected gain at the one segment where it looks highest."""
    ahead = np.isfinite(charges)
    deviation = np.where(ahead, np.maximum(deviation, 1e-6), 1.0)
    margin = np.where(ahead, mean - best - charges, -np.inf)
    segment = (margin + 2 * deviation).argmax(1)[:, None]
    margin, deviation = (np.take_along_axis(table, segment, 1)[:, 0] for table in (margin, deviation))
    z = np.maximum(margin / deviation, -30)
    gain = deviation * (z * ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))
    # Where the gain underflows, the nearest miss ranks first.
    return np.where(z > -30, gain, margin)


def estimated_regret(present: float, highest: float, lowest: float) -> float:
    """The fall of the utility from its peak, as a share of the fall that spending the whole budget in vain would be."""
    return (highest - present) / (highest - lowest) if highest - lowest > 1e-12 else 0.0


def stopping_threshold(probability: float, beta: float = _BETA) -> float:
    """The estimated regret to tolerate, when more training improves the utility with this probability."""
    return float(betainc(beta, beta, probability) ** _GAMMA)


@dataclass(frozen=True)
class ScoredSegment:
    """What `FreezeThaw` was told of one segment of one run.

    Attributes:
        index: The configuration's row in the pool.
        segment: Counted from 1.
        score: After the segment; 0 for a failure.
        cost: The segment's cost.
        utility: The whole study's, after the segment.
    """

    index: int
    segment: int
    score: float
    cost: float
    utility: float


class FreezeThaw:
    """Chooses which configuration of a pool to train for one more segment, and when to stop paying for more.

    By default a pretrained network forecasts how far each configuration could beat the best score. The one with the
    highest reservation value runs next: the sure gain that is worth as much as trying it (Weitzman's index). Once five
    have been tried, the search stops when no expected gain is worth its cost, and sooner if the best runs end alike.

    With a `sampler` it follows the paper, CFBO. It samples the curves' futures and picks the configuration with the
    highest expected gain in utility at its best horizon. It stops when the utility has fallen from its peak by more
    than a threshold, which is the higher the likelier that configuration is to win the loss back.

    A segment is the part of a run between two evaluations, such as an epoch. `ask` depends only on the arguments
    below and on what was told, so repeating the calls of `tell` restores a study, as `load_state_dict` does.

    Args:
        configs: [N, d] hyperparameters scaled to [0, 1], categorical ones one-hot.
        segments: How many make a full run.
        budget: The most that the study may spend, in the unit of `cost`.
        utility: What a score is worth at a given cost. By default cost is no concern, and the whole budget is used.
        sampler: A model of learning curves for the paper's rule, such as `GaussianProcessSampler(past)`.
        cost: With "segments", each is expected to cost 1. With "seconds", a configuration's cost is the mean of those
            told, or comes from a regression on the hyperparameters while it is untried. The last segment may then
            overrun the budget, and is charged as if it had just used it up.
        initial_score: The score before any training, if it is known.
        samples: The futures that a `sampler` draws for each of 16 promising configurations.
        seed: Decides the first configuration, the samples, and the choice among equals.

    Attributes:
        stop_reason: Why the last `ask` gave None; None if it did not.
    """

    def __init__(
        self,
        configs: ArrayLike,
        segments: int,
        budget: float,
        *,
        utility: Utility = Utility(),  # noqa: B008
        sampler: CurveSampler | None = None,
        cost: Literal["segments", "seconds"] = "segments",
        initial_score: float | None = None,
        samples: int = 1000,
        seed: int = 0,
    ) -> None:
        COUNT.check("segments", segments)
        COUNT.check("samples", samples)
        POSITIVE.check("budget", budget)
        one_of("segments", "seconds").check("cost", cost)
        WHOLE.check("seed", seed)
        if cost == "segments" and budget < 1:
            raise ValueError(f"A `budget` of {budget} segments is too small to train one. Give at least 1.")
        if not isinstance(utility, Utility):
            raise TypeError(f"`utility` must be a `Utility`, such as `Utility(penalty=0.1)`, got {utility!r}.")
        if isinstance(sampler, type) or not isinstance(sampler, CurveSampler | None):
            raise TypeError(f"`sampler` must be a `CurveSampler`, such as `GaussianProcessSampler()`, got {sampler!r}.")
        pool = as_configs(configs)
        self._curves = Curves(pool, np.full((len(pool), segments), np.nan), initial_score)
        self._segments, self._budget, self._utility, self._unit, self._seed = segments, budget, utility, cost, seed
        self._sampler, self._samples, self._pool = sampler, samples, Pool(pool)
        self._reset()

    def _reset(self) -> None:
        count = len(self._curves.configs)
        self._curves.scores.fill(np.nan)
        self._history: list[ScoredSegment] = []
        self._best: ScoredSegment | None = None
        self._done, self._paid, self._failed = np.zeros(count, dtype=int), np.zeros(count), np.zeros(count, dtype=bool)
        self.stop_reason: str | None = None

    @property
    def history(self) -> tuple[ScoredSegment, ...]:
        """All that was told, in order."""
        return tuple(self._history)

    @property
    def best(self) -> ScoredSegment | None:
        """The first entry of `history` with the highest score, failures aside; None while there is none."""
        return self._best

    @property
    def spent(self) -> float:
        """The sum of the costs told."""
        return float(self._paid.sum())

    @property
    def curves(self) -> Curves:
        """A copy of the scores so far, which a later study can take as its past."""
        return Curves(self._curves.configs, self._curves.scores, self._curves.initial_score)

    def ask(self, running: Iterable[int] = ()) -> int | None:
        """The configuration to train for one more segment, or None if none should start.

        Args:
            running: The configurations that other workers are training now. They are not offered, and the budget for
                their segments is set aside. While any is running, None only means "ask again when one is told", and
                `stop_reason` stays None.
        """
        busy = np.zeros(len(self._done), dtype=bool)
        busy[[self._checked(index) for index in running]] = True
        index, reason = self._decide(busy)
        self.stop_reason = None if busy.any() else reason
        return index

    def tell(self, index: int, score: float | None, cost: float = 1.0) -> None:
        """Record the next segment of a run.

        Args:
            index: The configuration, which need not be the one that was asked for.
            score: From 0 to 1. None or NaN is a failed run: it is paid for, scores 0 and is never picked again.
            cost: What the segment took, in the unit of the budget.
        """
        self._checked(index)
        NOT_NEGATIVE.check("cost", cost)
        if self._failed[index] or self._done[index] == self._segments:
            raise ValueError(
                f"Configuration {index} has {'failed' if self._failed[index] else 'finished'} already. Call `tell` "
                "only for the index that `ask` gave."
            )
        failed = score is None or math.isnan(score)
        score = 0.0 if score is None or failed else float(score)
        if not 0 <= score <= 1:
            raise ValueError(f"The score of configuration {index} is {score}. Scale scores to [0, 1].")

        self._curves.scores[index, self._done[index]] = score
        self._done[index] += 1
        self._paid[index] += cost
        self._failed[index] = failed
        utility = float(self._utility(min(self.spent / self._budget, 1.0), max(score, self._best_score)))
        self._history.append(ScoredSegment(int(index), int(self._done[index]), score, float(cost), utility))
        if not failed and (self._best is None or score > self._best.score):
            self._best = self._history[-1]

    def state_dict(self) -> dict[str, Any]:
        """What was told, and a digest of the pool, as plain values that are fit for JSON."""
        told = []
        for entry in self._history:
            has_failed = self._failed[entry.index] and entry.segment == self._done[entry.index]
            told.append({"index": entry.index, "score": None if has_failed else entry.score, "cost": entry.cost})
        return {VERSION_KEY: _FORMAT_VERSION, "options": self._fixed_options(), "told": told}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace all that was told by `state`, from `state_dict`. Its `configs`, `segments` and `cost` must match."""
        check_version(state[VERSION_KEY], _FORMAT_VERSION, "This state of FreezeThaw")
        if changed := [name for name, value in self._fixed_options().items() if state["options"][name] != value]:
            raise ValueError(f"This state is of a FreezeThaw that differs in `{changed[0]}`. Build one with the same.")
        self._reset()
        for entry in state["told"]:
            self.tell(**entry)

    def _fixed_options(self) -> dict[str, Any]:
        # Single precision, since machines differ in the last bit of a logarithm.
        digest = hashlib.sha256(self._curves.configs.astype("<f4").tobytes()).hexdigest()[:16]
        return {"configs": digest, "segments": int(self._segments), "cost": self._unit}

    @property
    def _best_score(self) -> float:
        return 0.0 if self._best is None else self._best.score

    def _checked(self, index: int) -> int:
        WHOLE.check("index", index)
        if index >= len(self._done):
            raise ValueError(
                f"`index` is {index}, but the pool has {len(self._done)} configurations. Pass what `ask` gave."
            )
        return index

    def _decide(self, busy: Array) -> tuple[int | None, str | None]:
        """The configuration to run, or the reason for running none."""
        if (self._failed | (self._done == self._segments)).all():
            return None, "every configuration has finished or failed"
        costs = self._segment_costs()
        committed = self.spent + costs[busy].sum()
        if committed >= self._budget:
            return None, _SPENT
        charges = segment_charges(self._utility, committed, self._budget, self._done, costs, self._segments)
        rng = np.random.default_rng([self._seed, len(self._history)])
        candidates = rng.permutation(np.flatnonzero(np.isfinite(charges).any(1) & ~self._failed & ~busy))
        if not len(candidates):
            return None, _SPENT
        if self._sampler is None:
            affordable = (self._budget - committed) / np.maximum(costs, 1e-9)
            told = np.array([entry.score for entry in self._history])
            index, goes_on = most_valuable(self._pool, self._curves, told, candidates, charges, affordable)
        else:
            index, probability = self._by_acquisition(self._sampler, candidates, charges, rng)
            goes_on = self._regret() <= stopping_threshold(probability)
        # Without a model to show, there is nothing to stop for.
        if not goes_on and self._best is not None:
            return None, "more training is unlikely to be worth its cost"
        return index, None

    def _by_acquisition(
        self, sampler: CurveSampler, candidates: Array, charges: Array, rng: np.random.Generator
    ) -> tuple[int, float]:
        """The paper's choice among `candidates`, and its chance of paying."""
        forecast = sampler.forecast(self.curves, np.array([entry.index for entry in self._history], dtype=int))
        # The order also breaks ties, as when no sample gains anything: by the estimate, and then at random.
        estimates = _approximate_gain(*forecast.moments(), self._best_score, charges)[candidates]
        shortlist = candidates[np.argsort(-estimates, kind="stable")[:_SHORTLIST]]
        futures = forecast.sample(shortlist, self._samples, rng)
        if futures.shape != (len(shortlist), self._segments, self._samples):
            raise ValueError(f"The sampler must give [configurations, segments, samples], got shape {futures.shape}.")
        gains, probabilities = acquisition(futures, self._best_score, charges[shortlist])
        if np.isnan(gains).any():
            raise ValueError(
                f"The sampler gave NaN for the future of configuration {shortlist[gains.argmax()]}. It must predict "
                "scores from 0 to 1."
            )
        return int(shortlist[gains.argmax()]), float(probabilities[gains.argmax()])

    def _regret(self) -> float:
        if self._best is None:
            return 0.0
        utilities = [entry.utility for entry in self._history]
        return estimated_regret(utilities[-1], max(utilities), float(self._utility(1.0, self._history[0].score)))

    def _segment_costs(self) -> Array:
        if self._unit == "segments":
            return np.ones(len(self._done))
        # A run that crashed at once says nothing of what a segment takes.
        timed = (self._paid > 0) & ~self._failed
        return _expected_costs(self._curves.configs, timed, self._paid[timed] / self._done[timed])


def _expected_costs(configs: Array, timed: Array, costs: Array) -> Array:
    """`costs` where `timed`; elsewhere a ridge regression of their logarithm, within their range; 0 without any."""
    if not timed.any():
        return np.zeros(len(configs))
    centred, logs = configs - configs[timed].mean(0), np.log(costs)
    seen = centred[timed]
    coefficients = np.linalg.solve(seen.T @ seen + 0.1 * np.eye(configs.shape[1]), seen.T @ logs)
    expected = np.exp(np.clip(logs.mean() + centred @ coefficients, logs.min(), logs.max()))
    expected[timed] = costs
    return expected
