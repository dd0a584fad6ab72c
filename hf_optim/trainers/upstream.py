"""Uses of private names of TRL's or Transformers' trainers. `tests/trainers/test_upstream.py` watches them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import Trainer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from hf_optim.data.store import without_damaged_caches
from hf_optim.scoring.architecture import base_model
from hf_optim.utils.patching import replaced


@contextmanager
def without_trl_scoring(trainer: DPOTrainer, model: Any, args: DPOConfig) -> Iterator[None]:
    """Around `DPOTrainer.__init__`, for a trainer that computes all log-probabilities itself."""
    own_forward = None if isinstance(model, str) else vars(base_model(model)).get("forward")
    with replaced(args, precompute_ref_log_probs=False, padding_free=False, sync_ref_model=False):
        yield
    # TRL has patched `forward`, and a deep copy of a patched model would run the original's weights.
    base = base_model(trainer.model)
    if own_forward is not None:
        base.forward = own_forward
    elif not hasattr(base, "_old_forward"):  # else the patch wraps a device map's hook, which must stay
        del base.forward


class RebuildsDamagedCaches:
    """A mixin that goes before one of TRL's trainers, which tokenise with `Dataset.map`."""

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return super()._prepare_dataset(without_damaged_caches(dataset), *args, **kwargs)  # type: ignore[misc]


def prepared_inputs(trainer: Trainer, inputs: Any) -> Any:
    return trainer._prepare_inputs(inputs)


def prepared_rows(trainer: SFTTrainer, rows: Any, args: SFTConfig, formatting_func: Any, name: str) -> Any:
    """Tokenised as the trainer's own rows would be under `args`, and never packed."""
    # TRL settles this by the train rows, which may have another layout than these.
    has_prompts = args.completion_only_loss is None and {"prompt", "completion"} <= set(rows.column_names)
    rows = without_damaged_caches(rows)
    with replaced(trainer, completion_only_loss=trainer.completion_only_loss or has_prompts):
        return SFTTrainer._prepare_dataset(trainer, rows, trainer.processing_class, args, False, formatting_func, name)


def keep_columns(trainer: Trainer, columns: list[str]) -> None:
    """The columns that `remove_unused_columns` leaves."""
    trainer._signature_columns = columns


@contextmanager
def uncounted_tokens(trainer: Trainer) -> Iterator[None]:
    """Keep a repeated pass over a batch out of the logged `num_tokens`, in TRL's trainers and in ours."""
    names = [name for name in ("_total_train_tokens", "_unlogged_tokens") if hasattr(trainer, name)]
    before = {name: copy.deepcopy(getattr(trainer, name)) for name in names}
    yield
    vars(trainer).update(before)
    if "_total_train_tokens" in before and "num_tokens" in trainer._metrics["train"]:
        trainer._metrics["train"]["num_tokens"] = [before["_total_train_tokens"]]
