"""The callback that ends an interval, rewards the agents and applies their next choice."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from hf_optim._logging import get_logger
from hf_optim.scoring._ranks import gather_over_ranks
from hf_optim.trainers._mat_agent.reward import Measurement, has_diverged, reward
from hf_optim.trainers._mat_agent.state import Fallback, RunState

logger = get_logger(__name__)

_MOST_DIVERGENCES_IN_A_ROW = 10


class Switching(TrainerCallback):
    """A decision is made within the evaluation at an interval's last step, so a checkpoint of that step holds it."""

    def __init__(self, trainer: Trainer, run: RunState) -> None:
        self._trainer = trainer
        self.start(run)

    def start(self, run: RunState, checkpoint: Path | None = None) -> None:
        self.run, self.choice, self._checkpoint = run, run.agents.ask(), checkpoint
        self._losses: list[Tensor] = []  # left on the device, so that no step waits for it
        self._is_due = False
        self._evaluated_at: int | None = None

    def note(self, loss: Tensor) -> None:
        self._losses.append(loss.detach())

    def gather_losses(self) -> None:
        if self._losses:
            ranks = gather_over_ranks(torch.stack(self._losses).tolist())
            self.run.batch_losses += [loss for losses in ranks for loss in losses]
            self._losses = []

    def save(self, folder: Path, resumable: bool) -> None:
        self.run.save(folder)
        if resumable and self.run.batch_losses:  # between intervals the model is its own fallback
            self._fallback.save(folder)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fallback = Fallback(self._trainer.model, self._checkpoint)
        self._apply()
        self._is_due = self.run.before is None
        if self._is_due and not args.eval_on_start:
            self._trainer.evaluate()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trainer._thresholds = None
        is_over = state.global_step % args.decision_steps == 0 if args.decision_steps else state.epoch % 1 == 0
        if is_over or state.global_step >= state.max_steps:
            self._is_due = control.should_evaluate = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._evaluated_at == state.global_step:
            control.should_evaluate = False

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.gather_losses()

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        """Takes each evaluation of the validation rows. Those within an interval change nothing."""
        self._evaluated_at = self._trainer.state.global_step
        if not self._is_due:
            return
        self._is_due = False
        # The first rank's, since unlike hosts may round differently, and must not choose differently.
        now = gather_over_ranks(Measurement(*(metrics[f"eval_{name}"] for name in Measurement._fields)))[0]
        if self.run.before is not None:
            self._decide(self.run.before, now)
        elif has_diverged(now):
            raise FloatingPointError("The untrained model's logits on `eval_dataset` are not finite. Check for NaN.")
        else:
            self._keep(now)

    def _decide(self, before: Measurement, after: Measurement) -> None:
        trainer, run, args = self._trainer, self.run, self._trainer.args
        self.gather_losses()
        cost = sum(args._costs().get(option, 0.0) for option in self.choice.values())
        earned = reward(before, after, run.batch_losses, cost, args._reward_weights())
        diverged = has_diverged(after, run.batch_losses)
        run.agents.tell(earned)
        run.decisions.append({"step": trainer.state.global_step, **self.choice, "reward": earned, "undone": diverged})
        run.batch_losses = []
        # Numbers only, as most trackers drop text.
        trainer.log({"agents/reward": earned, **{f"agents/{agent}/{name}": 1 for agent, name in self.choice.items()}})
        if diverged:
            self._undo()
        else:
            self._keep(after)
        self.choice = run.agents.ask()
        self._apply()

    def _apply(self) -> None:
        choice, trainer = self.choice, self._trainer
        trainer.lr_scheduler.switch(choice["optimizer"], choice["schedule"], trainer.state.global_step)

    def _keep(self, measurement: Measurement) -> None:
        scaler = self._trainer.accelerator.scaler
        self.run.before, self.run.scaler = measurement, scaler and scaler.state_dict()
        self._fallback = Fallback(self._trainer.model)

    def _undo(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        self._fallback.restore()
        trainer.lr_scheduler.switching.forget()
        trainer._thresholds = None
        if trainer.accelerator.scaler and self.run.scaler:  # it has halved its scale at each bad step, perhaps to 0
            trainer.accelerator.scaler.load_state_dict(self.run.scaler)
        latest = [decision["undone"] for decision in self.run.decisions[-_MOST_DIVERGENCES_IN_A_ROW:]]
        if all(latest) and (len(latest) == _MOST_DIVERGENCES_IN_A_ROW or state.global_step >= state.max_steps):
            raise FloatingPointError(
                f"The loss was not finite in each of the last {len(latest)} intervals. Lower `learning_rate`, use bf16 "
                "for fp16, or check the training rows for NaN."
            )
        logger.warning("The interval up to step %d diverged with %s, and is undone.", state.global_step, self.choice)
