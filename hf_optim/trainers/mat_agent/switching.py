"""What both methods share: the intervals between decisions, and the file that holds their state."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainerCallback

from hf_optim.utils.files import read_record, write_record

Recipe = dict[str, str]  # each agent's option

_STATE_NAME = "mat_agent.json"
_FORMAT_VERSION = 2


def write_state(folder: Path, method: str, content: Mapping[str, Any]) -> None:
    write_record(folder / _STATE_NAME, _FORMAT_VERSION, {"method": method, **content}, indent=1)


@contextmanager
def read_state(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the method and its state. A block that trips over the state reports the file as damaged."""
    file = folder / _STATE_NAME
    if not file.exists():
        raise ValueError(f"{folder} has no {_STATE_NAME}, so it is not MAT-Agent's. Start a new run from it.")
    with read_record(file, _FORMAT_VERSION, "Resume from an earlier checkpoint.") as content:
        yield content.pop("method", "bandit"), content  # version 1 had no other method


class Method:
    """A way to choose recipes during one call of `train`. Every rank calls each hook, except `save`."""

    choice: Recipe  # what the next step trains with

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def options(self) -> dict[str, list[str]]:
        raise NotImplementedError

    @property
    def decisions(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def details(self, step: int) -> dict[str, Any]:
        """For the card: how the weights of this step were trained."""
        raise NotImplementedError

    def save(self, folder: Path, resumable: bool) -> None:
        raise NotImplementedError

    def begin(self) -> None:
        """The model, the optimizer and the scheduler are ready."""

    def record_loss(self, loss: Tensor) -> None:
        """Takes each batch's loss."""

    def gather_losses(self) -> None:
        """Comes before each save."""

    def interval_ended(self) -> None:
        """Comes before the interval's evaluation."""

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        """Takes the evaluation before the first step, and the one after each interval."""

    def end(self) -> None:
        """Training is over."""

    def _log(self, recipe: Recipe, **figures: float) -> None:
        # Numbers only, as most trackers drop text.
        chosen = {f"{agent}/{name}": 1 for agent, name in recipe.items()}
        self._trainer.log({f"agents/{name}": value for name, value in (figures | chosen).items()})


class SwitchingCallback(TrainerCallback):
    """Ends each interval with an evaluation. The method decides before that step's checkpoint, which so holds it."""

    def __init__(self, trainer: Any, method: Method) -> None:
        self._trainer, self.method = trainer, method
        self._is_due = False
        self._evaluated_at: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.method.begin()
        self._is_due, self._evaluated_at = state.global_step == 0, None
        if self._is_due and not args.eval_on_start:
            self._trainer.evaluate()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trainer._forget_thresholds()
        is_over = state.global_step % args.decision_steps == 0 if args.decision_steps else state.epoch % 1 == 0
        if is_over or state.global_step >= state.max_steps:
            self.method.interval_ended()
            self._is_due = control.should_evaluate = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._evaluated_at == state.global_step:
            control.should_evaluate = False

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.method.end()

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        """Takes each evaluation of the validation rows. Those within an interval change nothing."""
        self._evaluated_at = self._trainer.state.global_step
        if not self._is_due:
            return
        self._is_due = False
        if self._evaluated_at == 0 and not math.isfinite(metrics["eval_loss"]):
            raise FloatingPointError("The untrained model's logits on `eval_dataset` are not finite. Check for NaN.")
        self.method.evaluated(metrics)
