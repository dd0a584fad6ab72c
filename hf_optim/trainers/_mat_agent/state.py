"""What a run must remember beyond Trainer's own checkpoint."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from hf_optim._formats import read_record, write_record
from hf_optim.trainers._mat_agent.agents import Agents
from hf_optim.trainers._mat_agent.reward import Measurement

STATE_NAME = "mat_agent.json"
FALLBACK_NAME = "mat_agent_fallback.safetensors"
FORMAT_VERSION = 1


@dataclass
class RunState:
    agents: Agents
    before: Measurement | None = None  # of the weights with which this interval began
    batch_losses: list[float] = field(default_factory=list)  # this interval's, from all ranks
    scaler: dict[str, Any] | None = None  # the fp16 scaler as this interval began
    decisions: list[dict[str, Any]] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        write_record(folder / STATE_NAME, FORMAT_VERSION, {**vars(self), "agents": self.agents.state_dict()}, indent=1)

    @classmethod
    def load(cls, folder: Path) -> Self:
        file = folder / STATE_NAME
        if not file.exists():
            raise ValueError(f"{folder} has no {STATE_NAME}, so it is not MAT-Agent's. Start a new run from it.")
        with read_record(file, FORMAT_VERSION, "Resume from an earlier checkpoint.") as content:
            agents, before = Agents.from_state_dict(content.pop("agents")), content.pop("before")
            return cls(agents, before and Measurement(*before), **content)


class Fallback:
    """A copy, on the CPU, of all that training changes in a model."""

    def __init__(self, model: nn.Module, checkpoint: Path | None = None) -> None:
        """Of the model as it is, unless the checkpoint holds an earlier one."""
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._model, self._names = model, [*trained, *dict(model.named_buffers())]
        if checkpoint is not None and (checkpoint / FALLBACK_NAME).exists():
            self._copies = load_file(checkpoint / FALLBACK_NAME)
        else:
            self._copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in self._live()}

    @torch.no_grad()
    def restore(self) -> None:
        for name, tensor in self._live():
            tensor.copy_(self._copies[name])

    def save(self, folder: Path) -> None:
        save_file(self._copies, folder / FALLBACK_NAME)

    def _live(self) -> list[tuple[str, Tensor]]:
        tensors = {**dict(self._model.named_parameters()), **dict(self._model.named_buffers())}
        return [(name, tensors[name]) for name in self._names]
