"""Hooks on a model that last for one call, and for its recomputation."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from hf_optim._patching import replaced
from hf_optim.scoring._head import LogitTransform, TokenScores, scores_from_logits
from hf_optim.scoring._packing import Batch

# Where Transformers' layers and torch's `CheckpointWrapper` keep the function that checkpoints them.
_CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")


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
        self._decoy: Tensor | None = None
        self._decoy_after: Tensor | None = None

    def attach(self, head: nn.Module | None, hooks: ExitStack) -> None:
        if head is None:
            return
        hooks.enter_context(head.register_forward_pre_hook(self._select_input))
        for linear in head.modules() if isinstance(head, ModulesToSaveWrapper) else [head]:
            if self._transform is not None and type(linear).forward is nn.Linear.forward:
                hooks.enter_context(replaced_forward(linear, partial(self._run_tiled, linear, self._transform)))
                hooks.enter_context(linear.register_forward_hook(self._swap_for_decoy))

    def replace_output(self, module: nn.Module, args: Any, output: Any) -> dict[str, Tensor | None]:
        """The scores and `aux_loss`."""
        scores = self._scores
        if scores is None:
            logits = output.logits[0] if self._selected else self._select(output.logits)
            scores = scores_from_logits(logits, self._batch.targets, self._dtype)
        else:
            self._decoy_after = output.logits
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

    def _swap_for_decoy(self, linear: Any, args: Any, output: tuple[Tensor, ...]) -> Tensor:
        """The rest of the model's `forward` expects logits. What it does to these shows its transform."""
        self._scores = TokenScores(*output)
        self._decoy = torch.linspace(-50, 50, linear.out_features, device=output[0].device).view(1, 1, -1)
        return self._decoy.clone()

    def was_transformed_as_expected(self) -> bool:
        """Whether the model did no more to its logits than its config says."""
        logits = self._decoy_after
        if logits is None or self._decoy is None or self._transform is None:
            return True
        expected = self._transform.apply_(self._decoy).to(logits.device)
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
