"""A study's YAML file, checked and turned into a search."""

from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

from hf_optim import tuning
from hf_optim._cli.commands import tunable_recipes
from hf_optim._cli.common.arguments import announced_demo, check_keys, overridden, own_inputs, read_yaml
from hf_optim._cli.tune.conclusion import conclude
from hf_optim._cli.tune.recipe import TunableRecipe
from hf_optim._files import shipped
from hf_optim._options import one_of
from hf_optim.tuning._metric import metric_settings, unlike_losses
from hf_optim.tuning._preferences import FORM
from hf_optim.tuning._space import Space, as_number, recordable_params
from hf_optim.tuning._study import RESULTS, Study, first_release_defaults, is_new, sole_use_of
from hf_optim.tuning._utility import Utility
from hf_optim.utils.folders import check_inputs

_METRIC = ["metric", "greater_is_better", "bounds", "seed"]
_RECIPE = ["recipe", "config", "settings", "space"]
_FREEZE_THAW = ["budget", "segments", "pool_size", "cost", "max_checkpoints", "overwrite_output_dir"]
_MAX_UCB = ["trials", "alpha", "burn_in", "overwrite_output_dir"]
# What each part of the file may hold.
KEYS = {
    "freeze_thaw": [*_RECIPE, *_METRIC, *_FREEZE_THAW, "utility", "sampler", "past", "arms", "output_dir"],
    "max_ucb": [*_RECIPE, *_METRIC, *_MAX_UCB, "sampler", "arms", "output_dir"],
    "arm": [*_RECIPE, "sampler"],
    "utility": ["penalty", "power", "stairs", "terms", "choices"],
    "fitted_utility": ["choices", "form"],
}
_OWN_KEYS = {*_METRIC, *_FREEZE_THAW, *_MAX_UCB, "utility", "sampler", "past"} - {"seed", "alpha", "greater_is_better"}
# What picks the held-out rows.
_HELD_OUT = ("eval_dataset_name", "dataset_name", "dataset_config", "dataset_test_split", "test_split_size")


def carry_out(
    space_file: Path | None,
    name: str | None,
    config: str | None,
    folder: Path | None,
    flags: list[str],
    overwrite: bool,
) -> None:
    """The recipe's `name`, its `config` and the `folder` override the file's. The `flags` go to the recipe."""
    keys = {flag[2:].partition("=")[0].replace("-", "_") for flag in flags if flag.startswith("--")}
    for key in keys & _OWN_KEYS:
        raise ValueError(f"`{key}` belongs to the study, not the recipe. Write it in the file of `--space`.")
    if space_file is None and (config or own_inputs(dict.fromkeys(keys, True))):
        raise ValueError("The demo's study suits only the demo's data. Say what to tune with `--space FILE.yaml`.")
    file = space_file or announced_demo("tune")
    plan: dict[str, Any] = read_yaml(file) | {
        key: value for key, value in {"recipe": name, "config": config}.items() if value
    }
    folder = folder or Path(plan.get("output_dir", "runs/tune"))
    plan["overwrite_output_dir"] = overwrite or plan.get("overwrite_output_dir", False)
    past = plan.get("past") or []
    check_inputs(folder, map(str, [file, plan.get("config"), *(past if isinstance(past, list) else [past])]), RESULTS)
    with sole_use_of(folder, plan["overwrite_output_dir"]):
        study, recipe, space = (_max_ucb if "arms" in plan else _freeze_thaw)(plan, str(file), flags, folder)
        conclude(study, recipe, Space(space), folder)


def _freeze_thaw(plan: dict[str, Any], file: str, flags: list[str], folder: Path) -> tuple[Study, TunableRecipe, Any]:
    check_keys(plan, KEYS["freeze_thaw"], file)
    _require(plan, ["recipe", "space", "budget"], file)
    recipe, space = _recipe(plan, flags, folder)
    options = _options(plan, _METRIC + _FREEZE_THAW)
    _check_held_out([(recipe, space)], plan, folder)
    sampler, utility = _sampler(plan, space, folder), _utility(_mapping(plan, "utility"), folder)
    return tuning.tune_freeze_thaw(recipe, space, folder, utility=utility, sampler=sampler, **options), recipe, space


def _max_ucb(plan: dict[str, Any], file: str, flags: list[str], folder: Path) -> tuple[Study, TunableRecipe, Any]:
    check_keys(plan, KEYS["max_ucb"], file)
    _require(plan, ["trials"], file)
    arms = {str(name): _arm(plan, name, flags, folder) for name in _mapping(plan, "arms")}
    for (first, one), (second, other) in combinations(arms.items(), 2):
        if one.candidate.is_like(other.candidate) and (one.space, one.sampler) == (other.space, other.sampler):
            raise ValueError(
                f"The arms `{first}` and `{second}` are the same. Give one its own `recipe` or `settings`."
            )
    _check_held_out([(arm.candidate, arm.space) for arm in arms.values()], plan, folder)
    sources = {repr(arm.candidate.settings.get("source_models")) for arm in arms.values()}
    if len(sources) > 1 and "metric" not in plan and is_new(folder, plan["overwrite_output_dir"]):
        raise unlike_losses()
    study = tuning.tune_max_ucb(arms, folder, **_options(plan, _METRIC + _MAX_UCB))
    assert study._leader is not None
    leader = arms[str(study._leader.arm)]
    return study, leader.candidate, leader.space


def _arm(plan: dict[str, Any], name: Any, flags: list[str], folder: Path) -> tuning.Arm:
    """What an arm says of a key, as a setting or in its space, replaces what the file says of it."""
    own = _mapping(plan["arms"], name)
    check_keys(own, KEYS["arm"], f"The arm `{name}`")
    merged = {**plan, **({"recipe": name} if name in tunable_recipes() or "recipe" not in plan else {}), **own}
    taken = {*_mapping(own, "settings"), *_mapping(own, "space")}
    for part in ("settings", "space"):
        shared = {key: value for key, value in _mapping(plan, part).items() if key not in taken}
        merged[part] = (
            overridden(shared, _mapping(own, part)) if part == "settings" else {**shared, **_mapping(own, part)}
        )
    recipe, space = _recipe(merged, flags, folder, str(name))
    if clashes := sorted(taken & set(recipe.flags)):
        raise ValueError(f"The flag `--{clashes[0]}` would override what the arm `{name}` says. Remove one of the two.")
    return tuning.Arm(recipe, space, sampler=merged.get("sampler", "tpe"))


def _recipe(
    plan: dict[str, Any], flags: list[str], folder: Path, arm: str | None = None
) -> tuple[TunableRecipe, dict[str, Any]]:
    if clashes := sorted(set(_mapping(plan, "settings")) & set(_mapping(plan, "space"))):
        raise ValueError(f"`{clashes[0]}` is both in `settings` and in `space`. Remove one of the two.")
    space = _mapping(plan, "space")
    recipe = TunableRecipe(plan["recipe"], plan.get("config"), _mapping(plan, "settings"), space, flags, folder)
    if not is_new(folder, plan["overwrite_output_dir"]):
        recipe.settings = first_release_defaults(folder, arm) | recipe.settings
    return recipe, recipe.checked_space(space)


def _utility(entry: Mapping[str, Any], folder: Path) -> Utility:
    if "choices" not in entry:
        check_keys(entry, KEYS["utility"], "`utility`")
        return Utility(**_options(entry, list(entry)))
    check_keys(entry, KEYS["fitted_utility"], "`utility`")
    FORM.check("form", form := entry.get("form", "linear"))
    source = str(entry["choices"])
    choices = tuning.ask_choices(path=folder / "choices.csv") if source == "ask" else tuning.read_choices(source)
    utility = tuning.fit_utility(choices, form=form)
    print(f"With s the share of the budget spent, your utility is {utility}")
    return utility


def _sampler(plan: Mapping[str, Any], space: Mapping[str, Any], folder: Path) -> Any:
    folders, kind = plan.get("past") or [], plan.get("sampler", "gaussian_process")
    options = _options(plan, _METRIC)
    scale = metric_settings(
        options.get("metric", "eval_loss"), options.get("greater_is_better"), options.get("bounds"), 0
    )
    past = []
    for name in map(str, folders if isinstance(folders, list) else [folders]):
        study = Study.load(name)
        past.append(study.curves)
        if recordable_params(study.settings["space"]) != recordable_params(Space(space).describe()):
            raise ValueError(f"The past study {name} searched another space. Use that space, or leave the study out.")
        for key in (key for key in ("metric", "greater_is_better", "bounds") if study.settings[key] != scale[key]):
            raise ValueError(f"The past study {name} has `{key}: {study.settings[key]}`. Use that, or leave it out.")
    if Path(str(kind)).is_dir():
        if past:
            raise ValueError(f"The sampler in {kind} is trained already, so remove `past`.")
        return tuning.TransformerSampler.from_pretrained(kind)
    one_of("gaussian_process", "transformer").check("sampler", kind)
    return tuning.GaussianProcessSampler(past) if kind == "gaussian_process" else _FittedAtFirstUse(past, folder)


class _FittedAtFirstUse:
    """Fitting takes minutes, so it waits until the recipe and the metric have passed their checks."""

    def __init__(self, past: list[Any], folder: Path) -> None:
        self._past, self._folder = past, folder / "sampler"
        self._sampler: Any = None

    def forecast(self, curves: Any, order: Any) -> Any:
        if self._sampler is None:
            options = {"dimensions": curves.configs.shape[1], "checkpoint_path": self._folder / "_fitting.safetensors"}
            self._sampler = tuning.TransformerSampler.fit(self._past, **options)
            self._sampler.save_pretrained(self._folder)
        return self._sampler.forecast(curves, order)


def _check_held_out(searches: list[tuple[TunableRecipe, Any]], plan: Mapping[str, Any], folder: Path) -> None:
    """Scores on different rows do not compare."""
    found, is_tuned = set(), False
    for recipe, space in searches:
        keys = _HELD_OUT[:1] if recipe.settings.get("eval_dataset_name") else _HELD_OUT
        found.add(repr([recipe.settings.get(key) for key in keys]))
        is_tuned |= any(key in space for key in keys)
    if (is_tuned or len(found) > 1) and is_new(folder, plan["overwrite_output_dir"]):
        raise ValueError("The trials would be scored on different held-out rows. Give them one `eval_dataset_name`.")


def _require(plan: Mapping[str, Any], keys: list[str], file: str) -> None:
    if missing := [key for key in keys if plan.get(key) is None]:
        raise ValueError(f"{file} lacks `{missing[0]}`. {shipped('recipes') / 'configs/tune_*.yaml'} are examples.")


def _mapping(plan: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(entry := plan.get(key) or {}, Mapping):
        raise ValueError(f"`{key}` must hold lines of the form `key: value`, got {entry!r}.")
    return entry


def _options(plan: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
    return {key: as_number(plan[key]) for key in keys if key in plan}
