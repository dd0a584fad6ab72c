"""Pretraining a very small Llama on a text file: the task of the optimizers' quality benchmarks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from _data import read_text
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parameters_to_vector
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

VOCABULARY = 1024
LENGTH = 64
HELD_OUT_ROWS = 384
CURVE_ROWS = 64
CURVE_POINTS = 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    batch: int  # rows of LENGTH tokens, over all workers
    steps: int


@dataclass(frozen=True)
class Corpus:
    train: Tensor  # one run of token ids
    tuning: Tensor  # rows from the first half of the validation text, which choose the settings
    report: Tensor  # rows from its second half, which give the figures


@cache
def load_corpus(folder: Path | None, name: str) -> Corpus:
    train, validation = (read_text(folder, name, split) for split in ("train", "validation"))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([train], VOCABULARY, show_progress=False)
    train_ids, held_out = (torch.tensor(tokenizer.encode(text).ids, device=DEVICE) for text in (train, validation))
    halves = held_out.unfold(0, LENGTH + 1, LENGTH).chunk(2)
    return Corpus(train_ids, *(half[:HELD_OUT_ROWS] for half in halves))


def small_llama(size: Size, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=size.width,
        intermediate_size=size.width * 8 // 3 // 8 * 8,
        num_hidden_layers=size.layers,
        num_attention_heads=size.width // 32,
        use_cache=False,
    )
    return LlamaForCausalLM(config).to(DEVICE)


def loss_of(model: nn.Module, rows: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


def batches(corpus: Corpus, size: Size, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    windows = corpus.train.unfold(0, LENGTH + 1, 1)
    for _ in range(size.steps):
        yield windows[torch.randint(len(windows), (size.batch,), generator=generator)]


@torch.no_grad()
def mean_loss(model: nn.Module, rows: Tensor) -> float:
    loss = sum(loss_of(model, part).item() * len(part) for part in rows.split(32)) / len(rows)
    return loss if math.isfinite(loss) else math.inf


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> Any:
    """GaLore's: a tenth of the steps to warm up, then a cosine down to a tenth of the peak."""
    return get_cosine_with_min_lr_schedule_with_warmup(optimizer, steps // 10, steps, min_lr_rate=0.1)


def pretrain(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    corpus: Corpus,
    size: Size,
    seed: int,
    backward: Callable[[Tensor], None],
    curve_points: int = CURVE_POINTS,
) -> dict[str, Any]:
    """`backward(rows)` leaves the gradients of a batch in the model."""
    scheduler, curve = schedule(optimizer, size.steps), []
    for step, rows in enumerate(batches(corpus, size, seed), 1):
        backward(rows)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step * curve_points % size.steps < curve_points:
            curve.append((step, mean_loss(model, corpus.report[:CURVE_ROWS])))
    return {"tuning": mean_loss(model, corpus.tuning), "loss": mean_loss(model, corpus.report), "curve": curve}


def sharpness(model: nn.Module, rows: Tensor, iterations: int = 12) -> float:
    """The largest eigenvalue of the loss's Hessian, by Lanczos iteration."""
    weights = list(model.parameters())
    with sdpa_kernel(SDPBackend.MATH):  # the others have no second derivative
        gradient = parameters_to_vector(torch.autograd.grad(loss_of(model, rows), weights, create_graph=True))
    vector, basis, products = gradient.detach(), [], []
    for _ in range(iterations):
        basis.append(vector / vector.norm())
        products.append(parameters_to_vector(torch.autograd.grad(gradient, weights, basis[-1], retain_graph=True)))
        span = torch.stack(basis)
        vector = products[-1] - span.T @ (span @ products[-1])
    reduced = span @ torch.stack(products).T
    return torch.linalg.eigvalsh(reduced)[-1].item() if reduced.isfinite().all() else math.inf
