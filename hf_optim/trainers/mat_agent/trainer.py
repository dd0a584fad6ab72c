"""Multi-label training in which agents choose the augmentation, optimizer, schedule and loss."""

# ruff: noqa: RUF009  (`option` is `field`)
import copy
import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from peft import PeftConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from hf_optim.losses.multilabel import asymmetric, binary_cross_entropy, class_balanced, focal, squared_error
from hf_optim.scoring.architecture import is_transformers_model
from hf_optim.scoring.checkpoints import Checkpoint
from hf_optim.trainers.arguments import CheckedArguments, as_mapping, default_output_dir, loading_options
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.checks import check_adapter
from hf_optim.trainers.mat_agent.agents import Agents, Rates, RunState, SwitchingCallback, Weights
from hf_optim.trainers.mat_agent.choices import (
    OFFERED,
    RATE_FACTORS,
    SCHEDULES,
    SwitchingOptimizer,
    SwitchingScheduler,
    augmented_input,
    build_augmentations,
)
from hf_optim.trainers.mat_agent.multilabel import (
    FeatureNetwork,
    check_validation,
    count_labels,
    cross_entropy,
    measure,
    rare_labels,
    scikit_metrics,
)
from hf_optim.trainers.sharding import refuse_sharding
from hf_optim.trainers.upstream import keep_columns, prepared_inputs
from hf_optim.utils.options import COUNT, DECAY_RATE, NOT_NEGATIVE, POSITIVE, SHARE, Rule, one_of, option, optional
from hf_optim.utils.patching import replaced
from hf_optim.utils.ranks import gather_over_ranks
from hf_optim.utils.shards import is_sharded

_LOSSES: dict[str, Any] = {"bce": binary_cross_entropy, "focal": focal, "asl": asymmetric, "mse": squared_error}
_OPTIONS = {
    "augmentations": list(dict.fromkeys(name for names in OFFERED.values() for name in names)),
    "optimizers": list(RATE_FACTORS),
    "schedules": list(SCHEDULES),
    "losses": [*_LOSSES, "class_balanced"],
}
_COSTS = {"randaugment": 0.1, "autoaugment": 0.1}
_RULES = {
    **dict.fromkeys(("epsilon", "fast_rate", "slow_rate", "count_decay"), SHARE),
    **dict.fromkeys(("ucb_weight", "focal_gamma", "asl_gamma_positive", "asl_gamma_negative"), NOT_NEGATIVE),
    **dict.fromkeys(("asl_margin", "class_balanced_beta"), DECAY_RATE),
    "decision_steps": optional(COUNT),
}
_NEEDS_LOGITS = "the agents need the logits of all validation rows"
_UNSUPPORTED = {
    **dict.fromkeys(("optim", "optim_args", "optim_target_modules"), "an agent chooses among `optimizers`"),
    **dict.fromkeys(("lr_scheduler_type", "lr_scheduler_kwargs"), "an agent chooses among `schedules`"),
    **dict.fromkeys(("prediction_loss_only", "batch_eval_metrics", "eval_do_concat_batches"), _NEEDS_LOGITS),
    "label_smoothing_factor": "an agent chooses among `losses`",
    "eval_delay": "the agents need an evaluation after every interval",
    "parallelism_config": "only DDP is supported",
}
_HEADS = ("classifier", "score")
_PIPELINES = {"images": "image-classification", "tokens": "text-classification"}


@dataclass
class MATAgentConfig(CheckedArguments, TrainingArguments):
    """`transformers.TrainingArguments` with the agents' options. An agent with a single option is switched off."""

    _unsupported = _UNSUPPORTED

    num_train_epochs: float = option(50.0, "As in Transformers. The agents need some dozens of decisions.")
    eval_strategy: str = option("epoch", "As in Transformers. Each decision evaluates in any case.")
    logging_nan_inf_filter: bool = option(False, "True would log a diverged loss as 0.")
    decision_steps: int | None = option(None, "Steps between decisions. By default an epoch.")

    augmentations: list[str] | None = option(None, f"By default all that suit the inputs: {OFFERED}.")
    optimizers: list[str] | None = option(None, f"By default all of {_OPTIONS['optimizers']}.")
    schedules: list[str] | None = option(None, f"Some of {_OPTIONS['schedules']}. By default all but the last.")
    losses: list[str] | None = option(None, f"By default all of {_OPTIONS['losses']}.")
    rate_factors: dict[str, float] | str | None = option(
        None, f"Each optimizer's rate over `learning_rate`. It updates {RATE_FACTORS}."
    )

    reward_weights: dict[str, float] | str | None = option(None, f"It updates {Weights()._asdict()}.")
    option_costs: dict[str, float] | str | None = option(None, f"What the reward charges. It updates {_COSTS}.")
    epsilon: float = option(Rates.epsilon, "The probability of a random choice. 1 is random switching.")
    ucb_weight: float = option(Rates.ucb_weight, "The weight of the bonus for options seldom chosen of late.")
    fast_rate: float = option(Rates.fast_rate, "The rate of the average that is an option's value.")
    slow_rate: float = option(Rates.slow_rate, "The rate of the average that rewards are compared with.")
    count_decay: float = option(Rates.count_decay, "What the options' counts are multiplied by at each decision.")

    focal_gamma: float = option(2.0, "The focal loss's exponent.")
    asl_gamma_positive: float = option(0.0, "The asymmetric loss's exponent for positives.")
    asl_gamma_negative: float = option(4.0, "The asymmetric loss's exponent for negatives.")
    asl_margin: float = option(0.05, "The probability below which the asymmetric loss ignores a negative.")
    class_balanced_beta: float = option(0.999, "The nearer to 1, the more `class_balanced` favours rare labels.")

    model_init_kwargs: dict[str, Any] | str | None = option(None, "For `from_pretrained`, if the model is a name.")
    trust_remote_code: bool = option(False, "Run code from the model's repository.")

    def _check(self) -> None:
        refuse_sharding(self, "the agents switch optimizers")
        super()._check()
        if self.label_names not in (None, ["labels"]):
            raise ValueError(f"`label_names={self.label_names!r}` is not supported. Name the column `labels`.")
        if self.model_init_kwargs is not None:
            self.model_init_kwargs = as_mapping("model_init_kwargs", self.model_init_kwargs)
        for name, rule in _RULES.items():
            rule.check(name, getattr(self, name))
        for name, known in _OPTIONS.items():
            _check_options(name, getattr(self, name), known)
        # Each of these checks the mapping that it reads.
        self._learning_rates()
        self._reward_weights()
        self._costs()

    def _is_set(self, name: str) -> bool:
        """An empty mapping is how a flag or Transformers says "nothing"."""
        return super()._is_set(name) and getattr(self, name) != {}

    def _rates(self) -> Rates:
        return Rates(**{item.name: getattr(self, item.name) for item in fields(Rates)})

    def _schedules(self) -> list[str]:
        return list(self.schedules or _OPTIONS["schedules"][:-1])

    def _learning_rates(self) -> dict[str, float]:
        factors = RATE_FACTORS | self._numbers("rate_factors", RATE_FACTORS, POSITIVE)
        return {name: self.learning_rate * factors[name] for name in self.optimizers or RATE_FACTORS}

    def _reward_weights(self) -> Weights:
        return Weights(**self._numbers("reward_weights", Weights._fields, NOT_NEGATIVE))

    def _costs(self) -> dict[str, float]:
        names = [name for known in _OPTIONS.values() for name in known]
        return _COSTS | self._numbers("option_costs", names, NOT_NEGATIVE)

    def _loss_functions(self, counts: Tensor) -> dict[str, Any]:
        gammas: dict[str, Any] = {"gamma_positive": self.asl_gamma_positive, "gamma_negative": self.asl_gamma_negative}
        functions = _LOSSES | {
            "focal": partial(focal, gamma=self.focal_gamma),
            "asl": partial(asymmetric, **gammas, margin=self.asl_margin),
            "class_balanced": partial(class_balanced, counts=counts, beta=self.class_balanced_beta),
        }
        return {name: functions[name] for name in self.losses or functions}

    def _numbers(self, name: str, keys: Iterable[str], rule: Rule) -> dict[str, float]:
        given = as_mapping(name, getattr(self, name))
        for key, value in given.items():
            if key not in keys:
                raise ValueError(f"`{name}` has the unknown key {key!r}. Choose from {list(keys)}.")
            rule.check(f"{name}[{key!r}]", value)
        return given


def _check_options(name: str, given: Any, known: list[str]) -> None:
    if given is None:
        return
    if not isinstance(given, list | tuple) or not given or len(set(map(str, given))) < len(given):
        raise ValueError(f"`{name}` must be a list of distinct names, such as {known[:2]}, got {given!r}.")
    for choice in given:
        one_of(*known).check(name, choice)


def _as_mat_agent_config(args: TrainingArguments) -> MATAgentConfig:
    if not isinstance(args, TrainingArguments):
        raise TypeError(f"`args` must be a `MATAgentConfig` or `TrainingArguments`, not {type(args).__name__}.")
    return args if isinstance(args, MATAgentConfig) else MATAgentConfig._adopt(args)


def _load_classifier(name: str, args: MATAgentConfig, num_labels: int, quantization_config: Any = None) -> nn.Module:
    """An image or else a text classifier, in float32 by default. A head of another size is reinitialised."""
    options = loading_options(args)
    config = Checkpoint(name, options, causal=False).config
    is_vision = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    auto = (
        transformers.AutoModelForImageClassification if is_vision else transformers.AutoModelForSequenceClassification
    )
    head = {"num_labels": num_labels, "problem_type": "multi_label_classification", "ignore_mismatched_sizes": True}
    if quantization_config is not None:
        options["quantization_config"] = quantization_config
    transformers.set_seed(args.seed)
    return auto.from_pretrained(name, **{"dtype": "float32", **head, **options})


def _with_adapter(model: nn.Module, peft_config: PeftConfig, seed: int) -> nn.Module:
    """The head is trained too: it is usually new."""
    config = copy.deepcopy(peft_config)
    heads = [name for name, _ in model.named_children() if name in _HEADS]
    if heads and hasattr(config, "modules_to_save"):
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *heads]))
    transformers.set_seed(seed)
    return get_peft_model(model, config)


class MATAgentTrainer(RunMixin, Trainer):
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
        config = _as_mat_agent_config(args or MATAgentConfig(default_output_dir(model or "", "MAT-Agent")))
        config._check()
        scikit_metrics()
        check_adapter(model, peft_config, quantization_config)
        if any(optimizers) or optimizer_cls_and_kwargs:
            name = "optimizers" if any(optimizers) else "optimizer_cls_and_kwargs"
            raise ValueError(f"`{name}` is not supported: an agent chooses them. Set the config's `optimizers`.")
        if compute_loss_func:
            raise ValueError("`compute_loss_func` is not supported: an agent chooses the loss. Set `losses`.")
        if preprocess_logits_for_metrics:
            raise ValueError("`preprocess_logits_for_metrics` is not supported: mAP needs the logits.")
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
            model = _load_classifier(os.fspath(model), config, len(counts), quantization_config)
        if model is not None and peft_config is not None:
            model = _with_adapter(model, peft_config, config.seed)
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
        self._switching = SwitchingCallback(self, self._new_run(), self._forget_thresholds)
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
        """For each finished interval: its last `step`, each agent's choice, the `reward`, and if it was `undone`."""
        return [dict(decision) for decision in self._switching.run.decisions]

    def _forget_thresholds(self) -> None:
        self._thresholds = None

    def _fit_thresholds(self) -> None:
        """A pass over `eval_dataset` that is neither logged nor recorded."""
        with torch.random.fork_rng(devices=[]):
            output = Trainer.evaluation_loop(self, self.get_eval_dataloader(), "Fitting thresholds", False)
        _, self._thresholds = measure(output.predictions, output.label_ids, rare_labels(self._label_counts))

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
            self._fit_thresholds()  # for thresholds that suit the final weights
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
        if self._resumed is not None:
            rates = run.agents.rates  # the config's, not the checkpoint's
            run = RunState.load(self._resumed)
            run.agents.rates = rates
        self._switching.start(run, self._resumed)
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
        self._switching.record_loss(loss)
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
