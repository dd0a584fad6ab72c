"""The recipes' flags and YAML keys: TRL's, and a few more."""

import argparse
import sys
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments, TrlParser

from hf_optim._files import shipped
from hf_optim.scoring._sources import as_source_model


@dataclass
class DataArguments(ScriptArguments, DatasetMixtureConfig):
    eval_dataset_name: str | None = field(
        default=None, metadata={"help": "Held-out data, where it is not a split of `dataset_name`."}
    )
    dataset_columns: list[str] | None = field(
        default=None, metadata={"help": "Other column names, as `prompt=question chosen=good`; in YAML, a mapping."}
    )
    dataset_encoding: str | None = field(
        default=None, metadata={"help": "The encoding of the data files, where it cannot be detected."}
    )


@dataclass
class RecipeArguments(DataArguments):
    merge_adapter: bool = field(
        default=False, metadata={"help": "Save and push the model with its LoRA adapter merged in."}
    )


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


def parse_classes(
    argv: list[str], recipe: str, classes: tuple[type, ...], replace_demo: list[str], prog: str | None = None
) -> Any:
    """An instance of each class. Flags override the YAML file.

    The recipe's demo file stands in for `--config` unless all the flags in `replace_demo` are given.
    """
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("config", *replace_demo):
        early.add_argument(f"--{name}", f"--{name.replace('_', '-')}")
    given, rest = early.parse_known_args(argv)
    named = {name: value for name, value in vars(given).items() if value is not None}
    config = named.pop("config", None)
    if config is None and len(named) < len(replace_demo) and not {"-h", "--help"} & set(rest):
        config = shipped("recipes") / "configs" / f"{recipe}_demo.yaml"
        print(f"Settings that no flag gives come from {config}", file=sys.stderr)
    rest += [f"--{name}={value}" for name, value in named.items()]
    if config is not None:
        _check_keys(Path(config), [f.name for cls in classes for f in fields(cls)])
        rest += ["--config", str(config)]
    parser = TrlParser(classes, prog=prog or f"hf-optim {recipe}", usage="%(prog)s [--config FILE.yaml] [--flag ...]")
    for action in parser._actions:
        if action.dest == "source_models":
            action.nargs = "*"  # so that a bare flag empties the YAML's list
    return parser.parse_args_and_config(rest)


def parse(argv: list[str], recipe: str, recipe_class: type, config_class: type, prog: str | None = None) -> Any:
    """Recipe, training and model arguments, for a recipe that starts from a given model."""
    classes, replace_demo = (recipe_class, config_class, ModelConfig), ["model_name_or_path", "dataset_name"]
    recipe_args, training_args, model_args = parse_classes(argv, recipe, classes, replace_demo, prog)
    if model_args.model_name_or_path is None:
        raise ValueError("No model is named. Set `model_name_or_path`.")
    model_options = {
        "revision": model_args.model_revision,
        "attn_implementation": model_args.attn_implementation,
        "dtype": model_args.dtype,
    }
    training_args.model_init_kwargs = {**model_options, **(training_args.model_init_kwargs or {})}
    return recipe_args, training_args, model_args


def _check_keys(config: Path, known: list[str]) -> None:
    try:
        settings = yaml.safe_load(config.read_text(encoding="utf-8"))
    except (yaml.YAMLError, UnicodeError) as error:
        raise ValueError(f"{config} is not valid YAML in UTF-8: {error}") from error
    for key in settings if isinstance(settings, dict) else ():
        if key not in (*known, "env"):
            hint = "".join(f" Did you mean `{match}`?" for match in get_close_matches(str(key), known, n=1))
            raise ValueError(f"{config} has the unknown key `{key}`.{hint} `--help` lists the keys.")
