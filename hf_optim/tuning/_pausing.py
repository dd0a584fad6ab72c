"""Stopping a Trainer part of the way, at a checkpoint from which it goes on as if it had never stopped."""

import math
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

# The more of these, the fewer optimizer steps there are to cut into segments.
SHORTENING = ("per_device_train_batch_size", "gradient_accumulation_steps")


def last_step(optimizer_steps: int, segment: int, segments: int) -> int:
    return math.ceil(optimizer_steps * segment / segments)


class Pause(TrainerCallback):
    """Saves and stops after `segment` of `segments` equal ones. The schedule still spans the whole run."""

    def __init__(self, segment: int, segments: int) -> None:
        self._segment, self._segments = segment, segments
        self._is_due = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        check_long_enough(state.max_steps, self._segments)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        end = last_step(state.max_steps, self._segment, self._segments)
        self._is_due = self._segment < self._segments and state.global_step >= end
        control.should_training_stop |= self._is_due
        # What happens at an epoch's end may draw random numbers, so it comes before the checkpoint only if it is real.
        control.should_save = self._is_due and not state.epoch.is_integer()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_save = self._is_due and state.epoch.is_integer()
        control.should_evaluate &= not self._is_due or state.epoch.is_integer()


def check_pausable(trainer: Trainer, segments: int) -> None:
    args = trainer.args
    for name in ("save_only_model", "ignore_data_skip"):
        if getattr(args, name):
            raise ValueError(f"With `{name}`, a paused trial would not go on where it stopped. Switch it off.")
    check_long_enough(trainer.set_initial_training_values(args, trainer.get_train_dataloader())[-1], segments)


def check_long_enough(optimizer_steps: int, segments: int) -> None:
    if optimizer_steps < segments:
        raise ValueError(
            f"A run has {optimizer_steps} optimizer steps, which cannot be cut into `segments={segments}`. Lower "
            "`segments` or the largest batch size, or train for longer."
        )
