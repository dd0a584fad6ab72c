"""How much memory and disk space there is."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
            return cls(None, host_memory(), processes)
        try:
            module = torch.get_device_module(device)
            return cls(
                module.get_device_properties(device).total_memory, host_memory(), processes, module.device_count()
            )
        except (AttributeError, RuntimeError):  # a back end that does not tell
            return cls(float("inf"), host_memory(), processes)


def host_memory() -> float:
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
