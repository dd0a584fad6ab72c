"""One batch, one call to the model, head included.

The model's own `forward` runs, under hooks that last for the call. So whatever wraps it (DDP, FSDP, adapters, a
device map) sees an ordinary pass, and the model is never left patched.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import extract_model_from_parallel
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from hf_optim._logging import get_logger
from hf_optim._patching import replaced
from hf_optim.scoring import _architecture as architecture
from hf_optim.scoring._attention import packed_mask
from hf_optim.scoring._head import LogitTransform, TokenScores, scores_from_hidden, scores_from_logits, target_logits
from hf_optim.scoring._packing import Batch, Packer

logger = get_logger(__name__)

# Eager attention builds the square of a row; under SDPA the cost follows the sequences, whatever the row.
_ROW_LENGTH = {"eager": 512, "sdpa": 32768}


class BatchScores(NamedTuple):
    """Sums over each completion's tokens, and the router loss of a mixture of experts."""

    logps: Tensor
    num_tokens: Tensor
    entropy: Tensor
    mean_logit: Tensor
    is_top: Tensor
    aux_loss: Tensor | None


class Engine:
    """Scores batches of token ids with one model. `packer` makes the batches that suit it.

    `aux_loss` asks a mixture of experts for its router loss. `precise` works in float64 from the logits on, for which
    those of all scored tokens are built at once.
    """

    def __init__(
        self, model: nn.Module, *, pad_to_multiple_of: int | None = None, aux_loss: bool = False, precise: bool = False
    ) -> None:
        self._model = model
        self._root = extract_model_from_parallel(model, keep_torch_compile=False)
        self._base = architecture.base_model(self._root)
        config = self._base.config
        self.name = config.name_or_path or type(self._base).__name__
        architecture.require_causal_model(self._base)
        obstacle = architecture.packing_obstacle(self._root)
        if obstacle:
            logger.warning("%s has %s, so it is scored in padded batches, which is slower.", self.name, obstacle)
        context = architecture.context_length(config)
        reserved = architecture.virtual_tokens(getattr(self._root, "active_peft_config", None))
        self.packer = Packer(
            row_length=None if obstacle else _ROW_LENGTH[config._attn_implementation],
            context=context and context - reserved,
            pad_to_multiple_of=pad_to_multiple_of,
            keep_last=aux_loss,
        )
        self._aux_loss = aux_loss
        self.dtype = torch.float64 if precise else torch.float32
        self._transform = None if precise else architecture.logit_transform(config)
        self._transform_checked = False
        architecture.keep_4bit_layout(self._base)

    @property
    def device(self) -> torch.device:
        return self._base.device

    def __call__(self, batch: Batch, model: nn.Module | None = None, normalize: bool = True) -> BatchScores:
        """Score `batch`. `model` is the engine's model in its current wrapper, if that has changed since.

        Without `normalize`, `logps` are right only up to a constant for each position, and the statistics are void.
        The head then reads just the targets' rows.
        """
        self._check_vocabulary(batch)
        batch = batch.to(self.device)
        head = _HeadTap(batch, self._transform, self.dtype, not self._transform_checked, normalize)
        with ExitStack() as hooks:
            head.attach(self._base.get_output_embeddings(), hooks)
            # First in line, so that sharding hooks on the same module see the scores as its output.
            hooks.enter_context(self._root.register_forward_hook(head.replace_output, prepend=True))
            output = (self._model if model is None else model)(**self._inputs(batch, hooks))
        self._transform_checked = True
        if not output:
            self._transform = None
            return self(batch, model, normalize)
        logps, entropy, mean_logit, is_top = (batch.sum_by_completion(output[name]) for name in TokenScores._fields)
        num_tokens = batch.is_scored.sum(1).to(logps.device)
        return BatchScores(logps, num_tokens, entropy, mean_logit, is_top, output["aux_loss"])

    def _inputs(self, batch: Batch, hooks: ExitStack) -> dict[str, Any]:
        config = self._base.config
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.multiplicity, "use_cache": False}
        if hasattr(config.get_text_config(), "output_router_logits"):
            inputs["output_router_logits"] = self._aux_loss
        if self.packer.row_length is None:
            return inputs
        inputs["position_ids"] = batch.position_ids
        mask = packed_mask(batch, config._attn_implementation, self._base.dtype, self.packer.pad_to_multiple_of)
        if not self._aux_loss:
            return {**inputs, "attention_mask": mask}

        # The outer model weights its router loss by the 2-D mask, so a shared token counts once per sequence.
        def swap_mask(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, {**kwargs, "attention_mask": mask}

        hooks.enter_context(self._base.get_decoder().register_forward_pre_hook(swap_mask, with_kwargs=True))
        return inputs

    def _check_vocabulary(self, batch: Batch) -> None:
        size = getattr(self._base.get_input_embeddings(), "num_embeddings", None)
        if size is not None and batch.largest_id >= size:
            raise ValueError(
                f"Token id {batch.largest_id} is beyond the {size} embeddings of {self.name!r}. Pass the model's own "
                "tokenizer as `processing_class`, or call `model.resize_token_embeddings(len(tokenizer))`."
            )


class _HeadTap:
    """Feeds the output head the scored positions alone and, where it is a plain linear map, runs it in tiles."""

    def __init__(
        self, batch: Batch, transform: LogitTransform | None, dtype: torch.dtype, check: bool, normalize: bool
    ) -> None:
        self._score = scores_from_hidden if normalize else target_logits
        self._batch = batch
        self._transform = transform
        self._dtype = dtype
        self._check = check
        self._selected = False
        self._scores: TokenScores | None = None
        self._decoy: Tensor | None = None

    def attach(self, head: nn.Module | None, hooks: ExitStack) -> None:
        if head is None:
            return
        hooks.enter_context(head.register_forward_pre_hook(self._select_input))
        for linear in head.modules() if isinstance(head, ModulesToSaveWrapper) else [head]:
            if self._transform is not None and type(linear).forward is nn.Linear.forward:
                hooks.enter_context(_replaced_forward(linear, partial(self._run_tiled, linear, self._transform)))
                hooks.enter_context(linear.register_forward_hook(self._swap_for_decoy))

    def replace_output(self, module: nn.Module, args: Any, output: Any) -> dict[str, Tensor | None]:
        """The scores and `aux_loss`; nothing if the model does more to its logits than the config told us."""
        scores = self._scores
        if scores is None:
            logits = output.logits[0] if self._selected else self._select(output.logits)
            scores = scores_from_logits(logits, self._batch.targets, self._dtype)
        elif self._check and not self._is_transformed_as_expected(output.logits):
            return {}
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

    def _is_transformed_as_expected(self, logits: Tensor) -> bool:
        assert self._decoy is not None and self._transform is not None
        expected = self._transform.apply_(self._decoy).to(logits.device)
        return logits.shape == expected.shape and torch.allclose(logits.float(), expected, atol=1e-4)


def _replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    # Accelerate's device hooks live in `forward` and call `_old_forward`; they must keep running.
    return replaced(module, **{"_old_forward" if hasattr(module, "_old_forward") else "forward": forward})
