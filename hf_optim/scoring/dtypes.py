"""The dtype of a model's weights, and how much of a change of theirs is left after rounding to another."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import safe_open
from torch import Tensor

from hf_optim.scoring._checkpoints import Checkpoint

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Rounding that keeps a smaller share of a change than this has erased most of it.
ENOUGH_KEPT = 0.5
_STORED = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_SAMPLE_SIZE = 4096
_PRIME = 2_654_435_761  # as a stride, it favours no row and no column


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_half(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2


def set_config_dtype(config_file: Path, dtype: torch.dtype) -> None:
    """Make a saved config name this dtype, which `from_pretrained` then loads the weights in."""

    def restated(config: dict[str, Any]) -> dict[str, Any]:
        return {**config, "dtype": dtype_name(dtype)} if config.get("dtype") in tuple(DTYPES) else config

    config = json.loads(config_file.read_text(encoding="utf-8"), object_hook=restated)  # sub-models have their own
    config_file.write_text(json.dumps({**config, "dtype": dtype_name(dtype)}, indent=2) + "\n", encoding="utf-8")


class Dtypes(NamedTuple):
    """The dtype of most of a model's numbers, and the tensors that it keeps wider, such as a router's bias."""

    main: torch.dtype
    wide: frozenset[str] = frozenset()

    @classmethod
    def of_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        floats = {name: t for name, t in tensors.items() if isinstance(t, Tensor) and t.dtype in _STORED.values()}
        return cls._of({name: (t.dtype, max(t.numel(), 1)) for name, t in floats.items()})  # ZeRO-3's look empty

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """From the headers of its files or, if those are not on this machine, from its config."""
        checkpoint, found = checkpoint.base or checkpoint, {}
        for file in (file for file in checkpoint.weight_files() if file.suffix == ".safetensors"):
            with safe_open(file, "pt") as stored:
                for name in stored.keys():  # noqa: SIM118
                    if dtype := _STORED.get((header := stored.get_slice(name)).get_dtype()):
                        found[name] = dtype, prod(header.get_shape())
        return cls._of(found) if found else cls(checkpoint.config.dtype or torch.float32)

    @classmethod
    def _of(cls, tensors: Mapping[str, tuple[torch.dtype, int]]) -> Self:
        counts = Counter({torch.float32: 0})
        for dtype, count in tensors.values():
            counts[dtype] += count
        main = counts.most_common(1)[0][0]
        return cls(main, frozenset(name for name, (dtype, _) in tensors.items() if dtype.itemsize > main.itemsize))


class Sample(NamedTuple):
    """A few thousand of a tensor's values, from places that depend on its size alone. They stand in for a copy."""

    values: Tensor
    size: int

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        size = tensor.numel()
        places = torch.arange(min(size, _SAMPLE_SIZE), device=tensor.device) * _PRIME % max(size, 1)
        return cls(tensor.detach().reshape(-1)[places].float().cpu(), size)


def rounding_sums(pairs: Iterable[tuple[Sample, Sample]], dtype: torch.dtype) -> Tensor:
    """Estimates of ⟨rounded change, change⟩ and ‖change‖², from samples of each tensor before and after the change."""
    sums = torch.zeros(2, dtype=torch.float64)
    for before, after in pairs:
        change = after.values.double() - before.values
        rounded = after.values.to(dtype).double() - before.values.to(dtype).double()
        sums += torch.stack([rounded @ change, change @ change]) * after.size / max(len(change), 1)
    return sums


def share_kept(sums: Tensor) -> float:
    """How far the rounded weights have come in the direction of the change: 1 is all the way."""
    along, whole = sums.tolist()
    return along / whole if whole else 1.0
