"""Several of SADL's ranks in one process. Only the link between them is replaced."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from hf_optim import SADL
from hf_optim.optim.sadl.exchange import Arrival, Link


class MemoryLink(Link):
    """`mail` holds the messages on their way, by collective and receiver. `sent` counts the bytes to other ranks."""

    def __init__(self, rank: int, size: int, mail: dict[tuple[int, int], list[Future[Tensor]]]) -> None:
        self.rank, self.size, self._mail = rank, size, mail
        self.sent = self._calls = 0

    def all_gather(self, message: Tensor) -> Arrival:
        return self.all_to_all(message.expand(self.size, *message.shape))

    def all_to_all(self, shards: Tensor) -> Arrival:
        self._calls += 1
        self.sent += shards[1:].nbytes
        for receiver, shard in enumerate(shards):
            inbox = self._mail.setdefault((self._calls, receiver), [Future() for _ in shards])
            inbox[self.rank].set_result(shard)
        key = self._calls, self.rank

        def arrival() -> Tensor:
            result = torch.stack([message.result(timeout=60) for message in self._mail[key]])
            del self._mail[key]
            return result

        return arrival


class EchoLink(Link):
    """Answers as if every rank had sent the same: all of one rank's work, and no traffic. For one device."""

    def __init__(self, size: int) -> None:
        self.rank, self.size = 0, size

    def all_gather(self, message: Tensor) -> Arrival:
        return lambda: message.repeat(self.size, 1, 1)

    def all_to_all(self, shards: Tensor) -> Arrival:
        return lambda: shards


class LinkedSADL(SADL):
    def __init__(self, link: Link, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.link: Any = link

    def _link(self) -> Link:
        return self.link


def linked_ranks(models: Sequence[Any], lr: float, **options: Any) -> list[LinkedSADL]:
    """An optimizer for each model. With rounds of two steps or more, they may step in turn."""
    mail: dict[tuple[int, int], list[Future[Tensor]]] = {}
    return [LinkedSADL(MemoryLink(rank, len(models), mail), model, lr, **options) for rank, model in enumerate(models)]


def together(work: Callable[[Any], Any], ranks: Sequence[Any]) -> list[Any]:
    """For work that waits for the other ranks, such as `flush`."""
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(work, ranks))


class OneRankOfDiLoCo:
    """SADL's peer on one device: fused AdamW, and every `local_steps` an outer Nesterov step. It compresses nothing."""

    def __init__(self, model: Any, lr: float = 1e-5, local_steps: int = 16) -> None:
        self._weights, self._local_steps, self._steps = list(model.parameters()), local_steps, 0
        self._shared = [weight.detach().clone() for weight in self._weights]
        self._inner = torch.optim.AdamW(self._weights, lr, fused=True)
        self._outer = torch.optim.SGD(self._shared, 0.7, 0.9, nesterov=True, foreach=True)

    @torch.no_grad()
    def step(self) -> None:
        self._inner.step()
        self._steps += 1
        if self._steps % self._local_steps == 0:
            for shared, change in zip(self._shared, torch._foreach_sub(self._shared, self._weights), strict=True):
                shared.grad = change
            self._outer.step()
            self._outer.zero_grad()
            torch._foreach_copy_(self._weights, self._shared)
