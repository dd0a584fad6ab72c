"""How much memory and disk space there is, and the bytes that a run will add to the disk."""

import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import psutil
import torch
from transformers import TrainingArguments

from hf_optim.scoring.checkpoints import Checkpoint
from hf_optim.trainers.fit.memory import Bounds
from hf_optim.trainers.fit.shapes import Shape, stored_itemsize

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

# The run's files


@dataclass(frozen=True)
class Files:
    """`count` copies of `size` bytes, of which `least` are sure to come. They replace the `present` bytes.

    Attributes:
        is_temporary: They are deleted before the next stage's are written.
    """

    title: str
    folder: Path
    size: float
    count: int = 1
    least: float = 1
    present: float = 0
    is_temporary: bool = False

    def added(self, surely: bool) -> float:
        return max(self.size * (self.least if surely else self.count) - self.present, 0)

    def keeping(self, count: int) -> Self:
        """With at most so many checkpoints. Other files stay as they are."""
        if self.title != "checkpoints":
            return self
        return replace(self, count=min(self.count, count), least=min(self.least, count))


def checkpoints(args: TrainingArguments, weights: float, state: float, rows: Bounds | None) -> Files:
    folder = Path(args.output_dir)
    least, likely = (_kept_checkpoints(args, count) for count in rows or (None, None))
    if args.metric_for_best_model is not None:  # a callback may stop the run early
        least = min(least, 1)
    size = weights + (0 if args.save_only_model else state)
    return Files("checkpoints", folder, size, likely, least, present=_size_of(folder.glob("checkpoint-*/**/*")))


def _kept_checkpoints(args: TrainingArguments, rows: int | None) -> int:
    """The most that lie on the disk at once. The last step is always saved."""
    per_epoch = math.ceil((rows or 1) / (args.train_batch_size * args.gradient_accumulation_steps * args.world_size))
    steps = args.max_steps if args.max_steps > 0 else math.ceil(per_epoch * args.num_train_epochs)
    if args.save_strategy == "steps":
        interval = args.save_steps if args.save_steps >= 1 else math.ceil(steps * args.save_steps)
        count = math.ceil(steps / max(interval, 1))
    elif args.save_strategy == "epoch":
        count = math.ceil(steps / per_epoch) if rows or args.max_steps <= 0 else 1
    else:
        count = int(args.save_strategy == "best")
    # The oldest is deleted only once the newest is whole.
    return min(count, args.save_total_limit + 1) if args.save_total_limit else count


def downloads(checkpoint: Checkpoint, shape: Shape) -> Iterator[Files]:
    """What is still missing of a model on the Hub. For an adapter, that is its base."""
    checkpoint = checkpoint.base or checkpoint
    if not checkpoint.is_local:
        is_packed = getattr(checkpoint.config, "quantization_config", None)
        size = shape.numel * (0.5 if is_packed else stored_itemsize(checkpoint.config))
        present = _size_of(checkpoint.weight_files())
        if present < 0.9 * size:  # a file's size is never quite that of the shapes
            yield Files(f"the download of {checkpoint.name}", checkpoint.folder, size, present=present)


def _size_of(files: Iterable[Path]) -> int:
    total = 0
    for file in files:
        with suppress(OSError):
            total += file.stat().st_size
    return total


# The machine


@dataclass(frozen=True)
class Machine:
    """Totals in bytes, and not what is free just now: another job may end before this one needs the memory.

    Attributes:
        device: The memory of this process's accelerator. None if it computes in the host's memory.
        processes: How many of the run's are on this host.
        devices: How many accelerators a device map could spread one model over.
    """

    device: float | None
    host: float
    processes: int = 1
    devices: int = 1

    @classmethod
    def of(cls, device: torch.device) -> Self:
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if device.type in ("cpu", "mps"):
            return cls(None, _host_memory(), processes)
        try:
            module = torch.get_device_module(device)
            memory = module.get_device_properties(device).total_memory
            return cls(memory, _host_memory(), processes, module.device_count())
        except (AttributeError, RuntimeError):  # a back end that does not tell
            return cls(float("inf"), _host_memory(), processes)


def _host_memory() -> float:
    """With swap space, and within a container's limit."""
    limits = [psutil.virtual_memory().total]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits) + psutil.swap_memory().total


def disk_of(folder: Path) -> tuple[int, float]:
    """The file system that holds a folder, or will, and its free bytes."""
    existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if os.path.exists(path))  # noqa: PTH110
    usage = shutil.disk_usage(existing)
    return existing.stat().st_dev, usage.free if usage.total else float("inf")  # a mounted bucket reports no size
