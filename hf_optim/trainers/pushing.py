"""Creating a run's repository and uploading to it. Transient errors are retried, and others explained.

What is uploaded is a copy of the folder. The files on disk keep their local paths, so that an adapter finds its base.
"""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import create_repo, run_as_future, upload_folder
from transformers import Trainer, TrainingArguments
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import HubStrategy
from transformers.utils import PushInProgress

from hf_optim.reporting.record import RECORD_NAME, RunRecord
from hf_optim.reporting.results import EVALUATION_NAME
from hf_optim.trainers.arguments import shareable_arguments
from hf_optim.utils.folders import MODEL_FILES
from hf_optim.utils.logging import get_logger
from hf_optim.utils.secrets import shareable, shareable_name, without_paths

logger = get_logger(__name__)

_Reply = TypeVar("_Reply")
_PAUSES = (2, 10, 30)
_OUR_FILES = ("hf_optim_*.json",)
_LIBRARY_FILES = ("*config.json", "trainer_state.json")
# What a checkpoint holds only to resume from.
_RESUMING_FILES = (
    *("*.pt", "*.pth", "global_step*", "latest", "zero_to_fp32.py", "trainer_state.json", "*_fallback.*"),
    "kl_limit.safetensors",
)
# What is pushed from `output_dir`. Anything else there may be private, such as the data or a config with a token.
_PUSHED_FILES = (
    *MODEL_FILES,
    *("adapter/*", "additional_chat_templates/*", "*.safetensors", "*.model", "*.tiktoken", "*_processor_config.json"),
    *("report.png", "difficulty.png", "mat_agent.json", "*_results.json", "*events.out.tfevents.*"),
    *("LICENSE*", "NOTICE*", ".gitattributes"),
)
_CODE_FILES = ("__init__.py", "configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py")


def check_hub_access(args: TrainingArguments) -> str | None:
    """Create the repository before any long work. The first rank gets its full name."""
    if not args.push_to_hub or args.process_index > 0:
        return None
    name = args.hub_model_id or Path(args.output_dir).absolute().name
    return ensure_repo(name, args.hub_private_repo, args.hub_token)


def ensure_repo(name: str, private: bool | None, token: str | None = None) -> str:
    """The repository's full name. One that exists stays as private as it is."""
    return at_hub(lambda: create_repo(name, token=token, private=private, exist_ok=True), f"create {name}").repo_id


def push_evaluation(folder: Path, repo_id: str, revision: str | None) -> None:
    """Upload the card and the results, and nothing else."""
    with tempfile.TemporaryDirectory() as copy:
        for name in ("README.md", EVALUATION_NAME):
            _copy_to_share(folder / name, Path(copy, name))
        options: dict[str, Any] = {"revision": revision, "commit_message": "Update the evaluation"}
        kept = f"The results are in {folder}, and the same command pushes them."
        at_hub(partial(upload_folder, repo_id=repo_id, folder_path=copy, **options), f"update {repo_id}", kept)


def push_model(
    trainer: Trainer, commit_message: str | None, blocking: bool, token: str | None, revision: str | None, **card: Any
) -> Any:
    """`Trainer.push_to_hub`, which has no hook between saving and uploading."""
    args, private = trainer.args, card.pop("private", None)
    trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
    if trainer.hub_model_id is None:
        trainer.init_hf_repo(token=token, **({} if private is None else {"private": private}))
    trainer.save_model(_internal_call=True)
    if not trainer.is_world_process_zero():
        return None
    tags = card.pop("tags", None) or []
    if isinstance(tags, str):
        tags = [tags]
    tags = [*tags, *(getattr(trainer.model, "model_tags", None) or ())]
    trainer.create_model_card(**{"model_name": trainer.hub_model_id.split("/")[-1], "tags": tags, **card})
    trainer._finish_current_push()
    options: dict[str, Any] = {"commit_message": commit_message, "token": token, "revision": revision}
    return upload(args, trainer.hub_model_id, blocking=blocking, **options)


def push_checkpoint(trainer: Trainer, checkpoint: Path) -> None:
    """Start uploading the checkpoint's model and, if `hub_strategy` says so, all of the checkpoint."""
    args = trainer.args
    if not trainer.is_world_process_zero() or args.hub_strategy == HubStrategy.END:
        return
    pending = [job for job in getattr(trainer.push_in_progress, "jobs", ()) if not job.done()]
    if pending and not args.hub_always_push:
        return
    trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
    whole = _files_in(checkpoint)
    # Logs go too, but not an earlier save's model.
    files = {
        name: file for name, file in _pushed_from(Path(args.output_dir)).items() if not _matches(name, MODEL_FILES)
    }
    files |= {name: file for name, file in whole.items() if not _matches(name, _RESUMING_FILES)}
    places = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: checkpoint.name}
    if place := places.get(args.hub_strategy):
        files |= {f"{place}/{name}": file for name, file in whole.items()}
    message = f"Training in progress, step {trainer.state.global_step}"
    job = upload(args, trainer.hub_model_id, files, blocking=False, commit_message=message)
    trainer.push_in_progress = PushInProgress([*pending, job])


def upload(
    args: TrainingArguments,
    repo_id: str,
    files: Mapping[str, Path] | None = None,
    *,
    blocking: bool = True,
    **options: Any,
) -> Any:
    """The `files` by their names in the repository; by default the model in `output_dir`, its card and its logs."""
    folder = Path(args.output_dir)
    given = {name: value for name, value in options.items() if value is not None}
    options = {"token": args.hub_token, "revision": args.hub_revision, **given}
    prefix = f"_pushing-{os.getpid()}-"
    for earlier in folder.glob("_pushing-*"):
        if not earlier.name.startswith(prefix):  # of a process that was killed
            shutil.rmtree(earlier, ignore_errors=True)
    copy = tempfile.TemporaryDirectory(prefix=prefix, dir=folder)
    for name, file in (_pushed_from(folder) if files is None else files).items():
        _copy_to_share(file, Path(copy.name, name), args)

    def send() -> Any:
        kept = f"The model is saved in {folder}, and the same command, or `push_to_hub()`, pushes it."
        with copy:
            call = partial(upload_folder, repo_id=repo_id, folder_path=copy.name, **options)
            return at_hub(call, f"update {repo_id}", kept)

    return send() if blocking else run_as_future(send)


def _pushed_from(folder: Path) -> dict[str, Path]:
    files = _files_in(folder)
    has_remote_code = any(b'"auto_map"' in file.read_bytes() for file in folder.glob("*config.json"))
    pushed = {name: file for name, file in files.items() if _matches(name, _PUSHED_FILES)}
    if has_remote_code:
        pushed |= {name: file for name, file in files.items() if _matches(name, _CODE_FILES)}
    if kept := sorted(files.keys() - pushed.keys()):
        _report_kept(", ".join(kept[:5]) + (" and more" if kept[5:] else ""))
    return pushed


@cache
def _report_kept(names: str) -> None:
    logger.warning("Only the model, its card and its logs are pushed. Not pushed: %s. `hf upload` sends a file.", names)


def _files_in(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _matches(name, ("_*", "checkpoint-*", ".git", ".cache"))]
        # Remote code may have an `__init__.py`.
        kept = (Path(root, name) for name in names if not name.startswith("_") or name == "__init__.py")
        files |= {file.relative_to(folder).as_posix(): file for file in kept}
    return files


def _copy_to_share(file: Path, destination: Path, args: TrainingArguments | None = None) -> None:
    """Copy a file without its secrets and local paths. An earlier release may have saved it, so each is checked."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    adapter_config = file.with_name("adapter_config.json")
    if _matches(file.name, (*_OUR_FILES, *_LIBRARY_FILES)):
        with suppress(json.JSONDecodeError, UnicodeError):  # a user's file of such a name need not be JSON
            content = json.loads(file.read_bytes())
            record = RunRecord.load(file.parent) if file.name == RECORD_NAME else None
            safe = content | vars(record.cleaned()) if record else content
            shared = shareable(safe) if _matches(file.name, _OUR_FILES) else without_paths(content)
            if shared != content:
                destination.write_text(json.dumps(shared, indent=2) + "\n", encoding="utf-8")
                return
    elif file.name == "README.md" and adapter_config.exists():  # PEFT's own card names the base by its path
        base = json.loads(adapter_config.read_bytes()).get("base_model_name_or_path") or ""
        if Path(base).is_absolute():
            destination.write_bytes(file.read_bytes().replace(base.encode(), shareable_name(base).encode()))
            return
    elif file.name == TRAINING_ARGS_NAME:
        assert args is not None
        torch.save(shareable_arguments(args), destination)
        return
    elif file.suffix in (".safetensors", ".pt"):
        with suppress(OSError):  # a link takes no room, and outlasts a checkpoint that is deleted meanwhile
            destination.hardlink_to(file.resolve())
            return
    shutil.copyfile(file, destination)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _is_hub_fault(error: Exception) -> bool:
    """The Hub's client raises the errors of httpx, or of a fork of it."""
    return any(kind.__module__.startswith("httpx") for kind in type(error).__mro__)


def at_hub(call: Callable[[], _Reply], action: str, kept: str = "") -> _Reply:
    """Make a call to the Hub, with retries. If it fails, the error names the `action`, and ends with `kept`.

    `huggingface_hub` retries only some of its requests. Given one 503, version 2.8 repeated the pre-upload, but gave
    up on creating the repository, on validating the card, and on a commit without Xet.
    """
    pauses = iter(_PAUSES)
    while True:
        try:
            return call()
        except Exception as error:
            if not _is_hub_fault(error):
                raise
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = f"it answers {status}" if status else f"it cannot be reached ({type(error).__name__})"
            if status is None or status == 429 or status >= 500:
                pause, remedy = next(pauses, None), "Try again later"
            else:
                pause, remedy = None, "Log in with `hf auth login` and a token that may write, and check `hub_model_id`"
            if pause is None:
                if detail := getattr(error, "server_message", None):
                    cause += f" ({detail})"
                raise ConnectionError(f"Cannot {action} on the Hub: {cause}. {remedy}. {kept}".strip()) from error
            logger.warning("Cannot %s on the Hub: %s. Trying again in %g s.", action, cause, pause)
            time.sleep(pause)
