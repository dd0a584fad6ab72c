"""The base of the preference trainers: rows, the reference, the loss's scaling, and metrics."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput

from hf_optim._cache import cache_root
from hf_optim._logging import get_logger
from hf_optim._shards import is_sharded
from hf_optim.scoring._architecture import base_model, rope_switch_length
from hf_optim.scoring._encoding import Encoder
from hf_optim.scoring._engine import Engine
from hf_optim.scoring._fingerprint import digest, digest_arithmetic
from hf_optim.scoring._passes import ScoringPass
from hf_optim.scoring._ranks import require_same_on_all_ranks
from hf_optim.scoring._reasoning_encoder import LosslessEncoder
from hf_optim.scoring._sources import Source, SourceModel
from hf_optim.trainers._checks import disable_functional_dropout
from hf_optim.trainers._divergence import LossWatch
from hf_optim.trainers._optimizers import check_optimizer, choose_optimizer, optimizer_options
from hf_optim.trainers._preference.checks import check_arguments
from hf_optim.trainers._preference.config import PreferenceConfig
from hf_optim.trainers._preference.metrics import RunningMeans, ScoredRows, by_row, usual_metrics, with_margin
from hf_optim.trainers._preference.policy import Policy
from hf_optim.trainers._preference.reference import GivenReference, InitialPolicy
from hf_optim.trainers._preference.regrouping import Regrouper, is_empty, token_budget
from hf_optim.trainers._preference.rows import (
    ENCODED_COLUMNS,
    REFERENCE_COLUMN,
    Collator,
    Grader,
    Row,
    Rows,
    Tally,
    encoded_rows,
    tokens_of,
    with_column,
)
from hf_optim.trainers._pushing import check_hub_access
from hf_optim.trainers._recording import Recording
from hf_optim.trainers._sharding import asks_for
from hf_optim.trainers._upstream import BareDPOTrainer, prepared_inputs
from hf_optim.trainers.fit.plan import check_preference_run

logger = get_logger(__name__)


class PreferenceTrainer(Recording, BareDPOTrainer):
    """A method supplies `_standardize`, `_row_losses` and a grader, and may add columns in `_annotate`."""

    loss_is_scaled_for_ga = True
    _loss_options = (*Recording._loss_options, "beta", "loss_weights")
    # Columns that `_annotate` adds and `_row_losses` reads.
    _method_columns: ClassVar[list[str]] = []
    _encoder_class: ClassVar[type[Encoder]] = LosslessEncoder
    _sources: Sequence[Source] = ()

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        ref_model: str | nn.Module | None,
        args: PreferenceConfig,
        *,
        grader: Grader,
        precise: bool = False,
        train_dataset: Any,
        data_collator: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: Any = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        optimizer_cls_and_kwargs: Any = None,
    ) -> None:
        model = model if isinstance(model, nn.Module) else os.fspath(model)
        args._check()
        check_arguments(
            args,
            model=model,
            ref_model=ref_model,
            eval_dataset=eval_dataset,
            data_collator=data_collator,
            compute_metrics=compute_metrics,
            peft_config=peft_config,
            quantization_config=quantization_config,
            has_optimizer=optimizers[0] is not None or optimizer_cls_and_kwargs is not None,
        )
        optimizer_cls_and_kwargs = choose_optimizer(args, optimizers[0], optimizer_cls_and_kwargs)
        self.args = args
        args.accelerator_config.dispatch_batches = False  # a stream's default, and packed batches cannot be split
        self._cache_dir = cache_root(args.cache_dir, outside=args.output_dir if args.push_to_hub else None)
        policy = Policy(model, args, processing_class, peft_config)
        self._shards = asks_for(args, "fsdp") or (isinstance(model, nn.Module) and is_sharded(model))
        if ref_model is None and asks_for(args, "deepspeed"):  # it owns the policy's weights, which cannot be swapped
            ref_model = model
        reference_source = None if ref_model is None else _reference_source(ref_model, policy, args)
        given = reference_source and GivenReference(reference_source, args.device, precise, self._shards)
        self._row_encoder = policy.row_encoder(grader, self._encoder_class)
        self._tallies: dict[str, Tally] = {}

        # Every split is checked before any is scored, and other models score before the policy is loaded.
        splits = {name: self._encode(rows, name) for name, rows in _name_splits(train_dataset, eval_dataset).items()}
        if isinstance(splits["train"], IterableDataset) and args.max_steps <= 0:
            raise ValueError("The train data is a stream of unknown length, so set `max_steps`.")
        check_preference_run(
            args,
            model,
            splits["train"],
            sources=self._sources,
            reference=reference_source,
            peft_config=peft_config,
            quantization_config=quantization_config,
            optimizer=optimizers[0] or optimizer_cls_and_kwargs,
        )
        check_hub_access(args)
        splits = self._annotate(splits)
        columns = [REFERENCE_COLUMN, *self._method_columns]
        super().__init__(
            model,
            args,
            tags=["hf_optim", "trl", self._method],
            columns=[*ENCODED_COLUMNS, *columns, args.length_column_name],
            train_dataset=splits["train"],
            eval_dataset=_eval_splits(splits, eval_dataset),
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
        )
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs
        if self.optimizer is not None:
            check_optimizer(self.optimizer, self.model)
        if self.processing_class.chat_template is None and not isinstance(next(iter(splits["train"]))["prompt"], str):
            # The export must render conversations as training did.
            self.processing_class.chat_template = self._row_encoder.encoder.chat_template()
        if args.disable_dropout:
            disable_functional_dropout(self.model)

        self._engine = Engine(
            self.model, pad_to_multiple_of=args.pad_to_multiple_of, aux_loss=self.aux_loss_enabled, precise=precise
        )
        self.data_collator = Collator(self._engine.packer, ["grades", *columns], self._engine.dtype)
        self._reference = given or InitialPolicy(self.model, self._engine, self._cache_dir, Path(args.output_dir))
        require_same_on_all_ranks(self._reference.fingerprint, "initial weights")
        self._splits = {name: self._with_reference(rows, name) for name, rows in splits.items()}
        self.train_dataset, self.eval_dataset = self._splits["train"], _eval_splits(self._splits, eval_dataset)
        self._means = {"train": RunningMeans(), "eval": RunningMeans()}
        self._unlogged_tokens = torch.zeros((), dtype=torch.long, device=args.device)
        self._watch = LossWatch()
        self._regrouper: Regrouper | None = None
        if args.device.type == "cuda":
            self.accelerator.dataloader_config.non_blocking = True

    def _standardize(self, rows: Rows, name: str) -> Rows:
        """The rows in the shape that the grader reads."""
        raise NotImplementedError

    def _annotate(self, splits: dict[str, Rows]) -> dict[str, Rows]:
        """Add the method's columns to encoded rows. Its first call comes before the policy is loaded."""
        return splits

    def _row_losses(self, rows: ScoredRows, inputs: dict[str, Any], means: RunningMeans) -> Tensor:
        """One loss per row. Metrics of the method's own go to `means`."""
        raise NotImplementedError

    def _reference_digest(self) -> str:
        return self._reference.fingerprint

    def _encode(self, rows: Any, name: str) -> Rows:
        if not isinstance(rows, Dataset | IterableDataset):
            raise TypeError(f"The {name} data must be a `Dataset` or an `IterableDataset`, not {type(rows).__name__}.")
        if REFERENCE_COLUMN in (rows.column_names or ()):  # another trainer's
            rows = rows.remove_columns(REFERENCE_COLUMN)
        rows, tally = self._row_encoder(self._standardize(rows, name), name, self.args.dataset_num_proc)
        if isinstance(rows, IterableDataset):
            self._tallies[name] = tally
        return rows

    def _with_reference(self, rows: Rows, name: str) -> Rows:
        args, first = self.args, next(iter(rows))
        if REFERENCE_COLUMN in first:
            self._spot_check_reference(first, name)
        if REFERENCE_COLUMN in first or isinstance(rows, IterableDataset):
            return rows
        with self.accelerator.autocast():
            arithmetic = digest_arithmetic(args.device), self._engine.dtype
            key = digest([self._reference.fingerprint, *arithmetic, *self._reference.code])
            where = self._cache_dir, args.device, args.precompute_ref_batch_size
            score = ScoringPass(key, self._reference.open, *where, self._reference.is_sharded)
            logps, _ = score(encoded_rows(rows), len(rows), f"the reference on {name}")
        sizes = [len(grades) for grades in rows["grades"]]
        return with_column(rows, REFERENCE_COLUMN, [part.tolist() for part in logps.split(sizes)])

    def _spot_check_reference(self, row: Row, name: str) -> None:
        """Scores that came with the data may stem from another model. Precision alone explains a few percent."""
        with torch.no_grad(), self.accelerator.autocast(), self._reference.open() as engine:
            own = engine(engine.packer([tokens_of(row)])).logps.tolist()
        if not all(
            math.isclose(*pair, rel_tol=0.03, abs_tol=0.5) for pair in zip(own, row[REFERENCE_COLUMN], strict=True)
        ):
            logger.warning(
                "Row %d of the %s data carries the reference scores %s, but the reference gives %s. If they are "
                "another model's, remove the `ref_*` columns.",
                *(row["row_index"], name, row[REFERENCE_COLUMN], own),
            )

    def _prepared(self, rows: Any, name: str) -> Any:
        if rows is None or isinstance(rows, str) or any(rows is split for split in self._splits.values()):
            return rows
        return self._with_reference(self._annotate({name: self._encode(rows, name)})[name], name)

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
        rows, budget = self.train_dataset, 0  # a stream's later rows are unknown
        if isinstance(rows, Dataset) and self.args.gradient_accumulation_steps > 1:
            budget = token_budget(list(rows[self.args.length_column_name]), self.args.train_batch_size)
        if isinstance(self.data_collator, Collator):
            self._regrouper = Regrouper(self.data_collator, budget, rope_switch_length(base_model(self.model).config))
        return super().get_train_dataloader()

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """The micro-batches of a step, and their rows over all ranks, so that every row weighs the same."""
        batches, _ = super().get_batch_samples(map(self._uncount_fillers, epoch_iterator), num_batches, device)
        if not batches:
            return batches, None
        rows = self.accelerator.reduce(torch.cat([batch["counted"] for batch in batches]).sum().to(device))
        if len(batches) > 1 and self._regrouper is not None and not self._loss_depends_on_batch:
            with self.accelerator.autocast():
                self._engine.check()
            batches = self._regrouper(batches, device, self._engine.packer.packs)
        return batches, rows

    @property
    def _loss_depends_on_batch(self) -> bool:
        """Such a loss must see the user's own micro-batches."""
        return self.aux_loss_enabled

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if is_empty(inputs):
            return torch.zeros((), device=self.args.device)
        loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            self._watch.check(self.state.global_step + 1)
        return loss

    @property
    def _updates_in_backward(self) -> bool:
        is_layerwise = any(word in self.args.optim for word in ("layerwise", "lomo"))
        return self.is_deepspeed_enabled or is_layerwise or bool(optimizer_options(self.optimizer).get("per_layer"))

    def _uncount_fillers(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Accelerate repeats early rows to give every rank a full last batch."""
        state = self.accelerator.gradient_state
        if state.end_of_dataloader and state.remainder > 0:
            real = state.remainder - self.accelerator.process_index * len(inputs["counted"])
            inputs["counted"][max(real, 0) :] = 0
            inputs["host"].counted = real
        return inputs

    def _with_constants(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The batch with all that does not depend on the trained weights: a stream's reference scores."""
        if inputs.get(REFERENCE_COLUMN) is not None:
            return inputs
        with torch.no_grad(), self.accelerator.autocast():
            return {
                **inputs,
                REFERENCE_COLUMN: by_row(self._reference.live_scores(inputs["tokens"]), inputs["present"]),
            }

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The mean loss over rows; with `return_outputs`, also the completions' log-probabilities."""
        reference = self._with_constants(inputs)[REFERENCE_COLUMN]
        with self.accelerator.autocast():
            scores = self._engine(inputs["tokens"], model)
        rows = ScoredRows.of(scores, reference, inputs)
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
        return (loss, {"logps": rows.logps.masked_fill(~rows.present, -100)}) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        with torch.no_grad():
            loss, outputs = self.compute_loss(model, self._uncount_fillers(prepared_inputs(self, inputs)), True)
        return loss, None if prediction_loss_only else outputs["logps"], None

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        self._means["eval"] = RunningMeans()
        with self._tallied(training=False):
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        means = with_margin(self._means["eval"].pop(self.accelerator))
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in means.items()})
        self._latest_result = {"rows": output.num_samples, **means}
        return output

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._tallied(training=True):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(with_margin(self._means["train"].pop(self.accelerator)))
            earlier = (entry["num_tokens"] for entry in reversed(self.state.log_history) if "num_tokens" in entry)
            logs["num_tokens"] = next(earlier, 0) + self.accelerator.reduce(self._unlogged_tokens).item()
            self._unlogged_tokens.zero_()
        super().log(logs, start_time)

    @contextmanager
    def _tallied(self, training: bool) -> Iterator[None]:
        """Warn at the end of what the streams dropped or cut meanwhile."""
        tallies = [tally for name, tally in self._tallies.items() if (name == "train") == training]
        for tally in tallies:
            tally.reset()
        yield
        for tally in tallies:
            tally.warn()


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
