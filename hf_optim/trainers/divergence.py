"""Stopping a run that diverges: at a loss that is not finite, before it reaches the weights, or one that explodes."""

import math
from collections.abc import Callable, Sequence, Sized
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState

from hf_optim.utils.logging import get_logger
from hf_optim.utils.ranks import gather_over_ranks
from hf_optim.utils.shards import local

logger = get_logger(__name__)

# A loss has exploded once it stays, for so many steps, above both this multiple of the first step's and this level.
# The level is for preference losses, which start near 0.
_STEPS, _FACTOR, _LEVEL = 8, 5, 10


def non_finite_loss(step: int, rows: list[int] | None) -> FloatingPointError:
    where = "" if rows is None else f", on the rows {rows}"
    return FloatingPointError(
        f"The loss is not finite at step {step}{where}. Lower the learning rate, use bf16 in place of fp16, or check "
        "the data for NaN."
    )


class LossWatch:
    """Notes the rows whose loss is not finite, without making the device run dry."""

    def __init__(self) -> None:
        self._notes: list[tuple[Tensor, torch.cuda.Event | None]] = []

    def add(self, losses: Tensor, row_index: Tensor) -> None:
        rows = torch.where(losses.isfinite(), -1, row_index).to("cpu", non_blocking=losses.is_cuda)
        self._notes.append((rows, torch.cuda.current_stream(losses.device).record_event() if losses.is_cuda else None))

    def check(self, step: int) -> None:
        """Needs only the forward passes to have ended, so a backward pass that is queued keeps the device busy."""
        notes, self._notes = self._notes, []
        for _, copied in notes:
            if copied is not None:
                copied.synchronize()
        if rows := [row for noted, _ in notes for row in noted.tolist() if row >= 0]:
            raise non_finite_loss(step, rows)


class StopsAtDivergence(TrainerCallback):
    """Losses wait on the device, and are read when Trainer logs, evaluates or saves, which waits for it anyway.

    Args:
        running_loss: Trainer's sum of the losses since it last logged.
        scale: The size of an ordinary loss.
        recovers: The trainer undoes what diverges, so only the end of the run is judged.
    """

    def __init__(self, running_loss: Callable[[], Tensor], scale: float = 1.0, recovers: bool = False) -> None:
        self._running_loss, self._scale, self._recovers = running_loss, scale, recovers
        self.losses: list[float] = []  # the first step's, and the latest ones
        self._unread: list[Tensor] = []

    def start(self, earlier: Sequence[float] = ()) -> None:
        """`earlier` are the `losses` at the checkpoint that is resumed."""
        self.losses, self._unread = list(earlier), []

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step == 0:
            self.start()
        elif not self.losses:
            self.start([entry["loss"] for entry in state.log_history if "loss" in entry])

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._before = self._running_loss().clone()

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._unread.append(self._running_loss() - self._before)
        is_last = state.global_step >= state.max_steps
        if is_last or control.should_log or control.should_evaluate or control.should_save:
            self._check(state.global_step, is_last)

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._check(state.global_step, is_last=False)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, model: Any = None, **kwargs: Any) -> None:
        holds_best = args.load_best_model_at_end and state.best_model_checkpoint is not None
        self._check(state.global_step, is_last=not holds_best)
        # No loss has seen the last update.
        weights = [local(weight.detach()) for weight in model.parameters() if weight.requires_grad]
        # The extremes tell, and need no temporaries of an embedding's size.
        extremes = (torch.stack(weight.aminmax()) for weight in weights if weight.numel())
        if not all(gather_over_ranks(all(pair.isfinite().all() for pair in extremes))):
            raise FloatingPointError("Training ended with weights that are not finite. Lower the learning rate.")

    def check_held_out(self, loss: float, before: float | None) -> None:
        """For the weights after the last step."""
        limit = max(self._limit, _FACTOR * abs(before or 0))
        if not loss <= limit and (before is None or math.isfinite(before)):
            raise FloatingPointError(
                f"Training has diverged: the held-out loss ends at {loss:.4g}, so nothing is saved. Lower the "
                "learning rate."
            )
        if before is not None and loss - before > max(abs(before) / 2, 0.1):
            logger.warning(
                "The held-out loss has risen from %.4g to %.4g: the saved model is worse on it.", before, loss
            )

    @property
    def is_high(self) -> bool:
        return bool(self.losses) and self.losses[-1] > self._limit

    @property
    def _limit(self) -> float:
        return max(_FACTOR * abs(self.losses[0]), _LEVEL * self._scale) if self.losses else math.inf

    def _check(self, step: int, is_last: bool) -> None:
        if self._unread:
            ranks, self._unread = gather_over_ranks(torch.stack(self._unread).tolist()), []
            new = [
                fmean(losses) if all(map(math.isfinite, losses)) else math.nan for losses in zip(*ranks, strict=True)
            ]
            bad = [place for place, loss in enumerate(new) if math.isnan(loss)]
            if bad and not self._recovers:
                raise non_finite_loss(step - len(new) + bad[0] + 1, None)
            losses = self.losses + [0.0 if math.isnan(loss) else loss for loss in new]
            self.losses = losses[:1] + losses[1:][-_STEPS:]
        high = [loss > self._limit for loss in self.losses[1:]]
        stays = len(high) >= _STEPS and all(high[-_STEPS:]) and not self._recovers
        ends_high = is_last and len(high) >= 2 and (all(high[-3:]) or (high[-1] and sum(high[-_STEPS:]) > _STEPS / 2))
        if stays or ends_high:
            raise FloatingPointError(
                f"Training has diverged: the loss rose from {self.losses[0]:.4g} to {self.losses[-1]:.4g} by step "
                f"{step}. Lower the learning rate."
            )


def rows_at(trainer: Trainer, step: int, micro_batch: int) -> list[int] | None:
    """A batch's rows, found by running the sampler again, where its order follows from the seed."""
    args = trainer.args
    order, seeded = args.train_sampling_strategy, args.accelerator_config.use_seedable_sampler
    if not isinstance(trainer.train_dataset, Sized) or not (order == "sequential" or (order == "random" and seeded)):
        return None
    loader, accumulation = trainer.get_train_dataloader(), args.gradient_accumulation_steps
    epoch, place = divmod(step, math.ceil(len(loader) / accumulation))
    loader.set_epoch(epoch)
    return next(islice(loader.batch_sampler, place * accumulation + micro_batch, None), None)
