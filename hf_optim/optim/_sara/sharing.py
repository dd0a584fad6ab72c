"""Refreshes on several ranks: one rank decomposes each matrix, and sends the basis to the others."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hf_optim._shards import whole
from hf_optim.optim._precision import working_dtype
from hf_optim.optim._sara.subspace import basis_shape
from hf_optim.optim._state import Slot


def shared_bases(
    slots: list[Slot], ranks: dist.ProcessGroup, choose: Callable[[Slot, Tensor], Tensor]
) -> Iterator[tuple[Slot, Tensor]]:
    """Each slot with its new basis. All `ranks` must pass the same slots, in the same order.

    The work goes in rounds of one matrix for each rank, so a rank never holds more than two gathered gradients.
    """
    # Matrices of like size go together, as a round takes as long as its largest.
    slots = sorted(slots, key=lambda slot: (min(slot.weight.shape[-2:]), slot.weight.numel()))
    for first in range(0, len(slots), ranks.size()):
        turn = slots[first : first + ranks.size()]
        own = _own_basis(turn, ranks.rank(), choose)
        for owner, slot in enumerate(turn):
            shape, weight = basis_shape(slot.weight, slot.group["rank"]), slot.weight
            basis = own if owner == ranks.rank() else None
            if basis is None:
                basis = torch.empty(shape, dtype=working_dtype(weight), device=weight.device)
            dist.broadcast(basis, group=ranks, group_src=owner)
            yield slot, basis


def _own_basis(turn: list[Slot], rank: int, choose: Callable[[Slot, Tensor], Tensor]) -> Tensor | None:
    own = None
    for owner, slot in enumerate(turn):  # every rank takes part in every gather, before any starts to decompose
        assert slot.weight.grad is not None
        if owner == rank:
            own = whole(slot.weight.grad)
        else:
            whole(slot.weight.grad)
    return None if own is None else choose(turn[rank], own)


class Agreement:
    """Finds the refreshes that all DDP replicas are about to do.

    Unlike FSDP2's shards, replicas may differ in what is due: an optimizer may hold a part of the model or weights of
    its own, and a rank may lack a gradient or skip a step. So the ranks compare notes, at steps that they have agreed
    on beforehand. Other steps need no exchange.
    """

    def __init__(self) -> None:
        self._steps_to_wait = 0

    def common(self, wrapper: DistributedDataParallel, due: list[Slot], wait: int) -> list[Slot]:
        """Those of `due` that are due on every rank, in one order. Call it at every step, even a skipped one.

        `wait` is the number of coming steps in which this rank will have nothing to refresh.
        """
        if self._steps_to_wait > 0:
            self._steps_to_wait -= 1
            return []
        by_weight = {slot.weight: slot for slot in due}
        named = wrapper.module.named_parameters()
        slots = [by_weight.get(weight) for name, weight in named if name not in wrapper.parameters_to_ignore]
        widths = [0 if slot is None else slot.group["rank"] for slot in slots]
        # One exchange gives both the lowest width and the highest.
        notes = torch.tensor([wait, *widths, *(-width for width in widths)], device=wrapper.device)
        dist.all_reduce(notes, dist.ReduceOp.MIN, group=wrapper.process_group)
        self._steps_to_wait, *bounds = notes.tolist()
        lowest, highest = bounds[: len(slots)], [-bound for bound in bounds[len(slots) :]]
        return [slot for slot, low, high in zip(slots, lowest, highest, strict=True) if slot and low == high]
