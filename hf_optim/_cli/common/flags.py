"""What the commands without a `--config` share: a parser, and the flags that say how to read data."""

import argparse
from collections.abc import Mapping
from typing import Any

from hf_optim._cli.commands import COMMANDS


def command_parser(name: str) -> argparse.ArgumentParser:
    """It takes no abbreviations, which a later flag could make ambiguous."""
    return argparse.ArgumentParser(f"hf-optim {name}", description=COMMANDS[name].sentence, allow_abbrev=False)


def add_data_flags(parser: argparse.ArgumentParser, split: str = "train", columns: str = "other column names") -> None:
    add = parser.add_argument_group("data").add_argument
    add("--dataset_split", help=f"by default `{split}`, or the only one")
    add("--dataset_config", help="the configuration of a data set on the Hub")
    add("--dataset_columns", nargs="+", metavar="OURS=YOURS", help=columns)
    add("--dataset_encoding", help="of a text file, where it cannot be detected")


def reading_options(options: argparse.Namespace) -> dict[str, Any]:
    """Those flags as `load_feedback`'s arguments."""
    return {
        "split": options.dataset_split,
        "name": options.dataset_config,
        "columns": column_mapping(options.dataset_columns),
        "encoding": options.dataset_encoding,
    }


def column_mapping(columns: list[str] | Mapping[str, str | None] | None) -> dict[str, str | None] | None:
    """`load_feedback`'s `columns` from YAML, or from flags such as `prompt=question` and `rank=None`."""
    if columns is None or isinstance(columns, Mapping):
        return dict(columns) if columns else None
    if not all("=" in entry for entry in columns):
        raise ValueError(f"`dataset_columns` takes entries of the form `ours=yours`, got {columns}.")
    entries = (entry.split("=", 1) for entry in columns)
    return {ours: None if theirs in ("", "None") else theirs for ours, theirs in entries}
