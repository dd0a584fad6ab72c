"""The Triton kernel beside attention in float64, a sequence at a time. Without a GPU, Triton's interpreter runs it."""

import random

import pytest
import torch
from transformers.masking_utils import chunked_causal_mask_function, sliding_window_causal_mask_function

from hf_optim.scoring.attention import ForwardPass, attending, packed_mask
from hf_optim.scoring.packing import Packer
from hf_optim.scoring.rendering import Encoded

kernel = pytest.importorskip("hf_optim.scoring.attention_kernel")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCALE = 0.2


def packed(scale=1):
    rng = random.Random(0)

    def ids(count):
        return rng.choices(range(1000), k=count * scale)

    system, start = ids(5), ids(3)
    examples = [
        Encoded(system + ids(20), [start + ids(34), start + ids(6), ids(11)]),
        Encoded(system + ids(2), [ids(9)]),
        Encoded(ids(3), [ids(2), ids(18)]),
    ]
    return Packer(packs=True)(examples).to(DEVICE)


def mask_of(batch, window=None, chunk=None):
    rule = window and sliding_window_causal_mask_function(window)
    rule = (chunk and chunked_causal_mask_function(chunk, torch.zeros(1, dtype=torch.long, device=DEVICE))) or rule
    with attending(ForwardPass(batch)):
        return packed_mask(rule, window or chunk)


def plain(batch, query, key, value, sinks, softcap=None, window=None, chunk=None):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    outputs = []
    for path, span in zip(batch.paths.split(batch.path_lengths), batch.span_lengths, strict=True):
        logits = SCALE * torch.einsum("ihd,jhd->hij", query[path], key[path])
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        j = torch.arange(len(path), device=DEVICE)
        i = j[:, None]
        sees = (j <= i) & (i - j < (window or len(path))) & (i // (chunk or len(path)) == j // (chunk or len(path)))
        weights = logits.exp() * sees
        weights = weights / (weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None]))
        outputs.append(torch.einsum("hij,jhd->ihd", weights, value[path])[-span:])
    return torch.cat(outputs)


def errors(batch, dtype, sizes, block=None, heads=(2, 1), has_sinks=False, softcap=None, **local):
    """The relative error of the output and of each gradient."""
    torch.manual_seed(0)
    tokens = batch.input_ids.numel()
    shapes = [(tokens, heads[0], sizes[0]), (tokens, heads[1], sizes[0]), (tokens, heads[1], sizes[1])]
    inputs = [torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True) for shape in shapes]
    sinks = torch.randn(heads[0], device=DEVICE, requires_grad=True) if has_sinks else None
    pattern = mask_of(batch, **local).blocks(block or kernel.block_size(inputs[0], inputs[2]), inputs[0].device)
    found = kernel.flash_attention(*inputs, pattern, SCALE, softcap, sinks)
    expected = plain(batch, *(tensor.double() for tensor in inputs), sinks, softcap, **local)
    upstream, leaves = torch.randn_like(found), inputs + [sinks] * has_sinks
    ours, theirs = ([out, *torch.autograd.grad(out, leaves, upstream.to(out))] for out in (found, expected))
    return torch.stack(
        [(a.double() - b.double()).norm() / b.double().norm() for a, b in zip(ours, theirs, strict=True)]
    )


@pytest.mark.parametrize(
    "options",
    [{"heads": (2, 2)}, {"window": 7, "has_sinks": True}, {"chunk": 20, "softcap": 0.5}],
    ids=["causal", "window and sinks", "chunks and a soft cap"],
)
def test_values_and_gradients(options):
    assert errors(packed(), torch.float32, sizes=(24, 8), block=16, **options).max() < 1e-5


def test_half_precision():
    assert errors(packed(), torch.float16, sizes=(16, 16), has_sinks=True).max() < 2e-3


@pytest.mark.parametrize("window", [None, 30])
def test_blocks_that_nobody_sees_are_skipped(window):
    batch = packed(scale=20)
    pattern = mask_of(batch, window).blocks(16, batch.paths.device)
    needed = {
        (i // 16, j // 16)
        for path in batch.paths.split(batch.path_lengths)
        for place, i in enumerate(path.tolist())
        for j in path[max(place + 1 - (window or place + 1), 0) : place + 1].tolist()
    }
    listed = {(block, other) for block, row in enumerate(pattern.key_blocks.tolist()) for other in row[1 : 1 + row[0]]}
    assert needed <= listed and len(listed) < 1.25 * len(needed)
