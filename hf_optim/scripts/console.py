"""How a command starts, and what it shows: marked warnings, and our refusals without a traceback."""

import logging
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from hf_optim.utils.files import DISK_ERRORS

_LIBRARIES = ("hf_optim", "trl", "accelerate", "peft", "bitsandbytes")
# The data layer's errors name `load_feedback`'s arguments. An error's own notes replace these hints.
_AS_FLAGS = {
    r"`columns`|\bcolumns=\{": "As a flag, `columns={'ours': 'yours'}` is `--dataset_columns ours=yours`.",
    "`encoding`": "As a flag, `encoding` is `--dataset_encoding`.",
    "`split`": "As a flag, `split` is `--dataset_split`, or a trainer's `--dataset_train_split` or `_test_split`.",
    "`name` selects": "As a flag, `name` is `--dataset_config`.",
}
_RERUN = "The same command then goes on from what was saved."
_UNWRITABLE = f"Free some space, or choose another `output_dir` or $HF_OPTIM_CACHE. {_RERUN}"
_LOST_PEER = re.compile(
    r"^Dist(Network|Store)Error|gloo.*(by peer|Broken pipe|Timed out)|remote process exited", re.DOTALL
)


def launch(command: Callable[[list[str]], None]) -> None:
    """Call `command` with this process's arguments, as a list of strings.

    Bad input, a missing extra or a full disk ends the process with one message. An error from your own code keeps its
    traceback, as does every error under `HF_OPTIM_DEBUG=1`.
    """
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


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        with _marked_warnings():
            yield
    except Exception as error:
        message = None if os.environ.get("HF_OPTIM_DEBUG") else _plain_message(error)
        if message is None:
            raise
        sys.exit(f"error: {message}")


def _plain_message(error: Exception) -> str | None:
    """None for an error that needs its traceback."""
    if isinstance(error, RuntimeError) and _LOST_PEER.search(f"{type(error).__name__}: {error}"):
        return f"another process has stopped or cannot be reached; see its output. {_RERUN} Cause: {error!s:.200}"
    if getattr(error, "errno", None) in DISK_ERRORS:
        return "\n".join([str(error), *getattr(error, "__notes__", ()), _UNWRITABLE])
    if not isinstance(error, ValueError | OSError | ImportError | FloatingPointError) or _is_from_users_code(error):
        return None
    hints = [hint for argument, hint in _AS_FLAGS.items() if re.search(argument, str(error))]
    return "\n".join([str(error), *getattr(error, "__notes__", hints)])


def _is_from_users_code(error: Exception) -> bool:
    """Whether the user's code, and not ours, raised the error or called the library that did."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] == "hf_optim":
            return False
        file = frame.f_globals.get("__file__")
        if file and not _is_installed(Path(file)):
            return True
    return False


def _is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or file.is_relative_to(
        sysconfig.get_path("stdlib")
    )


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # not before `main` has set its delay

        # bitsandbytes reports on import that it lacks a CPU kernel, which we never use.
        if not str(record.msg).startswith("Failed to load CPU gemm_4bit_forward"):
            tqdm.write(f"{record.levelname.lower()}: {self.format(record)}", sys.stderr)


@contextmanager
def _marked_warnings() -> Iterator[None]:
    """A logger that already has a handler is left alone, or its warnings would be printed twice."""
    handler = _AboveBars(logging.WARNING)
    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LIBRARIES):
            if not logger.hasHandlers():
                logger.addHandler(handler)
                stack.callback(logger.removeHandler, handler)
        yield
