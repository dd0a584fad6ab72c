"""A prior over tuning tasks: learning curves that follow from a speed and a ceiling, both functions of the settings.

Too low a speed learns nothing in time. Too high a speed is noisy, ends lower or diverges. The ranges are narrow in some
tasks, so that every run learns, and span many decades in others, so that few do.
"""

import numpy as np
from scipy.special import expit

from hf_optim.tuning.curves import Array, Curves


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _settings(rng: np.random.Generator, count: int) -> tuple[Array, Array]:
    """Numeric columns, some on a grid, and the one-hot columns of a choice, if there is one."""
    numeric = rng.random((count, rng.integers(1, 11)))
    if rng.random() < 0.3:
        levels = rng.integers(2, 6, numeric.shape[1])
        numeric = np.floor(numeric * levels) / (levels - 1)
    if rng.random() < 0.7:
        return numeric, np.zeros((count, 0))
    choices = int(rng.integers(2, 7))
    return numeric, np.eye(choices)[rng.integers(choices, size=count)]


def _smooth_functions(rng: np.random.Generator, configs: Array, count: int) -> Array:
    """[count, N] random functions of about unit variance, in which some columns matter more than others."""
    columns = configs.shape[1]
    relevance = np.sqrt(rng.dirichlet(np.full(columns, 0.6)))[:, None] * log_uniform(rng, 2, 8)
    waves = np.cos((configs @ (relevance * rng.normal(size=(columns, 12))) + 7 * rng.random(12)).astype(np.float32))
    rough = log_uniform(rng, 0.05, 0.5)
    return rng.normal(0, 0.4, (count, 12)) @ waves.T + rough * rng.normal(size=(count, len(configs)))


def _beyond_thresholds(rng: np.random.Generator, numeric: Array, share: float) -> Array:
    """[N]: some settings do no harm up to a point, as a weight decay, and ever more beyond it."""
    columns = numeric.shape[1]
    upward = np.where(rng.random(columns) < 0.5, numeric, 1 - numeric)
    slopes = rng.exponential(size=columns) * (rng.random(columns) < share)
    return np.maximum(upward - rng.uniform(0.4, 0.9, columns), 0) @ slopes


def synthetic_task(rng: np.random.Generator, count: int, segments: int) -> Curves:
    """`count` complete curves."""
    numeric, choice = _settings(rng, count)
    configs, columns = np.hstack([numeric, choice]), numeric.shape[1]
    smooth = _smooth_functions(rng, configs, 6)
    by_choice = choice @ rng.normal(size=choice.shape[1])

    # The speed, in decades above the best one. `width` is the decades that the first column spans.
    width = log_uniform(rng, 0.4, 4) if rng.random() < 0.55 else rng.uniform(4, 10)
    slopes: Array = np.asarray(rng.normal(0, 0.15, columns)) * (rng.random(columns) < 0.5)
    slopes[0] = 1
    speed = width * ((numeric - 0.5) @ slopes - rng.normal(0, 0.2) - _beyond_thresholds(rng, numeric, 0.25))
    speed += log_uniform(rng, 0.05, 0.5) * (smooth[0] + by_choice)
    excess = np.maximum(speed - rng.uniform(-0.3, 0.5), 0)

    bowl = (numeric - rng.beta(2, 2, columns)) ** 2 @ rng.dirichlet(np.full(columns, 0.5))
    harm = log_uniform(rng, 0.1, 5) * bowl + log_uniform(rng, 0.05, 1) * excess**1.5
    harm += width**2 * log_uniform(rng, 0.02, 0.4) * _beyond_thresholds(rng, numeric, 0.4)
    harm += log_uniform(rng, 0.02, 0.6) * np.logaddexp(0, 2 * smooth[1] + by_choice) / 2
    # In a well-chosen space, every run that converges ends at much the same score.
    is_forgiving = rng.random() < (0.55 if width < 4 else 0.15)
    if is_forgiving:
        harm *= log_uniform(rng, 0.03, 0.4)
    start = rng.uniform(0.3, 0.45) if rng.random() < 0.5 else rng.uniform(0.02, 0.9)
    height = (1 - start) * (log_uniform(rng, 0.02, 1) if rng.random() < 0.4 else rng.uniform(0.15, 1))
    ceiling = height * np.exp(harm.min() - harm)[:, None]

    # Progress is 1 where a run has made half its gain. Faster settings gain less and less from their speed.
    time = np.arange(1, segments + 1) / segments
    if rng.random() < 0.08:  # a restart of the schedule, which repeats the curve's shape
        time = (time - 1e-9) % rng.uniform(0.3, 0.7) + 1e-9
    pace = np.minimum(speed, 0) * rng.uniform(0.6, 1) + 0.3 * np.tanh(np.maximum(speed, 0))
    progress = (
        (log_uniform(rng, 2, 20) if rng.random() < 0.5 else log_uniform(rng, 10, 300)) * 10 ** pace[:, None] * time
    )
    bend = np.exp(rng.normal(0.2, 0.45) + log_uniform(rng, 0.03, 0.25) * smooth[2])[:, None]
    # Some curves level off quickly, and others go on rising by a power law.
    power = np.exp(bend * np.log(progress))
    rise = 1 - 0.5**power if rng.random() < (0.7 if is_forgiving else 0.3) else power / (1 + power)
    # A small part of the gain, such as the labels' frequencies, is learnt much sooner than the rest.
    easy, sooner = log_uniform(rng, 0.003, 0.3), log_uniform(rng, 5, 300)
    scores = start + (1 - easy) * ceiling * rise + easy * np.sqrt(height * ceiling) * (1 - 1 / (1 + sooner * progress))
    if rng.random() < 0.5:  # overfitting
        onset = (
            log_uniform(rng, 1.5, 20)
            * np.exp(log_uniform(rng, 0.03, 0.15 if is_forgiving else 0.6) * smooth[3])[:, None]
        )
        scores -= ceiling * log_uniform(rng, 0.05, 0.8) * np.tanh(np.log1p((progress / onset) ** 2) / 3) * 1.5
    # Runs start from different models, or from different random weights.
    head_start = height * (log_uniform(rng, 0.02, 0.5) if rng.random() < 0.3 else log_uniform(rng, 5e-4, 0.01))
    scores += head_start * (smooth[4] + by_choice - 1)[:, None] * (1 - min(rng.uniform(0.5, 1.3), 1) * rise)

    noise = height * log_uniform(rng, 0.001, 0.015 if is_forgiving else 0.04) * np.exp(0.3 * smooth[5])[:, None]
    noise = noise * (log_uniform(rng, 0.03, 0.5) + rise * np.sqrt(ceiling / height))
    shocks = rng.standard_normal((2, count, segments), dtype=np.float32)
    scores += noise * (shocks[0] + 0.3 * rng.random() * shocks[1].cumsum(1))
    instability = log_uniform(rng, 0.003, 0.1) * excess**2 * np.exp(rng.normal(size=count))
    scores -= instability[:, None] * (np.abs(shocks[1]) + 1) * (0.3 + 0.7 * np.exp(-10 * rng.random() * time))
    diverges = rng.random(count) < expit(3 * (speed - rng.uniform(1, 3)))
    scores[diverges[:, None] & (time > rng.random((count, 1)) ** 4)] = 0
    return Curves(configs, scores.clip(0, 1), start if rng.random() < 0.65 else None)
