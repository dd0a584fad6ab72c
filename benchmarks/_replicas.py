"""A very small Llama whose replicas run in one batched pass, and SADL's rivals on it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from _data import read_text
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

SETTINGS = {"vocabulary": 1024, "width": 48, "layers": 2, "length": 64, "rows_per_rank": 4, "steps": 400}
VOCABULARY, WIDTH, LAYERS, LENGTH, ROWS_PER_RANK, STEPS = SETTINGS.values()
HEAD, INNER = 24, WIDTH * 8 // 3
_ANGLES = torch.outer(torch.arange(LENGTH), 1e4 ** -(torch.arange(0, HEAD, 2) / HEAD))
_ROTATION = torch.polar(torch.ones_like(_ANGLES), _ANGLES)[:, None, None]


@dataclass(frozen=True)
class Corpus:
    """Rows of token ids. The two halves of the validation text choose the settings and give the figures."""

    train: Tensor
    tuning: Tensor
    report: Tensor


@cache
def load_corpus(folder: Path | None, name: str) -> Corpus:
    texts, tokenizer = [read_text(folder, name, split) for split in ("train", "validation")], ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:1], VOCABULARY, show_progress=False)
    train, held_out = (torch.tensor(tokenizer.encode(text).ids) for text in texts)
    tuning, report = held_out.unfold(0, LENGTH + 1, LENGTH).chunk(2)
    return Corpus(train.unfold(0, LENGTH + 1, 1), tuning[:128], report[:384])


class Llama(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        layer = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 2 * INNER), (INNER, WIDTH)]
        shapes = [(VOCABULARY, WIDTH), *layer * LAYERS, (WIDTH, VOCABULARY)]
        self.matrices = nn.ParameterList(0.02 * torch.randn(shape, generator=generator) for shape in shapes)
        self.gains = nn.ParameterList(torch.ones(WIDTH) for _ in range(2 * LAYERS + 1))

    def forward(self, rows: Tensor) -> Tensor:
        return summed_loss([self], rows)


def summed_loss(replicas: Sequence[Llama], rows: Tensor) -> Tensor:
    """The sum of each replica's mean loss on its own share of the rows."""
    count = len(replicas)
    matrices = map(torch.stack, zip(*(replica.matrices for replica in replicas), strict=True))
    gains = map(torch.stack, zip(*(replica.gains for replica in replicas), strict=True))

    def project(hidden: Tensor) -> Tensor:
        """The next RMS norm, with its gain folded into the next matrix."""
        return functional.rms_norm(hidden, [WIDTH], eps=1e-6) @ (next(gains)[..., None] * next(matrices))

    hidden = next(matrices).gather(1, rows[:, :-1].reshape(count, -1, 1).expand(-1, -1, WIDTH))
    for _ in range(LAYERS):
        turned, value = project(hidden).view(len(rows), LENGTH, 3, -1, HEAD).split(2, 2)
        turned = torch.view_as_real(torch.view_as_complex(turned.unflatten(-1, (-1, 2))) * _ROTATION).flatten(-2)
        query, key, value = (part.transpose(1, 2) for part in (*turned.unbind(2), value.squeeze(2)))
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + attended.transpose(1, 2).reshape(count, -1, WIDTH) @ next(matrices)
        gate, up = project(hidden).chunk(2, -1)
        hidden = hidden + (functional.silu(gate) * up) @ next(matrices)
    return count * functional.cross_entropy(project(hidden).flatten(0, 1), rows[:, 1:].flatten())


def batches(corpus: Corpus, ranks: int, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    for _ in range(STEPS):
        yield corpus.train[torch.randint(len(corpus.train), (ranks * ROWS_PER_RANK,), generator=generator)]


def training(optimizers: Sequence[Any], loss_of: Callable[[Tensor], Tensor], data: Iterator[Tensor]) -> Iterator[int]:
    """Takes the steps, with Trainer's clipping, and yields their numbers. The rate warms up, then falls to a tenth."""
    schedules = [
        get_cosine_with_min_lr_schedule_with_warmup(optimizer, STEPS // 10, STEPS, min_lr_rate=0.1)
        for optimizer in optimizers
    ]
    for step, rows in enumerate(data, 1):
        for optimizer in optimizers:
            getattr(optimizer, "train", lambda: None)()
        loss_of(rows).backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        yield step


@torch.no_grad()
def mean_loss(model: Llama, rows: Tensor) -> float:
    loss = sum(model(part).item() * len(part) for part in rows.split(16)) / len(rows)
    return loss if math.isfinite(loss) else math.inf


def adamw(model: Llama, lr: float, beta1: float = 0.9) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr, (beta1, 0.999), weight_decay=0, fused=True)


def with_power_sgd(model: Llama, seed: int) -> nn.Module:
    """PyTorch's hook at its smallest rank, after the two dense steps that it needs."""
    # One bucket, since its chained collectives can cross between buckets on gloo.
    wrapper = DistributedDataParallel(model, bucket_cap_mb=4096)
    wrapper.register_comm_hook(powerSGD_hook.PowerSGDState(None, 1, 2, random_seed=seed), powerSGD_hook.powerSGD_hook)
    return wrapper


@torch.no_grad()
def diloco_round(outer: torch.optim.Optimizer, shared: Llama, replicas: Sequence[Llama]) -> None:
    """The outer step on the replicas' mean change, from which they all go on (Douillard et al., 2023)."""
    for weight, *copies in zip(shared.parameters(), *(replica.parameters() for replica in replicas), strict=True):
        weight.grad = weight - torch.stack(copies).mean(0)
    outer.step()
    for replica in replicas:
        replica.load_state_dict(shared.state_dict())


@contextmanager
def all_reduced_bytes() -> Iterator[list[int]]:
    sizes, all_reduce = [], dist.all_reduce

    def counting(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        sizes.append(tensor.nbytes)
        return all_reduce(tensor, *args, **kwargs)

    with mock.patch.object(dist, "all_reduce", counting):
        yield sizes
