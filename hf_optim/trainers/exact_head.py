"""A Trainer for sequence classifiers whose last linear layer is solved, not learned: the exact_head recipe's."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import EvalPrediction, Trainer, TrainerCallback, TrainingArguments
from trl.trainer.utils import disable_dropout_in_model

from hf_optim.solvers.reduction import solve_head
from hf_optim.trainers.arguments import CheckedArguments
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.checks import disable_functional_dropout
from hf_optim.trainers.sharding import refuse_sharding
from hf_optim.trainers.upstream import prepared_inputs
from hf_optim.utils.options import COUNT, POSITIVE, option, optional

_OTHER_LOSS = "the head must minimise the very loss that the encoder sees"


@dataclass
class ExactHeadConfig(CheckedArguments, TrainingArguments):
    """`transformers.TrainingArguments` with the head's penalty, and how often the head is solved."""

    _VALID_DICT_FIELDS = [*TrainingArguments._VALID_DICT_FIELDS, "model_init_kwargs"]  # noqa: RUF012 (read as JSON)
    _unsupported = CheckedArguments._unsupported | {
        **dict.fromkeys(("label_smoothing_factor", "neftune_noise_alpha"), _OTHER_LOSS),
        "batch_eval_metrics": "the metrics need all rows at once",
        "prediction_loss_only": "the result is an accuracy or a squared error",
        "label_names": "`label_columns` names the labels",
    }

    ridge: float = option(1e-3, "The head's penalty is ridge/2 · ‖weight‖².")
    solve_steps: int | None = option(
        None, "Solve the head after this many steps, by a pass over all rows. By default, each epoch."
    )
    max_length: int | None = option(None, "Cut texts to this many tokens. By default, to what the model can take.")
    model_init_kwargs: dict[str, Any] | str | None = field(
        default=None, metadata={"help": "Arguments of `from_pretrained`, as JSON in a flag."}
    )
    trust_remote_code: bool = option(False, "Run the code that comes with the model.")

    def _check(self) -> None:
        refuse_sharding(self, "the head is solved in place")
        super()._check()
        POSITIVE.check("ridge", self.ridge)
        optional(COUNT).check("solve_steps", self.solve_steps)
        optional(COUNT).check("max_length", self.max_length)


class ExactHeadTrainer(RunMixin, Trainer):
    """Trains a sequence classifier's encoder, and solves for its last linear layer.

    The head is the minimiser over all training rows at the start, after every `solve_steps`, and whenever the model is
    evaluated or saved. The loss's gradient with respect to such a head is zero, so just after a solve a batch's
    gradient is an unbiased estimate of the reduced objective's. Dropout would break that, and is switched off.

    Rows hold a tokenizer's output and `labels`: a class, or a list of floats. The other arguments are `Trainer`'s.

    Label smoothing is refused for the same reason. With fewer rows than features, only `ridge` stops the head from
    interpolating. Under bf16 the head is exact for the rounded features.
    """

    _method = "exact_head"
    _stops_at_non_finite_loss = True

    def __init__(self, model: nn.Module, args: ExactHeadConfig, **kwargs: Any) -> None:
        args._check()
        disable_dropout_in_model(model)
        disable_functional_dropout(model)
        self._solved_at: int | None = None
        super().__init__(model, args=args, compute_metrics=_measure, **kwargs)
        self.label_names, self.model_accepts_loss_kwargs = ["labels"], False
        self._targets = torch.tensor(self.train_dataset[:]["labels"])
        self._by_length = np.argsort([-len(ids) for ids in self.train_dataset[:]["input_ids"]], kind="stable").tolist()
        self._head = _find_head(self.model, self._batch(self._by_length[-1:]))
        self.add_callback(_SolveOnSchedule(self))

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        self._head.requires_grad_(False)  # only now, as loading an adapter's checkpoint thaws it
        return super().create_optimizer(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self.solve()
        return super().evaluate(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self.solve()
        super().save_model(*args, **kwargs)

    def solve(self) -> None:
        """Make the head exact for the encoder as it is."""
        if self._solved_at == self.state.global_step:
            return
        features = self._features()
        if not features.isfinite().all():
            raise FloatingPointError(
                f"The encoder's features are not finite after step {self.state.global_step}. Lower the learning rate."
            )
        # On the CPU, since not every accelerator has float64.
        start = None if self._solved_at is None else {name: w.cpu() for name, w in self._head.state_dict().items()}
        options = {"ridge": self.args.ridge, "bias": self._head.bias is not None, "init": start}
        self._head.load_state_dict(solve_head(features.cpu(), self._targets, **options))
        self._solved_at = self.state.global_step

    @torch.no_grad()
    def _features(self) -> Tensor:
        """What the head is given for each training row. Each process computes a share, in batches of like lengths."""
        args, was_training = self.args, self.model.training
        own, size = self._by_length[args.process_index :: args.world_size], args.per_device_eval_batch_size
        features = torch.zeros(len(self._targets), self._head.in_features, device=args.device)
        seen: list[Tensor] = []
        quiet = args.disable_tqdm or not self.is_local_process_zero()
        self.model.eval()
        with self._head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            for start in tqdm(range(0, len(own), size), "Solving the head", leave=False, delay=2, disable=quiet):
                with self.accelerator.autocast():
                    self.model(**self._batch(rows := own[start : start + size]))
                features[rows] = seen.pop().float()
        self.model.train(was_training)
        return self.accelerator.reduce(features, "sum")

    def _batch(self, rows: list[int]) -> dict[str, Tensor]:
        batch = self.data_collator([self.train_dataset[row] for row in rows])
        return prepared_inputs(self, {name: value for name, value in batch.items() if name != "labels"})

    def _loss_scale(self) -> float:
        return max(self._targets.var(0, correction=0).sum().item(), 1) if self._targets.is_floating_point() else 1

    def _method_details(self) -> dict[str, Any]:
        return {"pipeline": "text-classification", "regression": self._targets.is_floating_point()}


class _SolveOnSchedule(TrainerCallback):
    def __init__(self, trainer: ExactHeadTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trainer.solve()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.solve_steps is not None and state.global_step % args.solve_steps == 0:
            self._trainer.solve()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.solve_steps is None or control.should_training_stop:
            self._trainer.solve()


@torch.no_grad()
def _find_head(model: nn.Module, batch: dict[str, Tensor]) -> nn.Linear:
    """The layer whose output is the logits. Architectures give it many names, and an adapter swaps it for a copy."""
    calls: list[tuple[nn.Linear, Tensor]] = []
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    hooks = [layer.register_forward_hook(lambda layer, _, output: calls.append((layer, output))) for layer in layers]
    try:
        logits = model(**batch).logits
    finally:
        for hook in hooks:
            hook.remove()
    if not calls or calls[-1][1] is not logits:
        raise ValueError(
            f"The logits of {type(model).__name__} are not the output of one linear layer on one vector for each text, "
            "so its head cannot be solved. Name an encoder, such as a BERT, RoBERTa, DeBERTa or ModernBERT."
        )
    return calls[-1][0]


def _measure(prediction: EvalPrediction) -> dict[str, float]:
    """Accuracy, or the mean squared error."""
    outputs = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
    if np.issubdtype(prediction.label_ids.dtype, np.integer):
        return {"accuracy": float((outputs.argmax(1) == prediction.label_ids).mean())}
    return {"mse": float(np.square(outputs - prediction.label_ids).mean())}
