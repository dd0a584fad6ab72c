"""What a command's process shows: marked warnings, and errors without a traceback."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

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


@contextmanager
def plain_errors() -> Iterator[None]:
    """Every command runs in this. It ends on bad input with the message alone; HF_OPTIM_DEBUG=1 keeps the traceback."""
    try:
        with _marked_warnings():
            yield
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        if os.environ.get("HF_OPTIM_DEBUG"):
            raise
        hints = [hint for argument, hint in _AS_FLAGS.items() if re.search(argument, str(error))]
        hints = list(getattr(error, "__notes__", hints))
        hints += [_UNWRITABLE] * (getattr(error, "errno", None) in DISK_ERRORS)
        sys.exit("\n".join([f"error: {error}", *hints]))
    except RuntimeError as error:
        if os.environ.get("HF_OPTIM_DEBUG") or not _LOST_PEER.search(f"{type(error).__name__}: {error}"):
            raise
        sys.exit(
            f"error: another process has stopped or cannot be reached; see its output. {_RERUN} Cause: {error!s:.200}"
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
