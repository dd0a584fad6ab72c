"""A small network that learns to order items from the objective alone."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hf_optim._options import COUNT, POSITIVE, WHOLE
from hf_optim.solvers._inputs import as_tensor, check_callable
from hf_optim.solvers._result import Curves, SolverResult
from hf_optim.solvers._run import Run
from hf_optim.solvers.birkhoff._checks import TERMS, Permutation, check_items
from hf_optim.solvers.birkhoff._decomposition import cheapest
from hf_optim.solvers.birkhoff._extension import Objective, extension, sinkhorn
from hf_optim.solvers.birkhoff._problems import Problem

_SWEEPS = 10
# A confident network that is not yet balanced may leave no permutation on its positive entries.
_FLOOR = 1e-9


class OrderingNetwork(nn.Module):
    """From the features of n items, (..., n, in_features), to a doubly stochastic matrix of places by items.

    Each item is read beside the mean of all, so their order in the input does not matter.

    Args:
        n: The number of items.
        in_features: The number of an item's features.
        hidden_size: The width of the layers.
        seed: Of the first weights.
    """

    def __init__(self, n: int, in_features: int, *, hidden_size: int = 64, seed: int = 0) -> None:
        super().__init__()
        for name, value in (("n", n), ("in_features", in_features), ("hidden_size", hidden_size)):
            COUNT.check(name, value)
        WHOLE.check("seed", seed)
        check_items(n)
        self._shape, width = (n, in_features), hidden_size
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._item = nn.Sequential(nn.Linear(in_features, width), nn.GELU(), nn.Linear(width, width))
            self._places = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, width), nn.GELU())
            self._places.append(nn.Linear(width, n))

    def forward(self, items: Tensor) -> Tensor:
        """From `items` of the shape (..., n, in_features) to matrices of the shape (..., n, n)."""
        own = self._item(items)
        context = own.mean(-2, keepdim=True)
        logits = self._places(torch.cat([own - context, context.expand_as(own)], -1))
        return sinkhorn(logits.transpose(-1, -2), max_steps=_SWEEPS)

    @torch.no_grad()
    def predict(self, items: Any) -> Permutation:
        """The likeliest order p of one instance's `items`, (n, in_features): `p[i]` is the item in place i."""
        return cheapest(-_log(self(self._as_input("items", items))))

    def _as_input(self, name: str, items: Any) -> Tensor:
        return as_tensor(name, items, self._shape).to(next(self.parameters()))


@dataclass(frozen=True, kw_only=True, eq=False)
class NetworkResult(SolverResult):
    """`history["loss"]` is the mean extension of each step's batch.

    Attributes:
        network: The trained copy.
    """

    network: OrderingNetwork

    def _curves(self) -> Curves:
        return self._recorded("loss")


@torch.enable_grad()
def train_network(
    network: OrderingNetwork,
    sample: Callable[[np.random.Generator], tuple[Any, Objective]],
    *,
    max_steps: int | None = 500,
    max_seconds: float | None = None,
    seed: int = 0,
    batch_size: int = 16,
    max_terms: int = 5,
    learning_rate: float = 3e-3,
    progress: bool = True,
) -> NetworkResult:
    """Train a copy of `network` with Adam on the truncated extension. No solved instance is needed.

    The score is the network's own log-matrix plus Gumbel noise, so the terms are orders that it finds likely.

    Args:
        network: The start, which is left as it is.
        sample: Draws an instance from the generator it is given: the items' features, and a function of their order.
        max_steps: The budget. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        seed: Of the instances and the noise.
        batch_size: Instances in a step.
        max_terms: Where each decomposition is cut, and so the calls of each instance's function.
        learning_rate: Adam's.
        progress: Show a bar on a long run.
    """
    check_callable("sample", sample, "a random generator")
    COUNT.check("batch_size", batch_size)
    WHOLE.check("seed", seed)
    POSITIVE.check("learning_rate", learning_rate)
    TERMS.check("max_terms", max_terms)
    run, rng = Run("Training the network", max_steps, max_seconds, progress), np.random.default_rng(seed)
    network = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=learning_rate)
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
