"""Uses of private names of TRL's or Transformers' trainers. `tests/trainers/test_upstream.py` watches them."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl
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


def train_unobserved(
    trainer: Any, loader: Any, start: int, stop: int, seed: Callable[[], None], on_step: Callable[[], Any]
) -> None:
    """In the middle of `train`, run Trainer's own loop from step `start` to `stop`, on the rows of those steps.

    No callback sees it, and nothing is logged, evaluated or saved. The trainer keeps what its `_run_epoch` was last
    given in `_epoch_arguments`. `seed` sets the random state, at the moment when a resumed run would load it.
    """

    class Stop(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            on_step()
            control.should_training_stop = state.global_step >= stop

    state, gradients, given = copy.copy(trainer.state), trainer.accelerator.gradient_state, trainer._epoch_arguments
    state.global_step, open_loaders = start, gradients.dataloader_references
    own = {"state": state, "control": TrainerControl(), "_tr_loss": trainer._tr_loss.clone(), "_epoch_arguments": given}
    with (
        replaced(trainer, **own, _load_rng_state=lambda _: seed()),
        replaced(trainer.callback_handler, callbacks=[Stop()]),
        replaced(trainer.args, ignore_data_skip=False),
    ):
        while not trainer.control.should_training_stop:
            epoch, done = divmod(state.global_step, given["num_update_steps_per_epoch"])
            place = {
                "train_dataloader": loader,
                "epoch": epoch,
                "epochs_trained": epoch,
                "steps_trained_in_current_epoch": done * trainer.args.gradient_accumulation_steps,
                "resume_from_checkpoint": "a snapshot" if state.global_step == start else None,
            }
            trainer._run_epoch(**given | place)
    gradients.dataloader_references = open_loaders  # a loader that is left midway would stay the active one
