"""InfiFPO: fusing source models into a pivot through DPO's reference."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import torch
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback
from trl import DPOConfig

from hf_optim.losses.calibration import Calibration, controls_of
from hf_optim.losses.dpo import LOSSES, Pairs, margin
from hf_optim.losses.infifpo import (
    CALIBRATED,
    Fusion,
    fuse,
    fuse_calibrated,
    label_weights,
    soft_preference_loss,
    wrpo_chosen,
)
from hf_optim.reporting.survey import SourceSurvey, require_enough_pairs
from hf_optim.scoring.checkpoints import Checkpoint
from hf_optim.scoring.fingerprint import digest
from hf_optim.scoring.sources import SourceLike, resolve_sources
from hf_optim.trainers.arguments import loading_options
from hf_optim.trainers.infifpo import unlabeled
from hf_optim.trainers.infifpo.config import InfiFPOConfig, is_per_token
from hf_optim.trainers.infifpo.source_scores import (
    MEAN,
    SOURCE_COLUMN,
    Roster,
    SourceScorer,
    score_kind,
    with_stored_reference,
)
from hf_optim.trainers.infifpo.survey import (
    calibration_for_unlabeled,
    pivot_source,
    score_tensors,
    spread_sample,
    summed,
    survey_rows,
    survey_with,
    warn_of_verdicts,
    warn_of_wins,
)
from hf_optim.trainers.preference.rows import ENCODED_COLUMNS, REFERENCE_COLUMN, Grader, RowEncoder, Rows
from hf_optim.trainers.preference.scores import RunningMeans, ScoredRows, grade_pair, loss_of_pairs, standard_pairs
from hf_optim.trainers.preference.trainer import PreferenceTrainer
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

_SURVEYED_STREAM_ROWS = 1024


class InfiFPOTrainer(PreferenceTrainer):
    """`trl.DPOTrainer` whose reference is fused from source models (Gu et al., 2025, arXiv:2505.13878).

    The sources and the initial model score every row once, one model at a time, and the scores are cached. No
    model but the pivot is in memory during training. `survey` then says what each source knows.

    A source that is passed as an object stays in memory. One whose chat template cannot render a pair abstains on it.
    The output folder is checked before the sources score, unless `check_fit=False`.

    The survey takes up to 8,192 evenly spaced pairs, or a stream's first 1,024. In its regression, pairs that share an
    answer count for less. A pair's weight is the probability that its label was not flipped given the sources' margin,
    over that probability without it. An unlabelled row's loss is the mean over its pairs of answers of p × the loss one
    way round + (1 − p) × the loss the other way, where p is the calibrated probability that the first is better.

    An epoch has every labelled and unlabelled row once, and at least every eighth row is of the rarer kind until that
    runs out. An `sft` term reads only the labelled rows. If the unlabelled answers' lengths differ over three times as
    much as the labelled ones', they are ranked with no preference for any length, and a warning says so.

    Args:
        model: The pivot: a Hub id, a folder or a model. Given by name, it is loaded after the sources have scored.
        ref_model: Stands in for the initial pivot.
        args: An `InfiFPOConfig`, or a `DPOConfig`, which keeps its own loss and beta.
        source_models: Hub ids, folders, `SourceModel`s, `Server`s, or mappings of their arguments. Not needed for
            sources whose scores the data carries, as written by `hf-optim score`. With an empty list this is DPO.
        unlabeled_dataset: Rows of a `prompt` and two or more `completions`, which the calibrated sources rank.
        optimizer_cls_and_kwargs: As in `transformers.Trainer`.

    The other arguments are `DPOTrainer`'s. `data_collator` is refused.
    """

    _method = "infifpo"
    _method_columns: ClassVar[list[str]] = [SOURCE_COLUMN]
    _config_class = InfiFPOConfig
    args: InfiFPOConfig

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
        source_models: Sequence[SourceLike] | None = None,
        unlabeled_dataset: Dataset | None = None,
        optimizer_cls_and_kwargs: tuple[Callable[..., Any], dict[str, Any]] | None = None,
    ) -> None:
        self._sources = resolve_sources(source_models, getattr(args, "trust_remote_code", False))
        self._needs_sources = source_models is None
        self._roster: Roster | None = None
        self._survey: SourceSurvey | None = None
        self._unlabeled = None if unlabeled_dataset is None else unlabeled.standard_unlabeled(unlabeled_dataset)
        self._unlabeled_count = 0
        # The survey decides whether to score unlabelled rows, so it needs the pivot's scores before that is loaded.
        self._pivot_to_survey = (model, quantization_config) if ref_model is None else (ref_model, None)
        self._pivot_is_a_source = any(source.model is model for source in self._sources)
        starts_unchanged = peft_config is None or getattr(peft_config, "init_lora_weights", None) in (True, "gaussian")
        is_plain = starts_unchanged and ref_model is None and quantization_config is None
        self._reference_checkpoint = os.fspath(model) if is_plain and not isinstance(model, nn.Module) else None
        super().__init__(
            model,
            ref_model,
            args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
        )
        del self._pivot_to_survey
        self._survey_sources()

    @property
    def survey(self) -> SourceSurvey | None:
        """What `survey_sources` finds on the labelled training pairs. None if there is no source."""
        return self._survey

    def _grader(self) -> Grader:
        return partial(grade_pair, sides=self.args._sides)

    def _standardize(self, rows: Rows, name: str) -> Rows:
        return standard_pairs(rows, name, self.args._sides)

    def _further_rows(self, train: Rows) -> list[Dataset]:
        if self._unlabeled is None:
            return []
        self.args._check_unlabeled()
        if not isinstance(train, Dataset):
            raise ValueError("`unlabeled_dataset` does not work with streamed train data. Load it without streaming.")
        self._unlabeled = self._unlabeled_encoder(self._unlabeled, unlabeled.NAME, self.args.dataset_num_proc)[0]
        return [self._unlabeled]

    @property
    def _unlabeled_encoder(self) -> RowEncoder:
        return replace(self._row_encoder, grader=unlabeled.grade_unlabeled)

    def _annotate(self, splits: dict[str, Rows]) -> dict[str, Rows]:
        args = self.args
        scorer = SourceScorer.for_run(self._sources, self._row_encoder, args)
        scorer = replace(scorer, cache_dir=self._cache_dir, shard=self._shards)
        is_first_call = self._roster is None
        if self._roster is None:
            self._roster = scorer.roster(splits["train"])
        if not self._roster:
            if self._needs_sources or self._unlabeled is not None or args.fusion != CALIBRATED:
                raise ValueError(
                    "There is nothing to fuse. Pass `source_models=[...]` (`--source_models` in a recipe), or data "
                    "that carries scores from `hf-optim score`."
                )
            return splits
        if self._unlabeled is not None and is_first_call:
            require_enough_pairs(len(splits["train"]))
            self._unlabeled = unlabeled.without_held_out(
                self._unlabeled, [v for k, v in splits.items() if k != "train"]
            )
        with self._reference.open() if self._pivot_is_a_source and not is_first_call else nullcontext():
            splits = scorer(splits, self._roster)
        splits = {
            name: with_stored_reference(rows, name, args._sides, self._pivot_digest) for name, rows in splits.items()
        }
        if self._unlabeled is not None and is_first_call:
            splits["train"] = self._with_unlabeled(splits["train"], self._unlabeled, scorer, list(self._roster))
        return splits

    def _with_unlabeled(self, pairs: Dataset, rows: Dataset, scorer: SourceScorer, names: list[str]) -> Dataset:
        model, quantization_config = self._pivot_to_survey
        pivot = pivot_source(model, self._row_encoder.encoder.tokenizer, self.args, quantization_config)
        self._survey = survey_with(pivot, spread_sample(pairs), names, scorer)
        self._survey.require_useful()
        scorer = replace(scorer, row_encoder=self._unlabeled_encoder)
        rows = scorer.score_unlabeled(rows, unlabeled.NAME, names, self._survey.useful)
        self._unlabeled_count = len(rows)
        return unlabeled.joined(pairs, rows, [*ENCODED_COLUMNS, SOURCE_COLUMN, self.args.length_column_name])

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        args, total = self.args, len(self.train_dataset) if self._unlabeled_count else 0
        if not self._unlabeled_count or args.train_sampling_strategy == "group_by_length":
            return super()._get_train_sampler(train_dataset)
        seed = args.seed if args.data_seed is None else args.data_seed
        return unlabeled.MixingSampler(
            total - self._unlabeled_count, total, seed, args.train_sampling_strategy == "random"
        )

    def _pivot_digest(self) -> str | None:
        """What `hf-optim score` would note of the pivot, if the reference is that checkpoint and nothing else."""
        name = self._reference_checkpoint
        return name and Checkpoint(name, loading_options(self.args)).fingerprint()

    def _row_losses(self, rows: ScoredRows, inputs: dict[str, Any], means: RunningMeans) -> Tensor:
        is_labelled = ~rows.grades[:, 0].isnan()
        labelled = replace(rows, counted=rows.counted * is_labelled[:, None])
        with torch.no_grad():
            name = self.args._fused_losses[0]
            fusion, pairs = self._fused_pairs(name, rows, inputs)
            self._log_fusion(fusion, margin(pairs, self.args, is_per_token(name)), labelled.counted, means)
        losses = super()._row_losses(labelled, inputs, means)
        if self.args.fusion == CALIBRATED and self._survey is not None:
            log_odds, flip_rate = self._log_odds(rows, inputs), self._calibration.flip_rate
            losses = losses * label_weights(log_odds, flip_rate, self.args.clip_probabilities)
        if not (self._unlabeled_count and self.model.training):
            return losses
        soft = self._soft_losses(rows, inputs)
        means.add("unlabeled/loss", soft, rows.counted[:, 0] * ~is_labelled)
        return losses.where(is_labelled, soft)

    def _soft_losses(self, rows: ScoredRows, inputs: dict[str, Any]) -> Tensor:
        """Each row's loss with the sources' preferences in place of a label."""
        rewards = self._unlabeled_calibration.rewards(*_calibration_inputs(rows, inputs))
        answers = Pairs(rows.logps, rows.reference_logps, rows.num_tokens)

        def loss(pairs: Pairs) -> Tensor:
            weighted = [(name, weight) for name, weight in self.args._weighted_losses if name != "sft"]
            return torch.stack([weight * LOSSES[name].formula(pairs, self.args) for name, weight in weighted]).sum(0)

        return soft_preference_loss(loss, answers, rewards, rows.present)

    def _loss_term(self, loss_type: str, rows: ScoredRows, inputs: dict[str, Any]) -> Tensor:
        pairs = rows.pairs if loss_type == "sft" else self._fused_pairs(loss_type, rows, inputs)[1]
        return loss_of_pairs("sigmoid_norm" if loss_type == "wrpo" else loss_type, pairs, rows, self.args)

    def _fused_pairs(self, loss_type: str, rows: ScoredRows, inputs: dict[str, Any]) -> tuple[Fusion, Pairs]:
        lengths = rows.num_tokens
        if self.args.fusion == CALIBRATED:
            fusion = self._fuse_calibrated(loss_type, rows, inputs)
        else:
            fusion = self._fuse(loss_type, inputs[SOURCE_COLUMN], rows.reference_logps, rows.logps, lengths)
        if loss_type == "wrpo":  # the length-normalised loss, with a chosen side that mixes two answers
            ratios = rows.logps / lengths - fusion.score
            mixed = torch.stack([wrpo_chosen(ratios[:, 0], ratios[:, 2], self._wrpo_lambda()), ratios[:, 1]], 1)
            return fusion, Pairs(mixed, torch.zeros_like(mixed), torch.ones_like(mixed))
        reference = fusion.score * lengths if is_per_token(loss_type) else fusion.score
        return fusion, rows.pairs._replace(reference_logps=reference[:, :2])

    def _fuse_calibrated(self, loss: str, rows: ScoredRows, inputs: dict[str, Any]) -> Fusion:
        initial = rows.reference_logps / rows.num_tokens if is_per_token(loss) else rows.reference_logps
        if self._survey is None:
            return Fusion(initial, initial.new_zeros(*initial.shape, 0), initial.new_zeros(*initial.shape, 0))
        log_odds, shares = self._log_odds(rows, inputs), self._calibration.shares
        return fuse_calibrated(log_odds, initial, shares, beta=self.args.beta, clip=self.args.clip_probabilities)

    def _log_odds(self, rows: ScoredRows, inputs: dict[str, Any]) -> Tensor:
        """What the sources add to those of the chosen answer."""
        return self._calibration.source_rewards(*(x[:, 0] - x[:, 1] for x in _calibration_inputs(rows, inputs)))

    def _fuse(self, loss: str, sources: Tensor, initial: Tensor, now: Tensor, lengths: Tensor) -> Fusion:
        """The fused reference of each completion: per token if the loss is."""
        kind = score_kind(loss)
        if kind == MEAN:
            initial, now = initial / lengths, now / lengths
        is_chosen = torch.arange(initial.shape[1], device=initial.device) != 1
        options = {"rule": self.args.fusion, "clip": self.args.clip_probabilities, "current": now}
        return fuse(sources[..., kind], initial, is_chosen, **options)  # type: ignore[arg-type]

    def _wrpo_lambda(self) -> float:
        # Evaluation uses the final value throughout, so that its losses compare.
        ramps = self.args.wrpo_ramp and self.model.training
        return self.args.wrpo_lambda * (self.state.global_step / max(self.state.max_steps, 1) if ramps else 1)

    def _log_fusion(self, fusion: Fusion, margins: Tensor, counted: Tensor, means: RunningMeans) -> None:
        means.add("fusion/margins", self.args.beta * margins, counted[:, 0])
        means.add("fusion/accuracies", margins > 0, counted[:, 0])
        for index, name in enumerate(self._roster or ()):
            means.add(f"sources/{name}/win_share", fusion.wins[..., index], counted)
            means.add(f"sources/{name}/clip_rate", fusion.clipped[..., index], counted)

    def _survey_sources(self) -> None:
        """Calibrate the sources, and say before training which of them do nothing, or harm."""
        if not self._roster:
            logger.warning("There is no source, so this run is DPO.")
            return
        if self._survey is None:
            rows, names = self._rows_to_survey(), list(self._roster)
            self._survey = survey_rows(rows, names)
            if self.args.fusion != CALIBRATED:
                sources, initial, lengths = score_tensors(rows, len(self.args._sides))
                wins = self._fuse(self.args._fused_losses[0], sources, initial, initial, lengths).wins
                warn_of_wins(wins, names, self.args._sides)
        warn_of_verdicts(self._survey, self.args.fusion)
        self._calibration = self._on_device(self._survey._calibration)
        if self._unlabeled_count:
            rows, pairs = self.train_dataset, len(self.train_dataset) - self._unlabeled_count
            calibration = calibration_for_unlabeled(self._survey._calibration, rows.take(pairs), rows.skip(pairs))
            self._unlabeled_calibration = self._on_device(calibration)

    def _on_device(self, calibration: Calibration) -> Calibration:
        """So that no step waits for a copy."""
        return Calibration(*(part.to(self.args.device, self._engine.dtype) for part in calibration))

    def _rows_to_survey(self) -> Dataset:
        """Training rows with the sources' and the reference's scores."""
        if isinstance(self.train_dataset, Dataset):
            return spread_sample(self.train_dataset)
        columns = (*ENCODED_COLUMNS, SOURCE_COLUMN, REFERENCE_COLUMN)
        first = islice(self.train_dataset, _SURVEYED_STREAM_ROWS)
        rows = Dataset.from_list([{name: row[name] for name in columns if name in row} for row in first])
        return rows if REFERENCE_COLUMN in rows.features else self._scorer.add_to_rows(rows, "the first rows")

    def _method_details(self) -> dict[str, Any]:
        origins = {source.name: source.origin for source in self._sources}
        roster = self._roster or {}
        details: dict[str, Any] = {
            "sources": [{"name": name, "model": origins.get(name, entry["model"])} for name, entry in roster.items()]
        }
        if self._survey is not None:
            details["survey"] = {"pairs": self._survey.pairs, "table": self._survey.table()}
        return details | ({"unlabeled_rows": self._unlabeled_count} if self._unlabeled_count else {})

    def _reference_digest(self) -> str:
        sources = sorted(entry["digest"] or name for name, entry in (self._roster or {}).items())
        return digest([super()._reference_digest(), sources])


def _calibration_inputs(rows: ScoredRows, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Each completion's scores by the sources, and its controls."""
    return summed(inputs[SOURCE_COLUMN], rows.num_tokens), controls_of(rows.reference_logps, rows.num_tokens)
