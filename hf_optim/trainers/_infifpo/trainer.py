"""InfiFPO: fusing source models into a pivot through DPO's reference."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import torch
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback
from trl import DPOConfig

from hf_optim._logging import get_logger
from hf_optim.losses._infifpo import Fusion, fuse, wrpo_chosen
from hf_optim.scoring._fingerprint import digest
from hf_optim.scoring._sources import SourceLike, resolve_sources
from hf_optim.trainers._arguments import default_output_dir
from hf_optim.trainers._infifpo.config import InfiFPOConfig, as_infifpo_config, loss_named
from hf_optim.trainers._infifpo.source_scores import MEAN, SOURCE_COLUMN, SUM, Roster, SourceScorer
from hf_optim.trainers._preference.metrics import RunningMeans, ScoredRows
from hf_optim.trainers._preference.pairs import grade_pair, standard_pairs
from hf_optim.trainers._preference.rows import REFERENCE_COLUMN, Rows
from hf_optim.trainers._preference.trainer import PreferenceTrainer

logger = get_logger(__name__)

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

    The other arguments are `DPOTrainer`'s. `data_collator` and `compute_metrics` are refused.
    """

    _method = "infifpo"
    _loss_options = (*PreferenceTrainer._loss_options, "fusion", "clip_probabilities", "wrpo_lambda", "wrpo_ramp")
    _method_columns: ClassVar[list[str]] = [SOURCE_COLUMN]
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
        args = as_infifpo_config(InfiFPOConfig(default_output_dir(model, "InfiFPO")) if args is None else args)
        self._sources = resolve_sources(source_models, args.trust_remote_code)
        self._roster: Roster = {}
        self._pivot_is_a_source = any(source.model is model for source in self._sources)
        super().__init__(
            model,
            ref_model,
            args,
            grader=partial(grade_pair, sides=args._sides),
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

    def _standardize(self, rows: Rows, name: str) -> Rows:
        return standard_pairs(rows, name, self.args._sides)

    def _annotate(self, splits: dict[str, Rows]) -> dict[str, Rows]:
        args = self.args
        needed = {_score_kind(name) for name in args.loss_type}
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
            return scorer(splits, self._roster)

    def _row_losses(self, rows: ScoredRows, inputs: dict[str, Any], means: RunningMeans) -> Tensor:
        losses: list[Tensor] = []
        for name, weight in self.args._weighted_losses:
            fusion, ratios = self._fuse(name, inputs[SOURCE_COLUMN], rows.reference_logps, rows.logps, rows.num_tokens)
            chosen = wrpo_chosen(ratios[:, 0], ratios[:, 2], self._wrpo_lambda()) if name == "wrpo" else ratios[:, 0]
            if not losses:
                self._log_fusion(fusion, chosen - ratios[:, 1], rows.counted, means)
            losses.append(weight * loss_named(name).formula(chosen, ratios[:, 1], self.args.beta))
        return torch.stack(losses).sum(0)

    def _fuse(self, loss: str, sources: Tensor, initial: Tensor, now: Tensor, lengths: Tensor) -> tuple[Fusion, Tensor]:
        """The fused reference of each completion, and the pivot's log-ratio to it."""
        kind = _score_kind(loss)
        if kind == MEAN:
            initial, now = initial / lengths, now / lengths
        is_chosen = torch.arange(initial.shape[1], device=initial.device) != 1
        options = {"rule": self.args.fusion, "clip": self.args.clip_probabilities, "current": now}
        fusion = fuse(sources[..., kind], initial, is_chosen, **options)  # type: ignore[arg-type]
        return fusion, now - fusion.score

    def _wrpo_lambda(self) -> float:
        # Evaluation uses the final value throughout, so that its losses compare.
        ramps = self.args.wrpo_ramp and self.model.training
        return self.args.wrpo_lambda * (self.state.global_step / max(self.state.max_steps, 1) if ramps else 1)

    def _log_fusion(self, fusion: Fusion, margin: Tensor, counted: Tensor, means: RunningMeans) -> None:
        means.add("fusion/margins", self.args.beta * margin, counted[:, 0])
        means.add("fusion/accuracies", margin > 0, counted[:, 0])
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
        wins = self._fuse(self.args.loss_type[0], sources, initial, initial, lengths)[0].wins.mean(0)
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
    return MEAN if loss_named(loss_type).per_token else SUM
