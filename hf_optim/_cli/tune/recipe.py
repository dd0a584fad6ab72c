"""A recipe with its fixed settings, as a function from parameters to a trainer."""

import argparse
import copy
import json
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer

from hf_optim._cli.commands import tunable_recipes
from hf_optim._cli.common import arguments
from hf_optim._options import COUNT, DECAY_RATE, NOT_NEGATIVE, POSITIVE
from hf_optim.tuning._space import Params, Space, as_number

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


class TunableRecipe:
    """Settings rank from the recipe's YAML file, through the study's `settings` and the flags, to the parameters."""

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
        arguments.check_keys(settings, self._keys, f"`settings` for {name}")
        own = arguments.overridden(settings, self.flags)
        base = arguments.recipe_settings(name, self._classes, config, {**space, **own})
        for key in ("output_dir", "overwrite_output_dir"):  # they are about the folder of the recipe's own run
            base.pop(key, None)
        self.settings = {key: _as_mapping(key, value) for key, value in arguments.overridden(base, own).items()}
        _refuse_reserved([key for key, value in self.settings.items() if value])

    def __call__(self, params: Params) -> Trainer:
        trainer = self._make_trainer(*self._parsed(params))
        trainer._dataset_name = self.settings_with(params).get("dataset_name")
        return trainer

    def is_like(self, other: "TunableRecipe") -> bool:
        return (self.name, self.settings) == (other.name, other.settings)

    def checked_space(self, entries: Any) -> dict[str, Any]:
        """Refuse a space unless the recipe accepts each choice and each end of a range."""
        Space(entries)
        keys = [name.partition(".")[0] for name in entries]
        arguments.check_keys(keys, self._keys, f"The space for {self.name}")
        _refuse_reserved(keys)
        if clashes := [name for name in entries if name in self.flags]:
            raise ValueError(f"`{clashes[0]}` is both a flag and in the space. Remove one of the two.")
        for under, over in ((self.flags, entries), (entries, self.flags)):
            if rivals := sorted(under.keys() - arguments.overridden(under, over).keys()):
                raise ValueError(f"A flag and the space contradict each other in `{rivals[0]}`. Remove it.")
        if not (self.settings.get("use_peft") or "use_peft" in keys):
            for key in (key for key in keys if key.startswith("lora_") or key in ("use_rslora", "use_dora")):
                raise ValueError(f"`{key}` is in the space, but changes nothing without `use_peft`. Add that.")
        entries = {name: self._typed(name, entry) for name, entry in entries.items()}
        space = Space(entries)
        for name, value in space.extremes():
            try:
                self._check_value(name, value)
                _, args, *_ = self._parsed({**space.params(space.reference()), name: value})
                getattr(args, "_check", lambda: None)()
            except (ValueError, TypeError) as error:
                raise ValueError(f"The space for {self.name} allows `{name}: {value}`, but: {error}") from error
        return entries

    def settings_with(self, params: Params) -> dict[str, Any]:
        """A name such as `optimizer_kwargs.rank` sets one entry of a mapping."""
        whole = {name: value for name, value in params.items() if "." not in name}
        settings = copy.deepcopy(arguments.overridden(self.settings, whole))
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
            raise ValueError(f"it must be a {'whole ' * (kinds is int)}number.")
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
