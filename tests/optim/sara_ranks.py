"""Run by `test_sara_ranks.py` on two ranks. Each scenario's weights and decompositions go to FOLDER/RANK.pt."""

import math
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from hf_optim import SARA
from hf_optim.optim.sara import subspace
from hf_optim.utils.shards import whole

SHAPES = [(8, 6), (5, 9), (6, 6), (3, 4, 5), (7, 2), (4,)]
STEPS, INTERVAL = 7, 3
VARIANTS = {
    "plain": {},
    "paper": {"inner": "adam"},
    "fira": {"inner": "adam", "residual": True, "moments": "transport"},
    "bf16": {},
}


class Matrices(nn.Module):
    """Its gradients are exact in any dtype, so that their mean over ranks is too."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in SHAPES)

    def forward(self, step, ranks):
        generators = [torch.Generator().manual_seed(2 * step + rank) for rank in ranks]
        slopes = [sum(torch.randint(-8, 9, shape, generator=g) for g in generators) / len(ranks) for shape in SHAPES]
        return sum((weight * slope.to(weight.device)).sum() for weight, slope in zip(self.weights, slopes, strict=True))


def build(weights, **options):
    return SARA(weights, **{"lr": 1e-2, "rank": 3, "update_interval": INTERVAL, **options})


def train(model, optimizer, ranks, spoil=lambda step: None, steps=STEPS):
    """The weights, and how many matrices this process decomposed."""
    with mock.patch.object(subspace, "gram_spectrum", wraps=subspace.gram_spectrum) as spectrum:
        for step in range(steps):
            model(step, ranks).backward()
            spoil(step)
            optimizer.step()
            model.zero_grad()
    return [whole(weight.detach()) for weight in model.parameters()], spectrum.call_count


def variant(name, ranks, wrap=lambda model: model):
    model = wrap(Matrices(torch.bfloat16 if name == "bf16" else torch.float64))
    return train(model, build(model.parameters(), **VARIANTS[name]), ranks)


def unlike(case, rank, is_alone=False):
    """The ranks' optimizers differ. Alone, it is what this rank's optimizer would do with the mean gradients."""
    model = Matrices()
    weights = list(model.weights)

    def spoil(step):
        if case == "a missing gradient" and (rank, step) == (1, 0):
            weights[0].grad = None
        if case == "a skipped step" and (rank, step) == (0, 3):
            weights[-1].grad.fill_(math.inf)
        if case == "an overflow on all" and step == 0:
            weights[0].grad.fill_(math.inf)

    held = weights[rank::2] if case == "other parameters" else weights
    optimizer = build(held, rank=2 + rank) if case == "another rank" else build(held)
    with warnings.catch_warnings(action="ignore"):
        wrapped, ranks = (model, [0, 1]) if is_alone else (DistributedDataParallel(model), [rank])
        return train(wrapped, optimizer, ranks, spoil)


UNLIKE = ("a missing gradient", "a skipped step", "an overflow on all", "other parameters", "another rank")


def own_expert(rank):
    model = Matrices()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["weights.0"])
    return train(DistributedDataParallel(model), build(model.parameters()), [rank])


def uneven_inputs(rank):
    """One rank takes a step more, between two refreshes."""
    wrapper = DistributedDataParallel(Matrices())
    with wrapper.join():
        return train(wrapper, build(wrapper.parameters()), [rank], steps=4 + rank)


def main(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    found = {case: unlike(case, rank) for case in UNLIKE}
    for name in VARIANTS:
        found[name, "ddp"] = variant(name, [rank], DistributedDataParallel)
        found[name, "fsdp"] = variant(name, [rank], lambda model: fully_shard(model, mesh=mesh))
    found |= {"own expert": own_expert(rank), "uneven inputs": uneven_inputs(rank)}
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
