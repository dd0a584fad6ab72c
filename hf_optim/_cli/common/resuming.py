"""Which checkpoint a recipe goes on from. Run again, the same command finds its own."""

import json
from itertools import islice
from pathlib import Path

from transformers import TrainingArguments

from hf_optim._logging import get_logger
from hf_optim._shards import is_sharded
from hf_optim.reporting._record import RunRecord, complete_checkpoints, last_complete_checkpoint
from hf_optim.scoring._fingerprint import digest
from hf_optim.trainers._identity import data_key, decisive_settings, weights_key
from hf_optim.trainers._recording import Recording

logger = get_logger(__name__)


def run_key(trainer: Recording) -> str:
    """A digest of the settings, the initial weights and the data."""
    args, is_split = trainer.args, is_sharded(trainer.model)
    parts = [decisive_settings(args), args.world_size, is_split, trainer._adapter, weights_key(trainer)]
    return digest([*parts, data_key(trainer.train_dataset, trainer._dataset_name)])


def checkpoint_to_resume(args: TrainingArguments, key: str | None = None) -> str | None:
    """The one that `resume_from_checkpoint` names; if that is not set, the last one of the run with this key."""
    resume, folder = args.resume_from_checkpoint, Path(args.output_dir)
    if resume is None:
        return None if key is None else _own_checkpoint(args, key)
    if str(resume).lower() == "true":
        return str(last_complete_checkpoint(folder))
    return None if str(resume).lower() == "false" else resume


def _own_checkpoint(args: TrainingArguments, key: str) -> str | None:
    records = {path: RunRecord.load(path) for path in complete_checkpoints(Path(args.output_dir))}
    for path, record in records.items():
        if record and record.run_key == key and not record.args.get("save_only_model"):
            return str(path)
    for path, record in islice(records.items(), 1):
        earlier, now = record.args if record else {}, json.loads(json.dumps(decisive_settings(args), default=str))
        changed = [name for name, value in now.items() if earlier.get(name, value) != value]
        cause = (
            "holds no optimizer state"
            if earlier.get("save_only_model")
            else f"differs in {', '.join(changed) or 'its model, data or processes'}"
        )
        logger.warning(
            "%s %s, so this run starts afresh, and its checkpoints will replace the earlier ones.", path, cause
        )
    return None
