"""How a command starts: as `hf-optim COMMAND`, or as a recipe's script."""

import argparse
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module

import psutil

from hf_optim import __version__
from hf_optim.cli.console import plain_errors
from hf_optim.scripts.commands import COMMANDS, RECIPES, TOOLS, Command, recipe_file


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


def launch(command: Callable[[list[str]], None]) -> None:
    """Run a command's `main` on this process's arguments."""
    _use_all_cores()
    with plain_errors():
        command(sys.argv[1:])


def _use_all_cores() -> None:
    """Undo the single thread that `accelerate launch` gives a lone CPU process when nobody asked for it."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or int(os.environ.get("WORLD_SIZE", "1")) > 1:
        return
    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        command = " ".join(launcher.cmdline())
        was_asked = "OMP_NUM_THREADS" in launcher.environ() or "threads" in command
        if "accelerate" in command and "launch" in command and not was_asked:
            import torch

            cores = psutil.cpu_count(logical=False) or 1
            torch.set_num_threads(min(cores, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cores)


def _main_of(name: str) -> Callable[[list[str]], None]:
    if name in RECIPES:
        return runpy.run_path(str(recipe_file(name)))["main"]
    return import_module(f"hf_optim.cli.{name}").main


def _listing(commands: dict[str, Command]) -> str:
    return "\n".join(
        f"  {name:<18}{command.purpose}" + (f" [{command.extra}]" if command.extra else "")
        for name, command in commands.items()
    )
