"""The recipes' flags and YAML keys: TRL's, and a few more."""

import argparse
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments

from hf_optim._cli.commands import RECIPES
from hf_optim._cli.common.help import RecipeParser
from hf_optim._fields import option
from hf_optim._files import shipped
from hf_optim.scoring._sources import as_source_model


@dataclass
class DataArguments(ScriptArguments, DatasetMixtureConfig):
    eval_dataset_name: str | None = option(None, "Held-out data, where it is not a split of `dataset_name`.")
    dataset_columns: list[str] | None = field(
        default=None, metadata={"help": "Other column names, as `prompt=question chosen=good`; in YAML, a mapping."}
    )
    dataset_encoding: str | None = option(None, "The encoding of the data files, where it cannot be detected.")

    def refuse_streaming(self, reason: str) -> None:
        if self.dataset_streaming or self.streaming:
            raise ValueError(f"{reason}, so switch `dataset_streaming` off.")


@dataclass
class RecipeArguments(DataArguments):
    merge_adapter: bool = option(False, "Save and push the model with its LoRA adapter merged in.")


@dataclass
class FusionArguments(RecipeArguments):
    source_models: list[str] = field(
        default_factory=list,
        metadata={"help": "Hub ids or folders; in YAML also mappings of `SourceModel`'s arguments."},
    )
    source_bits: int | None = field(
        default=None, metadata={"help": "Load every source in 4 or 8 bits.", "choices": [4, 8]}
    )

    def sources(self) -> list[Any]:
        if not isinstance(self.source_models, list):
            raise ValueError("`source_models` must be a list, such as `source_models: [org/name]`.")
        if self.source_bits not in (None, 4, 8):
            raise ValueError(f"`source_bits` must be 4 or 8, got {self.source_bits!r}.")
        shared = {f"load_in_{self.source_bits}bit": True} if self.source_bits else {}
        specs = [as_source_model(source) for source in self.source_models]
        return [{**vars(spec), "model_init_kwargs": {**shared, **(spec.model_init_kwargs or {})}} for spec in specs]


def parse_recipe(argv: list[str], recipe: str, classes: tuple[type, ...], prog: str | None = None) -> Any:
    """An instance of each class. Flags override the YAML file."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("config", *_keys_that_replace_demo(classes)):
        early.add_argument(f"--{name}", f"--{name.replace('_', '-')}")
    given, rest = early.parse_known_args(argv)
    named = {name: value for name, value in vars(given).items() if value is not None}
    config = named.pop("config", None)
    settings = {} if {"-h", "--help"} & set(rest) else recipe_settings(recipe, classes, config, named)
    rest += [f"--{name}={value}" for name, value in named.items()]
    return parse_settings(settings, classes, rest, prog or f"hf-optim {recipe}")


def recipe_settings(recipe: str, classes: tuple[type, ...], config: Any, given: Iterable[str]) -> dict[str, Any]:
    """The checked content of the YAML file `config`.

    A shipped recipe's demo file stands in for it, unless the `given` keys name both the data and any model.
    """
    if config is None and recipe in RECIPES and not set(_keys_that_replace_demo(classes)) <= set(given):
        config = demo_file(recipe)
    settings = {} if config is None else read_yaml(Path(str(config)))
    check_keys(settings, [*keys_of(classes), "env"], str(config))
    return settings


def parse_settings(settings: dict[str, Any], classes: tuple[type, ...], flags: list[str], prog: str) -> Any:
    if not isinstance(environment := settings.get("env", {}), dict):
        raise ValueError("`env` must map the names of environment variables to their values.")
    os.environ.update({name: str(value) for name, value in environment.items()})
    parser = make_parser(classes, prog)
    parser.set_defaults_with_config(**settings)
    if unknown := parser.parse_known_args(flags)[1]:
        named = (flag[2:].partition("=")[0].replace("-", "_") for flag in unknown if flag.startswith("--"))
        check_keys(named, keys_of(classes), "The command line")
        raise ValueError(f"`{unknown[0]}` belongs to no flag. Write each setting as `--name value`.")
    parsed = parser.parse_args_into_dataclasses(flags, look_for_args_file=False)
    if isinstance(model := parsed[-1], ModelConfig):  # a recipe with further classes makes its model itself
        if model.model_name_or_path is None:
            raise ValueError("No model is named. Set `model_name_or_path`.")
        options = {
            "revision": model.model_revision,
            "attn_implementation": model.attn_implementation,
            "dtype": model.dtype,
        }
        parsed[1].model_init_kwargs = {**options, **(parsed[1].model_init_kwargs or {})}
    return parsed


def make_parser(classes: tuple[type, ...], prog: str) -> RecipeParser:
    parser = RecipeParser(classes, prog=prog, usage="%(prog)s [--config FILE.yaml] [--flag ...]", allow_abbrev=False)
    for action in parser._actions:
        if action.dest == "source_models":
            action.nargs = "*"  # so that a bare flag empties the YAML's list
    return parser


def keys_of(classes: tuple[type, ...]) -> list[str]:
    return [entry.name for cls in classes for entry in fields(cls) if entry.init]


def _keys_that_replace_demo(classes: tuple[type, ...]) -> list[str]:
    """Empty for a recipe that reads no data set, and so has no demo file."""
    if "dataset_name" not in keys_of(classes):
        return []
    return ["model_name_or_path"] * (ModelConfig in classes) + ["dataset_name"]


def demo_file(recipe: str) -> Path:
    file = shipped("recipes") / "configs" / f"{recipe}_demo.yaml"
    print(f"Settings that no flag gives come from {file}", file=sys.stderr)
    return file


class _Loader(yaml.SafeLoader):
    """YAML's own keeps only the last of two equal keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in keys[:place]:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` stands twice; keep one", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(file: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(file.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML in UTF-8: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{file} must hold lines of the form `key: value`.")
    return settings


def check_keys(given: Iterable[Any], known: list[str], where: str, lister: str | None = None) -> None:
    for key in given:
        if key not in known:
            hint = "".join(f" Did you mean `{match}`?" for match in get_close_matches(str(key), known, n=1))
            in_help = f"`{lister} --help` lists the keys." if lister else "The recipe's `--help` lists the keys."
            listing = f"The keys are {', '.join(known)}." if len(known) < 25 else in_help
            raise ValueError(f"{where} has the unknown key `{key}`.{hint} {listing}")
