"""Copies of a run in the host's memory, to go back to. Frozen weights are never copied."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import TrainingArguments

from hf_optim.utils.ranks import gather_over_ranks


def copy_weights(model: nn.Module) -> dict[str, Tensor]:
    """All that training changes in a model: its trainable weights and its buffers."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: _on_host(tensor).contiguous() for name, tensor in (trained | dict(model.named_buffers())).items()}


@torch.no_grad()
def restore_weights(model: nn.Module, copies: Mapping[str, Tensor]) -> None:
    live = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    for name, tensor in copies.items():
        live[name].copy_(tensor)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


@dataclass
class Snapshot:
    """All that decides how a run goes on. The order of the rows follows from `step`."""

    step: int
    scheduler_step: int  # it lags behind `step` where fp16 has skipped an update
    weights: dict[str, Tensor]
    optimizer: dict[str, Any]
    scaler: dict[str, Any] | None
    random_states: list[dict[str, Any]]  # of all ranks, so that one rank can save the snapshot

    @classmethod
    def take(cls, trainer: Any, step: int) -> Self:
        """Every rank must call it."""
        scheduler, scaler = trainer.lr_scheduler, trainer.accelerator.scaler
        return cls(
            step,
            scheduler.last_epoch,
            copy_weights(trainer.model),
            tree_map_only(Tensor, _on_host, scheduler.switching.state_dict()),
            scaler and scaler.state_dict(),
            gather_over_ranks(_random_state(trainer.args)),
        )

    def restore(self, trainer: Any) -> None:
        scheduler, scaler = trainer.lr_scheduler, trainer.accelerator.scaler
        restore_weights(trainer.model, self.weights)
        scheduler.switching.restore(self.optimizer)
        scheduler.last_epoch = self.scheduler_step
        if scaler and self.scaler:
            scaler.load_state_dict(self.scaler)
        self.restore_random_state(trainer.args)

    def restore_random_state(self, args: TrainingArguments) -> None:
        state = self.random_states[args.process_index % len(self.random_states)]  # a resumed run may have more ranks
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        for device, stored in zip(_devices(args), state.get(args.device.type, ()), strict=False):
            torch.get_device_module(device).set_rng_state(stored, device)

    def save(self, file: Path) -> None:
        torch.save(vars(self), file)

    @classmethod
    def load(cls, file: Path) -> Self:
        if not file.exists():
            raise ValueError(f"{file} is missing. Resume from an earlier checkpoint.")
        return cls(**torch.load(file, map_location="cpu", weights_only=True))


def _devices(args: TrainingArguments) -> list[torch.device]:
    """This process's accelerators: several only under `DataParallel`."""
    if args.n_gpu > 1:
        return [torch.device(args.device.type, index) for index in range(args.n_gpu)]
    return [] if args.device.type == "cpu" else [args.device]


def _random_state(args: TrainingArguments) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),  # `weights_only` loads no array
        "torch": torch.get_rng_state(),
        args.device.type: [torch.get_device_module(device).get_rng_state(device) for device in _devices(args)],
    }
