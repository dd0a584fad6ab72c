"""The paper's method."""

import math
from functools import partial

import pytest
import torch
from torch import nn

from hf_optim import SADL
from hf_optim.optim.sadl import pieces
from hf_optim.optim.sadl.sketch import Sketch, hadamard_columns
from tests import tiny
from tests.optim.cases import Bowl, assert_equal, dense_sketch, run

KINDS = ["srht", "count_sketch", "gaussian"]
paper = partial(SADL, exchange="updates")
DOUBLE = torch.empty(0, dtype=torch.float64)


def expanded(sketch, numbers):
    return torch.cat([values.clone() for _, values in sketch.expand(numbers)])


def test_the_columns_are_those_of_the_walsh_hadamard_transform():
    transform = torch.eye(16)
    for half in (1, 2, 4, 8):  # the butterfly passes
        p, q = transform.view(16, -1, 2, half).unbind(2)
        transform = torch.stack([p + q, p - q], 2).view(16, 16)
    assert hadamard_columns(16, torch.tensor([11, 0, 6])).equal(transform[:, [11, 0, 6]])


@pytest.mark.parametrize("kind", KINDS)
def test_expanding_is_the_transpose_of_compressing_across_chunks_and_tensors(kind, monkeypatch):
    monkeypatch.setattr(pieces, "_CPU_CHUNK", 128)
    sizes = [100, 3, 0, 290, 30]
    sketch, matrix = Sketch(sizes, 0.25, kind, 7, DOUBLE), dense_sketch(sizes, 0.25, kind, 7)
    vector, numbers = torch.randn(423).double(), torch.randn(len(matrix)).double()
    torch.testing.assert_close(sketch.compress(vector.split(sizes)), matrix @ vector)
    torch.testing.assert_close(expanded(sketch, numbers), matrix.T @ numbers)
    assert len(matrix) == 6 * 16 + 10


@pytest.mark.parametrize(("kind", "error"), [("srht", 7.0), ("count_sketch", 127 / 16), ("gaussian", 129 / 16)])
def test_the_estimate_is_unbiased_with_the_textbook_error(kind, error):
    vector = torch.randn(256, generator=torch.Generator().manual_seed(0)).double() + 1
    sketches = (Sketch([256], 1 / 8, kind, seed, DOUBLE) for seed in range(1000))
    errors = torch.stack([expanded(sketch, sketch.compress([vector])) - vector for sketch in sketches]) / vector.norm()
    assert errors.square().sum(1).mean().item() == pytest.approx(error, rel=0.04)
    assert errors.mean(0).square().sum() < 1.5 * error / 1000


def test_equal_blocks_get_unrelated_noise():
    vector = torch.randn(2048, generator=torch.Generator().manual_seed(0)).double().repeat(2)
    sketch = Sketch([4096], 0.01, "srht", 0, DOUBLE)
    assert torch.corrcoef(expanded(sketch, sketch.compress([vector])).view(2, -1))[0, 1].abs() < 0.15


@pytest.mark.parametrize("compression", [0.001, 0.01, 0.03, 0.5])
@pytest.mark.parametrize("size", [20_000, 1_234_567])
def test_the_asked_share_is_sent(compression, size):
    count = len(Sketch([size], compression, "srht", 0, torch.empty(0)).compress([None]))
    assert count / size == pytest.approx(compression, rel=0.032)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_without_compression_it_is_adamw(amsgrad):
    ours, theirs = Bowl(), Bowl()
    options = {"lr": 0.1, "weight_decay": 0.1, "amsgrad": amsgrad, "betas": (0.9, 0.5)}
    expected = run(theirs, torch.optim.AdamW(theirs.parameters(), **options), range(6))
    torch.testing.assert_close(run(ours, paper(ours.parameters(), compression=1, **options), range(6)), expected)


def test_its_own_clipping_is_that_of_the_mean_gradient():
    ours, theirs = Bowl(), Bowl()
    optimizer = torch.optim.AdamW(theirs.parameters(), 0.1, eps=0.1, weight_decay=0)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(theirs.parameters(), 2.0) and None)
    sadl = paper(ours, 0.1, compression=1, eps=0.1, max_grad_norm=2.0)
    torch.testing.assert_close(run(ours, sadl, range(4)), run(theirs, optimizer, range(4)))


def test_the_splits_first_step_does_not_explode():
    model = Bowl(torch.float32, [(256, 256)])
    start = model.weights[0].clone()
    assert (run(model, paper(model, lr=1.0, split=True), [0])["weights.0"] - start).abs().max() < 10


def test_inside_a_round_the_weights_rest_until_flush():
    short, cut = Bowl(), Bowl()
    optimizer = paper(cut, 1e-3, compression=0.25, local_steps=5)
    assert_equal(run(cut, optimizer, range(3)), tiny.weights(short))
    optimizer.flush()
    assert_equal(tiny.weights(cut), run(short, paper(short, 1e-3, compression=0.25, local_steps=3), range(3)))


def test_a_non_finite_local_step_is_left_out_of_its_round():
    clean, model = Bowl(), Bowl()
    optimizer = paper(model, 1e-3, compression=0.25, local_steps=3)
    (model(9) * math.nan).backward()
    with pytest.warns(RuntimeWarning, match="not finite at step 1"):
        optimizer.step()
    optimizer.zero_grad()
    assert_equal(
        run(model, optimizer, range(2)), run(clean, paper(clean, 1e-3, compression=0.25, local_steps=2), range(2))
    )
