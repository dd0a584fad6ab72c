"""What makes two runs the same run: their settings, initial weights and data."""

from collections.abc import Sized
from itertools import islice
from typing import Any

from datasets import Dataset
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from hf_optim.scoring._architecture import is_transformers_model, name_of
from hf_optim.scoring._fingerprint import digest, digest_model, digest_rows, digest_tensors
from hf_optim.trainers._arguments import defaults_of
from hf_optim.trainers._infifpo.source_scores import SOURCE_COLUMN
from hf_optim.trainers._preference.rows import REFERENCE_COLUMN
from hf_optim.trainers._recording import Recording

_IDLE_PREFIXES = ("hub_", "log", "save_", "dataloader_num", "dataloader_p", "ddp_", "trackio")
_IDLE = (
    *("output_dir", "cache_dir", "run_name", "report_to", "disable_tqdm", "local_rank", "push_to_hub"),
    *("resume_from_checkpoint", "dataset_num_proc", "project", "export_dtype", "check_fit", "overwrite_output_dir"),
)
_STREAM_ROWS_COMPARED = 256


def decisive_settings(args: TrainingArguments) -> dict[str, Any]:
    """Those that may change the trained weights."""
    return {k: v for k, v in args.to_dict().items() if k not in _IDLE and not k.startswith(_IDLE_PREFIXES)}


def changed_settings(config: Any) -> dict[str, Any]:
    """What differs from the defaults in a config of ours, TRL's or PEFT's. A later version's new field is no change."""
    values = decisive_settings(config) if isinstance(config, TrainingArguments) else vars(config)
    defaults = defaults_of(type(config))
    return {k: v for k, v in sorted(values.items()) if k != "peft_version" and v != defaults.get(k, v)}


def adapter_key(model: nn.Module) -> list[dict[str, Any]]:
    return [changed_settings(config) for config in getattr(model, "peft_config", {}).values()]


def weights_key(trainer: Trainer) -> Any:
    model = trainer.model
    if isinstance(trainer, Recording) and (reference := trainer._reference_digest()):
        return reference
    if not is_transformers_model(model):
        return digest_tensors((name, value) for name, value in model.state_dict().items() if isinstance(value, Tensor))
    return [digest_model(model), name_of(model)]  # the name too, since under ZeRO-3 the weights look empty


def data_key(rows: Any, name: str | None = None) -> str:
    if isinstance(rows, Dataset):  # scores computed anew may differ in their last bits
        return digest_rows(rows.remove_columns([c for c in (REFERENCE_COLUMN, SOURCE_COLUMN) if c in rows.features]))
    if isinstance(rows, Sized):  # any object may stand in such a row, so only their number can be compared
        return digest(len(rows))
    return digest([name, list(islice(rows, _STREAM_ROWS_COMPARED))])
