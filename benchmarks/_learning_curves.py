"""TaskSet's and NMTLC's learning curves, as complete tables of scores."""

from pathlib import Path

import numpy as np
import pandas as pd

from hf_optim.tuning.curves import Array, Curves
from hf_optim.tuning.study import ScoreScale

NMTLC_STEPS = 20
NMTLC_SETTINGS = ["initial_lr", "model_size", "ff_num_hidden", "num_layers", "batch_size", "bpe", "r"]


def _unit_range(columns: Array) -> Array:
    """Min-max scale the columns that vary, and drop the others."""
    columns = columns[:, np.ptp(columns, axis=0) > 0]
    return (columns - columns.min(0)) / np.ptp(columns, axis=0)


def _loss_scale(typical: float) -> ScoreScale:
    return ScoreScale(soft=(0.0, typical), hard=(0.0, np.inf), greater_is_better=False)


def taskset(folder: Path) -> dict[str, Curves]:
    with np.load(folder / "taskset_imdb_curves.npz") as data:
        linear = np.isin(data["config_names"], ["beta1", "beta2"])
        configs = _unit_range(np.where(linear, data["configs"], np.log(data["configs"])))
        tasks = {}
        for name, losses in zip(data["task_names"], data["valid_loss"].astype(float), strict=True):
            # The median, since a few runs have diverged by their first point.
            untrained = float(np.nanmedian(losses[:, 0]))
            scale = _loss_scale(untrained)
            tasks[name.split("imdb_")[1]] = Curves(configs, scale(losses[:, 1:]), float(scale(untrained)))
    return tasks


def nmtlc(folder: Path) -> dict[str, Curves]:
    """Log perplexity at even points of each run, from its first checkpoint to its last.

    Many curves of the models trained from scratch jump back midway. They are used as they are.
    """
    points = pd.read_csv(folder / "nmtlc_curves.csv.gz").sort_values("checkpoint")
    curves = {run: np.log(rows.to_numpy()) for run, rows in points.groupby("run")["perplexity"]}
    tasks = {}
    for corpus, runs in pd.read_csv(folder / "nmtlc_runs.csv.gz").groupby("corpus"):
        settings = runs[NMTLC_SETTINGS].to_numpy(float)
        logs = np.log(np.where(settings > 0, settings, 1))
        configs = _unit_range(np.hstack([logs, pd.get_dummies(runs["basemodel"]).to_numpy(float)]))
        grid = np.linspace(0, 1, NMTLC_STEPS)
        losses = np.array([np.interp(grid, np.linspace(0, 1, len(curves[run])), curves[run]) for run in runs["run"]])
        tasks[corpus] = Curves(configs, _loss_scale(float(losses[:, 0].mean()))(losses))
    return tasks
