"""A trained controller, and its files."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import HfApi, ModelCard, ModelCardData, hf_hub_download
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from hf_optim._files import atomic_path, write_text
from hf_optim._options import COUNT, one_of
from hf_optim.cooling._layout import Layout
from hf_optim.cooling._ppo.actor import Actor
from hf_optim.cooling._ppo.roles import KINDS, Kind, roles

FORMAT_VERSION = 1
CONFIG_NAME, WEIGHTS_NAME = "cooling_policy.json", "cooling_policy.safetensors"


class Policy:
    """A `Controller` made of small networks. Get one from `train_policy` or `Policy.from_pretrained`.

    Attributes:
        kind: "shared" fits a site of any size; "per_unit" and "central" fit only their own.
        layout: The site that it was trained on.
    """

    def __init__(self, kind: Kind, layout: Layout, hidden_size: int = 64) -> None:
        one_of(*KINDS).check("kind", kind)
        for name, size in (("cabinets", layout.cabinets), ("towers", layout.towers), ("hidden_size", hidden_size)):
            COUNT.check(name, size)
        self.kind, self.layout, self._hidden_size = kind, layout, hidden_size
        self._training: dict[str, Any] = {}
        self.reset(layout)
        with torch.random.fork_rng(devices=[]):
            actors = {name: Actor(role.cabinets, role.towers, hidden_size) for name, role in self._roles.items()}
        self._actors: Any = torch.nn.ModuleDict(actors)

    def __repr__(self) -> str:
        return f"<Policy of the kind {self.kind!r} for {self.layout}>"

    def reset(self, layout: Layout) -> None:
        if self.kind != "shared" and layout != self.layout:
            raise ValueError(
                f"This {self.kind!r} policy is for {self.layout}, but the site has {layout}. Train one for this "
                "site, or use the kind 'shared', which fits any."
            )
        self._site, self._roles = layout, roles(self.kind, layout)

    @torch.no_grad()
    def act(self, observation: NDArray[np.float32]) -> NDArray[np.float32]:
        """The most likely action, [..., action_size] within [−1, 1], for [..., observation_size]."""
        observation = np.array(observation, dtype=np.float32)
        self._site.split_observation(observation)  # refuses another size
        sites, parts = torch.from_numpy(observation.reshape(-1, self._site.observation_size)), []
        for name, role in self._roles.items():
            actor, features = self._actors[name], sites[:, role.features].unflatten(1, (role.copies, -1))
            parts.append(actor.action(actor(features.flatten(0, 1))).reshape(len(sites), -1))
        return torch.cat(parts, 1).numpy().reshape(*observation.shape[:-1], -1)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write the weights, their description and a card, `README.md`, over those of an earlier policy."""
        self._save(Path(save_directory), "path/to/this/policy")

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, token: str | None = None) -> str:
        """Upload what `save_pretrained` writes, creating the repository if need be. Returns the commit's address."""
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        with tempfile.TemporaryDirectory() as folder:
            self._save(Path(folder), repo_id)
            commit = api.upload_folder(repo_id=repo_id, folder_path=folder, commit_message="Upload a cooling policy")
        return commit.commit_url

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike[str], *, revision: str | None = None, token: str | None = None
    ) -> "Policy":
        """Load a folder, or a repository of the Hub. Neither pickles nor code are read."""
        config_file, weights_file = (_find(name_or_path, name, revision, token) for name in (CONFIG_NAME, WEIGHTS_NAME))
        try:
            config = json.loads(config_file.read_text(encoding="utf-8"))
            check_version(config["format_version"])
            policy = cls(config["kind"], Layout(config["cabinets"], config["towers"]), config["hidden_size"])
            policy._training = config["training"]
            policy._actors.load_state_dict(load_file(weights_file))
        except (KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
            cause = f"{CONFIG_NAME} lacks {error}." if isinstance(error, KeyError) else error
            raise ValueError(f"Cannot load the policy {name_or_path}: {cause}") from error
        return policy

    def _save(self, folder: Path, repo_id: str) -> None:
        config: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "cabinets": int(self.layout.cabinets),
            "towers": int(self.layout.towers),
            "hidden_size": int(self._hidden_size),
            "training": self._training,
        }
        card = ModelCard.from_template(
            ModelCardData(pipeline_tag="reinforcement-learning", tags=["hf_optim", "LiquidCooling-v0", "ppo"]),
            template_path=str(Path(__file__).with_name("card.md")),
            repo_id=repo_id,
            settings=json.dumps(self._training, indent=1),
            **config,
        )
        with atomic_path(folder / WEIGHTS_NAME) as scratch:
            scratch.write_bytes(save(self._actors.state_dict()))
        write_text(folder / CONFIG_NAME, json.dumps(config, indent=1) + "\n")
        write_text(folder / "README.md", card.content + "\n")


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(f"Its format is {version}, and this hf_optim reads up to {FORMAT_VERSION}. Upgrade hf_optim.")


def _find(name_or_path: str | os.PathLike[str], name: str, revision: str | None, token: str | None) -> Path:
    path = Path(name_or_path)
    looks_remote = isinstance(name_or_path, str) and name_or_path.count("/") == 1 and name_or_path[0] not in "./~"
    if looks_remote and not path.exists():
        return Path(hf_hub_download(str(name_or_path), name, revision=revision, token=token))
    if not (path / name).is_file():
        raise FileNotFoundError(
            f"{path} holds no {name}. Give a folder that `save_pretrained` wrote, or a Hub id such as owner/name."
        )
    return path / name
