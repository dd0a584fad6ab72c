"""Training a controller: the actors take turns at PPO."""

import hashlib
import json
import math
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor
from tqdm.auto import tqdm

from hf_optim.cooling.physics import GROUPS
from hf_optim.cooling.plant import Controls, Plant, ReducedOrderPlant
from hf_optim.cooling.policy import FORMAT_VERSION, Actor, Kind, Network, Policy
from hf_optim.cooling.pretrained import CHECKPOINT_NAME, CONTROLLER_FILES
from hf_optim.cooling.simulation import PENALTY, TEMPERATURE_LIMIT, Simulation, refuse_unused
from hf_optim.cooling.workload import Workload
from hf_optim.utils.files import VERSION_KEY, atomic_path, check_version
from hf_optim.utils.folders import claim
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, NUMBER, POSITIVE, WHOLE

_ROLLOUT_STEPS = 32
_MINIBATCHES, _EPOCHS = 8, 3
# A cabinet settles within a few steps, and the towers' loop within dozens.
_CABINET_DISCOUNT, _TOWER_DISCOUNT = 0.8, 0.95
_ROLLOUTS_PER_TURN = 8
_MARGIN = 1.0
_RESPONSE_STEPS = 40


class _ActorCritic(BasePolicy):
    """What PPO asks of a policy, around an `Actor`."""

    def __init__(self, observation_space: Box, action_space: Box, *_: Any, actor: Actor, **__: Any) -> None:
        super().__init__(observation_space, action_space)
        self.actor, self.critic = actor, Network(actor.cabinets, actor.towers, actor.hidden_size, 1)
        self.optimizer = torch.optim.Adam(self.parameters(), eps=1e-5, fused=True)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        choice, log_prob = self.actor.sample(features)
        return choice, self.critic(features), log_prob

    def evaluate_actions(self, features: Tensor, choice: Tensor) -> tuple[Tensor, Tensor, None]:
        return self.critic(features), self.actor.log_prob(features, choice), None

    def predict_values(self, features: Tensor) -> Tensor:
        return self.critic(features)

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        return self.actor(observation) if deterministic else self.actor.sample(observation)[0]


class ActorEnv(VecEnv):
    """One actor's view of the sites, with the other actors as part of the environment. No episode ends."""

    def __init__(self, policy: Policy, name: str, sites: Simulation) -> None:
        self._policy, self._role, self._sites = policy, policy._roles[name], sites
        self.actor: Actor = policy._actors[name]
        self.discount = _TOWER_DISCOUNT if self._role.towers else _CABINET_DISCOUNT
        # This keeps the critic's targets of the order of 1.
        served = sites.layout.cabinets / (1 if self._role.cabinets else sites.layout.towers) if self._role.towers else 1
        self._reward_scale = (1 - self.discount) / (4 * served)
        self.mean_reward = 0.0  # of a site's step since the reset
        # PPO wants finite bounds and clips to them, but the actor clips for itself.
        features, choices = (Box(-1e6, 1e6, (size,)) for size in (len(self.actor.network.centre), self.actor.choices))
        super().__init__(sites.count * self._role.copies, features, choices)

    def reset(self) -> NDArray[np.float32]:
        self._observation, self._steps = self._sites.reset(np.random.default_rng(self._seeds[0])), 0
        return self._features()

    def step_async(self, actions: NDArray[np.float32]) -> None:
        self._choices = torch.from_numpy(actions)

    def step_wait(self) -> Any:
        role, action = self._role, self._policy.act(self._observation)
        action[:, role.actions] = self.actor.action(self._choices).reshape(len(action), -1).numpy()
        step = self._sites.step(action)
        self._observation, self._steps = step.observation, self._steps + 1
        self.mean_reward += (step.reward.mean() - self.mean_reward) / self._steps
        if role.cabinets and role.towers:
            rewards = step.reward
        else:
            rewards = np.hstack([step.cabinet_rewards, step.tower_rewards])[:, role.first : role.first + role.copies]
        return self._features(), rewards.ravel() * self._reward_scale, np.zeros(self.num_envs, dtype=bool), []

    def _features(self) -> NDArray[np.float32]:
        return self._observation[:, self._role.features].reshape(self.num_envs, -1)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[None]:
        """Asked only for the render mode."""
        return [None] * self.num_envs

    def close(self) -> None:
        """The plant is the caller's."""

    def _unsupported(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("The sites are one batch, without environments of their own.")

    set_attr = env_method = env_is_wrapped = _unsupported


class Learner:
    def __init__(self, policy: Policy, name: str, sites: Simulation) -> None:
        self.env = ActorEnv(policy, name, sites)
        self._ppo = PPO(
            _ActorCritic,  # type: ignore[arg-type]
            self.env,
            n_steps=_ROLLOUT_STEPS,
            batch_size=math.ceil(_ROLLOUT_STEPS * self.env.num_envs / _MINIBATCHES),
            n_epochs=_EPOCHS,
            gamma=self.env.discount,
            gae_lambda=0.8,
            policy_kwargs={"actor": self.env.actor},
            device="cpu",
        )
        self._ppo.set_logger(Logger(None, []))

    def take_turn(self, rollouts: int, learning_rate: float, seed: int) -> None:
        """Start the sites afresh, and learn from `rollouts` consecutive stretches of them."""
        self._ppo.set_random_seed(seed)
        self._ppo.lr_schedule = ConstantSchedule(learning_rate)
        self._ppo.learn(rollouts * _ROLLOUT_STEPS * self.env.num_envs, log_interval=None)  # type: ignore[arg-type]

    def state(self) -> dict[str, Tensor]:
        """The actor, the critic and Adam's moments."""
        networks = self._ppo.policy
        moments = networks.optimizer.state_dict()["state"]
        flat = {f"adam.{index}.{key}": value for index, entry in moments.items() for key, value in entry.items()}
        return networks.state_dict() | flat

    def load_state(self, state: dict[str, Tensor]) -> None:
        networks = self._ppo.policy
        networks.load_state_dict({key: value for key, value in state.items() if not key.startswith("adam.")})
        adam = networks.optimizer.state_dict()
        for key, value in state.items():
            if key.startswith("adam."):
                _, index, moment = key.split(".")
                adam["state"].setdefault(int(index), {})[moment] = value
        networks.optimizer.load_state_dict(adam)


# Checkpoints.


def _save_checkpoint(folder: Path, learners: dict[str, Learner], settings: dict[str, Any], rollouts: int) -> None:
    tensors = {f"{name}/{key}": value for name, learner in learners.items() for key, value in learner.state().items()}
    header = {VERSION_KEY: FORMAT_VERSION, "settings": settings, "rollouts": rollouts}
    with atomic_path(folder / CHECKPOINT_NAME) as scratch:
        scratch.write_bytes(save(tensors, {"hf_optim": json.dumps(header)}))


def _has_settings(folder: Path, settings: dict[str, Any]) -> bool:
    """Whether the folder holds a checkpoint of this training. An earlier release recorded fewer settings."""
    if not (folder / CHECKPOINT_NAME).exists():
        return False
    earlier = _read(folder / CHECKPOINT_NAME)[0]["settings"]
    return all(earlier.get(key, value) == value for key, value in settings.items())


def _resume(folder: Path, learners: dict[str, Learner], settings: dict[str, Any]) -> int:
    """Restore the learners, and return how many rollouts each has behind it."""
    if not _has_settings(folder, settings):
        _save_checkpoint(folder, learners, settings, 0)  # a folder that cannot be written fails now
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


# Training.


def train_policy(
    kind: Kind = "shared",
    *,
    plant: Plant | None = None,
    workload: Workload | None = None,
    steps: int = 800_000,
    reward: Literal["energy", "published"] = "energy",
    temperature_limit: float = TEMPERATURE_LIMIT,
    margin: float = _MARGIN,
    penalty: float = PENALTY,
    learning_rate: float = 2e-3,
    hidden_size: int = 64,
    num_envs: int = 256,
    output_dir: str | os.PathLike[str] | None = None,
    overwrite_output_dir: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Policy:
    """Train a controller with Stable-Baselines3's PPO, on the CPU.

    The actors take turns: one explores and learns for 256 steps of a batch of sites, while the others act greedily.

    In LC-Opt all actors learn at once, for 50 epochs in minibatches of 32, with a falling noise schedule, an entropy
    bonus and a categorical tower. Here they take 3 epochs in minibatches of about 1,024, with generalised advantages (λ
    = 0.8), learnt spreads and a Gaussian tower. The valves' Dirichlet corrects shares that follow the loads. The
    discount is LC-Opt's 0.8, but 0.95 for an actor that sets a tower, whose loop is slow.

    A plant of your own is recognised by its response to 40 fixed steps, so it must be deterministic to resume.

    Args:
        kind: "shared" has one actor for all cabinets and one for all towers, "per_unit" one for each cabinet and each
            tower, and "central" one for the whole site.
        plant: By default a `ReducedOrderPlant` of the workload's size. It is reset, and left open.
        workload: By default 14 generated days.
        steps: The decisions that each actor learns from, rounded up to a multiple of 32 × `num_envs`.
        reward: "energy" trades the fans' and pumps' power against a temperature limit; "published" is the paper's, and
            refuses the next three arguments.
        temperature_limit: The limit for a blade group, in °C.
        margin: The penalty starts this many kelvins below the limit.
        penalty: The kW that a kelvin too much costs in one blade group.
        learning_rate: Adam's initial rate. It falls linearly to 0.
        hidden_size: The width of both layers of each actor and critic.
        num_envs: How many decisions an actor takes at once. One that five cabinets share needs a fifth as many sites.
            Lower it for a plant whose copies are costly, such as an FMU.
        output_dir: Gets a checkpoint after each round of turns, and at the end the policy. The same call resumes from
            it, with the result of an unbroken run.
        overwrite_output_dir: Replace another training or controller there, which is otherwise refused.
        seed: Random seed for the first weights, the exploration, and the rows at which the sites start.
        progress: Whether to show a bar.
    """
    COUNT.check("steps", steps)
    COUNT.check("num_envs", num_envs)
    NUMBER.check("temperature_limit", temperature_limit)
    NOT_NEGATIVE.check("margin", margin)
    POSITIVE.check("learning_rate", learning_rate)
    WHOLE.check("seed", seed)
    refuse_unused(
        reward,
        temperature_limit=temperature_limit != TEMPERATURE_LIMIT,
        margin=margin != _MARGIN,
        penalty=penalty != PENALTY,
    )
    energy_options: dict[str, Any] = {"temperature_limit": temperature_limit - margin, "penalty": penalty}
    sites = partial(Simulation, reward=reward, **(energy_options if reward == "energy" else {}))
    site = sites(plant=plant, workload=workload)
    described = _describe(site)
    with _seeded(seed):
        policy = Policy(kind, site.layout, hidden_size)
        learners = {
            name: Learner(
                policy, name, sites(count=math.ceil(num_envs / role.copies), plant=site.plant, workload=site.workload)
            )
            for name, role in policy._roles.items()
        }
        policy._training = {
            "kind": kind,
            **described,
            "reward": reward,
            "temperature_limit": float(temperature_limit),
            "margin": float(margin),
            "penalty": float(penalty),
            "learning_rate": float(learning_rate),
            "steps": int(steps),
            "hidden_size": int(hidden_size),
            "num_envs": int(num_envs),
            "seed": int(seed),
        }
        if output_dir is None:
            _take_turns(learners, policy._training, None, progress)
            return policy
        folder, settings = Path(output_dir), policy._training
        rule: dict[str, Any] = {"results": CONTROLLER_FILES, "recognise": partial(_has_settings, settings=settings)}
        with claim(folder, "train_policy", settings, overwrite=overwrite_output_dir, **rule) as claimed:
            claimed.clear([CHECKPOINT_NAME])
            _take_turns(learners, settings, folder, progress)
            if policy._is_saved_in(folder):  # then its files are no leftovers
                claimed.leftovers.clear()
            policy._write(folder)
    return policy


def _take_turns(learners: dict[str, Learner], settings: dict[str, Any], folder: Path | None, progress: bool) -> None:
    size = _ROLLOUT_STEPS * settings["num_envs"]
    total, first = math.ceil(settings["steps"] / size), _resume(folder, learners, settings) if folder else 0
    style: dict[str, Any] = {"desc": "Training", "unit": " steps", "unit_scale": True, "disable": not progress}
    with tqdm(total=total * size, initial=first * size, **style) as bar:
        for done in range(first, total, _ROLLOUTS_PER_TURN):
            rollouts = min(_ROLLOUTS_PER_TURN, total - done)
            # A turn depends on nothing but the weights, the moments and its seed, so no other state needs saving.
            seeds = np.random.SeedSequence([settings["seed"], done]).generate_state(len(learners)).tolist()
            for learner, seed in zip(learners.values(), seeds, strict=True):
                learner.take_turn(rollouts, settings["learning_rate"] * (1 - done / total), seed)
            if folder:
                _save_checkpoint(folder, learners, settings, done + rollouts)
            bar.set_postfix(reward=f"{learner.env.mean_reward:.1f}", refresh=False)
            bar.update(rollouts * size)


def _describe(site: Simulation) -> dict[str, Any]:
    recovery = getattr(site.plant, "heat_recovery", None)
    digest = hashlib.sha256(site.workload.loads.tobytes() + site.workload.wet_bulb.tobytes()).hexdigest()
    described = {
        "plant": f"{type(site.plant).__name__}, {site.layout}" + (f", {recovery}" if recovery else ""),
        "workload": f"{len(site.workload)} steps, SHA-256 {digest[:12]}",
    }
    if type(site.plant) is not ReducedOrderPlant:
        described["plant_response"] = f"SHA-256 {_response_digest(site.plant, site.workload)[:12]}"
    return described


def _response_digest(plant: Plant, workload: Workload) -> str:
    """A digest of what the plant does under fixed controls. Its class does not tell one FMU from another."""
    rng, state, cabinets = np.random.default_rng(0), hashlib.sha256(), (1, plant.cabinets)
    plant.reset(1)
    for row in np.linspace(0, len(workload) - 1, _RESPONSE_STEPS, dtype=int):
        supply, pressure = rng.uniform(20, 40, cabinets), rng.uniform(25, 38, cabinets)
        valves, offset = rng.dirichlet([4] * GROUPS, cabinets), rng.uniform(3, 15, (1, plant.towers))
        controls = Controls(supply, pressure, valves, offset)
        for reading in plant.step(controls, workload.loads[[row]], workload.wet_bulb[[row]]):
            state.update(np.asarray(reading, np.float32).tobytes())
    return state.hexdigest()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Stable-Baselines3 seeds and uses the global generators, so the caller gets their states back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
