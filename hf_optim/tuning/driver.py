"""Running any Trainer for a searcher: checking it, training a trial, and pausing it."""

import gc
import logging
import math
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import (
    PreTrainedTokenizerBase,
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    set_seed,
)
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import SaveStrategy

from hf_optim.scoring.architecture import name_of
from hf_optim.scoring.fingerprint import digest, digest_tokenizer
from hf_optim.trainers.arguments import shareable_arguments
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.checkpoints import saving_live_names
from hf_optim.trainers.identity import adapter_key, data_key, decisive_settings, row_digests, weights_key
from hf_optim.trainers.optimizers import check_tunable
from hf_optim.tuning.folder import RESULTS
from hf_optim.tuning.space import Params
from hf_optim.utils.folders import as_if_locked, check_inputs
from hf_optim.utils.logging import get_logger
from hf_optim.utils.patching import replaced

logger = get_logger(__name__)

# Raising these shortens a run, so the check of its length uses their highest values.
SHORTENING = ("per_device_train_batch_size", "gradient_accumulation_steps")
Build = Callable[[Params], Trainer]
_LOG_NAME = "output.log"


def _last_step(optimizer_steps: int, segment: int, segments: int) -> int:
    return math.ceil(optimizer_steps * segment / segments)


class _Pause(TrainerCallback):
    """Saves and stops after `segment` of `segments` equal ones. The schedule still spans the whole run."""

    def __init__(self, segment: int, segments: int) -> None:
        self._segment, self._segments = segment, segments
        self._is_due = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        _check_long_enough(state.max_steps, self._segments)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        end = _last_step(state.max_steps, self._segment, self._segments)
        self._is_due = self._segment < self._segments and state.global_step >= end
        control.should_training_stop |= self._is_due
        # What happens at an epoch's end may draw random numbers, so it comes before the checkpoint only if it is real.
        control.should_save = self._is_due and not state.epoch.is_integer()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_save = self._is_due and state.epoch.is_integer()
        control.should_evaluate &= not self._is_due or state.epoch.is_integer()


def _check_pausable(trainer: Trainer, segments: int) -> None:
    args = trainer.args
    for name in ("save_only_model", "ignore_data_skip"):
        if getattr(args, name):
            raise ValueError(f"With `{name}`, a paused trial would not go on where it stopped. Switch it off.")
    _check_long_enough(trainer.set_initial_training_values(args, trainer.get_train_dataloader())[-1], segments)


def _check_long_enough(optimizer_steps: int, segments: int) -> None:
    if optimizer_steps < segments:
        raise ValueError(
            f"A run has {optimizer_steps} optimizer steps, which cannot be cut into `segments={segments}`. Lower "
            "`segments` or the largest batch size, or train for longer."
        )


class Driver:
    """Trial N works in `trials/N` of the study's folder. Each run of it gets a trainer of its own."""

    def __init__(self, folder: Path, metric: str, seed: int) -> None:
        self._folder, self._metric, self._seed = folder, metric, seed

    def probe(self, build: Build, params: Params, segments: int = 1) -> tuple[float, dict[str, Any]]:
        """Build and check one trainer before any trial. Returns its metric before training, and its identity."""
        trainer = self._build(build, params)
        check_inputs(self._folder, [name_of(trainer.model)], RESULTS)
        if trainer.args.load_best_model_at_end:
            logger.warning("Trials are judged where they stop, so `load_best_model_at_end` is switched off for them.")
        if segments > 1:
            _check_pausable(trainer, segments)
        held_out = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"": trainer.eval_dataset}
        optimizer, tokenizer = trainer.optimizer, trainer.processing_class
        splits = [trainer.train_dataset, *held_out.values()]
        is_tokenizer = isinstance(tokenizer, PreTrainedTokenizerBase)
        identity = {
            "class": type(trainer).__name__,
            "optimizer": [trainer.optimizer_cls_and_kwargs, optimizer and [type(optimizer), optimizer.defaults]],
            "args": decisive_settings(trainer.args),
            "model": digest([weights_key(trainer), adapter_key(trainer.model)]),
            "train_dataset": data_key(trainer.train_dataset),
            "eval_dataset": [data_key(rows) for rows in held_out.values()],
            # The keys above do not cover the contents of rows outside a `Dataset`.
            "rows": digest([row_digests(rows) for rows in splits if not isinstance(rows, Dataset)]),
            "tokenizer": digest(is_tokenizer and [digest_tokenizer(tokenizer), tokenizer.chat_template]),
        }
        return self._evaluate(trainer), identity

    def train(
        self, build: Build, params: Params, trial: int, report: Callable[[str], None], part: tuple[int, int] = (1, 1)
    ) -> tuple[float, Callable[[Path], None]]:
        """Train up to the end of a `part`, such as segment 2 of 5, from the trial's checkpoint if it has one.

        Returns the metric, and a function that saves the model.
        """
        folder = self.trial_folder(trial)
        with _output_to(folder / _LOG_NAME):
            trainer = self._build(build, params)
            trainer.args.output_dir, trainer.args.save_total_limit = str(folder), None
            trainer.args.save_strategy, trainer.args.load_best_model_at_end = SaveStrategy.NO, False
            trainer.args.overwrite_output_dir = True  # the study has checked the folder
            trainer.add_callback(_Pause(*part))
            trainer.add_callback(_Reporter(report))
            checkpoint = next(iter(self.checkpoints(trial)), None)
            with saving_live_names(trainer.model):
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            return self._evaluate(trainer), partial(_save, trainer)

    def trial_folder(self, trial: int) -> Path:
        return self._folder / "trials" / str(trial)

    def checkpoints(self, trial: int) -> list[Path]:
        """Latest first."""
        found = self.trial_folder(trial).glob("checkpoint-*")
        return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")), reverse=True)

    def keep_checkpoint(self, trial: int, part: tuple[int, int] | None) -> None:
        """Delete all but the whole checkpoint at the end of `part`."""
        for checkpoint in self.checkpoints(trial):
            if part is None or not _is_at_end_of(checkpoint, *part):
                (checkpoint / TRAINER_STATE_NAME).unlink(missing_ok=True)  # first, so that half of one is not kept
                shutil.rmtree(checkpoint)

    def _build(self, build: Build, params: Params) -> Trainer:
        gc.collect()  # the last trainer's cycles hold a model
        set_seed(self._seed)  # a trial that is built again must start from the same weights
        with as_if_locked(self._folder):  # a trainer may name it as its `output_dir`
            trainer = build(dict(params))
        if not isinstance(trainer, Trainer):
            raise TypeError(f"`build` must return a `transformers.Trainer`, not {type(trainer).__name__}.")
        if trainer.eval_dataset is None:
            raise ValueError(
                "Trials are compared on held-out rows, but there are none. Give the trainer an `eval_dataset`, or the "
                "recipe a `test_split_size`."
            )
        check_tunable(trainer, params)
        if trainer.args.push_to_hub:
            raise ValueError("With `push_to_hub` every trial would be pushed. Switch it off, and upload `best` later.")
        for callback in (PrinterCallback, ProgressCallback):
            trainer.remove_callback(callback)
        if not isinstance(trainer, RunMixin):
            trainer._save = partial(_save_without_secrets, trainer, trainer._save)
        return trainer

    def _evaluate(self, trainer: Trainer) -> float:
        metrics = trainer.evaluate()
        if self._metric not in metrics:
            names = [name for name in metrics if name.startswith("eval_")]
            hint = "".join(f" Did you mean `{match}`?" for match in get_close_matches(self._metric, names, n=1))
            raise ValueError(f"The trainer reports no `{self._metric}`.{hint} Choose `metric` from {names}.")
        return float(metrics[self._metric])


class _Reporter(TrainerCallback):
    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._report(f"step {state.global_step}/{state.max_steps}")


def _save(trainer: Trainer, destination: Path) -> None:
    with _output_to(Path(trainer.args.output_dir, _LOG_NAME)):
        trainer.save_model(str(destination))


def _save_without_secrets(trainer: Trainer, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A stock trainer pickles all of its config beside the model."""
    with replaced(trainer, args=shareable_arguments(trainer.args)):
        save(*args, **kwargs)


def _is_at_end_of(checkpoint: Path, segment: int, segments: int) -> bool:
    try:
        state = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME))
    except (OSError, ValueError):
        return False
    return state.global_step == _last_step(state.max_steps, segment, segments)


@contextmanager
def _output_to(file: Path) -> Iterator[None]:
    """Send a trial's output to a file. The first trainer has shown its warnings; repeats would bury the bar."""
    file.parent.mkdir(parents=True, exist_ok=True)
    libraries = [logging.getLogger(name) for name in (None, "transformers", "datasets", "huggingface_hub")]
    handlers = [
        handler
        for library in libraries
        for handler in library.handlers
        if type(handler) is logging.StreamHandler and handler.stream in (sys.stderr, sys.stdout)
    ]
    with file.open("a", encoding="utf-8") as log, redirect_stdout(log), redirect_stderr(log), ExitStack() as stack:
        for handler in handlers:
            stack.callback(handler.setStream, handler.setStream(log))
        yield
