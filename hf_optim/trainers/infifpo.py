"""InfiFPO: fusing source models into a pivot through DPO's reference."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, ClassVar, Self

import torch
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback
from trl import DPOConfig

from hf_optim.losses.dpo import LOSSES, Pairs, margin
from hf_optim.losses.infifpo import FUSION_RULES, Fusion, fuse, wrpo_chosen
from hf_optim.scoring.checkpoints import Checkpoint
from hf_optim.scoring.fingerprint import digest
from hf_optim.scoring.sources import SourceLike, resolve_sources
from hf_optim.trainers.arguments import loading_options
from hf_optim.trainers.preference.config import SYNC_OPTIONS, PreferenceConfig
from hf_optim.trainers.preference.rows import REFERENCE_COLUMN, Grader, Rows
from hf_optim.trainers.preference.scores import RunningMeans, ScoredRows, grade_pair, loss_of_pairs, standard_pairs
from hf_optim.trainers.preference.trainer import PreferenceTrainer
from hf_optim.trainers.source_scores import MEAN, SOURCE_COLUMN, SUM, Roster, SourceScorer, with_stored_reference
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import SHARE, one_of, option

logger = get_logger(__name__)


@dataclass
class InfiFPOConfig(PreferenceConfig):
    """`trl.DPOConfig` with InfiFPO's defaults (`loss_type="sigmoid_norm"`, `beta=2.5`) and its own options."""

    _unsupported = PreferenceConfig._unsupported | {
        **dict.fromkeys(SYNC_OPTIONS, "the reference is fused from the sources, and stays fixed"),
        "ld_alpha": "it counts tokens, and each source has a tokenizer of its own",
        "truncation_mode": "all sources must score the same text, so answers are cut at their end",
    }

    loss_type: list[str] = field(
        default_factory=lambda: ["sigmoid_norm"],
        metadata={"help": "Any of TRL's, or wrpo. sigmoid_norm, ipo and wrpo average log-probabilities per token."},
    )
    beta: float = option(2.5, "About 2.5 for the averaged losses, and 0.1 for sigmoid.")
    fusion: str = field(
        default="max_margin",
        metadata={"help": "How the sources' scores become one reference.", "choices": FUSION_RULES},
    )
    clip_probabilities: bool = option(
        True, "Let a source only raise the chosen answer's reference, and only lower the rejected one's."
    )
    wrpo_lambda: float = option(0.1, "The wrpo loss's weight on `chosen`; the rest is on `chosen_pivot`.")
    wrpo_ramp: bool = option(True, "Raise `wrpo_lambda` linearly from 0 over training.")

    @property
    def _sides(self) -> list[str]:
        return ["chosen", "rejected", *(["chosen_pivot"] if "wrpo" in self.loss_type else [])]

    @property
    def _fused_losses(self) -> list[str]:
        return [name for name in self.loss_type if name != "sft"]

    def _check(self) -> None:
        super()._check()
        self._check_losses("wrpo")
        if not self._fused_losses:
            raise ValueError("`loss_type=['sft']` would ignore the sources. Use ['sigmoid_norm', 'sft'].")
        one_of(*FUSION_RULES).check("fusion", self.fusion)
        SHARE.check("wrpo_lambda", self.wrpo_lambda)

    @classmethod
    def _of(cls, args: Any) -> Self:
        config = super()._of(args)
        if config is not args:
            logger.warning(
                "Keeping the DPOConfig's loss_type=%s and beta=%s. The paper's, and InfiFPOConfig's defaults, are "
                "'sigmoid_norm' and 2.5.",
                *(args.loss_type, args.beta),
            )
        config._check()
        for name in config._fused_losses:
            if not is_per_token(name) and config.beta > 1:
                logger.warning("beta=%s is large for %r, which sums log-probabilities; 0.1 is usual.", args.beta, name)
            elif is_per_token(name) and config.beta < 0.5:
                logger.warning("beta=%s is small for %r, which averages per token; 2.5 is usual.", args.beta, name)
        return config


def is_per_token(loss_type: str) -> bool:
    return loss_type == "wrpo" or LOSSES[loss_type].per_token


_SURVEYED_ROWS = 4096
_DOMINANT_SHARE = 0.95


class InfiFPOTrainer(PreferenceTrainer):
    """`trl.DPOTrainer` whose reference is fused from source models (Gu et al., 2025, arXiv:2505.13878).

    The sources and the initial model score every pair once, one model at a time, and the scores are cached. No
    model but the pivot is in memory during training.

    Args:
        model: The pivot: a Hub id, a folder or a model. Given by name, it is loaded after the sources have scored.
        ref_model: Stands in for the initial pivot.
        args: An `InfiFPOConfig`, or a `DPOConfig`, which keeps its own loss and beta.
        source_models: Hub ids, folders, `SourceModel`s, or mappings of `SourceModel`'s arguments. Not needed for
            sources whose scores the data carries, as written by `hf-optim score`.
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
        optimizer_cls_and_kwargs: tuple[Callable[..., Any], dict[str, Any]] | None = None,
    ) -> None:
        self._sources = resolve_sources(source_models, getattr(args, "trust_remote_code", False))
        self._roster: Roster = {}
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
        self._survey_sources()

    def _grader(self) -> Grader:
        return partial(grade_pair, sides=self.args._sides)

    def _standardize(self, rows: Rows, name: str) -> Rows:
        return standard_pairs(rows, name, self.args._sides)

    def _annotate(self, splits: dict[str, Rows]) -> dict[str, Rows]:
        args = self.args
        needed = {_score_kind(name) for name in args._fused_losses}
        scorer = SourceScorer(
            self._sources,
            self._row_encoder,
            args._sides,
            needed,
            self._cache_dir,
            args.device,
            args.precompute_ref_batch_size,
            self._shards,
        )
        is_later_call = bool(self._roster)
        self._roster = self._roster or scorer.roster(splits["train"])
        if not self._roster:
            raise ValueError(
                "There is nothing to fuse. Pass `source_models=[...]`, or data that carries scores from "
                "`hf-optim score`."
            )
        with self._reference.open() if is_later_call and self._pivot_is_a_source else nullcontext():
            splits = scorer(splits, self._roster)
        return {
            name: with_stored_reference(rows, name, args._sides, self._pivot_digest) for name, rows in splits.items()
        }

    def _pivot_digest(self) -> str | None:
        """What `hf-optim score` would note of the pivot, if the reference is that checkpoint and nothing else."""
        name = self._reference_checkpoint
        return name and Checkpoint(name, loading_options(self.args)).fingerprint()

    def _row_losses(self, rows: ScoredRows, inputs: dict[str, Any], means: RunningMeans) -> Tensor:
        with torch.no_grad():
            name = self.args._fused_losses[0]
            fusion, pairs = self._fused_pairs(name, rows, inputs)
            self._log_fusion(fusion, margin(pairs, self.args, is_per_token(name)), rows.counted, means)
        return super()._row_losses(rows, inputs, means)

    def _loss_term(self, loss_type: str, rows: ScoredRows, inputs: dict[str, Any]) -> Tensor:
        pairs = rows.pairs if loss_type == "sft" else self._fused_pairs(loss_type, rows, inputs)[1]
        return loss_of_pairs("sigmoid_norm" if loss_type == "wrpo" else loss_type, pairs, rows, self.args)

    def _fused_pairs(self, loss_type: str, rows: ScoredRows, inputs: dict[str, Any]) -> tuple[Fusion, Pairs]:
        lengths = rows.num_tokens
        fusion = self._fuse(loss_type, inputs[SOURCE_COLUMN], rows.reference_logps, rows.logps, lengths)
        if loss_type == "wrpo":  # the length-normalised loss, with a chosen side that mixes two answers
            ratios = rows.logps / lengths - fusion.score
            mixed = torch.stack([wrpo_chosen(ratios[:, 0], ratios[:, 2], self._wrpo_lambda()), ratios[:, 1]], 1)
            return fusion, Pairs(mixed, torch.zeros_like(mixed), torch.ones_like(mixed))
        reference = fusion.score * lengths if is_per_token(loss_type) else fusion.score
        return fusion, rows.pairs._replace(reference_logps=reference[:, :2])

    def _fuse(self, loss: str, sources: Tensor, initial: Tensor, now: Tensor, lengths: Tensor) -> Fusion:
        """The fused reference of each completion: per token if the loss is."""
        kind = _score_kind(loss)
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
        for index, name in enumerate(self._roster):
            means.add(f"sources/{name}/win_share", fusion.wins[..., index], counted)
            means.add(f"sources/{name}/clip_rate", fusion.clipped[..., index], counted)

    def _survey_sources(self) -> None:
        """Warn before training of a source that never sets the reference, or nearly always does."""
        data = self.train_dataset
        if isinstance(data, Dataset):
            data = data.select(range(0, len(data), -(-len(data) // _SURVEYED_ROWS)))
        rows = list(islice(data, _SURVEYED_ROWS if isinstance(data, Dataset) else 256))
        if not rows or REFERENCE_COLUMN not in rows[0]:
            return
        sources, initial = (torch.tensor([row[name] for row in rows]) for name in (SOURCE_COLUMN, REFERENCE_COLUMN))
        lengths = torch.tensor([[len(ids) for ids in row["completion_ids"]] for row in rows])
        wins = self._fuse(self.args._fused_losses[0], sources, initial, initial, lengths).wins.mean(0)
        for name, shares in zip(self._roster, wins.T.tolist(), strict=True):
            if not any(shares):
                logger.warning("The source %r never contributes: it sets no score of %d rows.", name, len(rows))
            elif len(self._roster) > 1 and max(shares) > _DOMINANT_SHARE:
                logger.warning(
                    "The source %r sets nearly every %s score (%.0f%%), so the others count for little there. Its "
                    "tokenizer or its overall quality may be the cause; `fusion='average'` gives each source a say.",
                    *(name, self.args._sides[shares.index(max(shares))], 100 * max(shares)),
                )

    def _method_details(self) -> dict[str, Any]:
        origins = {source.name: source.origin for source in self._sources}
        return {"sources": [{"name": n, "model": origins.get(n, entry["model"])} for n, entry in self._roster.items()]}

    def _reference_digest(self) -> str:
        sources = sorted(entry["digest"] or name for name, entry in self._roster.items())
        return digest([super()._reference_digest(), sources])


def _score_kind(loss_type: str) -> int:
    return MEAN if is_per_token(loss_type) else SUM
