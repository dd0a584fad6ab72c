"""The commands' flags and YAML keys: TRL's, and a few more."""

import argparse
import inspect
import os
import sys
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar

import yaml
from transformers import TrainingArguments
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments, TrlParser

from hf_optim.scoring.sources import SourceModel, as_source_model
from hf_optim.scripts.commands import COMMANDS, RECIPES, REFUSED_FLAGS
from hf_optim.utils.files import shipped
from hf_optim.utils.options import option
from hf_optim.utils.secrets import refuse_withheld
from hf_optim.utils.text import read_chunks

_LIBRARIES = ("trl.", "transformers.")
# Of the inherited flags, `--help` explains these.
_COMMON = (
    *("model_name_or_path", "dataset_name", "test_split_size", "output_dir", "learning_rate", "max_length"),
    *("use_peft", "push_to_hub"),
)
_YAML_NOTE = "Each flag is also a key of the YAML file, and overrides it."
# The keys with which users bring their own data and models. A run that has any of them is not the demo.
_DATA = ("dataset_name", "datasets")
_INPUTS = (
    *_DATA,
    *("eval_dataset_name", "unlabeled_dataset_name", "short_dataset_name", "retained_dataset_name", "examples"),
    *("model_name_or_path", "source_models", "short_model_name_or_path"),
)
# Where a key is given, these would silently win over it, or contradict it. A dot reaches into a mapping.
_CONFLICTS = {
    "num_train_epochs": ["max_steps"],
    "save_steps": ["save_strategy"],
    "logging_steps": ["logging_strategy"],
    "learning_rate": ["optimizer_kwargs.lr"],
    "weight_decay": ["optimizer_kwargs.weight_decay"],
    "adam_beta1": ["optimizer_kwargs.betas"],
    "adam_beta2": ["optimizer_kwargs.betas"],
    "adam_epsilon": ["optimizer_kwargs.eps"],
    "dtype": ["model_init_kwargs.dtype"],
    "model_revision": ["model_init_kwargs.revision"],
    "attn_implementation": ["model_init_kwargs.attn_implementation"],
    "trust_remote_code": ["model_init_kwargs.trust_remote_code"],
    "gradient_checkpointing": ["activation_checkpointing"],
    "dataset_streaming": ["streaming"],
    "streaming": ["dataset_streaming"],
    "dataset_name": ["datasets"],
    "test_split_size": ["eval_dataset_name"],
    "eval_dataset_name": ["test_split_size"],
    "template": ["prompt_template", "choices"],
}


@dataclass
class DataArguments(ScriptArguments, DatasetMixtureConfig):
    """The data options of TRL's `ScriptArguments` and `DatasetMixtureConfig`, and those of our file readers."""

    _needs_model: ClassVar[bool] = True  # False if the recipe builds a network when no model is named
    _fits_on_validation: ClassVar[bool] = False  # True if the `validation` split cannot stand in for `test`

    eval_dataset_name: str | None = option(None, "Held-out data, where it is not a split of `dataset_name`.")
    dataset_columns: list[str] | None = field(
        default=None, metadata={"help": "Other column names, as `prompt=question chosen=good`; in YAML, a mapping."}
    )
    dataset_encoding: str | None = option(None, "The encoding of data files that are not UTF-8, such as cp1252.")

    def refuse_streaming(self, reason: str) -> None:
        """Raise a `ValueError` that starts with `reason` if a stream is asked for."""
        if self.dataset_streaming or self.streaming:
            raise ValueError(f"{reason}, so switch `dataset_streaming` off.")


@dataclass
class RecipeArguments(DataArguments):
    """`DataArguments` for a recipe that may train an adapter."""

    merge_adapter: bool = option(False, "Save and push the model with its LoRA adapter merged in.")


@dataclass
class FusionArguments(RecipeArguments):
    """`RecipeArguments` with InfiFPO's source models."""

    source_models: list[str] = field(
        default_factory=list,
        metadata={"help": "Hub ids, folders, or mappings of `SourceModel`'s or `Server`'s arguments (JSON in a flag)."},
    )
    source_bits: int | None = field(
        default=None, metadata={"help": "Load every local source in 4 or 8 bits.", "choices": [4, 8]}
    )
    unlabeled_dataset_name: str | None = option(
        None, "Rows of a `prompt` and its `completions`, with no labels, for the sources to rank."
    )

    def sources(self) -> list[Any]:
        """The `source_models` argument of `InfiFPOTrainer`."""
        if not isinstance(self.source_models, list):
            raise ValueError("`source_models` must be a list, such as `source_models: [org/name]`.")
        if self.source_bits not in (None, 4, 8):
            raise ValueError(f"`source_bits` must be 4 or 8, got {self.source_bits!r}.")
        shared = {f"load_in_{self.source_bits}bit": True} if self.source_bits else {}
        sources = []
        for spec in map(as_source_model, self.source_models):
            sources.append(dict(vars(spec)))
            if isinstance(spec, SourceModel):
                sources[-1]["model_init_kwargs"] = {**shared, **(spec.model_init_kwargs or {})}
        return sources


def parse_recipe(argv: list[str], recipe: str, classes: tuple[type, ...], prog: str | None = None) -> Any:
    """Read the flags, and the YAML file of `--config`, into one instance of each dataclass. Flags override the file.

    An unknown or abbreviated name is refused. A `ModelConfig`'s dtype, revision and attention implementation go into
    the training config's `model_init_kwargs`, as in TRL's scripts.

    A flag also removes any key of the file that would defeat it: `--num_train_epochs` removes `max_steps`,
    `--save_steps` removes `save_strategy`, and `--dtype` the dtype in `model_init_kwargs`. With data but no model, a
    run takes the demo's model and `output_dir`, and nothing else of it. The demos' data are `generated:questions`,
    `:mixed`, `:answers`, `:problems`, `:stories`, `:reviews` and `:tags`.

    Args:
        argv: The command's arguments, without its name.
        recipe: A recipe's name, whose demo runs if no data and no model are given. Any other name has no demo.
        classes: Any number of dataclasses. Each field becomes a flag and a YAML key.
        prog: The command as `--help` names it; by default `hf-optim RECIPE`.
    """
    prog = prog or f"hf-optim {recipe}"
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    named, rest = early.parse_known_args(argv)
    flags = given_flags(classes, rest, prog)
    return parse_settings(overridden(recipe_settings(recipe, classes, named.config, flags), flags), classes, prog)


def given_flags(classes: tuple[type, ...], argv: list[str], prog: str) -> dict[str, Any]:
    """The values of the flags in `argv`, and no defaults."""
    parser = make_parser(classes, prog)
    if {"-h", "--help"} & set(argv):
        parser.parse_args(["--help"])  # while it still has the defaults to show
    for action in parser._actions:
        action.default, action.required = argparse.SUPPRESS, False
    given, unknown = parser.parse_known_args(argv)
    if unknown:
        named = (flag[2:].partition("=")[0].replace("-", "_") for flag in unknown if flag.startswith("--"))
        check_keys(named, keys_of(classes), "The command line")
        raise ValueError(f"`{unknown[0]}` belongs to no flag. Write each setting as `--name value`.")
    return vars(given)


def recipe_settings(recipe: str, classes: tuple[type, ...], config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The checked content of the YAML file `config`, or else of the demo's, if the `given` settings leave it a demo."""
    if config is not None:
        settings = read_yaml(Path(str(config)))
        check_keys(settings, [*keys_of(classes), "env"], str(config))
        return settings
    if recipe not in RECIPES or "dataset_name" not in keys_of(classes):
        return {}
    own = own_inputs(given)
    if not own:
        return read_yaml(announced_demo(recipe))
    if not set(own) & set(_DATA):
        raise ValueError(
            f"`{own[0]}` is set, but the training data is not. Set `dataset_name`, or add "
            f"`--config {_demo_file(recipe)}` to use the demo's data and settings."
        )
    if not any(issubclass(cls, ModelConfig) for cls in classes) or "model_name_or_path" in own:
        return {}
    # The user's data gets the recipe's default model and folder, and nothing else of the demo.
    demo = read_yaml(_demo_file(recipe))
    if "model_name_or_path" not in demo:  # a new network, which the config's rate for fine-tuning would hardly move
        return {"output_dir": demo["output_dir"], "learning_rate": 1e-3}
    print(f"No `model_name_or_path` given: using {demo['model_name_or_path']}.", file=sys.stderr)
    return {key: demo[key] for key in ("model_name_or_path", "output_dir")}


def own_inputs(given: Mapping[str, Any]) -> list[str]:
    """The keys among these settings that name data or a model."""
    return [key for key in _INPUTS if given.get(key)]


def overridden(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` under the `given` ones, without any that would keep a given one from taking effect."""
    kept = dict(settings)
    conflicts = [name for key, value in given.items() if value is not None for name in _CONFLICTS.get(key, ())]
    for conflict in conflicts:
        key, _, entry = conflict.partition(".")
        if not entry:
            kept.pop(key, None)
        elif isinstance(kept.get(key), Mapping):
            kept[key] = {name: value for name, value in kept[key].items() if name != entry}
    if given.get("load_in_8bit"):  # TRL looks at 4 bits first
        kept.pop("load_in_4bit", None)
    if given.get("eval_steps") and "eval_strategy" in kept:  # unlike the other strategies, it is off by default
        kept["eval_strategy"] = "steps"
    return kept | dict(given)


def parse_settings(settings: dict[str, Any], classes: tuple[type, ...], prog: str) -> Any:
    """An instance of each class. The key `env` sets environment variables first."""
    environment = settings.get("env", {})
    if not isinstance(environment, dict):
        raise ValueError("`env` must map the names of environment variables to their values, as in `env: {A: b}`.")
    os.environ.update({name: str(value) for name, value in environment.items()})
    parser = make_parser(classes, prog)
    parser.set_defaults_with_config(**settings)
    parsed = parser.parse_args_into_dataclasses([], look_for_args_file=False)
    refuse_withheld(parsed)
    script_args, training_args, model_args = (
        next((part for part in parsed if isinstance(part, cls)), None)
        for cls in (DataArguments, TrainingArguments, ModelConfig)
    )
    if training_args is None or model_args is None:
        return parsed
    if model_args.model_name_or_path is not None:
        options = {
            "revision": model_args.model_revision,
            "attn_implementation": model_args.attn_implementation,
            "dtype": model_args.dtype,
        }
        training_args.model_init_kwargs = {**options, **(training_args.model_init_kwargs or {})}
    elif script_args is None or script_args._needs_model:
        raise ValueError("No model is named. Set `model_name_or_path`.")
    return parsed


class _RecipeParser(TrlParser):
    """Its `--help` puts our options first, which would otherwise be lost among some 200 inherited ones."""

    def format_help(self) -> str:
        name = self.prog.removeprefix("hf-optim ")
        bases = [base for cls in self.dataclass_types for base in cls.__mro__]
        own = {key for base in bases if not _is_inherited(base) for key in inspect.get_annotations(base)}
        hidden = {"help", *REFUSED_FLAGS.get(name, ())}
        hidden.update(key for cls in self.dataclass_types for key in getattr(cls, "_unsupported", ()))
        flags = [action for action in self._actions if action.dest not in hidden]
        sections = {
            "options": [action for action in flags if action.dest in own],
            "common options of TRL and Transformers": [a for a in flags if a.dest in set(_COMMON) - own],
        }
        formatter = self._get_formatter()
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(f"{COMMANDS[name].sentence} {_YAML_NOTE}" if name in COMMANDS else _YAML_NOTE)
        for title, actions in sections.items():
            formatter.start_section(title)
            formatter.add_arguments(actions)
            formatter.end_section()
        others = sorted({action.dest for action in flags} - own - set(_COMMON))
        if not others:
            return formatter.format_help()
        parents = [next(filter(_is_inherited, cls.__mro__), None) for cls in self.dataclass_types]
        title = f"further options, as documented for {', '.join(parent.__name__ for parent in parents if parent)}"
        listing = textwrap.fill(" ".join(f"--{key}" for key in others), 100, break_on_hyphens=False)
        return f"{formatter.format_help()}\n{title}:\n{textwrap.indent(listing, '  ')}\n"


def _is_inherited(cls: type) -> bool:
    return cls.__module__.startswith(_LIBRARIES)


def make_parser(classes: tuple[type, ...], prog: str) -> _RecipeParser:
    parser = _RecipeParser(classes, prog=prog, usage="%(prog)s [--config FILE.yaml] [--flag ...]", allow_abbrev=False)
    for action in parser._actions:
        if action.dest == "source_models":
            action.nargs = "*"  # so that a bare flag empties the YAML's list
    return parser


def keys_of(classes: tuple[type, ...]) -> list[str]:
    return [entry.name for cls in classes for entry in fields(cls) if entry.init]


def _demo_file(recipe: str) -> Path:
    return shipped("recipes") / "configs" / f"{recipe}_demo.yaml"


def announced_demo(recipe: str) -> Path:
    print(f"No dataset given: running the demo, with the settings in {_demo_file(recipe)}", file=sys.stderr)
    return _demo_file(recipe)


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in keys[:place]:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` stands twice; keep one", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(file: Path) -> dict[str, Any]:
    try:
        settings = yaml.load("".join(read_chunks(file, None, remedy="Save it as UTF-8.")), _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{file} must hold lines of the form `key: value`.")
    return settings


def check_keys(given: Iterable[Any], known: list[str], where: str, lister: str | None = None) -> None:
    """Refuse an unknown key, and suggest the nearest. `lister` is the command whose `--help` lists them."""
    for key in given:
        if key not in known:
            meant = "learning_rate" if key == "lr" else str(key)
            hint = "".join(f" Did you mean `{match}`?" for match in get_close_matches(meant, known, n=1))
            in_help = f"`{lister} --help` lists the keys." if lister else "The recipe's `--help` lists the keys."
            listing = f"The keys are {', '.join(known)}." if len(known) < 25 else in_help
            raise ValueError(f"{where} has the unknown key `{key}`.{hint} {listing}")


# What the commands without a `--config` share: a parser, and the flags that say how to read data.


def command_parser(name: str) -> argparse.ArgumentParser:
    """It takes no abbreviations, which a later flag could make ambiguous."""
    return argparse.ArgumentParser(f"hf-optim {name}", description=COMMANDS[name].sentence, allow_abbrev=False)


def add_data_flags(
    parser: argparse.ArgumentParser, split: str = "`train`", columns: str = "other column names"
) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--dataset_split", help=f"by default {split}, or the only one")
    add("--dataset_config", help="the configuration of a data set on the Hub")
    add("--dataset_columns", nargs="+", metavar="OURS=YOURS", help=columns)
    add("--dataset_encoding", help="of a text file that is not UTF-8, such as cp1252")


def reading_options(options: argparse.Namespace) -> dict[str, Any]:
    """Those flags as `load_feedback`'s arguments."""
    return {
        "split": options.dataset_split,
        "name": options.dataset_config,
        "columns": column_mapping(options.dataset_columns),
        "encoding": options.dataset_encoding,
    }


def column_mapping(columns: list[str] | Mapping[str, str | None] | None) -> dict[str, str | None] | None:
    """`load_feedback`'s `columns`, from a YAML mapping or from flags such as `prompt=question` and `rank=None`."""
    if columns is None or isinstance(columns, Mapping):
        return dict(columns) if columns else None
    if not all("=" in entry for entry in columns):
        raise ValueError(f"`dataset_columns` takes entries of the form `ours=yours`, got {columns}.")
    entries = (entry.split("=", 1) for entry in columns)
    return {ours: None if theirs in ("", "None") else theirs for ours, theirs in entries}
