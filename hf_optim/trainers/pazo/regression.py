"""PaZO's relative rate suits a loss near 1, but a squared error has the scale of its targets.

So a regression is trained as if its targets were standardised: the output layer starts at their scale, and the steps
follow the loss divided by their variance. Predictions and logged losses stay in the user's units.
"""

from collections.abc import Iterable, Mapping
from itertools import chain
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
# Targets cost no forward pass, and rare values must be among them.
_OUTPUT_ROWS, _TARGET_ROWS = 64, 1024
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
        outputs, their_targets, targets = _sample(model, kwargs["train_dataloader"], args.device)
        head = layout.head[-1]
        has_target_per_output = outputs.shape[1:] == targets.shape[1:] == (head.out_features,)
        if not has_target_per_output or not targets.isfinite().all():
            return
        has_bias = head.bias is not None and head.bias.requires_grad  # a decoder's weights must also learn the mean
        means = targets.mean(0) if has_bias else None
        variances = _mean_squares(targets, means)
        variances = variances.where(variances > 0, 1.0)
        pazo._progress[LOSS_UNIT] = float(variances.mean())
        error, error_of_mean = _mean_squares(their_targets, outputs), _mean_squares(their_targets, means)
        if error.mean() > _UNTRAINED_ERROR * error_of_mean.mean():
            _rescale(head, outputs, means, _INITIAL_SPREAD * variances.sqrt())


def _is_regression(config: Any) -> bool:
    """By Transformers' own rule."""
    return config.problem_type == "regression" or (config.problem_type is None and config.num_labels == 1)


def _mean_squares(values: Tensor, centres: Tensor | None) -> Tensor:
    return (values if centres is None else values - centres).square().mean(0)


def _sample(model: nn.Module, batches: Iterable[Any], device: torch.device) -> list[Tensor]:
    """From all ranks: the first rows' outputs, their targets, and many more targets, each as (rows, outputs)."""
    outputs: list[list[float]] = []
    targets: list[list[float]] = []
    model.eval()
    for batch in batches:
        if not isinstance(batch, Mapping) or "labels" not in batch or len(targets) >= _TARGET_ROWS:
            break
        if len(outputs) < _OUTPUT_ROWS:
            logits = model(**send_to_device(dict(batch), device), return_dict=True).logits
            if logits.ndim != 2:  # an output for each token
                break
            outputs += logits.tolist()
        targets += batch["labels"].reshape(len(batch["labels"]), -1).tolist()
    model.train()
    reshard(model)
    by_rank = gather_over_ranks((outputs, targets[: len(outputs)], targets))
    return [torch.tensor(list(chain(*parts)), dtype=torch.float64) for parts in zip(*by_rank, strict=True)]


def _rescale(head: Any, outputs: Tensor, means: Tensor | None, spreads: Tensor) -> None:
    """Give the layer's `outputs` these standard deviations and, through its bias, these `means`."""
    centres = None if means is None else outputs.mean(0)
    former = _mean_squares(outputs, centres).sqrt()
    factors = (spreads / former).where(former > 0, 1.0)
    weight = local(head.weight)
    weight.mul_(factors[own_rows(head.weight), None].to(weight))
    if means is not None:
        bias, rows = local(head.bias), own_rows(head.bias)
        bias.mul_(factors[rows].to(bias)).add_((means - factors * outputs.mean(0))[rows].to(bias))
