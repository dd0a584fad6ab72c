"""All that a killed training needs, in one safetensors file."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from hf_optim._files import atomic_path
from hf_optim._formats import VERSION_KEY, check_version
from hf_optim.cooling._ppo.learner import Learner
from hf_optim.cooling._ppo.policy import FORMAT_VERSION
from hf_optim.cooling._pretrained import CHECKPOINT_NAME


def save_checkpoint(folder: Path, learners: dict[str, Learner], settings: dict[str, Any], rollouts: int) -> None:
    tensors = {f"{name}/{key}": value for name, learner in learners.items() for key, value in learner.state().items()}
    header = {VERSION_KEY: FORMAT_VERSION, "settings": settings, "rollouts": rollouts}
    with atomic_path(folder / CHECKPOINT_NAME) as scratch:
        scratch.write_bytes(save(tensors, {"hf_optim": json.dumps(header)}))


def has_settings(folder: Path, settings: dict[str, Any]) -> bool:
    """Whether the folder holds a checkpoint of this training. An earlier release recorded fewer settings."""
    if not (folder / CHECKPOINT_NAME).exists():
        return False
    earlier = _read(folder / CHECKPOINT_NAME)[0]["settings"]
    return all(earlier.get(key, value) == value for key, value in settings.items())


def resume(folder: Path, learners: dict[str, Learner], settings: dict[str, Any]) -> int:
    """Restore the learners, and return how many rollouts each has behind it."""
    if not has_settings(folder, settings):
        save_checkpoint(folder, learners, settings, 0)  # a folder that cannot be written fails now
        return 0
    header, tensors = _read(folder / CHECKPOINT_NAME)
    for name, learner in learners.items():
        prefix = f"{name}/"
        learner.load_state({key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)})
    return header["rollouts"]


def _read(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        with safe_open(file, "pt") as stored:
            header = json.loads(stored.metadata()["hf_optim"])
            tensors = {key: stored.get_tensor(key).clone() for key in stored.keys()}  # noqa: SIM118 (it is no dict)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{file} is no checkpoint of a cooling policy. Delete it to start again.") from error
    check_version(header[VERSION_KEY], FORMAT_VERSION, file)
    return header, tensors
