"""Which checkpoint a recipe goes on from. Run again, the same command finds its own."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hf_optim._logging import get_logger
from hf_optim.reporting._record import RunRecord, complete_checkpoints, last_complete_checkpoint
from hf_optim.scoring._fingerprint import as_json, digest
from hf_optim.trainers._identity import adapter_key, changed_settings, data_key, weights_key
from hf_optim.trainers._recording import Recording
from hf_optim.trainers._sharding import asks_for

logger = get_logger(__name__)

# They spread a step's rows over the processes and passes, and may change as long as their number stays.
_LAYOUT = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "fsdp",
    "fsdp_config",
)


def run_key(trainer: Recording) -> dict[str, Any]:
    """The settings that were changed, the adapter, and digests of the initial weights and the data."""
    inputs = [adapter_key(trainer.model), weights_key(trainer), data_key(trainer.train_dataset, trainer._dataset_name)]
    return {
        "settings": json.loads(json.dumps(changed_settings(trainer.args), default=str)),
        "inputs": json.loads(as_json(inputs)),
    }


def checkpoint_to_resume(args: TrainingArguments, key: dict[str, Any] | None = None) -> str | None:
    """The one that `resume_from_checkpoint` names; if that is not set, the last one of the run with this key."""
    resume, folder = args.resume_from_checkpoint, Path(args.output_dir)
    if resume is None:
        return None if key is None else _own_checkpoint(args, key)
    if str(resume).lower() == "true":
        return str(last_complete_checkpoint(folder))
    return None if str(resume).lower() == "false" else resume


def _own_checkpoint(args: TrainingArguments, key: dict[str, Any]) -> str | None:
    checkpoints = complete_checkpoints(Path(args.output_dir))
    obstacles = {path: _obstacle(RunRecord.load(path), args, key) for path in checkpoints}
    for path, obstacle in obstacles.items():
        if obstacle is None:
            return str(path)
    for path, obstacle in islice(obstacles.items(), 1):
        logger.warning(
            "%s %s, so this run starts afresh, and its checkpoints will replace the earlier ones.", path, obstacle
        )
    return None


def _obstacle(record: RunRecord | None, args: TrainingArguments, key: dict[str, Any]) -> str | None:
    if record is None or record.run_key is None:
        return "was not written by a recipe"
    if record.args.get("save_only_model"):
        return "holds no optimizer state"
    earlier, now = record.run_key["settings"], key["settings"]
    # Options come and go with the versions of the libraries, so only those count that both runs know.
    known = [name for name in args.to_dict() if name in record.args and name not in _LAYOUT]
    if changed := [name for name in known if (name in earlier, earlier.get(name)) != (name in now, now.get(name))]:
        return f"differs in {', '.join(changed)}"
    # Earlier records hold one digest of the inputs and of how the run was launched.
    digests = [digest([record.world_size, is_sharded, *key["inputs"]]) for is_sharded in (False, True)]
    if record.run_key["inputs"] not in (key["inputs"], *digests):
        return "differs in its model or data"
    is_tied_to_ranks = asks_for(args, "deepspeed") or "SADL" in (record.optimizer or "")
    if is_tied_to_ranks and record.world_size != args.world_size:
        return f"holds the optimizer state of {record.world_size} processes"
    return record.batch_change(args)
