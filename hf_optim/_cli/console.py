"""What a command's process shows: bars only for slow work, marked warnings, and errors without a traceback."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from tqdm import tqdm

from hf_optim._files import DISK_ERRORS

_BAR_DELAY = 3  # seconds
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


@contextmanager
def plain_errors() -> Iterator[None]:
    """Every command runs in this. It ends on bad input with the message alone; HF_OPTIM_DEBUG=1 keeps the traceback."""
    try:
        with _late_bars(), _marked_warnings():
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


@contextmanager
def _late_bars() -> Iterator[None]:
    """The libraries draw a bar for each file and each `map`, however quick.

    $TQDM_DELAY would hold them back, but tqdm reads it on import, which is over when a recipe starts.
    """
    original, construct = vars(tqdm)["__init__"], tqdm.__init__

    @wraps(construct)
    def late(*args: Any, **options: Any) -> None:
        construct(*args, **{"delay": _BAR_DELAY, **options})

    tqdm.__init__ = original if "TQDM_DELAY" in os.environ else late
    try:
        yield
    finally:
        tqdm.__init__ = original


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # bitsandbytes reports on import that it lacks a CPU kernel, which we never use.
        if not str(record.msg).startswith("Failed to load CPU gemm_4bit_forward"):
            tqdm.write(f"{record.levelname.lower()}: {self.format(record)}", sys.stderr)


@contextmanager
def _marked_warnings() -> Iterator[None]:
    """Python's last resort serves only the loggers that nobody has given a handler."""
    original, logging.lastResort = logging.lastResort, _AboveBars(logging.WARNING)
    try:
        yield
    finally:
        logging.lastResort = original
