"""The actors take turns at PPO."""

import hashlib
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
from tqdm.auto import tqdm

from hf_optim._options import COUNT, NOT_NEGATIVE, NUMBER, POSITIVE, WHOLE
from hf_optim.cooling._physics import GROUPS
from hf_optim.cooling._plant import Controls, Plant, ReducedOrderPlant
from hf_optim.cooling._ppo.checkpoint import has_settings, resume, save_checkpoint
from hf_optim.cooling._ppo.learner import ROLLOUT_STEPS, Learner
from hf_optim.cooling._ppo.policy import Policy
from hf_optim.cooling._ppo.roles import Kind
from hf_optim.cooling._pretrained import CHECKPOINT_NAME, CONTROLLER_FILES
from hf_optim.cooling._simulation import PENALTY, TEMPERATURE_LIMIT, Simulation, refuse_idle
from hf_optim.cooling._workload import Workload
from hf_optim.utils.folders import claim

_ROLLOUTS_A_TURN = 8
_MARGIN = 1.0
_PROBE_STEPS = 40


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

    The actors take turns: one explores and learns for 256 steps of a batch of sites, while the others do their best.

    Args:
        kind: "shared" has one actor for all cabinets and one for all towers, "per_unit" one for each cabinet and each
            tower, and "central" one for the whole site.
        plant: By default a `ReducedOrderPlant` of the workload's size. It is reset, and left open.
        workload: By default 14 generated days.
        steps: The decisions that each actor learns from, rounded up to a multiple of 32 × `num_envs`.
        reward: "energy" trades the fans' and pumps' power against a temperature limit; "published" is the paper's, and
            refuses the next three arguments.
        temperature_limit: Of a blade group, in °C.
        margin: The penalty starts this many kelvins below the limit.
        penalty: The kW that a kelvin too much costs in one blade group.
        learning_rate: Adam's at the start. It falls linearly to 0.
        hidden_size: Of both layers of each actor and critic.
        num_envs: How many decisions an actor takes at once. One that five cabinets share needs a fifth as many sites.
        output_dir: Gets a checkpoint after each round of turns, and at the end the policy. The same call resumes from
            it, with the result of an unbroken run.
        overwrite_output_dir: Replace another training or controller there, which is otherwise refused.
        seed: Of the first weights, the exploration, and the rows at which the sites start.
        progress: Whether to show a bar.
    """
    for name, count in (("steps", steps), ("num_envs", num_envs)):
        COUNT.check(name, count)
    NUMBER.check("temperature_limit", temperature_limit)
    NOT_NEGATIVE.check("margin", margin)
    POSITIVE.check("learning_rate", learning_rate)
    WHOLE.check("seed", seed)
    refuse_idle(
        reward,
        temperature_limit=temperature_limit != TEMPERATURE_LIMIT,
        margin=margin != _MARGIN,
        penalty=penalty != PENALTY,
    )
    pricing: dict[str, Any] = {"temperature_limit": temperature_limit - margin, "penalty": penalty}
    sites = partial(Simulation, reward=reward, **(pricing if reward == "energy" else {}))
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
        rule: dict[str, Any] = {"results": CONTROLLER_FILES, "recognise": partial(has_settings, settings=settings)}
        with claim(folder, "train_policy", settings, overwrite=overwrite_output_dir, **rule) as claimed:
            claimed.clear([CHECKPOINT_NAME])
            _take_turns(learners, settings, folder, progress)
            if policy._is_saved_in(folder):  # then its files are no leftovers
                claimed.leftovers.clear()
            policy._write(folder)
    return policy


def _take_turns(learners: dict[str, Learner], settings: dict[str, Any], folder: Path | None, progress: bool) -> None:
    size = ROLLOUT_STEPS * settings["num_envs"]
    total, first = math.ceil(settings["steps"] / size), resume(folder, learners, settings) if folder else 0
    style: dict[str, Any] = {"desc": "Training", "unit": " steps", "unit_scale": True, "disable": not progress}
    with tqdm(total=total * size, initial=first * size, **style) as bar:
        for done in range(first, total, _ROLLOUTS_A_TURN):
            rollouts = min(_ROLLOUTS_A_TURN, total - done)
            # A turn depends on nothing but the weights, the moments and its seed, so no other state needs saving.
            seeds = np.random.SeedSequence([settings["seed"], done]).generate_state(len(learners)).tolist()
            for learner, seed in zip(learners.values(), seeds, strict=True):
                learner.take_turn(rollouts, settings["learning_rate"] * (1 - done / total), seed)
            if folder:
                save_checkpoint(folder, learners, settings, done + rollouts)
            bar.set_postfix(reward=f"{learner.seat.mean_reward:.1f}", refresh=False)
            bar.update(rollouts * size)


def _describe(site: Simulation) -> dict[str, Any]:
    recovery = getattr(site.plant, "heat_recovery", None)
    digest = hashlib.sha256(site.workload.loads.tobytes() + site.workload.wet_bulb.tobytes()).hexdigest()
    described = {
        "plant": f"{type(site.plant).__name__}, {site.layout}" + (f", {recovery}" if recovery else ""),
        "workload": f"{len(site.workload)} steps, SHA-256 {digest[:12]}",
    }
    if type(site.plant) is not ReducedOrderPlant:
        described["plant_response"] = f"SHA-256 {_response(site.plant, site.workload)[:12]}"
    return described


def _response(plant: Plant, workload: Workload) -> str:
    """A digest of what the plant does under fixed controls. Its class does not tell one FMU from another."""
    rng, state, cabinets = np.random.default_rng(0), hashlib.sha256(), (1, plant.cabinets)
    plant.reset(1)
    for row in np.linspace(0, len(workload) - 1, _PROBE_STEPS, dtype=int):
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
