"""The story model learns WikiText-2 under a KL limit, a fixed KL penalty or replay, on the same rows in the same order.

The learning rate is the best of 1e-3, 3e-3 and 1e-2 for the penalty, on rows from the training files. The figures are
from the validation files, but for those of the retained prompts.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _common import QUIET, Results, mean_and_error, print_table
from _data import read_text
from _sip_stories import story_model, windows
from datasets import Dataset, disable_progress_bars
from matplotlib.figure import Figure
from scipy.interpolate import PchipInterpolator
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from hf_optim import ConstrainedConfig, ConstrainedTrainer
from hf_optim.trainers.constrained.kl_limit import rows_of_step

SETTINGS: dict[str, Any] = {"steps": 200, "batch": 8, "rate": 3e-3, "retained": 256, "per_step": 4, "held_out": 128}
SWEEPS = {"Limit": (0.06, 0.15), "Penalty": (0.6, 1.2, 2.4, 4.8), "Replay": (1.0, 3.0), "Plain": (0.0,)}
_PROMPT_TOKENS, _NEW_TOKENS, _TEST_ROWS = 16, 32, 256
Runs = dict[tuple[str, float], list[dict[str, float]]]


class _Answers:
    """Prompts with their continuations, and the initial model's whole distribution at each of those tokens."""

    def __init__(self, initial: Any, prompts: list[list[int]], continuations: list[list[int]]) -> None:
        pairs = list(zip(prompts, continuations, strict=True))
        self._ids = pad_sequence([torch.tensor(p + c[:-1]) for p, c in pairs], batch_first=True).to(initial.device)
        shares = [torch.tensor([0.0] * (len(p) - 1) + [1 / len(c)] * len(c)) for p, c in pairs]
        self._shares = pad_sequence(shares, batch_first=True).to(initial.device)
        with torch.no_grad():
            self._initial = initial(self._ids, use_cache=False).logits.log_softmax(2)

    def kl(self, model: Any, rows: Any) -> Tensor:
        """From the full logits, so that the penalty and the judge share no arithmetic with the trainer."""
        initial, present = self._initial[rows], model(self._ids[rows], use_cache=False).logits.log_softmax(2)
        return ((initial.exp() * (initial - present)).sum(2) * self._shares[rows]).sum(1)

    def mean_kl(self, model: Any) -> float:
        return torch.cat([self.kl(model, rows) for rows in torch.arange(len(self._ids)).split(32)]).mean().item()


def _loss(model: Any, rows: Tensor) -> Tensor:
    rows = rows.to(model.device)
    return model(rows, labels=rows, use_cache=False).loss


class _AddsTerm(TrainerCallback):
    """A fixed weight times a term on the retained rows that `ConstrainedTrainer` would read in this step."""

    def __init__(self, term: Any, weight: float) -> None:
        self._term, self._weight = term, weight

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        rows = rows_of_step(range(SETTINGS["retained"]), state.global_step, SETTINGS["per_step"], args.seed)
        (self._weight * self._term(model, rows).mean()).backward()


class _Task:
    def __init__(self, data: Path | None, model: str, seed: int) -> None:
        self._model, self._seed, self._tokenizer = model, seed, AutoTokenizer.from_pretrained(model)

        def rows(name: str, split: str, count: int, seed: int) -> Tensor:
            return windows(self._tokenizer, read_text(data, name, split), count, seed)

        new = rows("wikitext2", "train", SETTINGS["steps"] * SETTINGS["batch"], seed).tolist()
        self._new = Dataset.from_dict({"input_ids": new, "labels": new})
        self._test = rows("wikitext2", "validation", _TEST_ROWS, 0)
        self._stories = rows("tinystories", "train", SETTINGS["retained"], seed)
        self._unseen_stories = rows("tinystories", "validation", SETTINGS["held_out"], 0)
        self._answers: list[_Answers] = []

    def _trainer(self, method: str, value: float, folder: str) -> Any:
        options = {**QUIET, "output_dir": folder, "seed": self._seed, "learning_rate": SETTINGS["rate"], "bf16": False}
        options |= {"max_steps": SETTINGS["steps"], "per_device_train_batch_size": SETTINGS["batch"]}
        options |= {"activation_checkpointing": False, "pad_to_multiple_of": None, "logging_strategy": "no"}
        if method == "Limit":
            limit = {"kl_limit": value, "max_new_tokens": _NEW_TOKENS, "retained_per_step": SETTINGS["per_step"]}
            retained, held_out = (
                Dataset.from_dict({"prompt": self._tokenizer.batch_decode(rows[:, :_PROMPT_TOKENS])})
                for rows in (self._stories, self._unseen_stories)
            )
            config = ConstrainedConfig(**options, **limit, retained_batch_size=32)
            data = {"train_dataset": self._new, "retained_dataset": retained, "retained_eval_dataset": held_out}
            return ConstrainedTrainer(self._model, config, **data)
        terms = {
            "Penalty": lambda model, rows: self._answers[0].kl(model, rows),
            "Replay": lambda model, rows: _loss(model, self._stories[rows]),
        }
        callbacks = [_AddsTerm(terms[method], value)] if method in terms else []
        return SFTTrainer(self._model, SFTConfig(**options), train_dataset=self._new, callbacks=callbacks)

    def run(self, method: str, value: float) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            if not self._answers:  # all methods get the continuations that the trainer draws with this seed
                sampler = self._trainer("Limit", 1.0, folder)
                sampler.measure_retained()
                drawn = sampler._limit._all_prompts.values()
                self._answers = [_Answers(sampler.model, rows._prompts, rows.continuations) for rows in drawn]
            trainer = self._trainer(method, value, folder)
            trainer.remove_callback(PrinterCallback)
            start = time.process_time()
            trainer.train()
            found = {"seconds": time.process_time() - start}
            trainer.save_model()
            if method == "Limit":
                found |= {f"reported_{name}": figure for name, figure in trainer.retained_metrics.items()}
                found |= trainer._limit.details()
            return found | self.judge(folder)

    @torch.no_grad()
    def judge(self, folder: str) -> dict[str, float]:
        model = AutoModelForCausalLM.from_pretrained(folder)
        found = dict(zip(("kl", "held_out_kl"), (answers.mean_kl(model) for answers in self._answers), strict=False))
        for name, rows in {"new": self._test, "stories": self._unseen_stories}.items():
            found[name] = statistics.fmean(_loss(model, part).item() for part in rows.split(32))
        return found


def _penalty_at(runs: Runs, seed: int, axis: str, forgetting: float) -> float:
    """The new task's loss on a smooth curve through the seed's sweep. It is NaN beyond the sweep's ends."""
    points = sorted(
        (runs["Penalty", weight][seed][axis], runs["Penalty", weight][seed]["new"]) for weight in SWEEPS["Penalty"]
    )
    xs, losses = np.array(points).T
    return float(PchipInterpolator(np.log(xs), losses, extrapolate=False)(np.log(forgetting)))


def compare(data: Path | None, output: Path, seeds: int) -> Runs:
    disable_progress_bars()
    model, results = story_model(data, output / "sip_stories"), Results(output / "sip_forgetting.json", SETTINGS)
    runs: Runs = {(method, value): [] for method, values in SWEEPS.items() for value in values}
    for seed in range(seeds):
        task = _Task(data, model, seed)
        for (method, value), own in runs.items():
            own.append(results.get(f"{method} {value}, seed {seed}", task.run, method, value))
    start = task.judge(model)
    print(f"\nBefore tuning, the loss is {start['new']:.3f} on WikiText and {start['stories']:.3f} on stories.")

    forms = {"kl": ".4f", "held_out_kl": ".4f", "stories": ".3f", "new": ".3f", "seconds": ".1f"}
    print_table(
        ("Method", "KL, retained", "KL, held out", "Loss on stories", "Loss on WikiText", "CPU seconds"),
        (
            (f"{method} {value}", *(mean_and_error([run[name] for run in own], form) for name, form in forms.items()))
            for (method, value), own in runs.items()
        ),
    )

    def gaps(limit: float, axis: str) -> str:
        own = enumerate(runs["Limit", limit])
        return mean_and_error([run["new"] - _penalty_at(runs, seed, axis, run[axis]) for seed, run in own], "+.3f")

    print("\nThe KL as a share of its limit, and the loss on WikiText less the penalty's at equal forgetting:")
    print_table(
        ("Limit", "Share, by seed", "At equal retained KL", "At equal held-out KL", "At equal loss on stories"),
        (
            (
                limit,
                ", ".join(f"{run['kl'] / limit:.2%}" for run in runs["Limit", limit]),
                *(gaps(limit, axis) for axis in ("kl", "held_out_kl", "stories")),
            )
            for limit in SWEEPS["Limit"]
        ),
    )
    return runs


def draw(runs: Runs, file: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    titles = {"held_out_kl": "KL divergence on held-out prompts", "stories": "Loss on held-out stories"}
    styles = {"Penalty": ("Fixed KL penalty", "o-"), "Replay": ("Replay", "s-"), "Limit": ("kl_limit", "D")}
    for ax, (axis, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for method, (label, style) in styles.items():
            sweep = [runs[method, value] for value in SWEEPS[method]]
            xs, ys = ([statistics.fmean(run[name] for run in own) for own in sweep] for name in (axis, "new"))
            ax.plot(xs, ys, style, label=label)
        ax.set(xlabel=title, ylabel="Loss on the new task")
        ax.legend()
    figure.savefig(file, dpi=80)
