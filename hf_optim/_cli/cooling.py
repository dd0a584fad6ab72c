"""`hf-optim cooling`: train a controller, compare it with the rules on a day, and draw that day."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from hf_optim import cooling
from hf_optim._files import atomic_path, write_text
from hf_optim._logging import get_logger
from hf_optim._options import WHOLE
from hf_optim.cooling._physics import STEP_SECONDS

logger = get_logger(__name__)

_FORMAT_VERSION = 1
_KINDS = ("shared", "per_unit", "central")
_FIGURES = ("power", "fan_power", "pump_power", "share_over_limit", "peak_temperature")
# Added to the seed, so that the day differs from those that the policy and the tree learn from.
_UNSEEN_SEED = 100


def main(argv: list[str]) -> None:
    options = _parse(argv)
    folder, limit = options.output_dir, options.temperature_limit
    workload = _workload(options)
    plant = cooling.ReducedOrderPlant(
        workload.cabinets, options.towers, cooling.HeatRecovery() if options.heat_recovery else None
    )
    step = _step_to_explain(options.explain, len(workload))
    controllers: dict[str, Any] = {
        "Guideline 36": cooling.Guideline36(request_above=limit),
        "Proportional valves": cooling.FixedSetpoints(20, 35, 8, "proportional"),
        "Full cooling": cooling.FixedSetpoints(20, 38, 3, "proportional"),
    }
    policies = {name: _saved(name, limit) for name in options.policy}
    for policy in policies.values():
        policy.reset(cooling.Layout(plant.cabinets, plant.towers))
    if options.push_to_hub:  # a missing token should not cost the training
        HfApi().create_repo(options.push_to_hub, exist_ok=True)
    shared = {"plant": plant, "temperature_limit": limit, "seed": options.seed}
    for kind in options.train:
        steps = {} if options.steps is None else {"steps": options.steps}
        policies[f"PPO, {kind}"] = cooling.train_policy(kind, output_dir=folder / kind, **steps, **shared)
    controllers |= policies
    tree = None
    if policies and options.max_depth:
        tree = controllers["Tree"] = cooling.distill(
            next(iter(policies.values())), max_depth=options.max_depth, **shared
        )
        tree.save_pretrained(folder / "tree")
        write_text(folder / "rules.txt", tree.rules() + "\n")
    days = {
        name: cooling.simulate(c, workload, plant=plant, temperature_limit=limit) for name, c in controllers.items()
    }
    _report(days, folder, f"{options.workload or 'A generated day'}, {workload.cabinets} cabinets, limit {limit:g} °C")
    if options.push_to_hub:
        next(iter(policies.values())).push_to_hub(options.push_to_hub)
        print(f"Pushed {next(iter(policies))} to {options.push_to_hub}")
    if step is not None:
        name = list(days)[-1]
        model = {} if options.chat_model is None else {"model": options.chat_model}
        print(f"\n{name}, at hour {options.explain:g}:\n{cooling.explain(days[name], step, tree=tree, **model)}")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("hf-optim cooling", description=__doc__.partition(": ")[2], allow_abbrev=False)
    add = parser.add_argument
    add("--workload", type=Path, metavar="FILE", help="the day to compare on, never trained on; by default generated")
    add(
        "--workload_options", default="{}", metavar="JSON", help="`read_workload`'s columns, units, day_first, encoding"
    )
    add("--cabinets", type=int, help="by default 5, or all in the file")
    add("--towers", type=int, help="by default one for every five cabinets")
    add("--heat_recovery", action="store_true")
    add("--temperature_limit", type=float, default=50.0, help="in °C")
    add("--train", nargs="*", choices=_KINDS, help="the kinds of policy; by default shared, unless --policy is given")
    add("--steps", type=int, help="of training, for each actor")
    add("--policy", nargs="+", default=[], metavar="NAME", help="saved policies to compare: folders or Hub ids")
    add("--max_depth", type=int, default=8, help="of the tree distilled from the first policy; 0 for none")
    add("--explain", type=float, metavar="HOUR", help="explain the last controller's choice at this hour")
    add("--chat_model", metavar="NAME", help="the model that explains")
    add("--push_to_hub", metavar="REPO_ID", help="push the first policy there")
    add("--output_dir", type=Path, default=Path("runs/cooling"))
    add("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    options.train = ["shared"] * (not options.policy) if options.train is None else options.train
    WHOLE.check("max_depth", options.max_depth)
    WHOLE.check("seed", options.seed)
    needs = {
        "steps": (options.steps is not None, options.train, "a policy to train"),
        "push_to_hub": (options.push_to_hub, options.train or options.policy, "a policy"),
        "chat_model": (options.chat_model, options.explain is not None, "`--explain`"),
        "workload_options": (options.workload_options != "{}", options.workload, "`--workload`"),
    }
    for flag, (is_given, is_met, what) in needs.items():
        if is_given and not is_met:
            raise ValueError(f"`--{flag}` needs {what}. Add that, or remove the flag.")
    return options


def _workload(options: argparse.Namespace) -> "cooling.Workload":
    if options.workload is None:
        cabinets = 5 if options.cabinets is None else options.cabinets
        return cooling.generate_workload(cabinets, seed=_UNSEEN_SEED + options.seed)
    known = ("columns", "units", "day_first", "encoding")
    try:
        given = json.loads(options.workload_options)
    except ValueError as error:
        raise ValueError(f"`--workload_options` is not valid JSON: {error}") from None
    if not isinstance(given, dict) or set(given) - set(known):
        raise ValueError(f"`--workload_options` must be a JSON object with some of the keys {known}.")
    try:
        return cooling.read_workload(options.workload, options.cabinets, **given)
    except TypeError as error:
        raise ValueError(f"`--workload_options` does not fit `read_workload`: {error}") from error


def _saved(name: str, limit: float) -> "cooling.Policy":
    policy = cooling.Policy.from_pretrained(name)
    if (trained_for := policy._training.get("temperature_limit", limit)) != limit:
        logger.warning("%s was trained for %g °C, but is judged at %g °C.", name, trained_for, limit)
    return policy


def _step_to_explain(hour: float | None, steps: int) -> int | None:
    if hour is None:
        return None
    if not 0 <= hour < (hours := steps * STEP_SECONDS / 3600):
        raise ValueError(
            f"`--explain` must be an hour from 0 to below {hours:.3g}, the workload's length; got {hour:g}."
        )
    return math.floor(hour * 3600 / STEP_SECONDS)


def _report(days: dict[str, "cooling.Day"], folder: Path, title: str) -> None:
    figures = {name: {figure: getattr(day, figure) for figure in _FIGURES} for name, day in days.items()}
    content = {"format_version": _FORMAT_VERSION, "title": title, "controllers": figures}
    write_text(folder / "comparison.json", json.dumps(content, indent=1) + "\n")
    with atomic_path(folder / "day.png") as scratch:
        cooling.plot_days(days).savefig(scratch, dpi=90)
    width = max(map(len, days))
    print(f"{title}\n{'':{width}}  Total kW   Fans  Pumps  Too hot  Peak °C")
    for name, day in days.items():
        powers = f"{day.power:10.1f}{day.fan_power:7.1f}{day.pump_power:7.1f}"
        print(f"{name:{width}}{powers}{day.share_over_limit:9.2%}{day.peak_temperature:9.1f}")
    print(f"The picture, and any policies, tree and rules, are in {folder}")
