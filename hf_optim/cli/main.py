"""`hf-optim COMMAND`: finds the command, and runs it."""

import argparse
import os
import runpy
import sys
from collections.abc import Callable
from difflib import get_close_matches
from importlib import import_module

from hf_optim import __version__
from hf_optim.scripts.commands import COMMANDS, RECIPES, TOOLS, Command, recipe_file
from hf_optim.scripts.console import launch


def main() -> None:
    # The libraries draw a bar for each file and each `map`, however quick. tqdm reads this as it is imported.
    if "tqdm" not in sys.modules:
        os.environ.setdefault("TQDM_DELAY", "3")
    parser = argparse.ArgumentParser(
        prog="hf-optim",
        usage="%(prog)s COMMAND [--help] [--flag ...]",
        description=f"recipes, which run a small demo if given no data and no model:\n{_listing(RECIPES)}\n\n"
        f'tools:\n{_listing(TOOLS)}\n\n[name] means `pip install ".[name]"`.',
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    name = sys.argv[1] if sys.argv[1:] else "--help"
    if name not in (*COMMANDS, "-h", "--help", "--version"):
        hint = "".join(f" Did you mean `{match}`?" for match in get_close_matches(name.lower(), COMMANDS, n=1))
        parser.error(f"there is no command `{name}`.{hint} `hf-optim --help` lists them.")
    parser.parse_args([name])
    sys.argv[:2] = [f"hf-optim {name}"]
    launch(lambda argv: _main_of(name)(argv))  # a missing extra may fail the import


def _main_of(name: str) -> Callable[[list[str]], None]:
    if name in RECIPES:
        return runpy.run_path(str(recipe_file(name)))["main"]
    return import_module(f"hf_optim.cli.{name}").main


def _listing(commands: dict[str, Command]) -> str:
    return "\n".join(
        f"  {name:<18}{command.purpose}" + (f" [{command.extra}]" if command.extra else "")
        for name, command in commands.items()
    )
