"""The file of `hf-optim tune`: from its keys to a search over recipes, and from the result to a recipe's config."""

import argparse
import copy
import json
import runpy
from collections.abc import Iterator, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

import yaml
from transformers import Trainer

from hf_optim import tuning
from hf_optim.cli.workers import is_worker
from hf_optim.scripts import arguments
from hf_optim.scripts.arguments import announced_demo, check_keys, overridden, own_inputs, read_yaml
from hf_optim.scripts.commands import tunable_recipes
from hf_optim.trainers.base import RunMixin
from hf_optim.tuning.folder import RESULTS, StudyFolder
from hf_optim.tuning.resuming import first_release_defaults
from hf_optim.tuning.space import Params, Space, as_number, recordable_params, reportable
from hf_optim.tuning.storage import JOURNAL_NAME
from hf_optim.tuning.study import Study, unlike_losses
from hf_optim.tuning.utility import FORM, Utility
from hf_optim.utils.files import shipped, write_text
from hf_optim.utils.folders import check_inputs
from hf_optim.utils.options import COUNT, DECAY_RATE, NOT_NEGATIVE, POSITIVE
from hf_optim.utils.secrets import WITHHELD, is_withheld, plain, recordable

_METRIC = ["metric", "greater_is_better", "bounds", "seed"]
_RECIPE = ["recipe", "config", "settings", "space"]
_FREEZE_THAW = ["budget", "segments", "pool_size", "cost", "max_checkpoints", "overwrite_output_dir"]
_MAX_UCB = ["trials", "alpha", "min_trials", "burn_in", "overwrite_output_dir"]
# What each part of the file may hold.
KEYS = {
    "freeze_thaw": [*_RECIPE, *_METRIC, *_FREEZE_THAW, "utility", "sampler", "past", "arms", "output_dir"],
    "max_ucb": [*_RECIPE, *_METRIC, *_MAX_UCB, "sampler", "arms", "output_dir"],
    "arm": [*_RECIPE, "sampler"],
    "utility": ["penalty", "power", "stairs", "terms", "choices"],
    "fitted_utility": ["choices", "form", "encoding"],
}
_STUDY_KEYS = {*_METRIC, *_FREEZE_THAW, *_MAX_UCB, "utility", "sampler", "past"} - {
    "seed",
    "alpha",
    "greater_is_better",
}
# What picks the held-out rows.
_HELD_OUT = ("eval_dataset_name", "dataset_name", "dataset_config", "dataset_test_split", "test_split_size")
_CONFIG_NAME = "best_config.yaml"
# They only label a run for a tracker, so the file runs without them.
_LABELS = ("run_name", "project", "trackio_")
# A trial's folder and checkpoints are the study's business.
_RESERVED = {
    "output_dir": "Give it as the flag `--output_dir`, or at the top of the study's file.",
    "resume_from_checkpoint": "A study resumes by itself, so remove it.",
    **dict.fromkeys(("merge_adapter", "push_to_hub"), "Add it when you run the recipe with `best_config.yaml`."),
}
# Transformers finds fault with these only once it trains.
_RULES = {
    **dict.fromkeys(("learning_rate", "weight_decay", "warmup_steps"), NOT_NEGATIVE),
    **dict.fromkeys(("per_device_train_batch_size", "gradient_accumulation_steps", "lora_r"), COUNT),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "lora_dropout"), DECAY_RATE),
    **dict.fromkeys(("num_train_epochs", "adam_epsilon"), POSITIVE),
}


class _TunableRecipe:
    """A recipe with its fixed settings, as a function from a trial's parameters to a trainer.

    The study's `settings` override the recipe's YAML file, the flags override both, and the parameters all three.
    """

    def __init__(
        self,
        name: Any,
        config: Any,
        settings: Mapping[str, Any],
        space: Mapping[str, Any],
        flags: list[str],
        folder: Path,
    ) -> None:
        recipe = _load(name)
        self.name, self._folder = name, folder
        self._classes, self._make_trainer = recipe["ARGUMENTS"], recipe["make_trainer"]
        self._keys = [*arguments.keys_of(self._classes), "env"]
        self._parser = arguments.make_parser(self._classes, f"hf-optim tune {name}")
        self.flags = arguments.given_flags(self._classes, flags, self._parser.prog)
        check_keys(settings, self._keys, f"`settings` for {name}")
        own = overridden(settings, self.flags)
        base = arguments.recipe_settings(name, self._classes, config, {**space, **own})
        for key in ("output_dir", "overwrite_output_dir"):  # they are about the folder of the recipe's own run
            base.pop(key, None)
        self.settings = {key: _as_mapping(key, value) for key, value in overridden(base, own).items()}
        _refuse_reserved([key for key, value in self.settings.items() if value])

    def __call__(self, params: Params) -> Trainer:
        trainer = self._make_trainer(*self._parsed(params))
        if isinstance(trainer, RunMixin):  # a copy of a recipe may build a stock trainer
            trainer.set_provenance(dataset_name=self.settings_with(params).get("dataset_name"))
        return trainer

    def is_like(self, other: "_TunableRecipe") -> bool:
        return (self.name, self.settings) == (other.name, other.settings)

    def checked_space(self, entries: Any) -> dict[str, Any]:
        """Refuse a space unless the recipe accepts each choice and each end of a range."""
        Space(entries)
        keys = [name.partition(".")[0] for name in entries]
        check_keys(keys, self._keys, f"The space for {self.name}")
        _refuse_reserved(keys)
        if clashes := [name for name in entries if name in self.flags]:
            raise ValueError(f"`{clashes[0]}` is both a flag and in the space. Remove one of the two.")
        for under, over in ((self.flags, entries), (entries, self.flags)):
            if conflicts := sorted(under.keys() - overridden(under, over).keys()):
                raise ValueError(
                    f"A flag and the study's `space` contradict each other in `{conflicts[0]}`. Remove one of the two."
                )
        lora_keys = [key for key in keys if key.startswith("lora_") or key in ("use_rslora", "use_dora")]
        if lora_keys and not (self.settings.get("use_peft") or "use_peft" in keys):
            raise ValueError(f"`{lora_keys[0]}` is in the space, but changes nothing without `use_peft`. Add that.")
        entries = {name: self._typed(name, entry) for name, entry in entries.items()}
        space = Space(entries)
        for name, value in space.extremes():
            try:
                self._check_value(name, value)
                self._parsed({**space.params(space.reference()), name: value})  # our configs check themselves
            except (ValueError, TypeError) as error:
                raise ValueError(f"The space for {self.name} allows `{name}: {value}`, but: {error}") from error
        return entries

    def settings_with(self, params: Params) -> dict[str, Any]:
        """A name such as `optimizer_kwargs.rank` sets one entry of a mapping."""
        whole = {name: value for name, value in params.items() if "." not in name}
        settings = copy.deepcopy(overridden(self.settings, whole))
        for name, value in sorted(copy.deepcopy(params).items()):
            key, _, entry = name.partition(".")
            settings[key] = {**(settings.get(key) or {}), entry: value} if entry else value
        return settings

    def _parsed(self, params: Params) -> Any:
        settings = {**self.settings_with(params), "output_dir": str(self._folder / "trials")}
        return arguments.parse_settings(settings, self._classes, self._parser.prog)

    def _action(self, name: str) -> argparse.Action | None:
        return next((action for action in self._parser._actions if action.dest == name), None)

    def _typed(self, name: str, entry: Any) -> Any:
        """`{low: 0, high: 1}` for an option that takes fractions means all of that range, not just its two ends."""
        if isinstance(entry, Mapping) and _type_name(self._action(name)) == "float":
            return {**entry, "low": float(as_number(entry["low"]))}
        return entry

    def _check_value(self, name: str, value: Any) -> None:
        """The parser checks only what comes as a flag."""
        action = self._action(name)
        if action is None or value is None or action.nargs in ("+", "*"):
            return
        kinds = {"int": int, "float": int | float}.get(_type_name(action))
        if kinds is not None and (isinstance(value, bool) or not isinstance(value, kinds)):
            raise ValueError("it must be a whole number." if kinds is int else "it must be a number.")
        if name in _RULES:
            _RULES[name].check(name, value)
        if action.choices is not None and value not in action.choices:
            raise ValueError(f"it must be one of {list(action.choices)}.")


def _as_mapping(key: str, value: Any) -> Any:
    """A flag gives a mapping as JSON, in which no entry could be tuned."""
    if not (isinstance(value, str) and value.startswith("{") and key.endswith(("_kwargs", "_config", "_args"))):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise ValueError(f"`{key}` is not valid JSON: {error}") from None


def _type_name(action: argparse.Action | None) -> str:
    """The parser wraps the type of an option that may be None, but keeps its name."""
    return getattr(action and action.type, "__name__", "")


def _refuse_reserved(keys: list[str]) -> None:
    for key in keys:
        if key in _RESERVED:
            raise ValueError(f"A trial cannot have `{key}`. {_RESERVED[key]}")


def _load(name: Any) -> dict[str, Any]:
    offered = tunable_recipes()
    if not isinstance(name, str) or not (name in offered or name.endswith(".py")):
        raise ValueError(f"The recipe must be one of {sorted(offered)}, or a .py file like theirs; got {name!r}.")
    recipe = runpy.run_path(str(offered.get(name, name)))
    if not {"ARGUMENTS", "make_trainer"} <= set(recipe):
        raise ValueError(f"{name} must define `ARGUMENTS` and `make_trainer`, as {offered['pro']} does.")
    return recipe


# The end of a study: its summary, and the best settings as a file.


def _print_result(study: Study, recipe: _TunableRecipe, space: Space, folder: Path) -> None:
    best, settings = study.best, study.settings
    trials = {seen.trial: seen.error is not None for seen in study.observations}
    failures = f" ({sum(trials.values())} failed)" if any(trials.values()) else ""
    pool = f" from a pool of {len(study.pool)}" if study.pool else ""
    print(f"Stopped, as {study.stop_reason}.")
    print(f"Trials: {len(trials)}{pool}{failures}. Cost in {settings['cost']}: {study.spent:.0f}.")
    if best is None:
        print(f"All trials scored the same {settings['metric']}, so there is no winner.")
        print(f"One trial's model is in {folder / 'tied'}, and the plot in {folder / 'study.png'}.")
        return
    missing = _write_config(recipe, space.params(best.point), folder)
    before = "" if study.baseline is None else f" ({study.baseline:.4g} before training)"
    where = f"after segment {best.segment} of {settings['segments']}" if best.arm is None else f"of the arm {best.arm}"
    print(f"The {study._superlative} {settings['metric']}: {best.value:.4g}{before}, in trial {best.trial} {where}")
    for name, value in recordable_params(best.params).items():
        print(f"  {name}: {value:.4g}" if isinstance(value, float) else f"  {name}: {value}")
    command = f"hf-optim {recipe.name}" if not recipe.name.endswith(".py") else f"python {recipe.name}"
    print(f"The model is in {folder / 'best'}, and the plot in {folder / 'study.png'}.")
    print(f"To train it in full again: {command} --config {folder / _CONFIG_NAME}")
    if missing:
        print(missing)


def _write_config(recipe: _TunableRecipe, params: Params, folder: Path) -> str:
    """Returns the sentence that says what the file lacks, if it lacks anything."""
    whole = plain({**recipe.settings_with(params), "output_dir": str(folder / "rerun")})
    safe = recordable(whole, [name.rpartition(".")[2] for name in reportable(params)])
    safe = {key: value for key, value in safe.items() if not (key.startswith(_LABELS) and is_withheld(value))}
    names = ", ".join(dict.fromkeys(_altered(whole, safe)))
    missing = f"These may hold secrets, and are not whole in the file. Give them again: {names}" if names else ""
    text = yaml.safe_dump(_runnable(whole, safe), sort_keys=False, allow_unicode=True)
    write_text(folder / _CONFIG_NAME, f"# {missing}\n{text}" if missing else text)
    return missing


def _altered(whole: Any, safe: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """The dotted names of the settings that were redacted."""
    if isinstance(whole, dict) and isinstance(safe, dict) and set(safe) <= set(whole):
        for key, value in whole.items():
            yield from _altered(value, safe.get(key), (*path, key))
    elif whole != safe:
        yield ".".join(path)


def _runnable(whole: Any, safe: Any) -> Any:
    """Without the entries of tokens and proxies. A recipe refuses the marks that stay, until a flag replaces them."""
    if isinstance(safe, dict):
        given = whole if isinstance(whole, dict) else {}
        kept = {key: value for key, value in safe.items() if value is not None or given.get(key) is None}
        return {key: _runnable(given.get(key), value) for key, value in kept.items()}
    if isinstance(safe, list):
        return list(map(_runnable, whole if isinstance(whole, list) else safe, safe))
    return WITHHELD if is_withheld(safe) else safe


# From a study's YAML file to a search.


def run_study(name: str | None, given: argparse.Namespace, flags: list[str]) -> None:
    """The recipe's `name` and the command's own flags, in `given`, override the file. The `flags` go to the recipe."""
    space_file, config = given.space, given.config
    keys = {flag[2:].partition("=")[0].replace("-", "_") for flag in flags if flag.startswith("--")}
    if misplaced := sorted(keys & _STUDY_KEYS):
        raise ValueError(f"`{misplaced[0]}` belongs to the study, not the recipe. Write it in the file of `--space`.")
    if guessed := sorted(keys & {"worker", "num_workers", "n_workers", "n_jobs"}):
        raise ValueError(f"There is no flag `--{guessed[0]}`. Did you mean `--workers`?")
    if space_file is None and (config or own_inputs(dict.fromkeys(keys, True))):
        raise ValueError("The demo's study suits only the demo's data. Say what to tune with `--space FILE.yaml`.")
    file = space_file or announced_demo("tune")
    plan = read_yaml(file)
    if misplaced := sorted({"workers", "storage"} & set(plan)):
        raise ValueError(f"`{misplaced[0]}` is not a key of {file}. Give it as the flag `--{misplaced[0]}`.")
    if name:
        plan["recipe"] = name
    if config:
        plan["config"] = config
    path = given.output_dir or Path(plan.get("output_dir", "runs/tune"))
    plan["overwrite_output_dir"] = given.overwrite_output_dir or plan.get("overwrite_output_dir", False)
    check_inputs(path, map(str, [file, plan.get("config"), *_past_studies(plan)]), RESULTS)
    folder = StudyFolder(path, given.storage, plan["overwrite_output_dir"])  # which refuses another run's
    search = _max_ucb if "arms" in plan else _freeze_thaw
    study, recipe, space = search(plan, str(file), flags, folder)
    _print_result(study, recipe, Space(space), path)
    print(f"To browse the trials: optuna-dashboard {path / JOURNAL_NAME if given.storage is None else 'STORAGE_URL'}")


def _freeze_thaw(
    plan: dict[str, Any], file: str, flags: list[str], folder: StudyFolder
) -> tuple[Study, _TunableRecipe, Any]:
    check_keys(plan, KEYS["freeze_thaw"], file)
    _require(plan, ["recipe", "space", "budget"], file)
    recipe, space = _recipe(plan, flags, folder)
    options: dict[str, Any] = _options(plan, [*_METRIC, *_FREEZE_THAW, "sampler"]) | {
        "past": _past_studies(plan),
        "storage": folder.url,
    }
    _check_held_out([(recipe, space)], folder)
    utility = _utility(_mapping(plan, "utility"), folder.path)
    return tuning.tune_freeze_thaw(recipe, space, folder.path, utility=utility, **options), recipe, space


def _max_ucb(
    plan: dict[str, Any], file: str, flags: list[str], folder: StudyFolder
) -> tuple[Study, _TunableRecipe, Any]:
    check_keys(plan, KEYS["max_ucb"], file)
    _require(plan, ["trials"], file)
    arms = {str(name): _arm(plan, name, flags, folder) for name in _mapping(plan, "arms")}
    for (first, one), (second, other) in combinations(arms.items(), 2):
        if one.candidate.is_like(other.candidate) and (one.space, one.sampler) == (other.space, other.sampler):
            raise ValueError(
                f"The arms `{first}` and `{second}` are the same. Give one its own `recipe` or `settings`."
            )
    _check_held_out([(arm.candidate, arm.space) for arm in arms.values()], folder)
    sources = {repr(arm.candidate.settings.get("source_models")) for arm in arms.values()}
    if len(sources) > 1 and "metric" not in plan and folder.is_new:
        raise unlike_losses()
    study = tuning.tune_max_ucb(arms, folder.path, storage=folder.url, **_options(plan, _METRIC + _MAX_UCB))
    assert study._leader is not None
    leader = arms[str(study._leader.arm)]
    return study, leader.candidate, leader.space


def _arm(plan: dict[str, Any], name: Any, flags: list[str], folder: StudyFolder) -> tuning.Arm:
    """What an arm says of a key, as a setting or in its space, replaces what the file says of it."""
    own = _mapping(plan["arms"], name)
    check_keys(own, KEYS["arm"], f"The arm `{name}`")
    merged = plan | dict(own)
    if "recipe" not in own and (name in tunable_recipes() or "recipe" not in plan):
        merged["recipe"] = name
    taken = {*_mapping(own, "settings"), *_mapping(own, "space")}
    settings = {key: value for key, value in _mapping(plan, "settings").items() if key not in taken}
    shared_space = {key: value for key, value in _mapping(plan, "space").items() if key not in taken}
    merged["settings"] = overridden(settings, _mapping(own, "settings"))
    merged["space"] = {**shared_space, **_mapping(own, "space")}
    recipe, space = _recipe(merged, flags, folder, str(name))
    if clashes := sorted(taken & set(recipe.flags)):
        raise ValueError(f"The flag `--{clashes[0]}` would override what the arm `{name}` says. Remove one of the two.")
    return tuning.Arm(recipe, space, sampler=merged.get("sampler"))


def _recipe(
    plan: dict[str, Any], flags: list[str], folder: StudyFolder, arm: str | None = None
) -> tuple[_TunableRecipe, dict[str, Any]]:
    if clashes := sorted(set(_mapping(plan, "settings")) & set(_mapping(plan, "space"))):
        raise ValueError(f"`{clashes[0]}` is both in `settings` and in `space`. Remove one of the two.")
    space = _mapping(plan, "space")
    recipe = _TunableRecipe(plan["recipe"], plan.get("config"), _mapping(plan, "settings"), space, flags, folder.path)
    if folder.stored is not None and not folder.is_new:
        recipe.settings = first_release_defaults(folder.stored, arm) | recipe.settings
    if is_worker() and (
        "CUDA_VISIBLE_DEVICES" in _mapping(recipe.settings, "env") or "env.CUDA_VISIBLE_DEVICES" in space
    ):
        raise ValueError("`env` would put all workers on the same GPU. Set CUDA_VISIBLE_DEVICES in the shell instead.")
    return recipe, recipe.checked_space(space)


def _utility(entry: Mapping[str, Any], folder: Path) -> Utility:
    if "choices" not in entry:
        check_keys(entry, KEYS["utility"], "`utility`")
        return Utility(**_options(entry, list(entry)))
    check_keys(entry, KEYS["fitted_utility"], "`utility`")
    form, source = entry.get("form", "linear"), str(entry["choices"])
    FORM.check("form", form)  # before any question is asked
    if source == "ask" and is_worker():
        raise ValueError(
            f"Workers cannot ask questions. Answer without `--workers`, then set `choices: {folder}/choices.csv`."
        )
    if source == "ask":
        choices = tuning.ask_choices(path=folder / "choices.csv")
    else:
        try:
            choices = tuning.read_choices(source, encoding=entry.get("encoding"))
        except ValueError as error:
            error.add_note("The study's `utility` names this file, and takes its `encoding`.")
            raise
    utility = tuning.fit_utility(choices, form=form)
    print(f"With s the share of the budget spent, your utility is {utility}")
    return utility


def _past_studies(plan: Mapping[str, Any]) -> list[str]:
    folders = plan.get("past") or []
    return list(map(str, folders)) if isinstance(folders, list) else [str(folders)]


def _check_held_out(searches: list[tuple[_TunableRecipe, Any]], folder: StudyFolder) -> None:
    """Scores on different rows do not compare."""
    found, is_tuned = set(), False
    for recipe, space in searches:
        keys = _HELD_OUT[:1] if recipe.settings.get("eval_dataset_name") else _HELD_OUT
        found.add(repr([recipe.settings.get(key) for key in keys]))
        is_tuned |= any(key in space for key in keys)
    if (is_tuned or len(found) > 1) and folder.is_new:
        raise ValueError("The trials would be scored on different held-out rows. Give them one `eval_dataset_name`.")


def _require(plan: Mapping[str, Any], keys: list[str], file: str) -> None:
    if missing := [key for key in keys if plan.get(key) is None]:
        raise ValueError(f"{file} lacks `{missing[0]}`. {shipped('recipes') / 'configs/tune_*.yaml'} are examples.")


def _mapping(plan: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    entry = plan.get(key) or {}
    if not isinstance(entry, Mapping):
        raise ValueError(f"`{key}` must hold lines of the form `key: value`, got {entry!r}.")
    return entry


def _options(plan: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
    return {key: as_number(plan[key]) for key in keys if key in plan}
