"""Multi-label training in which agents choose the augmentation, optimizer, schedule and loss."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor, nn
from transformers import TrainingArguments

from hf_optim._shards import is_sharded
from hf_optim.scoring._architecture import is_transformers_model
from hf_optim.scoring._ranks import gather_over_ranks
from hf_optim.trainers._arguments import default_output_dir
from hf_optim.trainers._checks import check_adapter, refuse
from hf_optim.trainers._mat_agent.agents import Agents
from hf_optim.trainers._mat_agent.augmentations import augmented_input, build_augmentations
from hf_optim.trainers._mat_agent.config import MATAgentConfig, as_mat_agent_config
from hf_optim.trainers._mat_agent.feature_network import FeatureNetwork
from hf_optim.trainers._mat_agent.labels import check_validation, count_labels
from hf_optim.trainers._mat_agent.metrics import rare_labels, scikit_metrics
from hf_optim.trainers._mat_agent.models import load_classifier, with_adapter
from hf_optim.trainers._mat_agent.multilabel import MultiLabelTrainer
from hf_optim.trainers._mat_agent.optimizers import SwitchingOptimizer
from hf_optim.trainers._mat_agent.schedules import SwitchingScheduler
from hf_optim.trainers._mat_agent.state import RunState
from hf_optim.trainers._mat_agent.switching import Switching
from hf_optim.trainers.base import RunMixin

_PIPELINES = {"images": "image-classification", "tokens": "text-classification"}


class MATAgentTrainer(RunMixin, MultiLabelTrainer):
    """`transformers.Trainer` for multi-label classification, which chooses its own recipe as it trains.

    A row holds the model's inputs, and `labels`: a 0 or 1 for each label. After every epoch the model is measured on
    `eval_dataset`, and four agents choose the next epoch's augmentation, optimizer, schedule and loss. An epoch that
    diverges is undone. Evaluation reports `map`, `rare_map`, `micro_f1`, `macro_f1`, `rare_f1` and, as `loss`, the
    cross-entropy.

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
        scikit_metrics()
        check_adapter(model, peft_config, quantization_config)
        problems = {
            "`optimizers` is not supported: agents choose them. Set the config's `optimizers`.": any(optimizers),
            "`optimizer_cls_and_kwargs` is not supported. Set the config's `optimizers`.": optimizer_cls_and_kwargs,
            "`compute_loss_func` is not supported: an agent chooses the loss. Set `losses`.": compute_loss_func,
            "`preprocess_logits_for_metrics` is not supported: mAP needs the logits.": preprocess_logits_for_metrics,
            "`peft_config` needs `model`. Call `get_peft_model` in `model_init`.": peft_config and model is None,
            "A sharded `model` is not supported. Use DDP.": isinstance(model, nn.Module) and is_sharded(model),
            "`train_dataset` is needed, to find the rare labels. Pass it.": train_dataset is None,
            "`eval_dataset` is needed: the agents learn from it. Hold out some training rows.": eval_dataset is None,
        }
        refuse(problems)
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
        self._input, self._kind = augmented_input(self._first_batch())
        self._switching = Switching(self, self._new_run())
        self.add_callback(self._switching)

    @property
    def decisions(self) -> list[dict[str, Any]]:
        """For each finished interval: its last `step`, each agent's choice, the `reward`, and if it was `undone`."""
        return [dict(decision) for decision in self._switching.run.decisions]

    def _new_run(self) -> RunState:
        args = self.args
        self._augmentations = build_augmentations(args.augmentations, self._kind)
        self._losses = args._loss_functions(torch.tensor(self._label_counts, device=args.device))
        options = {
            "augmentation": list(self._augmentations),
            "optimizer": list(args._learning_rates()),
            "schedule": args._schedules(),
            "loss": list(self._losses),
        }
        return RunState(Agents(options, args._rates(), gather_over_ranks(args.seed)[0]))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`. Afterwards it fits the `thresholds` to the final weights, and measures `test_dataset`."""
        self._resumed = None
        self.optimizer = self.lr_scheduler = self._thresholds = None
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self._best_step is not None or self._thresholds is None:
            self._measure_quietly()  # for thresholds that suit the final weights
        if self._test_dataset is not None:
            self.evaluate(self._test_dataset, metric_key_prefix="test")
        return output

    def _check_resumable(self, checkpoint: Path) -> None:
        earlier, now = RunState.load(checkpoint).agents, self._new_run().agents
        for agent, arms in earlier.arms.items():
            if list(arms) != list(now.arms[agent]):
                raise ValueError(
                    f"In {checkpoint} the {agent} agent has the options {list(arms)}, but in this run "
                    f"{list(now.arms[agent])}. Offer the same again, or start a new run from the checkpoint's weights."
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
        run = self._new_run()
        if (checkpoint := self._resumed) is not None:
            run, rates = RunState.load(checkpoint), run.agents.rates
            run.agents.rates = rates
        self._switching.start(run, checkpoint)
        warmup_steps = self.args.get_warmup_steps(num_training_steps)
        self.lr_scheduler = SwitchingScheduler(self.optimizer, num_training_steps, warmup_steps)
        return self.lr_scheduler

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        choice, targets = self._switching.choice, inputs["labels"].float()
        if self._input:
            with torch.no_grad(), torch.autocast(targets.device.type, enabled=False):
                augmented, targets = self._augmentations[choice["augmentation"]](inputs[self._input], targets)
            inputs = {**inputs, self._input: augmented}
        logits = self._logits(model, inputs)
        loss = self._losses[choice["loss"]](logits, targets).mean()
        self._switching.note(loss)
        return (loss, {"logits": logits}) if return_outputs else loss

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        if eval_dataset is None and metric_key_prefix == "eval":
            self._switching.evaluated(metrics)
        return metrics

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._switching.gather_losses()
        super().save_model(output_dir, _internal_call)

    def _save_beside(self, scratch: Path, folder: Path) -> None:
        super()._save_beside(scratch, folder)
        self._switching.save(scratch, resumable=self._export_plan is None and not self.args.save_only_model)

    def _method_details(self) -> dict[str, Any]:
        agents = self._switching.run.agents.arms
        decisions = [decision for decision in self.decisions if decision["step"] <= self._weights_step]
        return {
            "pipeline": _PIPELINES.get(self._kind) if is_transformers_model(self.model) else None,
            "feature_network": isinstance(self.model, FeatureNetwork),
            "choices": {agent: dict(Counter(d[agent] for d in decisions).most_common()) for agent in agents},
            "rare_labels": np.flatnonzero(rare_labels(self._label_counts)).tolist(),
            "thresholds": None if self._thresholds is None else self._thresholds.tolist(),
        }
