"""A trained controller, and its files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from huggingface_hub import ModelCard, ModelCardData
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from hf_optim._files import atomic_path, write_text
from hf_optim._formats import read_record, write_record
from hf_optim._options import COUNT, one_of
from hf_optim.cooling._layout import Layout
from hf_optim.cooling._ppo.actor import Actor
from hf_optim.cooling._ppo.roles import KINDS, Kind, roles
from hf_optim.cooling._pretrained import Pretrained

FORMAT_VERSION = 1
CONFIG_NAME, WEIGHTS_NAME = "cooling_policy.json", "cooling_policy.safetensors"


class Policy(Pretrained):
    """A `Controller` made of small networks. Get one from `train_policy` or `Policy.from_pretrained`.

    Attributes:
        kind: "shared" fits a site of any size; "per_unit" and "central" fit only their own.
        layout: The site that it was trained on.
    """

    def __init__(self, _kind: Kind, _layout: Layout, _hidden_size: int = 64) -> None:
        kind, layout, hidden_size = _kind, _layout, _hidden_size
        one_of(*KINDS).check("kind", kind)
        COUNT.check("hidden_size", hidden_size)
        self.kind, self.layout, self._hidden_size = kind, layout, hidden_size
        self._training: dict[str, Any] = {}
        self.reset(layout)
        with torch.random.fork_rng(devices=[]):
            actors = {name: Actor(role.cabinets, role.towers, hidden_size) for name, role in self._roles.items()}
        self._actors: Any = torch.nn.ModuleDict(actors)

    def __repr__(self) -> str:
        return f"<Policy of the kind {self.kind!r} for {self.layout}>"

    def reset(self, layout: Layout) -> None:
        """Run a site of this `layout` from now on, or refuse it."""
        if self.kind != "shared" and layout != self.layout:
            raise ValueError(
                f"This {self.kind!r} policy is for {self.layout}, but the site has {layout}. Train one for this "
                "site, or use the kind 'shared', which fits any."
            )
        self._site, self._roles = layout, roles(self.kind, layout)

    @torch.no_grad()
    def act(self, observation: NDArray[np.float32]) -> NDArray[np.float32]:
        """The most likely action, [..., action_size] within [−1, 1], for an `observation` or a batch of them."""
        observation = np.array(observation, dtype=np.float32)
        self._site.split_observation(observation)  # refuses another size
        sites, parts = torch.from_numpy(observation.reshape(-1, self._site.observation_size)), []
        for name, role in self._roles.items():
            actor, features = self._actors[name], sites[:, role.features].unflatten(1, (role.copies, -1))
            parts.append(actor.action(actor(features.flatten(0, 1))).reshape(len(sites), -1))
        return torch.cat(parts, 1).numpy().reshape(*observation.shape[:-1], -1)

    @classmethod
    def _load(cls, find: Callable[[str], Path]) -> Self:
        with read_record(find(CONFIG_NAME), FORMAT_VERSION, "Save the policy again.") as config:
            policy = cls(config["kind"], Layout(config["cabinets"], config["towers"]), config["hidden_size"])
            policy._training = config["training"]
        weights = find(WEIGHTS_NAME)
        try:
            policy._actors.load_state_dict(load_file(weights))
        except (RuntimeError, SafetensorError) as error:
            raise ValueError(f"{weights} is damaged ({error}). Save the policy again.") from error
        return policy

    def _save(self, folder: Path, name: str) -> None:
        config: dict[str, Any] = {
            "kind": self.kind,
            "cabinets": self.layout.cabinets,
            "towers": self.layout.towers,
            "hidden_size": int(self._hidden_size),
            "training": self._training,
        }
        card = ModelCard.from_template(
            ModelCardData(pipeline_tag="reinforcement-learning", tags=["hf_optim", "LiquidCooling-v0", "ppo"]),
            template_path=str(Path(__file__).with_name("card.md")),
            repo_id=name,
            settings=json.dumps(self._training, indent=1),
            **config,
        )
        with atomic_path(folder / WEIGHTS_NAME) as scratch:
            scratch.write_bytes(save(self._actors.state_dict()))
        write_record(folder / CONFIG_NAME, FORMAT_VERSION, config, indent=1)
        write_text(folder / "README.md", card.content + "\n")
