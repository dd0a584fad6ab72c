"""A trained controller: its actors, their roles and its files."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import torch
from huggingface_hub import ModelCard, ModelCardData
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.distributions import Dirichlet, Normal

from hf_optim.cooling.layout import CABINET_ACTIONS, CABINET_FEATURES, LOADS, TOWER_FEATURES, Layout
from hf_optim.cooling.physics import GROUPS
from hf_optim.cooling.pretrained import Pretrained
from hf_optim.utils.files import atomic_path, read_record, write_record, write_text
from hf_optim.utils.options import COUNT, one_of

_SETPOINTS = 2  # of a cabinet
# The typical mean and standard deviation of each feature.
_FEATURE_STATISTICS = {
    **dict.fromkeys(("blade_0", "blade_1", "blade_2", "hottest_blade"), (45.0, 5.0)),
    **dict.fromkeys(("load_0", "load_1", "load_2"), (80.0, 30.0)),
    "supply": (27.0, 5.0),
    "cold_water": (17.0, 4.0),
    "hot_water": (24.0, 4.0),
    "wet_bulb": (8.0, 4.0),
    "fan_power": (20.0, 40.0),
    "highest_load": (105.0, 25.0),
    "mean_load": (80.0, 15.0),
}
_INITIAL_STD, _INITIAL_CONCENTRATION = 0.25, 300.0
Kind = Literal["shared", "per_unit", "central"]
KINDS = get_args(Kind)
FORMAT_VERSION = 1
_CONFIG_NAME, _WEIGHTS_NAME = "cooling_policy.json", "cooling_policy.safetensors"


class Network(nn.Module):
    """Two tanh layers on the standardised features of some cabinets and towers. Its first outputs are near 0."""

    centre: Tensor
    spread: Tensor

    def __init__(self, cabinets: int, towers: int, hidden_size: int, outputs: int) -> None:
        super().__init__()
        statistics = torch.tensor(
            [_FEATURE_STATISTICS[name] for name in CABINET_FEATURES * cabinets + TOWER_FEATURES * towers]
        )
        self.register_buffer("centre", statistics[:, 0].clone())
        self.register_buffer("spread", statistics[:, 1].clone())
        first, second = nn.Linear(len(statistics), hidden_size), nn.Linear(hidden_size, hidden_size)
        last = nn.Linear(hidden_size, outputs)
        for layer, gain in ((first, 1.0), (second, 1.0), (last, 0.01)):
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
        self.layers = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers((features - self.centre) / self.spread)


class Actor(nn.Module):
    """One agent for `cabinets` cabinets and `towers` towers: a Gaussian for setpoints, and a Dirichlet for valves.

    Its features are ordered as in a `Layout`. Its choices are all the setpoints, then all the valves' shares.
    """

    def __init__(self, cabinets: int, towers: int, hidden_size: int) -> None:
        super().__init__()
        self.cabinets, self.towers, self.hidden_size = cabinets, towers, hidden_size
        self.setpoints = _SETPOINTS * cabinets + towers
        self.choices = self.setpoints + GROUPS * cabinets
        self.network = Network(cabinets, towers, hidden_size, self.choices)
        self.log_spread = nn.Parameter(torch.full((self.setpoints,), math.log(_INITIAL_STD)))
        self.log_concentration = nn.Parameter(torch.full((cabinets, 1), math.log(_INITIAL_CONCENTRATION)))

    def forward(self, features: Tensor) -> Tensor:
        """The most likely choice, from [batch, features]."""
        setpoints, valves = self._means(features)
        return torch.cat([setpoints, valves.flatten(1)], 1)

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """A random choice, and its log-density."""
        gaussian, dirichlet = self._heads(features)
        choice = torch.cat([gaussian.sample(), dirichlet.sample().flatten(1)], 1)
        return choice, self._log_prob(gaussian, dirichlet, choice)

    def log_prob(self, features: Tensor, choice: Tensor) -> Tensor:
        return self._log_prob(*self._heads(features), choice)

    def action(self, choice: Tensor) -> Tensor:
        """The choice in the order and range of a `Layout`."""
        setpoints, valves = self._split(choice)
        cut = _SETPOINTS * self.cabinets
        cabinets = torch.cat([setpoints[:, :cut].unflatten(1, (self.cabinets, _SETPOINTS)), 2 * valves - 1], 2)
        return torch.cat([cabinets.flatten(1), setpoints[:, cut:]], 1).clamp(-1, 1)

    def _means(self, features: Tensor) -> tuple[Tensor, Tensor]:
        setpoints, corrections = self._split(self.network(features))
        shape = self.cabinets, len(CABINET_FEATURES)
        loads = features[:, : math.prod(shape)].unflatten(1, shape)[..., LOADS]
        # The network only corrects valves that are in proportion to the loads; the added kW keeps an idle one open.
        return setpoints, (loads.log1p() + corrections).softmax(2)

    def _heads(self, features: Tensor) -> tuple[Normal, Dirichlet]:
        setpoints, valves = self._means(features)
        return (
            Normal(setpoints, self.log_spread.exp(), validate_args=False),
            # With 1 added, the density stays finite where a valve is shut.
            Dirichlet(1 + valves * self.log_concentration.exp(), validate_args=False),
        )

    def _log_prob(self, gaussian: Normal, dirichlet: Dirichlet, choice: Tensor) -> Tensor:
        setpoints, valves = self._split(choice)
        return gaussian.log_prob(setpoints).sum(1) + dirichlet.log_prob(valves).sum(1)

    def _split(self, choice: Tensor) -> tuple[Tensor, Tensor]:
        return choice[:, : self.setpoints], choice[:, self.setpoints :].unflatten(1, (self.cabinets, GROUPS))


class _Role(NamedTuple):
    """An actor that sees and sets `cabinets` and `towers` at a time, and does so `copies` times in a site."""

    cabinets: int
    towers: int
    copies: int
    first: int  # the number of its first unit, where the towers are counted after the cabinets
    features: slice  # of the site's observation
    actions: slice  # of the site's action


def roles(kind: Kind, layout: Layout) -> dict[str, _Role]:
    """By the actor's name, in the order of the site's action."""
    if kind == "central":
        return {"site": _Role(layout.cabinets, layout.towers, 1, 0, slice(None), slice(None))}
    if kind == "shared":
        return {
            "cabinets": _units(layout, 0, layout.cabinets),
            "towers": _units(layout, layout.cabinets, layout.towers),
        }
    return {name: _units(layout, unit, 1) for unit, name in enumerate(layout.agents)}


def _units(layout: Layout, first: int, copies: int) -> _Role:
    def span(per_cabinet: int, per_tower: int) -> slice:
        sizes = [per_cabinet] * layout.cabinets + [per_tower] * layout.towers
        return slice(sum(sizes[:first]), sum(sizes[: first + copies]))

    features, actions = span(len(CABINET_FEATURES), len(TOWER_FEATURES)), span(len(CABINET_ACTIONS), 1)
    return _Role(int(first < layout.cabinets), int(first >= layout.cabinets), copies, first, features, actions)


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
        with read_record(find(_CONFIG_NAME), FORMAT_VERSION, "Save the policy again.") as config:
            policy = cls(config["kind"], Layout(config["cabinets"], config["towers"]), config["hidden_size"])
            policy._training = config["training"]
        weights = find(_WEIGHTS_NAME)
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
        with atomic_path(folder / _WEIGHTS_NAME) as scratch:
            scratch.write_bytes(save(self._actors.state_dict()))
        write_record(folder / _CONFIG_NAME, FORMAT_VERSION, config, indent=1)
        write_text(folder / "README.md", card.content + "\n")
