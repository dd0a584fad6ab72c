"""`hf_optim_run.json`: all that is needed to repeat a run."""

import json
import platform
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from hf_optim import __version__
from hf_optim.utils.files import read_record, write_record
from hf_optim.utils.ranks import gather_over_ranks
from hf_optim.utils.secrets import recordable, safe_facts

RECORD_NAME = "hf_optim_run.json"
FORMAT_VERSION = 1
_SETTINGS = ("args", "adapter", "quantization", "optimizer_options")
_STACK = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers")


def _versions() -> dict[str, str]:
    return {"hf_optim": __version__, "python": platform.python_version(), **{name: version(name) for name in _STACK}}


@dataclass(frozen=True)
class RunRecord:
    method: str
    model: str
    reference: str  # a digest of the reference's weights, and the sources'; empty if the method has none
    dataset: str | None
    train_rows: int | None
    steps: int
    seed: int
    global_batch_size: int
    optimizer: str | None
    dtype: str
    args: dict[str, Any]
    adapter: dict[str, Any] | None
    quantization: dict[str, Any] | None
    details: dict[str, Any]
    results: dict[str, dict[str, float]]  # the latest evaluation under each metric prefix
    optimizer_options: dict[str, Any] = field(default_factory=dict)
    scheduler: str | None = None  # the config's `lr_scheduler_type`, or the class of the one that replaced it
    versions: dict[str, str] = field(default_factory=_versions)
    run_key: dict[str, Any] | None = None  # by which a recipe knows its own checkpoints

    @property
    def base_model(self) -> str:
        """What the user started from, where a recipe's earlier stage made `model`."""
        return self.details.get("base_model", self.model)

    @property
    def world_size(self) -> int:
        """The number of processes."""
        per_process = self.args.get("per_device_train_batch_size", 1) * self.args.get("gradient_accumulation_steps", 1)
        return self.global_batch_size // per_process

    def batch_change(self, args: Any) -> str | None:
        """How the rows in a step differ under the training arguments `args`, in words; None if they do not."""
        now = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if now == self.global_batch_size:
            return None
        return (
            f"has {self.global_batch_size} rows in a step and this run {now} (processes x "
            "`per_device_train_batch_size` x `gradient_accumulation_steps`)"
        )

    def save(self, folder: Path) -> None:
        write_record(folder / RECORD_NAME, FORMAT_VERSION, vars(self.cleaned()))

    def cleaned(self) -> Self:
        """As it may be written down. The user's settings pass the allow-list; we chose the other fields."""
        settings = {name: recordable(getattr(self, name)) for name in _SETTINGS}
        facts = safe_facts({name: value for name, value in vars(self).items() if name not in settings})
        if self.run_key:
            facts["run_key"]["settings"] = recordable(self.run_key["settings"])
        return type(self)(**facts, **settings)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """The record in `folder`; None if another trainer wrote the folder."""
        file = folder / RECORD_NAME
        if not file.exists():
            return None
        with read_record(file, FORMAT_VERSION) as content:
            return cls(**content)


def is_ours(folder: Path) -> bool:
    """Whether one of our trainers saved a model here. A snapshot in the Hub's cache, made of links, is a copy."""
    return (folder / RECORD_NAME).is_file() and not (folder / RECORD_NAME).is_symlink()


def complete_checkpoints(output_dir: Path) -> list[Path]:
    """Those that every rank finds whole, latest first. Trainer writes `trainer_state.json` last."""
    names = set()
    for file in output_dir.glob("checkpoint-*/trainer_state.json"):
        with suppress(OSError, ValueError):
            json.loads(file.read_text(encoding="utf-8"))
            names.add((int(file.parent.name.removeprefix("checkpoint-")), file.parent.name))
    return [output_dir / name for _, name in sorted(set.intersection(*gather_over_ranks(names)), reverse=True)]


def last_complete_checkpoint(output_dir: Path) -> Path:
    if checkpoints := complete_checkpoints(output_dir):
        return checkpoints[0]
    raise ValueError(f"There is no complete checkpoint in {output_dir}. Leave out `resume_from_checkpoint`.")
