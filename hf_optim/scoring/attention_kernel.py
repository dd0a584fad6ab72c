"""Flash attention over a packed row, in Triton: one call for all its sequences, on keys and values where they lie.

Query i sees key j if first[i] <= j <= i < end[j]. That covers shared prefixes, sliding windows and chunks. Pairs of
blocks in which no query sees a key are never visited. PyTorch's variable-length kernels would need a copy of each
shared prefix, and have neither soft-capping nor sinks.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad


class _BlockPattern(NamedTuple):
    """Which queries see which keys. In the two lists, each block has a row: a count, then that many blocks."""

    first: Tensor  # (tokens,)
    end: Tensor  # (tokens,)
    key_blocks: Tensor  # (blocks, 1 + blocks): what each block of queries sees
    query_blocks: Tensor  # (blocks, 1 + blocks): what sees each block of keys
    block: int


def block_size(query: Tensor, value: Tensor) -> int:
    """The most tokens whose queries, keys and values fit the device's shared memory."""
    width = _padded(max(query.shape[-1], value.shape[-1])) * query.element_size()
    is_roomy = query.is_cuda and torch.cuda.get_device_capability(query.device) == (9, 0)  # Hopper
    return min(max((32768 if is_roomy else 16384) // width, 16), 64 if query.element_size() == 2 else 32)


def block_pattern(first: Tensor, end: Tensor, block: int) -> _BlockPattern:
    """Built on the device, without waiting for it."""
    tokens = len(first)
    earliest = pad(first, (0, -tokens % block), value=tokens).view(-1, block).amin(1)
    latest = pad(end, (0, -tokens % block)).view(-1, block).amax(1)
    starts = torch.arange(0, tokens, block, device=first.device)
    meets = ((earliest[:, None] < starts + block) & (starts[:, None] < latest)).tril()

    def listed(matrix: Tensor) -> Tensor:
        order = matrix.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
        return torch.cat([matrix.sum(1, keepdim=True), order], 1).int().contiguous()

    return _BlockPattern(first.int(), end.int(), listed(meets), listed(meets.T), block)


def flash_attention(
    query: Tensor,  # (tokens, heads, size)
    key: Tensor,  # (tokens, key-value heads, size)
    value: Tensor,  # (tokens, key-value heads, value size)
    pattern: _BlockPattern,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,  # (heads,): a logit that joins each softmax, and has no value
) -> Tensor:
    tensors = (tensor.contiguous() for tensor in (query, key, value))
    return _FlashAttention.apply(*tensors, sinks, pattern, scale, softcap)


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        pattern: _BlockPattern,
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        tokens, heads, size = query.shape
        output = query.new_empty(tokens, heads, value.shape[2])
        log_sums = query.new_empty(heads, tokens, dtype=torch.float32)
        ctx.pattern, ctx.grid = pattern, (len(pattern.key_blocks), heads)
        tile = pattern.block * _padded(max(size, value.shape[2]))
        ctx.options = {
            **{"first_ptr": pattern.first, "end_ptr": pattern.end, "tokens": tokens, "scale": scale},
            **{"SOFTCAP": softcap, "HEADS": heads, "KV_HEADS": key.shape[1], "BLOCK": pattern.block},
            **{"SIZE": size, "WIDTH": _padded(size), "V_SIZE": value.shape[2], "V_WIDTH": _padded(value.shape[2])},
            "num_warps": 8 if tile > 8192 else 4,
            "num_stages": 2 if tile * query.element_size() <= 32768 and query.element_size() == 2 else 1,
        }
        with torch.cuda.device_of(query):
            _forward[ctx.grid](query, key, value, sinks, output, log_sums, pattern.key_blocks, **ctx.options)
        ctx.save_for_backward(query, key, value, sinks, output, log_sums)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_sums = ctx.saved_tensors
        # Keys and values get a gradient from each query head, so that no two programs write to one place.
        grad_query, grad_key, grad_value = map(torch.empty_like, (query, query, output))
        deltas = torch.empty_like(log_sums)
        shared = query, key, value, grad.contiguous(), log_sums, deltas
        with torch.cuda.device_of(query):
            _backward_queries[ctx.grid](*shared, output, grad_query, ctx.pattern.key_blocks, **ctx.options)
            _backward_keys[ctx.grid](*shared, grad_key, grad_value, ctx.pattern.query_blocks, **ctx.options)
        if key.shape[1] < query.shape[1]:
            grad_key, grad_value = (part.unflatten(1, (key.shape[1], -1)).sum(2) for part in (grad_key, grad_value))
        grad_sinks = -((sinks[:, None] - log_sums).exp() * deltas).sum(1) if ctx.needs_input_grad[3] else None
        return grad_query, grad_key, grad_value, grad_sinks, None, None, None


def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit
def _tile(ptr, block, head, tokens, HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Pointers to one head of a block of tokens, and which of them lie inside the tensor."""
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    ptr += (block.to(tl.int64) * BLOCK * HEADS + head) * SIZE
    return ptr + (rows * HEADS * SIZE + columns), (block * BLOCK + rows < tokens) & (columns < SIZE)


@triton.jit
def _load(ptr, block, head, tokens, HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    ptrs, inside = _tile(ptr, block, head, tokens, HEADS, SIZE, WIDTH, BLOCK)
    return tl.load(ptrs, mask=inside, other=0.0)


@triton.jit
def _store(ptr, values, block, head, tokens, HEADS: tl.constexpr, SIZE: tl.constexpr):
    ptrs, inside = _tile(ptr, block, head, tokens, HEADS, SIZE, values.shape[1], values.shape[0])
    tl.store(ptrs, values.to(ptr.dtype.element_ty), mask=inside)


@triton.jit
def _dot(left, right):
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def _logits(products, i, j, first, end, scale, SOFTCAP: tl.constexpr):
    """The logits of queries i for keys j, masked, and their derivative by the products."""
    logits, derivative = products * scale, scale
    if SOFTCAP is not None:
        tanh = 2 * tl.sigmoid(logits * (2 / SOFTCAP)) - 1
        logits, derivative = SOFTCAP * tanh, scale * (1 - tanh * tanh)
    return tl.where((first <= j) & (j <= i) & (i < end), logits, -float("inf")), derivative


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    q_ptr, k_ptr, v_ptr, sinks_ptr, out_ptr, log_sums_ptr, list_ptr, first_ptr, end_ptr, tokens, scale,
    SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, V_SIZE: tl.constexpr, V_WIDTH: tl.constexpr,
):  # fmt: skip
    block, head = tl.program_id(0), tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    i = block * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(first_ptr + i, mask=i < tokens, other=0)
    q = _load(q_ptr, block, head, tokens, HEADS, SIZE, WIDTH, BLOCK)

    # An online softmax, which starts with the sink as its only logit. Without one, the first key outweighs it wholly.
    peak = tl.full([BLOCK], -1e30, tl.float32)
    if sinks_ptr is not None:
        peak = tl.maximum(peak, tl.load(sinks_ptr + head).to(tl.float32))
    mass = tl.full([BLOCK], 1.0, tl.float32)
    out = tl.zeros([BLOCK, V_WIDTH], tl.float32)
    list_ptr += block * (tl.num_programs(0) + 1)
    for place in range(tl.load(list_ptr)):
        other = tl.load(list_ptr + 1 + place)
        j = other * BLOCK + tl.arange(0, BLOCK)
        end = tl.load(end_ptr + j, mask=j < tokens, other=0)
        k = _load(k_ptr, other, kv_head, tokens, KV_HEADS, SIZE, WIDTH, BLOCK)
        v = _load(v_ptr, other, kv_head, tokens, KV_HEADS, V_SIZE, V_WIDTH, BLOCK)
        logits, _ = _logits(_dot(q, tl.trans(k)), i[:, None], j[None, :], first[:, None], end[None, :], scale, SOFTCAP)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, rescale = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
        mass = mass * rescale + tl.sum(weights, 1)
        out = out * rescale[:, None] + _dot(weights, v)
        peak = new_peak
    _store(out_ptr, out / mass[:, None], block, head, tokens, HEADS, V_SIZE)
    tl.store(log_sums_ptr + head * tokens + i, peak + tl.log(mass), mask=i < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _backward_queries(
    q_ptr, k_ptr, v_ptr, grad_ptr, log_sums_ptr, deltas_ptr, out_ptr, grad_q_ptr, list_ptr, first_ptr, end_ptr,
    tokens, scale, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, V_SIZE: tl.constexpr, V_WIDTH: tl.constexpr,
):  # fmt: skip
    """Also writes each query's delta, the product of its output and that output's gradient."""
    block, head = tl.program_id(0), tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    i = block * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(first_ptr + i, mask=i < tokens, other=0)
    log_sums = tl.load(log_sums_ptr + head * tokens + i, mask=i < tokens, other=0.0)
    q = _load(q_ptr, block, head, tokens, HEADS, SIZE, WIDTH, BLOCK)
    grad = _load(grad_ptr, block, head, tokens, HEADS, V_SIZE, V_WIDTH, BLOCK)
    out = _load(out_ptr, block, head, tokens, HEADS, V_SIZE, V_WIDTH, BLOCK)
    deltas = tl.sum(out.to(tl.float32) * grad.to(tl.float32), 1)
    tl.store(deltas_ptr + head * tokens + i, deltas, mask=i < tokens)

    grad_q = tl.zeros([BLOCK, WIDTH], tl.float32)
    list_ptr += block * (tl.num_programs(0) + 1)
    for place in range(tl.load(list_ptr)):
        other = tl.load(list_ptr + 1 + place)
        j = other * BLOCK + tl.arange(0, BLOCK)
        end = tl.load(end_ptr + j, mask=j < tokens, other=0)
        k = _load(k_ptr, other, kv_head, tokens, KV_HEADS, SIZE, WIDTH, BLOCK)
        v = _load(v_ptr, other, kv_head, tokens, KV_HEADS, V_SIZE, V_WIDTH, BLOCK)
        products = _dot(q, tl.trans(k))
        logits, derivative = _logits(products, i[:, None], j[None, :], first[:, None], end[None, :], scale, SOFTCAP)
        weights = tl.exp(logits - log_sums[:, None])
        grad_q += _dot(weights * (_dot(grad, tl.trans(v)) - deltas[:, None]) * derivative, k)
    _store(grad_q_ptr, grad_q, block, head, tokens, HEADS, SIZE)


@triton.jit(do_not_specialize=["tokens"])
def _backward_keys(
    q_ptr, k_ptr, v_ptr, grad_ptr, log_sums_ptr, deltas_ptr, grad_k_ptr, grad_v_ptr, list_ptr, first_ptr, end_ptr,
    tokens, scale, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, V_SIZE: tl.constexpr, V_WIDTH: tl.constexpr,
):  # fmt: skip
    """Here a tile has a row for each key, and a column for each query."""
    block, head = tl.program_id(0), tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    j = block * BLOCK + tl.arange(0, BLOCK)
    end = tl.load(end_ptr + j, mask=j < tokens, other=0)
    k = _load(k_ptr, block, kv_head, tokens, KV_HEADS, SIZE, WIDTH, BLOCK)
    v = _load(v_ptr, block, kv_head, tokens, KV_HEADS, V_SIZE, V_WIDTH, BLOCK)

    grad_k, grad_v = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, V_WIDTH], tl.float32)
    list_ptr += block * (tl.num_programs(0) + 1)
    for place in range(tl.load(list_ptr)):
        other = tl.load(list_ptr + 1 + place)
        i = other * BLOCK + tl.arange(0, BLOCK)
        first = tl.load(first_ptr + i, mask=i < tokens, other=0)
        log_sums = tl.load(log_sums_ptr + head * tokens + i, mask=i < tokens, other=0.0)
        deltas = tl.load(deltas_ptr + head * tokens + i, mask=i < tokens, other=0.0)
        q = _load(q_ptr, other, head, tokens, HEADS, SIZE, WIDTH, BLOCK)
        grad = _load(grad_ptr, other, head, tokens, HEADS, V_SIZE, V_WIDTH, BLOCK)
        products = _dot(k, tl.trans(q))
        logits, derivative = _logits(products, i[None, :], j[:, None], first[None, :], end[:, None], scale, SOFTCAP)
        weights = tl.exp(logits - log_sums[None, :])
        grad_v += _dot(weights, grad)
        grad_k += _dot(weights * (_dot(v, tl.trans(grad)) - deltas[None, :]) * derivative, q)
    _store(grad_k_ptr, grad_k, block, head, tokens, HEADS, SIZE)
    _store(grad_v_ptr, grad_v, block, head, tokens, HEADS, V_SIZE)
