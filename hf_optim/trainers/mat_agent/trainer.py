"""Multi-label training in which agents choose the augmentation, optimizer, schedule and loss.

It shares no code with that of MAT-Agent's authors.
"""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from hf_optim.losses.multilabel import binary_cross_entropy
from hf_optim.scoring.architecture import is_transformers_model
from hf_optim.trainers.arguments import default_output_dir
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.checks import check_adapter
from hf_optim.trainers.mat_agent.bandit import Bandit
from hf_optim.trainers.mat_agent.challenger import Challenger
from hf_optim.trainers.mat_agent.choices import (
    SwitchingOptimizer,
    SwitchingScheduler,
    augmented_input,
    build_augmentations,
)
from hf_optim.trainers.mat_agent.config import MATAgentConfig, as_mat_agent_config
from hf_optim.trainers.mat_agent.models import FeatureNetwork, load_classifier, with_adapter
from hf_optim.trainers.mat_agent.multilabel import (
    check_validation,
    count_labels,
    cross_entropy,
    measure,
    rare_labels,
)
from hf_optim.trainers.mat_agent.switching import Method, SwitchingCallback, read_state
from hf_optim.trainers.upstream import keep_columns, prepared_inputs
from hf_optim.utils.logging import get_logger
from hf_optim.utils.patching import replaced
from hf_optim.utils.shards import is_sharded

logger = get_logger(__name__)

_PIPELINES = {"images": "image-classification", "tokens": "text-classification"}


class MATAgentTrainer(RunMixin, Trainer):
    """`transformers.Trainer` for multi-label classification, which chooses its own recipe as it trains.

    A row holds the model's inputs, and `labels`: a 0 or 1 for each label. A fixed recipe and a
    challenger both train, and agents switch the challenger's augmentation, optimizer, schedule and loss. After every
    epoch the model is the challenger if that wins on `eval_dataset`, and else the fixed run. Evaluation reports `map`,
    `rare_map`, `micro_f1`, `macro_f1`, `rare_f1` and, as `loss`, the cross-entropy.

    Callbacks see only the steps of the run that leads, so they should not change the weights or the gradients. The
    other run catches up as if it were resumed. Like a resumed run, it gets other draws from a data set's own random
    transforms if `decision_steps` cuts an epoch, or with `dataloader_persistent_workers`.

    F1 is measured at `thresholds`, and a label with no positive row is left out of the means. A run resumes bit for bit
    from a checkpoint at any step. If the challenger diverges it starts again from the fixed run, and if both diverge
    the run stops. Under `method="bandit"` an interval that diverges is undone.

    The other arguments are `Trainer`'s. Those that would take an agent's place are refused.

    Args:
        model: Any module that gives logits, or the name or folder of a Transformers model of images or text.
        args: A `MATAgentConfig`, or plain `TrainingArguments`.
        eval_dataset: The validation rows. The agents and the `thresholds` are fitted to them, which flatters their
            metrics.
        test_dataset: Rows to measure once, after training, under the prefix `test`.
        peft_config: An adapter to add and train, together with the head.
        quantization_config: For a model given by name. It needs a `peft_config`.
    """

    _method = "mat_agent"
    _undoes_divergence = True
    optimizer: Any
    lr_scheduler: Any
    _resumed: Path | None = None
    _thresholds: np.ndarray | None = None  # None once the weights have changed
    _is_validating = False

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        test_dataset: Any = None,
        peft_config: PeftConfig | None = None,
        quantization_config: Any = None,
    ) -> None:
        config = as_mat_agent_config(args or MATAgentConfig(default_output_dir(model or "", "MAT-Agent")))
        config._check()
        check_adapter(model, peft_config, quantization_config)
        if any(optimizers) or optimizer_cls_and_kwargs:
            name = "optimizers" if any(optimizers) else "optimizer_cls_and_kwargs"
            raise ValueError(f"`{name}` is not supported: an agent chooses them. Set the config's `optimizers`.")
        if compute_loss_func:
            raise ValueError("`compute_loss_func` is not supported: an agent chooses the loss. Set `losses`.")
        if preprocess_logits_for_metrics:
            raise ValueError("`preprocess_logits_for_metrics` is not supported: mAP needs the logits. Remove it.")
        if peft_config and model is None:
            raise ValueError("`peft_config` needs `model`. Call `get_peft_model` in `model_init`.")
        if isinstance(model, nn.Module) and is_sharded(model):
            raise ValueError("A sharded `model` is not supported. Use DDP.")
        if train_dataset is None:
            raise ValueError("`train_dataset` is needed, to find the rare labels. Pass it.")
        if eval_dataset is None:
            raise ValueError("`eval_dataset` is needed: the agents learn from it. Hold out some training rows.")
        counts = self._label_counts = count_labels(train_dataset, "train_dataset")
        check_validation(counts, count_labels(eval_dataset, "eval_dataset", len(counts)))
        if test_dataset is not None:
            count_labels(test_dataset, "test_dataset", len(counts))
        if isinstance(model, str | os.PathLike):
            model = load_classifier(os.fspath(model), config, len(counts), quantization_config)
        if model is not None and peft_config is not None:
            model = with_adapter(model, peft_config, config.seed)
        super().__init__(
            *(model, config, data_collator, train_dataset, eval_dataset, processing_class, model_init),
            compute_metrics=compute_metrics,
            callbacks=callbacks,
        )
        self._test_dataset = test_dataset
        self.label_names = ["labels"]  # the model never sees them, and only has to give logits
        self.model_accepts_loss_kwargs = False  # so Trainer averages over accumulated batches
        bare = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        self._parameters = list(inspect.signature(bare.forward).parameters)
        inputs = [name for name in eval_dataset[0] if name != "labels"]
        if not set(inputs) & set(self._parameters):  # Trainer would drop the only input, which is passed by position
            stored = [name for name in getattr(eval_dataset, "column_names", inputs) if name != "labels"]
            keep_columns(self, [*self._parameters, "labels", *(stored if len(stored) == 1 else ["features"])])
        self._input, self._kind = augmented_input(self._first_batch())
        self._switching = SwitchingCallback(self, self._new_method())
        self.add_callback(self._switching)

    @property
    def thresholds(self) -> np.ndarray:
        """For each label, the logit from which to predict it: the one with the best F1 on `eval_dataset`."""
        if self._thresholds is None:
            self._fit_thresholds()
        if self._thresholds is None:
            raise FloatingPointError("The model's logits on `eval_dataset` are not finite. Check the rows for NaN.")
        return self._thresholds

    @property
    def decisions(self) -> list[dict[str, Any]]:
        """For each finished interval: its last `step`, each agent's choice, the `reward`, and if it was `undone`.

        The challenger's `reward` is its lead in mAP over the fixed recipe, and `kept` says if it became the model.
        """
        return [dict(decision) for decision in self._switching.method.decisions]

    def _forget_thresholds(self) -> None:
        self._thresholds = None

    def _fit_thresholds(self) -> None:
        _, self._thresholds = measure(*self._validation_logits(), rare_labels(self._label_counts))

    def _validation_logits(self) -> tuple[Any, Any]:
        """With the labels, from a pass over `eval_dataset` that is neither logged nor recorded."""
        with (
            torch.random.fork_rng(devices=[]),
            replaced(self, compute_metrics=None),
            replaced(self.callback_handler, callbacks=[]),
        ):
            output = Trainer.evaluation_loop(self, self.get_eval_dataloader(), "Validation", False)
        return output.predictions, output.label_ids

    def _first_batch(self) -> Mapping[str, Any]:
        with torch.random.fork_rng(devices=[]):
            loader = self.get_eval_dataloader()
            batch = loader.collate_fn([loader.dataset[0]])
        if "labels" not in batch or len(batch) < 2:
            raise ValueError(
                f"A batch holds only {list(batch)}, but needs `labels` and the model's inputs. Name the columns after "
                f"the parameters of its `forward`, {self._parameters}, or name its only input `features`."
            )
        return batch

    def _new_method(self, checkpoint: Path | None = None) -> Method:
        args = self.args
        self._augmentations = build_augmentations(args.augmentations, self._kind)
        self._losses = args._loss_functions(torch.tensor(self._label_counts, device=args.device))
        options = {
            "augmentation": list(self._augmentations),
            "optimizer": list(args._learning_rates()),
            "schedule": args._schedules(),
            "loss": list(self._losses),
        }
        if args._chosen_method() == "bandit":
            return Bandit(self, options, checkpoint)
        return Challenger(self, options, args._fixed_recipe(), checkpoint)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`. Afterwards it fits the `thresholds` to the final weights, and measures `test_dataset`."""
        self._resumed = None
        self.optimizer = self.lr_scheduler = self._thresholds = None
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self._best_step is not None or self._thresholds is None:
            self._fit_thresholds()  # for thresholds that suit the final weights
        if self._test_dataset is not None:
            self.evaluate(self._test_dataset, metric_key_prefix="test")
        return output

    def _check_resumable(self, checkpoint: Path) -> None:
        with read_state(checkpoint) as (method, _):
            is_same_method = method == self.args._chosen_method()
        if not is_same_method:
            if self.args.method is not None or method != "bandit":
                raise ValueError(f"{checkpoint} was trained with `method={method!r}`. Set that, or start a new run.")
            logger.warning("%s goes on with `method='bandit'`, the default when it began.", checkpoint)
            self.args.method = method
            self.args._check()
        earlier, now = self._new_method(checkpoint).options, self._new_method().options
        for agent, names in earlier.items():
            if names != now[agent]:
                raise ValueError(
                    f"In {checkpoint} the {agent} agent has the options {names}, but in this run "
                    f"{now[agent]}. Offer the same again, or start a new run from the checkpoint's weights."
                )
        super()._check_resumable(checkpoint)
        self._resumed = checkpoint

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            args, decayed = self.args, set(self.get_decay_parameter_names(self.model))
            weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
            groups = [
                {"params": [w for name, w in weights.items() if (name in decayed) == decays], "weight_decay": rate}
                for decays, rate in ((True, args.weight_decay), (False, 0.0))
            ]
            betas = (args.adam_beta1, args.adam_beta2)
            self.optimizer = SwitchingOptimizer(groups, args._learning_rates(), betas=betas, eps=args.adam_epsilon)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> SwitchingScheduler:
        """The agents start here too, when a hyperparameter search has already changed the config."""
        self._switching.method = self._new_method(self._resumed)
        warmup_steps = self.args.get_warmup_steps(num_training_steps)
        self.lr_scheduler = SwitchingScheduler(self.optimizer, num_training_steps, warmup_steps)
        return self.lr_scheduler

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        self._epoch_arguments = kwargs  # with which `train_unobserved` runs the challenger's steps
        super()._run_epoch(*args, **kwargs)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        choice, targets = self._switching.method.choice, inputs["labels"].float()
        if self._input:
            with torch.no_grad(), torch.autocast(targets.device.type, enabled=False):
                augmented, targets = self._augmentations[choice["augmentation"]](inputs[self._input], targets)
            inputs = {**inputs, self._input: augmented}
        logits = self._logits(model, inputs)
        loss = self._losses[choice["loss"]](logits, targets).mean()
        self._switching.method.record_loss(loss)
        return (loss, {"logits": logits}) if return_outputs else loss

    def _logits(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        is_positional = len(inputs) == 1 and next(iter(inputs)) not in self._parameters
        outputs = model(*inputs.values()) if is_positional else model(**inputs)
        logits = outputs[0] if isinstance(outputs, tuple | list) else outputs
        logits = logits.get("logits") if isinstance(logits, Mapping) else logits
        if not isinstance(logits, Tensor) or logits.shape[1:] != self._label_counts.shape:
            raise ValueError(
                f"The model must give logits of shape (rows, {len(self._label_counts)}), one for each label, but gave "
                f"{tuple(logits.shape) if isinstance(logits, Tensor) else 'none'}. Check its last layer."
            )
        return logits.float()

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        inputs = prepared_inputs(self, inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            logits = self._logits(model, inputs)
        labels = inputs.get("labels")
        return None if labels is None else binary_cross_entropy(logits, labels.float()).mean(), logits, labels

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        with replaced(self, _is_validating=eval_dataset is None or eval_dataset is self.eval_dataset):
            metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        if eval_dataset is None and metric_key_prefix == "eval":
            self._switching.evaluated(metrics)
        return metrics

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        if "prediction_loss_only" in kwargs:  # Trainer sets it when there is no `compute_metrics`
            kwargs["prediction_loss_only"] = False
        # A data loader draws a seed, which would make training depend on how often it was evaluated.
        with torch.random.fork_rng(devices=[]):
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if output.label_ids is None:
            return output
        logits, labels, rare = output.predictions, output.label_ids, rare_labels(self._label_counts)
        if self._is_validating:
            metrics, self._thresholds = measure(logits, labels, rare)
        else:
            metrics, _ = measure(logits, labels, rare, self.thresholds if np.isfinite(logits).all() else None)
        metrics["loss"] = cross_entropy(logits, labels)  # Trainer's mean would count a short last batch as a full one
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        self._latest_result = {**(self._latest_result or {}), **metrics}  # for the card
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._switching.method.gather_losses()
        super().save_model(output_dir, _internal_call)

    def _save_beside(self, scratch: Path, folder: Path) -> None:
        super()._save_beside(scratch, folder)
        self._switching.method.save(scratch, resumable=self._export_plan is None and not self.args.save_only_model)

    def _method_details(self) -> dict[str, Any]:
        return {
            "pipeline": _PIPELINES.get(self._kind) if is_transformers_model(self.model) else None,
            "feature_network": isinstance(self.model, FeatureNetwork),
            **self._switching.method.details(self._weights_step),
            "rare_labels": np.flatnonzero(rare_labels(self._label_counts)).tolist(),
            "thresholds": None if self._thresholds is None else self._thresholds.tolist(),
        }
