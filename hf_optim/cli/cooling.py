"""`hf-optim cooling`: train a controller, compare it with the rules on a day, and draw that day.

The work is that of `hf_optim.cooling`: `train_policy`, `distill`, `simulate`, `plot_days` and `explain`.
"""

import argparse
import hashlib
import json
import math
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from hf_optim import cooling
from hf_optim.cooling.physics import STEP_SECONDS
from hf_optim.cooling.policy import KINDS
from hf_optim.scripts.arguments import command_parser
from hf_optim.utils.files import atomic_path, read_record, write_record, write_text
from hf_optim.utils.folders import OWNER_NAME, Claim, claim, existing, locked, occupied
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT, WHOLE, optional

logger = get_logger(__name__)

_FORMAT_VERSION = 1
_MAX_DEPTH = 8
_RESULTS = ("comparison.json", "day.png", "rules.txt", "tree")  # a policy's folder has an owner of its own
_FIGURES = ("power", "fan_power", "pump_power", "share_over_limit", "peak_temperature")
# Added to the seed, so that the day differs from those that the policy and the tree learn from.
_UNSEEN_SEED = 100


def main(argv: list[str]) -> None:
    options = _parse(argv)
    folder, limit = options.output_dir, options.temperature_limit
    workload = _workload(options)
    recovery = cooling.HeatRecovery() if options.heat_recovery else None
    plant = cooling.ReducedOrderPlant(workload.cabinets, options.towers, heat_recovery=recovery)
    step, rules = _step_to_explain(options.explain, len(workload)), _rules(limit)
    policies = {name: _saved(name, plant, limit) for name in options.policy}
    trees = [policy for policy in policies.values() if isinstance(policy, cooling.TreePolicy)]
    depth = options.max_depth
    if depth is None:
        depth = _MAX_DEPTH if (policies or options.train) and not trees else 0
    title = f"{options.workload or 'A generated day'}, {workload.cabinets} cabinets, limit {limit:g} °C"
    names = [*rules, *policies, *(f"PPO, {kind}" for kind in options.train)]
    if depth:
        names.append("Tree")
    # Neither a wrong name nor a missing token should cost the training.
    chat = {} if step is None else _chat_model(options.chat_model)

    with _own_folder(options, _identity(options, workload, policies, depth), title, names):
        repo_id = _created_repository(options.hub_model_id or folder.absolute().name) if options.push_to_hub else None
        shared = {"plant": plant, "temperature_limit": limit, "seed": options.seed}
        overwrite = {"overwrite_output_dir": options.overwrite_output_dir}
        for kind in options.train:
            steps = {} if options.steps is None else {"steps": options.steps}
            policy = cooling.train_policy(kind, output_dir=folder / kind, **overwrite, **steps, **shared)
            policies[f"PPO, {kind}"] = policy
        if depth:
            tree = policies["Tree"] = cooling.distill(next(iter(policies.values())), max_depth=depth, **shared)
            trees.append(tree)
            _save_tree(tree, folder, options.overwrite_output_dir)
        days = {
            name: cooling.simulate(controller, workload, plant=plant, temperature_limit=limit)
            for name, controller in (rules | policies).items()
        }
        _report(days, folder, title)
    if repo_id is not None:
        _push(*next(iter(policies.items())), repo_id)
    if step is not None:
        name = list(days)[-1]
        explanation = cooling.explain(days[name], step, tree=trees[-1] if trees else None, **chat)
        print(f"\n{name}, at hour {options.explain:g}:\n{explanation}")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = command_parser("cooling")
    add = parser.add_argument
    add("--workload", type=Path, metavar="FILE", help="the day to compare on, never trained on; by default generated")
    add("--workload_kwargs", default="{}", metavar="JSON", help="`read_workload`'s columns, units, day_first, encoding")
    add("--cabinets", type=int, help="by default 5, or all in the file")
    add("--towers", type=int, help="by default one for every five cabinets")
    add("--heat_recovery", action="store_true", help="add an exchanger ahead of the towers")
    add("--temperature_limit", type=float, default=50.0, help="in °C")
    add("--train", nargs="*", choices=KINDS, help="the kinds of policy; by default shared, unless --policy is given")
    add("--steps", type=int, help="of training, for each actor")
    add("--policy", nargs="+", default=[], metavar="NAME", help="saved policies or trees: folders or Hub ids")
    add("--max_depth", type=int, help="of a tree of the first policy; 0 for none; 8 unless --policy names a tree")
    add("--explain", type=float, metavar="HOUR", help="explain the last controller's choice at this hour")
    add("--chat_model", metavar="NAME", help="the model that explains")
    add("--push_to_hub", action="store_true", help="push the first policy")
    add("--hub_model_id", metavar="REPO_ID", help="where to; by default the name of --output_dir")
    add("--output_dir", type=Path, default=Path("runs/cooling"), help="by default runs/cooling")
    add("--overwrite_output_dir", action="store_true", help="replace another run's results there")
    add("--seed", type=int, default=0, help="of the training, the tree and a generated day")
    options = parser.parse_args(argv)
    if options.train is None:
        options.train = [] if options.policy else ["shared"]
    optional(COUNT).check("steps", options.steps)
    optional(WHOLE).check("max_depth", options.max_depth)
    WHOLE.check("seed", options.seed)
    has_policy = options.train or options.policy
    for flag, is_unused, need in (
        ("steps", options.steps and not options.train, "a policy to train"),
        ("push_to_hub", options.push_to_hub and not has_policy, "a policy"),
        ("hub_model_id", options.hub_model_id and not options.push_to_hub, "`--push_to_hub`"),
        ("max_depth", options.max_depth and not has_policy, "a policy"),
        ("chat_model", options.chat_model and options.explain is None, "`--explain`"),
        ("workload_kwargs", options.workload_kwargs != "{}" and not options.workload, "`--workload`"),
    ):
        if is_unused:
            raise ValueError(f"`--{flag}` needs {need}. Add that, or remove the flag.")
    return options


def _workload(options: argparse.Namespace) -> "cooling.Workload":
    if options.workload is None:
        cabinets = 5 if options.cabinets is None else options.cabinets
        return cooling.generate_workload(cabinets, seed=_UNSEEN_SEED + options.seed)
    known = ("columns", "units", "day_first", "encoding")
    try:
        given = json.loads(options.workload_kwargs)
    except ValueError as error:
        raise ValueError(f"`--workload_kwargs` is not valid JSON: {error}") from None
    if not isinstance(given, dict) or set(given) - set(known):
        raise ValueError(f"`--workload_kwargs` must be a JSON object with some of the keys {known}.")
    try:
        return cooling.read_workload(options.workload, cabinets=options.cabinets, **given)
    except TypeError as error:
        raise ValueError(f"`--workload_kwargs` does not fit `read_workload`: {error}") from error
    except ValueError as error:
        error.add_note("`read_workload`'s arguments go into `--workload_kwargs`, as JSON.")
        raise


def _rules(limit: float) -> dict[str, Any]:
    return {
        "Guideline 36": cooling.Guideline36(request_above=limit),
        "Proportional valves": cooling.FixedSetpoints(supply=20, pressure=35, tower_offset=8, valves="proportional"),
        "Full cooling": cooling.FixedSetpoints(supply=20, pressure=38, tower_offset=3, valves="proportional"),
    }


def _saved(name: str, plant: "cooling.Plant", limit: float) -> Any:
    policy: Any
    try:
        policy = cooling.Policy.from_pretrained(name)
        trained_for = policy._training.get("temperature_limit", limit)
    except FileNotFoundError as error:
        try:
            policy = cooling.TreePolicy.from_pretrained(name)
        except FileNotFoundError:
            raise error from None
        trained_for = policy.fidelity.temperature_limit if policy.fidelity else limit
    if trained_for != limit:
        logger.warning("%s was trained for %g °C, but is judged at %g °C.", name, trained_for, limit)
    policy.reset(cooling.Layout(plant.cabinets, plant.towers))  # which refuses a site that it does not fit
    return policy


def _chat_model(name: str | None) -> dict[str, Any]:
    from hf_optim.cooling.chat import Chat
    from hf_optim.cooling.explanations import CHAT_MODEL

    chat = Chat(name or CHAT_MODEL, None)
    return {"model": chat.model, "processing_class": chat.tokenizer}


def _created_repository(name: str) -> str:
    from hf_optim.trainers.pushing import at_hub

    return at_hub(lambda: HfApi().create_repo(name, exist_ok=True), f"create {name}").repo_id


def _push(name: str, policy: Any, repo_id: str) -> None:
    from hf_optim.trainers.pushing import at_hub

    at_hub(lambda: policy.push_to_hub(repo_id), f"update {repo_id}", "The same command tries again without training.")
    print(f"Pushed {name} to {repo_id}")


def _identity(options: argparse.Namespace, workload: Any, policies: dict[str, Any], depth: int) -> dict[str, Any]:
    names = ("towers", "heat_recovery", "temperature_limit", "train", "steps", "seed")
    return {name: getattr(options, name) for name in names} | {
        "workload": hashlib.sha256(workload.loads.tobytes() + workload.wet_bulb.tobytes()).hexdigest(),
        "policy": [policy._files() for policy in policies.values()],
        "max_depth": depth,
    }


def _own_folder(
    options: argparse.Namespace, identity: dict[str, Any], title: str, names: list[str]
) -> AbstractContextManager[Claim | None]:
    folder, overwrite = options.output_dir, options.overwrite_output_dir
    compared = _earlier_comparison(folder)

    def examine() -> None:
        if not overwrite and compared is None and (found := existing(folder, ["comparison.json", "day.png"])):
            raise occupied(folder, "files that are not ours", found)

    # Two kinds of run renew only the comparison, and leave the policies and the tree to guard themselves: one that
    # tries the folder's own policies on another day, and one that repeats the run of a release that noted no owner.
    follows_up = any(Path(name).resolve().parent == folder.resolve() for name in options.policy)
    was_killed = compared is None and "Tree" in names and (folder / "tree").is_dir()
    repeats = not (folder / OWNER_NAME).exists() and (compared == (title, names) or was_killed)
    if follows_up or repeats:
        return locked(folder, examine)
    inputs = [options.workload, *options.policy]
    return claim(folder, "cooling", identity, results=_RESULTS, inputs=inputs, overwrite=overwrite)


def _earlier_comparison(folder: Path) -> tuple[str, list[str]] | None:
    with suppress(OSError, ValueError), read_record(folder / "comparison.json", _FORMAT_VERSION) as stored:
        return stored["title"], list(stored["controllers"])
    return None


def _save_tree(tree: "cooling.TreePolicy", folder: Path, overwrite: bool) -> None:
    file, is_saved = folder / "rules.txt", tree._is_saved_in(folder / "tree")
    if file.exists() and not (is_saved or overwrite):
        raise occupied(folder, "the rules of another tree", [file])
    tree.save_pretrained(folder / "tree", overwrite_output_dir=overwrite)
    if overwrite or not file.exists():
        write_text(file, tree.rules() + "\n")
    (folder / "tree").touch()  # or `claim` would delete an unchanged tree as the earlier run's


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
    write_record(folder / "comparison.json", _FORMAT_VERSION, {"title": title, "controllers": figures})
    with atomic_path(folder / "day.png") as scratch:
        cooling.plot_days(days).savefig(scratch, dpi=90)
    width = max(map(len, days))
    print(f"{title}\n{'':{width}}  Total kW   Fans  Pumps  Too hot  Peak °C")
    for name, day in days.items():
        powers = f"{day.power:10.1f}{day.fan_power:7.1f}{day.pump_power:7.1f}"
        print(f"{name:{width}}{powers}{day.share_over_limit:9.2%}{day.peak_temperature:9.1f}")
    print(f"The picture, and any policies, tree and rules, are in {folder}")
