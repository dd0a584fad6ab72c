"""Fine-tuning in the memory of inference."""

import os
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from itertools import islice
from typing import Any

import torch
import transformers
from peft import PeftConfig, get_peft_model
from torch import Tensor, nn
from transformers import EvalPrediction, Trainer, TrainingArguments

from hf_optim.scoring.architecture import base_model, continues_text, is_transformers_model
from hf_optim.scoring.checkpoints import Checkpoint
from hf_optim.scoring.sharding import load_on_first_rank
from hf_optim.trainers.arguments import default_output_dir, loading_options
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.checks import STREAM_ROWS_CHECKED, check_adapter
from hf_optim.trainers.pazo.mixin import PaZOConfig, PaZOMixin, as_pazo_config
from hf_optim.trainers.pazo.regression import ScalesRegression
from hf_optim.trainers.pazo.smoothing import smoothed
from hf_optim.trainers.pazo.text_tasks import NO_LABEL, MaskedChoices, TextTask, task_for
from hf_optim.trainers.sharding import asks_for
from hf_optim.trainers.upstream import keep_columns, prepared_inputs
from hf_optim.utils.patching import without_cudnn_attention


class PaZOTrainer(RunMixin, PaZOMixin, Trainer):
    """`transformers.Trainer` with no backward pass through the model's body, in the memory of inference.

    It takes whatever Trainer takes. Given no `data_collator`, it also reads text rows itself:

    - `text`, `messages`, or `prompt` + `completion`, for a causal language model;
    - `prompt` + `choices` + `label`, for a causal or a masked one. Evaluation then reports `eval_accuracy`.

    A causal model scores a choice by its tokens' mean log-probability. A masked one needs one `<mask>` in the prompt,
    and choices of one token. `predict` returns the choices' log-probabilities, padded with −100, and needs no labels.
    A row longer than `max_length` loses the text farthest from its answer, and such rows are counted in a warning.

    `compute_loss_func` needs no gradient. With choices, it gets their log-probabilities and the labels. If it has no
    gradient and reads scores of shape (rows, classes), it is called 64 more times a step, on perturbed scores.

    A regression with guided steps and the model's own loss learns targets of any scale, which is taken from the first
    1,024 rows, so shuffle a stream. A decoder's head has no bias: subtract the targets' mean if it dwarfs their spread.

    Args:
        model: A model, or its name or folder, which is loaded in float32 unless `model_init_kwargs` has a dtype.
        args: A `PaZOConfig`, or plain `TrainingArguments` or an `SFTConfig`.
        peft_config: An adapter to add and train.
        quantization_config: For a model given by name. It needs a `peft_config`.

    The other arguments are `Trainer`'s.
    """

    _method = "pazo"
    _stops_at_non_finite_loss = True
    _coming_optimizer = PaZOMixin._coming_optimizer  # over that of `RunMixin`, which comes first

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
        peft_config: PeftConfig | None = None,
        quantization_config: Any = None,
    ) -> None:
        config = as_pazo_config(args or PaZOConfig(default_output_dir(model or "", "PaZO")))
        config._check()
        check_adapter(model, peft_config, quantization_config)
        model_name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        if model_name is not None:
            model = _load(checkpoint_of(model_name, config), config, quantization_config)
        if model is not None and peft_config is not None:
            transformers.set_seed(config.seed)
            model = get_peft_model(model, peft_config)
        elif peft_config is not None:
            raise ValueError("`peft_config` needs `model`. Call `get_peft_model` in `model_init` instead.")
        self._task: TextTask | None = None
        super().__init__(
            *(model, config, data_collator, train_dataset, eval_dataset, processing_class, model_init),
            *(compute_loss_func, compute_metrics, callbacks, optimizers, optimizer_cls_and_kwargs),
            preprocess_logits_for_metrics,
        )
        self._export.start(self.model, self.args, model_name)  # the export takes that checkpoint's dtype
        if compute_loss_func is None and type(self).compute_loss is PaZOTrainer.compute_loss:  # the model's own loss
            self.add_callback(ScalesRegression)
        self._may_read_text = data_collator is None
        self.compute_metrics: Any
        self.processing_class: Any
        splits = eval_dataset if isinstance(eval_dataset, Mapping) else {"eval": eval_dataset}
        for name, rows in (("train", train_dataset), *splits.items()):
            self._check_rows(rows, name)
        if config.objective == "accuracy" and not self._has_choices:
            raise ValueError("`objective='accuracy'` needs rows with choices. For others, pass a `compute_loss_func`.")

    @property
    def _has_choices(self) -> bool:
        return self._task is not None and "choices" in self._task.columns

    def _check_rows(self, rows: Any, name: str, needs_labels: bool = True) -> None:
        """Check text rows. The first that are seen decide how all are read."""
        if rows is None or isinstance(rows, str) or not self._may_read_text:
            return
        if isinstance(rows, Sized) and len(rows) == 0:
            raise ValueError(f"The {name} data has no rows. Add some, or leave it out.")
        is_indexed = isinstance(rows, Sized) and not isinstance(rows, torch.utils.data.IterableDataset)
        if self._task is None and is_transformers_model(self.model):
            self._kind = task_for(rows[0] if is_indexed else next(iter(rows), None), self.model)
            if self._kind is not None:
                self._start_task()
        self._may_read_text = self._task is not None
        if self._task is not None:
            self._task.check(rows if is_indexed else islice(rows, STREAM_ROWS_CHECKED), name, needs_labels)

    def _start_task(self) -> None:
        assert self._kind is not None
        if self.processing_class is None:
            if not (name := base_model(self.model).config.name_or_path):
                raise ValueError("The model was built in memory, so pass its tokenizer as `processing_class`.")
            self.processing_class = checkpoint_of(name, self.args).tokenizer()
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        self._task = self.data_collator = self._kind(self.model, tokenizer, self.args.max_length)
        self._task_model = self.model
        keep_columns(self, [*self._task.columns, "tools", "functions", "chat_template_kwargs"])
        args = self.args
        unsupported = {
            "label_smoothing_factor": args.label_smoothing_factor,
            "train_sampling_strategy": args.train_sampling_strategy in ("group_by_length", "batch_rebalance"),
            "batch_eval_metrics": args.batch_eval_metrics,
            "include_num_input_tokens_seen": args.include_num_input_tokens_seen not in (False, "no"),
            "compute_loss_func": self.compute_loss_func and (not self._has_choices or args.objective != "loss"),
            "compute_metrics": self.compute_metrics and not self._has_choices,
        }
        for name, is_set in unsupported.items():
            if is_set:
                raise ValueError(f"`{name}` does not work with these text rows. Remove it, or tokenise them yourself.")
        if self._has_choices and not isinstance(self.compute_metrics, _WithAccuracy):
            self.compute_metrics = _WithAccuracy(self.compute_metrics)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not self.eval_dataset:
            self._check_rows(eval_dataset, "eval")
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        self._check_rows(test_dataset, "test", needs_labels=False)
        return super().get_test_dataloader(test_dataset)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._task is None or not batches:
            return batches, count
        return batches, self.accelerator.reduce(torch.cat([batch["counts"] for batch in batches]).sum().to(device))

    def _scales_own_loss(self, num_items_in_batch: Any) -> bool:
        return self._task is not None or super()._scales_own_loss(num_items_in_batch)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self._task is None:
            result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            # An objective without a gradient may well be a plain number, which evaluation cannot take.
            return (torch.as_tensor(result[0], device=self.args.device), result[1]) if return_outputs else result
        if self._task_model is not self.model:  # `model_init` has made a new one
            self._start_task()
        loss, log_probs = self._task.outcome(model, inputs)
        if log_probs is not None and model.training and self.args.objective == "accuracy":
            errors = smoothed(
                lambda scores: (scores.argmax(1) != inputs["answers"]).sum(), log_probs, self._smoothing_seed
            )
            loss = errors.where(loss.isfinite(), torch.nan)
        # The ranks' losses are averaged, hence their number.
        count = inputs["counts"].sum() if num_items_in_batch is None else num_items_in_batch / self.args.world_size
        if self.compute_loss_func is not None:
            loss = self.compute_loss_func(log_probs, inputs["answers"], num_items_in_batch=count)
        else:
            loss = loss / count
        return (loss, log_probs) if return_outputs else loss

    @without_cudnn_attention()
    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        if self._task is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        inputs = prepared_inputs(self, inputs)
        with torch.no_grad():
            loss, log_probs = self.compute_loss(model, inputs, return_outputs=True)
        loss = torch.as_tensor(loss, device=self.args.device)
        if prediction_loss_only or log_probs is None:
            return loss, None, None
        log_probs = log_probs.masked_fill(~inputs["offered"], -100)
        return (None, log_probs, None) if inputs["answers"][0] == NO_LABEL else (loss, log_probs, inputs["answers"])

    def _method_details(self) -> dict[str, Any]:
        pipeline = None
        if isinstance(self._task, MaskedChoices):
            pipeline = "fill-mask"
        elif is_transformers_model(self.model) and continues_text(self.model):
            pipeline = "text-generation"
        return {"pipeline": pipeline}


class _WithAccuracy:
    def __init__(self, others: Callable[[EvalPrediction], dict[str, float]] | None) -> None:
        self._others = others

    def __call__(self, prediction: EvalPrediction) -> dict[str, float]:
        scores = prediction.predictions  # already reduced, perhaps, by `preprocess_logits_for_metrics`
        accuracy = ((scores.argmax(1) if scores.ndim > 1 else scores) == prediction.label_ids).mean()
        return {"accuracy": float(accuracy), **(self._others(prediction) if self._others else {})}


def checkpoint_of(name: str, args: PaZOConfig) -> Checkpoint:
    return Checkpoint(name, loading_options(args), causal=False)


def _load(checkpoint: Checkpoint, args: PaZOConfig, quantization_config: Any) -> nn.Module:
    """In the class that it was saved from, and in float32 unless told otherwise, as TRL loads."""
    if checkpoint.base is not None:
        raise ValueError(f"{checkpoint.name!r} is an adapter. Load it with PEFT, and pass the model.")
    checkpoint.check_loadable(allow_pickles=True)
    saved_as = next(iter(checkpoint.config.architectures or ()), "")
    options = {"dtype": "float32", **loading_options(args)}
    if quantization_config is not None:
        options["quantization_config"] = quantization_config
    model_class = getattr(transformers, saved_as, transformers.AutoModelForCausalLM)
    load = partial(model_class.from_pretrained, checkpoint.name, **options)
    return load_on_first_rank(load) if asks_for(args, "fsdp") and "quantization_config" not in options else load()
