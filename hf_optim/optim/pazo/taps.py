"""What a guided step reads from a transformer's passes: each guided linear layer's input, and its output's gradient.

In the first pass, autograd records only what follows the last transformer layer. That gives the head's exact gradient,
and the gradient at the end of the residual stream. Skip connections carry much of the latter down, so in the
second pass it stands in for the gradient at each upper layer's output. No activation outlives its layer.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Called with a linear layer, its input and its output's gradient.
Recorder = Callable[[nn.Module, Tensor, Tensor], None]


class Layout(NamedTuple):
    """The parts of a transformer. `head` and `writers` hold only linear layers that are trained."""

    containers: list[nn.Module]  # the modules that contain the layers
    last_layer: nn.Module
    tail: list[nn.Module]  # the modules with weights that come after the layers
    head: list[nn.Module]
    writers: dict[nn.Module, list[nn.Module]]  # for each upper layer, those that write to the residual stream

    def suffices(self, trained: Iterable[Tensor]) -> bool:
        """Whether random directions have nothing to add. They add nothing to guided steps in the body."""
        in_tail = {weight for module in self.tail for weight in module.parameters(recurse=False)}
        return bool(self.writers) or in_tail.issuperset(trained)


def is_transposed(linear: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer that stores its weight as (inputs, outputs)."""
    return type(linear).__name__ == "Conv1D"


def shape_of(linear: Any) -> tuple[int, int]:
    """(outputs, inputs)"""
    return (linear.nf, linear.nx) if is_transposed(linear) else (linear.out_features, linear.in_features)


def _linears(module: nn.Module) -> list[Any]:
    return [inner for inner in module.modules() if isinstance(inner, nn.Linear) or is_transposed(inner)]


def find_layout(model: Any, trained: Container[Tensor]) -> Layout | None:
    """None if this is no Transformers model, or nothing that could be guided is trained."""
    config: Any = getattr(model, "config", None)
    width = getattr(config.get_text_config(), "hidden_size", None) if hasattr(config, "get_text_config") else None
    if width is None:
        return None
    stacks = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList) and module}
    if not stacks:
        return None
    # By size, since a vision tower or a list of experts may be longer.
    path, layers = max(stacks.items(), key=lambda item: sum(weight.numel() for weight in item[1].parameters()))
    containers = [module for name, module in model.named_modules() if not name or path.startswith(f"{name}.")]

    writers = {}
    # In the lower half, the final gradient says next to nothing about a layer's own.
    for layer in list(layers)[len(layers) // 2 :]:
        # Attention and the MLP each end in one: `o_proj` and `down_proj`, or their `lora_B`.
        inner = getattr(layer, "_checkpoint_wrapped_module", layer)
        parts = ([linear for linear in _linears(part) if shape_of(linear)[0] == width] for part in inner.children())
        if found := [part[-1] for part in parts if part and part[-1].weight in trained]:
            writers[layer] = found

    modules = list(model.modules())
    after = modules[modules.index(layers) + len(list(layers.modules())) :]
    # PEFT lists its soft prompt last, but runs it first.
    prompt = set(model.prompt_encoder.modules()) if hasattr(model, "prompt_encoder") else set()
    tail = [module for module in after if module not in prompt and list(module.parameters(recurse=False))]
    # The gradient of a language model's head would be as large as a tenth of the model.
    vocabulary = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    excluded = [] if vocabulary is None else _linears(vocabulary)
    head = [linear for linear in _linears(model) if linear in tail and linear not in excluded]
    head = [linear for linear in head if linear.weight in trained]
    return Layout(containers, layers[-1], tail, head, writers) if head or writers else None


def refuses_gradients(error: RuntimeError) -> bool:
    """Whether code that was written for `no_grad`, such as a call of `numpy()`, has met a tensor with a gradient."""
    return "requires grad" in str(error)


class Taps:
    """Runs one micro-batch's two passes. A call of the model that the closure makes under `no_grad` is left alone."""

    def __init__(self, layout: Layout, record: Recorder) -> None:
        self._layout, self._record = layout, record
        self._outer_modes: list[bool] = []  # autograd's mode outside each module that has switched it off
        self._gradients: list[Tensor | None] = []  # at the last layer's output, for each call of the model
        self._leaves: list[tuple[nn.Module, Tensor, Tensor]] = []  # the running layer's writers, inputs and outputs

    def first_pass(self, closure: Callable[[], Any]) -> Any:
        """Record the head, and keep the gradient at the end of the residual stream."""
        ends: list[Tensor] = []

        def start_recording(layer: nn.Module, args: Any, output: Any) -> Any:
            if not self._is_tapped:
                return None
            torch.set_grad_enabled(True)
            ends.append(_hidden(output).detach().requires_grad_())
            return _with_hidden(output, ends[-1].clone())  # a leaf could not be changed in place

        def freeze(module: nn.Module, args: Any) -> None:
            """Or a fused head would compute its weight's gradient, though nobody asks for it."""
            for weight in module.parameters(recurse=False):
                if weight.requires_grad and torch.is_grad_enabled():
                    hooks.callback(weight.requires_grad_, True)
                    weight.requires_grad_(False)

        def watch(linear: nn.Module, args: Any, output: Tensor) -> None:
            if output.requires_grad:
                output.register_hook(partial(self._record, linear, args[0].detach()))

        with self._pass() as hooks:
            hooks.enter_context(self._layout.last_layer.register_forward_hook(start_recording))
            for module in self._layout.tail:
                hooks.enter_context(module.register_forward_pre_hook(freeze))
            for linear in self._layout.head:
                hooks.enter_context(linear.register_forward_hook(watch))
            loss = closure()
            if ends and isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1:
                self._gradients = list(torch.autograd.grad(loss, ends, allow_unused=True))
        return loss

    def second_pass(self, closure: Callable[[], Any]) -> Any:
        """Record the writers."""
        with self._pass() as hooks:
            for layer, writers in self._layout.writers.items():
                for module in layer.modules():
                    if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                        self._hide_from_autograd(module, hooks)
                for writer in writers:
                    hooks.enter_context(writer.register_forward_hook(self._open))
                # First in line, as FSDP2's hook frees the layer's weights.
                hooks.enter_context(layer.register_forward_hook(self._close, prepend=True))
            hooks.enter_context(self._layout.last_layer.register_forward_hook(self._end_call))
            return closure()

    @contextmanager
    def _pass(self) -> Iterator[ExitStack]:
        """Autograd is on in the closure, and off in the model until a hook switches it on."""
        with torch.enable_grad(), ExitStack() as hooks:
            for container in self._layout.containers:
                self._hide_from_autograd(container, hooks)
            yield hooks

    def _hide_from_autograd(self, module: nn.Module, hooks: ExitStack) -> None:
        def enter(*_: Any) -> None:
            self._outer_modes.append(torch.is_grad_enabled())
            torch.set_grad_enabled(False)

        def leave(*_: Any) -> None:
            # What the last layer switched on stays on, for the head.
            torch.set_grad_enabled(self._outer_modes.pop() or torch.is_grad_enabled())

        hooks.enter_context(module.register_forward_pre_hook(enter))
        hooks.enter_context(module.register_forward_hook(leave))

    @property
    def _is_tapped(self) -> bool:
        return bool(self._outer_modes) and self._outer_modes[0]

    def _open(self, writer: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        if not (self._is_tapped and self._gradients and self._gradients[0] is not None):
            return None
        torch.set_grad_enabled(True)
        leaf = output.detach().requires_grad_()
        self._leaves.append((writer, args[0].detach(), leaf))
        return leaf.clone()

    def _close(self, layer: nn.Module, args: Any, output: Any) -> Any:
        """Take the gradient from the layer's output to its writers', around every matrix and through none.

        On that path lie Gemma's and BERT's norms and LoRA's scaling, which may change it a thousandfold.
        """
        leaves, self._leaves = self._leaves, []
        if not leaves:
            return None
        torch.set_grad_enabled(False)
        hidden, final = _hidden(output), self._gradients[0]
        if final is not None and hidden.shape == final.shape and hidden.requires_grad:
            found = torch.autograd.grad(hidden, [leaf for *_, leaf in leaves], final.to(hidden), allow_unused=True)
            for (writer, inputs, _), gradient in zip(leaves, found, strict=True):
                if gradient is not None:
                    self._record(writer, inputs, gradient)
        return _with_hidden(output, hidden.detach())

    def _end_call(self, *_: Any) -> None:
        if self._is_tapped:
            del self._gradients[:1]


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _with_hidden(output: Any, hidden: Tensor) -> Any:
    return hidden if isinstance(output, Tensor) else type(output)([hidden, *output[1:]])
