"""TRL's DPO, on our engine."""

from dataclasses import dataclass
from typing import Any

from datasets import Dataset, IterableDataset
from trl import extract_prompt

from hf_optim.data.store import without_damaged_caches
from hf_optim.scoring.rendering import Encoder
from hf_optim.trainers.preference.config import PreferenceConfig
from hf_optim.trainers.preference.rows import Row, RowEncoder, Rows, mapped
from hf_optim.trainers.preference.scores import grade_pair
from hf_optim.trainers.preference.trainer import PreferenceTrainer
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

# A subclass that overrides one of these expects TRL's padded batches.
_BATCH_METHODS = {
    *("compute_loss", "_compute_loss", "compute_ref_log_probs", "training_step", "prediction_step"),
    *("_prepare_dataset", "_prepare_inputs"),
}
# `load_feedback` would put these into the prompt.
_PROMPT_COLUMNS = ("system", "system_prompt", "history", "context", "input")
_PROMPT_NAMES = ("question", "instruction", "query", "context", "input", "conversations", "messages")


@dataclass
class DPOConfig(PreferenceConfig):
    """`trl.DPOConfig` with `optimizer`, `cache_dir` and the other options that all our trainers add."""

    def _check(self) -> None:
        super()._check()
        self._check_losses()


class DPOTrainer(PreferenceTrainer):
    """`trl.DPOTrainer`, with the same arguments, losses and options, and no padding or second copy of the prompt.

    What cannot be packed, such as images or the batches of a `data_collator`, runs as in TRL, and one line says so.

    TRL's path also serves a model that is already compiled, a subclass that overrides a method that reads TRL's
    batches, `batch_rebalance`, `dispatch_batches`, and under DeepSpeed `sync_ref_model` or a loaded model without
    `ref_model`. The other preference trainers refuse these, and all refuse `parallelism_config`. They share these
    differences from TRL:

    - `precompute_ref_log_probs` and `padding_free` are always in effect. Rows that Accelerate repeats to fill a last
      batch are not counted, except in a stream. Your own micro-batches are kept where they matter: with a router loss,
      the `sft` and AOT losses, NEFTune, `longrope` beyond its original context, or a padded model.
    - The reference includes a new adapter's initial effect, so the first rewards are 0. TRL switches the adapter off,
      which differs for prompt tuning, PiSSA and `init_lora_weights=False`.
    - `disable_dropout` also zeroes rates such as `attention_dropout`. Under NEFTune both answers see the same noise on
      the prompt. `torch_compile` compiles only the dense feed-forward blocks.
    - `compute_metrics` gets TRL's logits and labels from one more, padded, pass. `predict` pads with −100.
    - Under `sync_ref_model` the reference is scored at every step, and saved in checkpoints.
    - An answer that ends in EOS and a line break gets no second EOS.
    - A batch of the reference's scoring fills a budget of tokens, unless you set `precompute_ref_batch_size`.
    - The card shows the results on `eval_dataset`, and on any data that you evaluate under its own `metric_key_prefix`.
    - A model that you have sharded with `fully_shard` is taken as it is.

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
            obstacle = "images" if {"image", "images"} & set(next(iter(train_dataset), ())) else obstacle
        for subclass in type(self).__mro__:
            if subclass not in DPOTrainer.__mro__ and (own := vars(subclass).keys() & _BATCH_METHODS):
                obstacle = f"`{subclass.__name__}.{min(own)}`"
        if obstacle:
            logger.warning("Because of %s, this run takes TRL's own path, at TRL's speed.", obstacle)
        return not obstacle

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, name: str) -> Any:
        """On TRL's own path too, conversations are rendered with nothing lost."""
        first: Row = {} if self._is_packed else next(iter(dataset), {})
        if not isinstance(first.get("chosen"), list):
            return super()._prepare_dataset(dataset, processing_class, args, name)
        keeps_end = args.truncation_mode == "keep_end"
        encode = RowEncoder(Encoder(processing_class), grade_pair, args.max_length, args.length_column_name, keeps_end)
        rows, _ = encode(self._standardize(dataset, name), name, args.dataset_num_proc)
        return mapped(rows, _ids_of_sides, f"Naming the answers of {name}")

    def _standardize(self, rows: Rows, name: str) -> Rows:
        """Rows that TRL accepts are read as TRL reads them. Other layouts are converted."""
        first: Row = next(iter(rows), {})
        if not _is_in_trl_shape(first):
            return super()._standardize(rows, name)
        if unused := [column for column in _PROMPT_COLUMNS if first.get(column)]:
            logger.warning(
                "As in TRL, the %s data's %s are not read. `load_feedback` adds them to the prompt.", name, unused
            )
        rows = without_damaged_caches(rows)
        return rows if "prompt" in first else mapped(rows, extract_prompt, f"Extracting the prompts of {name}")


def _ids_of_sides(row: Row) -> Row:
    return {"chosen_ids": row["completion_ids"][0], "rejected_ids": row["completion_ids"][1]}


def _is_in_trl_shape(row: Row) -> bool:
    """A pair, with or without a prompt, all in plain text or all in messages."""
    if "prompt" not in row and not row.keys().isdisjoint(_PROMPT_NAMES):  # TRL would train without the prompt
        return False
    texts = [row.get("chosen"), row.get("rejected"), *([row["prompt"]] if "prompt" in row else [])]
    if all(isinstance(text, str) for text in texts):
        return True
    return all(isinstance(text, list) and text and isinstance(text[0], dict) and "role" in text[0] for text in texts)
