"""PaZO's relative rate suits a loss near 1, but a squared error has the scale of its targets.

So a regression is trained as if its targets were standardised: the output layer starts at their scale, and the steps
follow the loss divided by their variance. Predictions and logged losses stay in the user's units.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import TrainerCallback

from hf_optim.trainers.optimizers import layers_of
from hf_optim.utils.ranks import gather_over_ranks
from hf_optim.utils.shards import local, own_rows, reshard

# The key of that variance in PaZO's state, so that a resumed run has it.
LOSS_UNIT = "loss_unit"
_SAMPLE_ROWS = 64
# A head whose error exceeds this share of the variance has learnt nothing that rescaling could spoil.
_UNTRAINED_ERROR = 0.9
# The spread of a new head's outputs, in standard deviations of the targets.
_INITIAL_SPREAD = 0.1


class ScalesRegression(TrainerCallback):
    @torch.no_grad()
    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        pazo: Any = next(layers_of(kwargs["optimizer"]))
        layout = pazo._layout()
        if state.global_step > 0 or layout is None or not layout.head or not _is_regression(model.config):
            return
        outputs, targets = _sample(model, kwargs["train_dataloader"], args.device)
        head = layout.head[-1]
        if len(targets) == 0 or head.out_features != targets.shape[1]:
            return
        if head.bias is None or not head.bias.requires_grad:  # as in decoders, whose weights must also learn the mean
            means, variance = None, float(targets.square().mean())
        else:
            means, variance = targets.mean(0), float(targets.var(0, correction=0).mean())
        if variance > 0:
            pazo._progress[LOSS_UNIT] = variance
            if (outputs - targets).square().mean() > _UNTRAINED_ERROR * variance:
                _rescale(head, outputs, means, _INITIAL_SPREAD * variance**0.5)


def _is_regression(config: Any) -> bool:
    """By Transformers' own rule."""
    return config.problem_type == "regression" or (config.problem_type is None and config.num_labels == 1)


def _sample(model: nn.Module, batches: Iterable[Any], device: torch.device) -> tuple[Tensor, Tensor]:
    """The outputs and targets of all ranks' first rows, as (rows, outputs). Empty without labels, as for rewards."""
    pairs: list[tuple[list[float], list[float]]] = []
    model.eval()
    for batch in batches:
        if not isinstance(batch, Mapping) or "labels" not in batch:
            break
        logits = model(**send_to_device(dict(batch), device), return_dict=True).logits
        if logits.ndim != 2:
            break
        pairs += zip(logits.tolist(), batch["labels"].reshape(logits.shape).tolist(), strict=True)
        if len(pairs) >= _SAMPLE_ROWS:
            break
    model.train()
    reshard(model)
    pairs = [pair for own in gather_over_ranks(pairs) for pair in own]
    outputs, targets = (torch.tensor([pair[side] for pair in pairs], dtype=torch.float64) for side in (0, 1))
    return outputs, targets


def _rescale(head: Any, outputs: Tensor, means: Tensor | None, spread: float) -> None:
    """Give the layer's `outputs` this standard deviation and, through its bias, these `means`."""
    centre = 0.0 if means is None else outputs.mean(0)
    former = float((outputs - centre).square().mean().sqrt())
    factor = spread / former if former > 0 else 1.0
    local(head.weight).mul_(factor)
    if means is not None:
        bias = local(head.bias)
        bias.mul_(factor).add_((means - factor * centre)[own_rows(head.bias)].to(bias))
