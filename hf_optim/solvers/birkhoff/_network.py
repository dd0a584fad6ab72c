"""A small network that learns to order items from the objective alone."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hf_optim._options import COUNT, POSITIVE, WHOLE
from hf_optim.solvers._inputs import as_tensor
from hf_optim.solvers._run import Run, SolverResult
from hf_optim.solvers.birkhoff._checks import TERMS, Permutation, check_items
from hf_optim.solvers.birkhoff._decomposition import cheapest
from hf_optim.solvers.birkhoff._extension import Objective, extension, sinkhorn
from hf_optim.solvers.birkhoff._problems import Problem

_SWEEPS = 10
# A confident network that is not yet balanced may leave no permutation on its positive entries.
_FLOOR = 1e-9


class OrderingNetwork(nn.Module):
    """From the features of n items, (..., n, features), to a doubly stochastic matrix of places by items.

    Each item is read beside the mean of all, so their order in the input does not matter.
    """

    def __init__(self, n: int, features: int, *, width: int = 64, seed: int = 0) -> None:
        super().__init__()
        for name, value in (("n", n), ("features", features), ("width", width)):
            COUNT.check(name, value)
        WHOLE.check("seed", seed)
        check_items(n)
        self.n, self.features = n, features
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.item = nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.Linear(width, width))
            self.places = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, width), nn.GELU())
            self.places.append(nn.Linear(width, n))

    def forward(self, items: Tensor) -> Tensor:
        own = self.item(items)
        context = own.mean(-2, keepdim=True)
        logits = self.places(torch.cat([own - context, context.expand_as(own)], -1))
        return sinkhorn(logits.transpose(-1, -2), max_steps=_SWEEPS)

    @torch.no_grad()
    def predict(self, items: Any) -> Permutation:
        """The likeliest order of one instance's items: p[i] is the item in place i. It needs no call of f."""
        return cheapest(-_log(self(self._as_input("items", items))))

    def _as_input(self, name: str, items: Any) -> Tensor:
        return as_tensor(name, items, (self.n, self.features)).to(next(self.parameters()))


@dataclass(frozen=True, kw_only=True, eq=False)
class NetworkResult(SolverResult):
    """`history["loss"]` is the mean extension of each step's batch."""

    network: OrderingNetwork


@torch.enable_grad()
def train_network(
    network: OrderingNetwork,
    sample: Callable[[np.random.Generator], tuple[Any, Objective]],
    *,
    max_steps: int = 500,
    max_seconds: float | None = None,
    seed: int = 0,
    batch_size: int = 16,
    max_terms: int = 5,
    step_size: float = 3e-3,
    progress: bool = True,
) -> NetworkResult:
    """Train a copy of `network` with Adam on the truncated extension. No solved instance is needed.

    The score is the network's own log-matrix plus Gumbel noise, so the terms are orders that it finds likely.

    Args:
        network: The start, which is left as it is.
        sample: Draws an instance from the generator it is given: the items' features (n, features), and its objective.
        batch_size: Instances in a step. Each costs `max_terms` calls of its objective.
    """
    COUNT.check("max_steps", max_steps)
    COUNT.check("batch_size", batch_size)
    WHOLE.check("seed", seed)
    POSITIVE.check("step_size", step_size)
    TERMS.check("max_terms", max_terms)
    run, rng = Run("Training the network", max_steps, max_seconds, progress), np.random.default_rng(seed)
    network = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=step_size)
    for _ in run:
        items, objectives = zip(*(_instance(sample(rng)) for _ in range(batch_size)), strict=True)
        matrices = _FLOOR + network(torch.stack([network._as_input("sample(rng)[0]", each) for each in items]))
        scores = _log(matrices) + rng.gumbel(size=matrices.shape)
        losses = [extension(*each, max_terms=max_terms) for each in zip(objectives, matrices, scores, strict=True)]
        loss = torch.stack(losses).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.record(loss=loss)
    return NetworkResult(network=network, **run.summary())


def _instance(drawn: Any) -> tuple[Any, Objective]:
    if not (isinstance(drawn, tuple | list) and len(drawn) == 2 and callable(drawn[1])):
        raise ValueError(f"`sample` must return the items' features and a function of their order, got {drawn!r:.80}.")
    if isinstance(drawn[1], Problem) and drawn[1].mask is not None:
        raise ValueError("`sample` returned a tree problem, but the network keeps to no mask. Use `minimize`.")
    return drawn[0], drawn[1]


def _log(matrix: Tensor) -> Any:
    return matrix.detach().cpu().double().clamp_min(1e-30).log().numpy()
