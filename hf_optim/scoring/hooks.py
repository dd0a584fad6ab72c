"""What runs in place of a model's own modules for one call: the head, RMS norms and recurrent layers.

A recurrent layer's state would run from one sequence into the next, so each sequence goes through it alone, prompt
included. The rest of the model still computes a shared prefix once, and nothing is padded.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_optim.scoring.head import LogitTransform, TokenScores, scores_from_logits
from hf_optim.scoring.packing import Batch
from hf_optim.utils.patching import replaced

# Where Transformers' layers and torch's `CheckpointWrapper` keep the function that checkpoints them.
_CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")


# The head


class HeadTap:
    """Feeds the output head the scored positions alone and, where it is a plain linear map, runs it in tiles."""

    def __init__(
        self, batch: Batch, transform: LogitTransform | None, dtype: torch.dtype, score: Callable[..., TokenScores]
    ) -> None:
        self._score = score
        self._batch = batch
        self._transform = transform
        self._dtype = dtype
        self._selected = False
        self._scores: TokenScores | None = None
        self._dummy_logits: Tensor | None = None
        self._dummy_after: Tensor | None = None

    def attach(self, head: nn.Module | None, hooks: ExitStack) -> None:
        if head is None:
            return
        hooks.enter_context(head.register_forward_pre_hook(self._select_input))
        for linear in head.modules() if isinstance(head, ModulesToSaveWrapper) else [head]:
            if self._transform is not None and type(linear).forward is nn.Linear.forward:
                hooks.enter_context(replaced_forward(linear, partial(self._run_tiled, linear, self._transform)))
                hooks.enter_context(linear.register_forward_hook(self._swap_for_dummy))

    def replace_output(self, module: nn.Module, args: Any, output: Any) -> dict[str, Tensor | None]:
        """The scores and `aux_loss`."""
        scores = self._scores
        if scores is None:
            logits = output.logits[0] if self._selected else self._select(output.logits)
            scores = scores_from_logits(logits, self._batch.targets, self._dtype)
        else:
            self._dummy_after = output.logits
        return {**scores._asdict(), "aux_loss": getattr(output, "aux_loss", None)}

    def _select(self, grid: Tensor) -> Tensor:
        # Prompt-learning adapters put virtual tokens first.
        width = self._batch.input_ids.shape[1]
        grid = grid if grid.shape[1] == width else grid[:, -width:]
        return grid.flatten(0, 1).index_select(0, self._batch.read_at.to(grid.device))

    def _select_input(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        self._selected = True
        return self._select(args[0])[None], *args[1:]

    def _run_tiled(self, linear: Any, transform: LogitTransform, hidden: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._score(hidden[0], linear.weight, linear.bias, self._batch.targets, transform))

    def _swap_for_dummy(self, linear: Any, args: Any, output: tuple[Tensor, ...]) -> Tensor:
        """The rest of the model's `forward` expects logits. What it does to these shows its transform."""
        self._scores = TokenScores(*output)
        self._dummy_logits = torch.linspace(-50, 50, linear.out_features, device=output[0].device).view(1, 1, -1)
        return self._dummy_logits.clone()

    def was_transformed_as_expected(self) -> bool:
        """Whether the model did no more to its logits than its config says."""
        logits = self._dummy_after
        if logits is None or self._dummy_logits is None or self._transform is None:
            return True
        expected = self._transform.apply_(self._dummy_logits).to(logits.device)
        return logits.shape == expected.shape and torch.allclose(logits.float(), expected, atol=1e-4)


def recompute_under(
    context: Callable[[nn.Module], AbstractContextManager[None]], model: nn.Module, hooks: ExitStack
) -> None:
    """Activation checkpointing runs a layer again during the backward pass, when the hooks of its call are gone."""

    def checkpoint(layer: nn.Module, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with context(layer):
                return function(*args, **kwargs)

        return original(run, *args, **kwargs)

    for module in model.modules():
        for name in _CHECKPOINTERS:
            if name in vars(module):
                hooks.enter_context(replaced(module, **{name: partial(checkpoint, module, vars(module)[name])}))


def _forward_name(module: nn.Module) -> str:
    # Accelerate's device hooks live in `forward` and call `_old_forward`; they must keep running.
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def forward_of(module: nn.Module) -> Callable[..., Any]:
    return getattr(module, _forward_name(module))


def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    return replaced(module, **{_forward_name(module): forward})


# RMS norms


def fused_norms(model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """A quicker `forward` for each module that behaves as an RMS norm, which Transformers does in six operations."""
    found: dict[nn.Module, Callable[..., Tensor]] = {}
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and (settings := _settings(module)):
            found[module] = partial(_forward, module, *settings)
    return found


def _settings(module: nn.Module) -> tuple[float, float] | None:
    """Its epsilon, and what it adds to its weight (Gemma adds 1). Found by trying a copy that has a small weight."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: weight.ndim for name, weight in module.named_parameters()}
    if not isinstance(eps, float) or shapes != {"weight": 1}:
        return None
    # The second row is so small that epsilon matters.
    rows, weight = torch.linspace(-1, 3, 64, device="cpu").repeat(2, 1), torch.linspace(2, -1, 64, device="cpu")
    rows[1] *= eps**0.5
    twin = object.__new__(type(module))  # `copy` would call the constructor of a module that FSDP2 has wrapped
    vars(twin).update(vars(module), _parameters={"weight": nn.Parameter(weight, requires_grad=False)})
    try:
        output = type(module).forward(twin, rows)
    except Exception:  # it needs more inputs, its own width, or a GPU
        return None
    for offset in (0.0, 1.0):
        if torch.allclose(output.float(), rms_norm(rows, (64,), weight + offset, eps), atol=1e-5):
            return eps, offset
    return None


def _forward(module: Any, eps: float, offset: float, /, *args: Any, **kwargs: Any) -> Tensor:
    weight = module.weight
    if len(args) == 1 and not kwargs and (hidden := args[0]).dtype == weight.dtype:
        if not hidden.is_cpu:
            # 1 + weight would round the weight's small part away in half precision.
            wide, scale = (hidden.float(), weight.float() + offset) if offset else (hidden, weight)
            return rms_norm(wide, scale.shape, scale, eps).to(hidden.dtype)
        if hidden.dtype == torch.float32:
            return _CPUNorm.apply(hidden, weight + offset, eps)
    return type(module).forward(module, *args, **kwargs)


class _CPUNorm(torch.autograd.Function):
    """Torch has a fused kernel for GPUs only."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, inverse)
        return (hidden * inverse).mul_(weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, inverse = ctx.saved_tensors
        products = grad * hidden
        with torch.autocast("cpu", enabled=False):
            grad_weight = inverse.flatten() @ products.flatten(0, -2) if ctx.needs_input_grad[1] else None
            along = (products @ weight)[..., None] * inverse**3 / len(weight)
        return torch.mul(grad, weight, out=products).mul_(inverse).addcmul_(hidden, along, value=-1), grad_weight, None


# Recurrent and convolutional layers


def recurrent_modules(decoder: nn.Module) -> list[nn.Module]:
    """The parts of decoder layers that mix tokens through a state. All but lightning attention have a convolution."""

    def holds(module: nn.Module, kind: type) -> bool:
        return any(isinstance(inner, kind) for inner in module.modules())

    layers = (module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer))
    parts = (part for layer in layers for part in layer.children())
    mixing = (part for part in parts if holds(part, nn.Conv1d) or "LightningAttention" in type(part).__name__)
    return [part for part in mixing if not holds(part, GradientCheckpointingLayer)]


def by_sequence(forward: Callable[..., Any], batch: Batch, /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` on each span's whole sequence, and join the spans' own outputs into a row."""
    if "attention_mask" in kwargs:
        kwargs["attention_mask"] = None
    leaves, structure = tree_flatten((args, kwargs))
    split = {
        index: leaf.index_select(1, batch.paths.to(leaf.device)).split(batch.path_lengths, 1)
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, Tensor) and leaf.shape[:2] == batch.input_ids.shape
    }
    spans = []
    for number, length in enumerate(batch.span_lengths):
        own = [split[index][number] if index in split else leaf for index, leaf in enumerate(leaves)]
        own_args, own_kwargs = tree_unflatten(own, structure)
        output = forward(*own_args, **own_kwargs)
        spans.append((output[0] if isinstance(output, tuple) else output)[:, -length:])
    row = torch.cat(spans, 1)
    return (row, *[None] * (len(output) - 1)) if isinstance(output, tuple) else row
