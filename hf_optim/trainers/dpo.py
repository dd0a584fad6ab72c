"""TRL's DPO, on our engine."""

from dataclasses import dataclass
from typing import Any

from datasets import Dataset, IterableDataset

from hf_optim.trainers.preference.config import PreferenceConfig
from hf_optim.trainers.preference.trainer import PreferenceTrainer
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

# A subclass that overrides one of these expects TRL's padded batches.
_BATCH_METHODS = ("compute_loss", "_compute_loss", "compute_ref_log_probs", "_prepare_dataset")


@dataclass
class DPOConfig(PreferenceConfig):
    """`trl.DPOConfig` with `optimizer`, `cache_dir` and the other options that all our trainers add."""

    def _check(self) -> None:
        super()._check()
        self._check_losses()


class DPOTrainer(PreferenceTrainer):
    """`trl.DPOTrainer`, with the same arguments, losses and options, and no padding or second copy of the prompt.

    What cannot be packed, such as images or the batches of a `data_collator`, runs as in TRL, and one line says so.

    Args:
        model: A Hub id, a folder or a model.
        ref_model: The reference. By default the model as it is handed over, whose scores are cached.
        args: A `trl.DPOConfig`, or ours.
        optimizer_cls_and_kwargs: As in `transformers.Trainer`.

    The other arguments are `trl.DPOTrainer`'s.
    """

    _method = "dpo"
    _config_class = DPOConfig

    def _can_pack(self, obstacle: str | None, train_dataset: Any, compute_metrics: Any) -> bool:
        if isinstance(train_dataset, Dataset | IterableDataset):
            columns = train_dataset.column_names or next(iter(train_dataset), ())
            obstacle = "images" if {"image", "images"} & set(columns) else obstacle
        for subclass in type(self).__mro__:
            if subclass not in DPOTrainer.__mro__ and (own := vars(subclass).keys() & _BATCH_METHODS):
                obstacle = f"`{subclass.__name__}.{min(own)}`"
        if obstacle:
            logger.warning("Because of %s, this run takes TRL's own path, at TRL's speed.", obstacle)
        return not obstacle
