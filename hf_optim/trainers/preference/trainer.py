"""The base of the preference trainers: TRL's `DPOTrainer`, with log-probabilities from our engine."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.data_loader import BatchSamplerShard
from accelerate.utils import DynamoBackend
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput
from trl import DPOConfig, DPOTrainer, SyncRefModelCallback

from hf_optim.losses.dpo import on_policy_weights
from hf_optim.scoring.architecture import base_model, name_of, rope_switch_length
from hf_optim.scoring.engine import Engine
from hf_optim.scoring.packing import Batch
from hf_optim.scoring.rendering import Encoder
from hf_optim.scoring.sources import Source, SourceModel
from hf_optim.trainers.arguments import UsedSettings, default_output_dir
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.checks import disable_functional_dropout
from hf_optim.trainers.divergence import LossWatch
from hf_optim.trainers.fit.plan import check_preference_run, check_supervised_run
from hf_optim.trainers.identity import Run
from hf_optim.trainers.long_rows import CHECKS_RENDERING
from hf_optim.trainers.optimizers import check_optimizer, choose_optimizer, optimizer_options
from hf_optim.trainers.preference.config import PreferenceConfig, check_arguments, packing_obstacle
from hf_optim.trainers.preference.reference import GivenReference, InitialPolicy, ReferenceScorer
from hf_optim.trainers.preference.reference_sync import ReferenceSync
from hf_optim.trainers.preference.regrouping import Regrouper, is_empty, token_budget
from hf_optim.trainers.preference.rows import ENCODED_COLUMNS, REFERENCE_COLUMN, Collator, Grader, Policy, Rows, Tally
from hf_optim.trainers.preference.scores import (
    RunningMeans,
    ScoredRows,
    grade_pair,
    loss_of_pairs,
    padded_pairs,
    standard_pairs,
    usual_metrics,
    with_margin,
)
from hf_optim.trainers.pushing import check_hub_access
from hf_optim.trainers.run_folder import check_before_scoring
from hf_optim.trainers.sharding import asks_for
from hf_optim.trainers.upstream import keep_columns, prepared_inputs, without_trl_scoring
from hf_optim.utils.cache import cache_root
from hf_optim.utils.logging import get_logger
from hf_optim.utils.patching import replaced
from hf_optim.utils.ranks import require_same_on_all_ranks
from hf_optim.utils.shards import is_sharded

logger = get_logger(__name__)


def _mirrored(field: str) -> property:
    """TRL copies a field of the config to the trainer, where scripts and callbacks then change it."""

    def read(trainer: DPOTrainer) -> Any:
        return getattr(trainer.args, field)

    def write(trainer: DPOTrainer, value: Any) -> None:
        setattr(trainer.args, field, value)

    return property(read, write, doc=f"The config's `{field}`.")


class PreferenceTrainer(RunMixin, DPOTrainer):
    """As it stands, this is DPO. A method overrides `_grader`, `_standardize`, `_annotate` and `_row_losses` as needed.

    Batches are packed, and scored by our engine. Where that is impossible, every step is TRL's.
    """

    _config_class: ClassVar[type[PreferenceConfig]]
    # Columns that `_annotate` adds and `_row_losses` reads.
    _method_columns: ClassVar[list[str]] = []
    _encoder_class: ClassVar[type[Encoder]] = Encoder
    _sources: Sequence[Source] = ()
    _sync: ReferenceSync | None = None
    _given_ref_model: nn.Module | None = None

    beta, label_smoothing, loss_types = _mirrored("beta"), _mirrored("label_smoothing"), _mirrored("loss_type")
    f_divergence_type, f_alpha_divergence_coef = _mirrored("f_divergence_type"), _mirrored("f_alpha_divergence_coef")
    ld_alpha, use_weighting = _mirrored("ld_alpha"), _mirrored("use_weighting")

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        ref_model: str | nn.Module | None = None,
        args: DPOConfig | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Dataset | IterableDataset | None = None,
        eval_dataset: Dataset | IterableDataset | dict[str, Dataset | IterableDataset] | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        compute_metrics: Callable[..., Any] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        *,
        optimizer_cls_and_kwargs: tuple[Callable[..., Any], dict[str, Any]] | None = None,
    ) -> None:
        model = model if isinstance(model, nn.Module) else os.fspath(model)
        self.args = args = self._as_config(args, model)
        adapter: dict[str, Any] = {"peft_config": peft_config, "quantization_config": quantization_config}
        has_optimizer = optimizers[0] is not None or optimizer_cls_and_kwargs is not None
        check_arguments(
            args, model=model, ref_model=ref_model, eval_dataset=eval_dataset, has_optimizer=has_optimizer, **adapter
        )
        optimizer_cls_and_kwargs = choose_optimizer(args, optimizers[0], optimizer_cls_and_kwargs)
        self._tag_names = ["hf_optim", "trl", self._method]
        self._ref_model_name = name_of(ref_model) if isinstance(ref_model, nn.Module) else os.fspath(ref_model or "")
        self._tallies: dict[str, Tally] = {}
        options = {"processing_class": processing_class, "compute_metrics": compute_metrics, **adapter}
        options |= {"callbacks": callbacks, "optimizers": optimizers}

        obstacle = packing_obstacle(args, model, ref_model, data_collator)
        self._is_packed = self._can_pack(obstacle, train_dataset, compute_metrics)
        if self._is_packed:
            optimizer = optimizers[0] or optimizer_cls_and_kwargs
            self._init_packed(model, ref_model, train_dataset, eval_dataset, optimizer, options)
        else:
            check_supervised_run(args, model, None, **adapter)  # the weights and their state, whatever the batches
            check_hub_access(args)
            super().__init__(model, ref_model, args, data_collator, train_dataset, eval_dataset, **options)
        self._used.note(args, UsedSettings.ON_BUILDING)  # again, as TRL's constructor has seen another `sync_ref_model`
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs
        if self.optimizer is not None:
            check_optimizer(self.optimizer, self.model)

    def _init_packed(
        self, model: Any, ref_model: Any, train_dataset: Any, eval_dataset: Any, optimizer: Any, options: dict[str, Any]
    ) -> None:
        """Every split is checked before any is scored, and other models score before the policy is loaded."""
        args, precise = self.args, self._needs_float64
        args.accelerator_config.dispatch_batches = False  # a stream's default, and packed batches cannot be split
        self._cache_dir = cache_root(args.cache_dir, outside=args.output_dir if args.push_to_hub else None)
        self._shards = asks_for(args, "fsdp") or (isinstance(model, nn.Module) and is_sharded(model))
        policy = Policy(model, args, options["processing_class"], options["peft_config"])
        if ref_model is None and asks_for(args, "deepspeed"):  # it owns the policy's weights, which cannot be swapped
            ref_model = model
        source = None if ref_model is None else _reference_source(ref_model, policy, args)
        given = source and GivenReference(source, args.device, precise, self._shards)
        self._row_encoder = policy.row_encoder(self._grader(), self._encoder_class)

        splits = {name: self._encode(rows, name) for name, rows in _name_splits(train_dataset, eval_dataset).items()}
        if isinstance(splits["train"], IterableDataset) and args.max_steps <= 0:
            raise ValueError("The train data is a stream of unknown length, so set `max_steps`.")
        adapter = {name: options[name] for name in ("peft_config", "quantization_config")}
        training_rows = [splits["train"], *self._further_rows(splits["train"])]
        for rows in training_rows:
            check_preference_run(
                args, model, rows, sources=self._sources, reference=source, optimizer=optimizer, **adapter
            )
        if self._sources and args.check_fit:  # which is off for a trainer that only evaluates
            check_before_scoring(args, self._method)
        check_hub_access(args)
        is_chat = any(not isinstance(next(iter(rows))["prompt"], str) for rows in training_rows)
        splits = self._annotate(splits)

        data = {"train_dataset": splits["train"], "eval_dataset": _eval_splits(splits, eval_dataset)}
        with without_trl_scoring(self, model, args):
            # Given a reference, TRL neither loads one nor copies an adapter. Our `ref_model` then discards it.
            super().__init__(model, nn.Identity(), args, **data, **options)
        self._recorder.details[CHECKS_RENDERING] = self._row_encoder.checks
        if self.processing_class.chat_template is None and is_chat:
            # The export must render conversations as training did.
            self.processing_class.chat_template = self._row_encoder.encoder.chat_template()
        if args.disable_dropout:
            disable_functional_dropout(self.model)

        self._given_ref_model = ref_model if isinstance(ref_model, nn.Module) else None
        self._engine = self._create_engine()
        columns = [REFERENCE_COLUMN, *self._method_columns]
        keep_columns(self, [*ENCODED_COLUMNS, *columns, args.length_column_name])
        self.data_collator = Collator(self._engine.packer, ["grades", *columns], self._engine.dtype)
        self._reference = given or InitialPolicy(self.model, self._engine, self._cache_dir, Path(args.output_dir))
        require_same_on_all_ranks(self._reference.fingerprint, "initial weights")
        self._scorer = ReferenceScorer(self._reference, args, self.accelerator, self._cache_dir, self._engine.dtype)
        self._splits = {name: self._scorer.add_to_rows(rows, name) for name, rows in splits.items()}
        self.train_dataset, self.eval_dataset = self._splits["train"], _eval_splits(self._splits, eval_dataset)
        if args.sync_ref_model:
            self._sync = ReferenceSync(self._reference, self._engine)
            self.add_callback(self._sync)

        self.loss_is_scaled_for_ga = True
        self._means = {"train": RunningMeans(), "eval": RunningMeans()}
        self._unlogged_tokens = torch.zeros((), dtype=torch.long, device=args.device)
        self._watch = LossWatch()
        self._regrouper: Regrouper | None = None
        if args.device.type == "cuda":
            self.accelerator.dataloader_config.non_blocking = True

    def _create_engine(self) -> Engine:
        engine = Engine(
            self.model,
            pad_to_multiple_of=self.args.pad_to_multiple_of,
            aux_loss=self.aux_loss_enabled,
            precise=self._needs_float64,
            with_collision=self.args.use_weighting,
        )
        if (dynamo := self.accelerator.state.dynamo_plugin).backend != DynamoBackend.NO:
            engine.compile(**dynamo.to_kwargs())
        return engine

    # What a method overrides.

    def _as_config(self, args: Any, model: str | nn.Module) -> Any:
        if args is None:
            return self._config_class(default_output_dir(model, self._config_class.__name__.removesuffix("Config")))
        args = self._config_class._of(args)
        args._check()
        for name in args._idle_options:
            logger.warning(
                "As in TRL, `%s` has no effect on %s. The 'robust' loss smooths labels.", name, args.loss_type
            )
        return args

    def _can_pack(self, obstacle: str | None, train_dataset: Any, compute_metrics: Any) -> bool:
        """TRL's own path knows nothing of a method's reference or rows, so a method refuses what needs that path."""
        if obstacle:
            raise ValueError(f"{type(self).__name__} packs its batches, so it cannot take {obstacle}. Leave that out.")
        return True

    @property
    def _needs_float64(self) -> bool:
        return False

    def _grader(self) -> Grader:
        return grade_pair

    def _standardize(self, rows: Rows, name: str) -> Rows:
        """The rows in the shape that the grader reads."""
        return standard_pairs(rows, name)

    def _further_rows(self, train: Rows) -> list[Dataset]:
        """Encoded rows that `_annotate` will add to the training data, so that they too are checked first."""
        return []

    def _annotate(self, splits: dict[str, Rows]) -> dict[str, Rows]:
        """Add the method's columns to encoded rows. Its first call comes before the policy is loaded."""
        return splits

    def _row_losses(self, rows: ScoredRows, inputs: dict[str, Any], means: RunningMeans) -> Tensor:
        """One loss per row. Metrics of the method's own go to `means`."""
        terms = [weight * self._loss_term(name, rows, inputs) for name, weight in self.args._weighted_losses]
        losses = torch.stack(terms).sum(0)
        if self.args.use_weighting:
            return losses * on_policy_weights(rows.whole_logps[:, :2], rows.log_collision[:, :2], rows.pairs.num_tokens)
        return losses

    def _loss_term(self, loss_type: str, rows: ScoredRows, inputs: dict[str, Any]) -> Tensor:
        return loss_of_pairs(loss_type, rows.pairs, rows, self.args)

    @property
    def _loss_depends_on_batch(self) -> bool:
        """Such a loss must see the user's own micro-batches."""
        args = self.args
        return self.aux_loss_enabled or args._sorts or "sft" in args.loss_type or bool(args.neftune_noise_alpha)

    @property
    def loss_weights(self) -> list[float]:
        """The config's, or 1 for each loss."""
        return [weight for _, weight in self.args._weighted_losses]

    @loss_weights.setter
    def loss_weights(self, weights: list[float]) -> None:
        if self.args.loss_weights is not None or set(weights) != {1}:
            self.args.loss_weights = weights

    # The reference.

    @property
    def ref_model(self) -> Any:
        """On the packed path there is no second model, unless the user passed one."""
        return self._given_ref_model if self._is_packed else self._ref_model

    @ref_model.setter
    def ref_model(self, model: Any) -> None:
        self._ref_model = model

    def _reference_digest(self) -> str:
        return self._reference.fingerprint if self._is_packed else ""

    def _identify(self) -> Run:
        tally = self._tallies.get("train")  # must not count the rows that are read here
        with replaced(tally, rows=0, truncated=0, dropped=[]) if tally else nullcontext():
            return super()._identify()

    def _other_models(self) -> list[str]:
        return [self._ref_model_name, *(source.origin for source in self._sources)]

    def _with_constants(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The batch with all that does not depend on the trained weights."""
        return self._scorer.add_to_batch(inputs) if self._is_packed else inputs

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self._sync is not None:
            self._sync.save(Path(output_dir), self.args)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if self._sync is not None and checkpoint is not None:
            self._sync.load(Path(checkpoint), self.args)

    # Rows and batches.

    def _encode(self, rows: Any, name: str) -> Rows:
        if not isinstance(rows, Dataset | IterableDataset):
            raise TypeError(
                f"The {name} data must be a `Dataset` or an `IterableDataset`, not {type(rows).__name__}. Pass one "
                "split, such as `dataset['train']`, or read a file with `hf_optim.load_feedback(path)`."
            )
        if REFERENCE_COLUMN in (rows.column_names or ()):  # another trainer's
            rows = rows.remove_columns(REFERENCE_COLUMN)
        rows, tally = self._row_encoder(self._standardize(rows, name), name, self.args.dataset_num_proc)
        if isinstance(rows, IterableDataset):
            self._tallies[name] = tally
        return rows

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset if self._is_packed else super()._prepare_dataset(dataset, *args, **kwargs)

    def _prepared(self, rows: Any, name: str) -> Any:
        """Rows that come after the constructor, as it would have prepared them."""
        if not self._is_packed or rows is None or isinstance(rows, str):
            return rows
        if any(rows is split for split in self._splits.values()):
            return rows
        return self._scorer.add_to_rows(self._annotate({name: self._encode(rows, name)})[name], name)

    def _get_eval_sampler(self, eval_dataset: Any) -> None:
        """In order, also under `group_by_length`, so that predictions line up with their rows."""

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        prepared = self._prepared(eval_dataset, "eval")
        # With persistent workers, the parent's evaluation loader would go on serving the first data set.
        return (
            super().get_eval_dataloader(prepared) if prepared is eval_dataset else super().get_test_dataloader(prepared)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        rows = self._prepared(test_dataset, "test")
        if isinstance(rows, Dataset) and len(rows) < len(test_dataset):
            raise ValueError("Some rows are too long to score, so predictions would not line up. Raise `max_length`.")
        return super().get_test_dataloader(rows)

    def get_train_dataloader(self) -> Any:
        if self._is_packed:
            if not isinstance(self.data_collator, Collator):
                raise ValueError("The rows are already prepared for packing. Pass `data_collator` to the constructor.")
            if any(isinstance(callback, SyncRefModelCallback) for callback in self.callback_handler.callbacks):
                raise ValueError(
                    "`SyncRefModelCallback` would have no effect, as the reference scores the rows only once. Remove "
                    "it, and set `sync_ref_model=True` in the config."
                )
            rows, budget = self.train_dataset, 0  # a stream's later rows are unknown
            if isinstance(rows, Dataset) and self.args.gradient_accumulation_steps > 1:
                budget = token_budget(list(rows[self.args.length_column_name]), self.args.train_batch_size)
            self._regrouper = Regrouper(self.data_collator, budget, rope_switch_length(base_model(self.model).config))
        loader = super().get_train_dataloader()
        if isinstance(getattr(loader, "batch_sampler", None), BatchSamplerShard):
            # Accelerate does this only for its own sampler. Without it, a run that resumes within an epoch would
            # shuffle that epoch as if it were the first.
            loader.set_sampler(loader.batch_sampler.batch_sampler.sampler)
        return loader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """The micro-batches of a step, and their rows over all ranks, so that every row weighs the same."""
        if not self._is_packed:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches, _ = super().get_batch_samples(map(self._uncount_fillers, epoch_iterator), num_batches, device)
        if not batches:
            return batches, None
        rows = self.accelerator.reduce(torch.cat([batch["counted"] for batch in batches]).sum().to(device))
        if len(batches) > 1 and self._regrouper is not None and not self._loss_depends_on_batch:
            with self.accelerator.autocast():
                self._engine.check()
            batches = self._regrouper(batches, device, self._engine.packer.packs)
        return batches, rows

    def _uncount_fillers(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Accelerate repeats early rows to give every rank a full last batch."""
        state = self.accelerator.gradient_state
        if state.end_of_dataloader and state.remainder > 0:
            real = state.remainder - self.accelerator.process_index * len(inputs["counted"])
            inputs["counted"][max(real, 0) :] = 0
            inputs["host"].counted = real
        return inputs

    # Steps.

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if self._is_packed and is_empty(inputs):
            return torch.zeros((), device=self.args.device)
        loss = super().training_step(model, inputs, num_items_in_batch)
        if self._is_packed and self.accelerator.sync_gradients:
            self._watch.check(self.state.global_step + 1)
        return loss

    @property
    def _updates_in_backward(self) -> bool:
        is_layerwise = any(word in self.args.optim for word in ("layerwise", "lomo"))
        return self.is_deepspeed_enabled or is_layerwise or bool(optimizer_options(self.optimizer).get("per_layer"))

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The mean loss over rows; with `return_outputs`, also the completions' log-probabilities."""
        if not self._is_packed:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs = self._with_constants(inputs)
        with self.accelerator.autocast(), self._scaled_neftune(inputs["tokens"]):
            scores = self._engine(inputs["tokens"], model)
        rows = ScoredRows.of(scores, inputs, self.args.ld_alpha)
        means, counted = self._means["train" if model.training else "eval"], inputs["counted"]
        losses = self._row_losses(rows, inputs, means)
        if self.aux_loss_enabled and scores.aux_loss is not None:
            losses = losses + self.router_aux_loss_coef * scores.aux_loss
            means.add("aux_loss", scores.aux_loss, counted)
        self._watch.add(losses, inputs["row_index"])
        if not (model.training and losses.is_cuda) or self._updates_in_backward:
            self._watch.check(self.state.global_step + model.training)
        for metric in usual_metrics(rows, self.args.beta):
            means.add(*metric)
        if model.training:
            self._unlogged_tokens += inputs["tokens"].num_tokens
        else:
            means.add("loss", losses, counted)
        # DDP averages the ranks' gradients, hence their number.
        rows_per_rank = counted.sum() if num_items_in_batch is None else num_items_in_batch / self.args.world_size
        loss = (losses * counted).sum().float() / rows_per_rank.clamp(min=1e-9)
        return (loss, {"logps": rows.whole_logps.masked_fill(~rows.present, -100)}) if return_outputs else loss

    @contextmanager
    def _scaled_neftune(self, batch: Batch) -> Iterator[None]:
        """NEFTune divides α by the root of the batch's width, which in TRL is the length of the longest sequence."""
        with ExitStack() as stack:
            if self.neftune_noise_alpha and self._engine.packer.packs:
                longest = max(len(prompt) + len(ids) for prompt, answers in batch.examples for ids in answers)
                alpha = self.neftune_noise_alpha * math.sqrt(batch.input_ids.shape[1] / longest)
                stack.enter_context(replaced(base_model(self.model).get_input_embeddings(), neftune_noise_alpha=alpha))
            yield

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        """Predictions are log-probabilities. For `compute_metrics` they are TRL's: the logits of a padded pass."""
        if not self._is_packed:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        with torch.no_grad():
            loss, outputs = self.compute_loss(model, self._uncount_fillers(prepared_inputs(self, inputs)), True)
            if prediction_loss_only or self.compute_metrics is None:
                return loss, None if prediction_loss_only else outputs["logps"], None
            pad_token_id, max_length = self._tokenizer.pad_token_id, self._row_encoder.max_length
            padded = prepared_inputs(self, padded_pairs(inputs["host"].rows, self.args, pad_token_id, max_length))
            inputs.update(padded)  # for `include_for_metrics=["inputs"]`
            return loss, model(**padded, use_cache=False).logits, padded["input_ids"]

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        if not self._is_packed:
            return super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        self._means["eval"] = RunningMeans()
        with self._running(training=False):
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        means = with_margin(self._means["eval"].pop(self.accelerator))
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in means.items()})
        self._latest_result = {"rows": output.num_samples, **means}
        return output

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._running(training=True):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    @contextmanager
    def _running(self, training: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if self._is_packed:  # the engine compiles what gains from it, so Accelerate must not compile the whole
                stack.enter_context(replaced(self.accelerator.state.dynamo_plugin, backend=DynamoBackend.NO))
            for name, tally in self._tallies.items():
                if (name == "train") == training:
                    stack.enter_context(tally.reported())
            yield

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._is_packed and ("loss" in logs or "train_loss" in logs):
            logs.update(with_margin(self._means["train"].pop(self.accelerator)))
            earlier = (entry["num_tokens"] for entry in reversed(self.state.log_history) if "num_tokens" in entry)
            logs["num_tokens"] = next(earlier, 0) + self.accelerator.reduce(self._unlogged_tokens).item()
            self._unlogged_tokens.zero_()
        super().log(logs, start_time)


def _reference_source(ref_model: str | nn.Module, policy: Policy, args: PreferenceConfig) -> Source:
    options = {"dtype": "float32", **(args.model_init_kwargs or {})} if isinstance(ref_model, str) else None
    if options and args.bf16 and asks_for(args, "deepspeed"):  # which casts the policy so
        options["dtype"] = "bfloat16"
    spec = SourceModel(ref_model, processing_class=policy.tokenizer, model_init_kwargs=options)
    return Source(spec, "ref_model", args.trust_remote_code)


def _name_splits(train_dataset: Any, eval_dataset: Any) -> dict[str, Any]:
    if isinstance(eval_dataset, Mapping):
        return {"train": train_dataset, **{f"eval_{name}": rows for name, rows in eval_dataset.items()}}
    return {"train": train_dataset} | ({} if eval_dataset is None else {"eval": eval_dataset})


def _eval_splits(splits: dict[str, Rows], eval_dataset: Any) -> Any:
    """The held-out splits, in the form in which `eval_dataset` was given."""
    if isinstance(eval_dataset, Mapping):
        return {name: splits[f"eval_{name}"] for name in eval_dataset}
    return splits.get("eval")
