"""Stopping at a loss that is not finite, before it reaches the weights."""

import math
from collections.abc import Sized
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import Trainer as _Parent
else:
    _Parent = object


def non_finite_loss(step: int, rows: list[int] | None) -> FloatingPointError:
    where = "" if rows is None else f", on the rows {rows}"
    return FloatingPointError(
        f"The loss is not finite at step {step}{where}. Lower the learning rate, or use bf16 for fp16."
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


class StopsAtNonFiniteLoss(_Parent):
    """A mixin for trainers whose batches do not say which rows they hold."""

    _place = (-1, 0)  # the step, and the micro-batch within it

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        step = self.state.global_step
        self._place = step, self._place[1] + 1 if self._place[0] == step else 0
        loss = super().training_step(model, inputs, num_items_in_batch)
        if not loss.isfinite():
            place, self._place = self._place, (-1, 0)
            raise non_finite_loss(step + 1, self._rows_at(*place))
        return loss

    def _rows_at(self, step: int, micro_batch: int) -> list[int] | None:
        """Found by running the sampler again, where its order follows from the seed."""
        order, seeded = self.args.train_sampling_strategy, self.args.accelerator_config.use_seedable_sampler
        if not isinstance(self.train_dataset, Sized) or not (order == "sequential" or (order == "random" and seeded)):
            return None
        loader, accumulation = self.get_train_dataloader(), self.args.gradient_accumulation_steps
        epoch, place = divmod(step, math.ceil(len(loader) / accumulation))
        loader.set_epoch(epoch)
        return next(islice(loader.batch_sampler, place * accumulation + micro_batch, None), None)
