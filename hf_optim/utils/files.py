"""Stored files: where they live, how they are written, and their versions."""

import errno
import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# The disk is full, over its quota or read-only.
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)

VERSION_KEY = "format_version"


def shipped(folder: str) -> Path:
    """`recipes` or `model_cards`: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    in_wheel = package / "_shipped" / folder
    return in_wheel if in_wheel.is_dir() else package.parent / folder


@contextmanager
def atomic_path(destination: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a new folder, and rename it to `destination` once it is complete."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    # The underscore keeps a leftover out of Hub uploads.
    scratch = destination.with_name(f"_{uuid.uuid4().hex}-{destination.name}")
    try:
        yield scratch
        scratch.replace(destination)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def write_text(destination: Path, text: str) -> None:
    """Write UTF-8 text so that a reader sees all of it or none."""
    with atomic_path(destination) as scratch:
        scratch.write_text(text, encoding="utf-8")


class LaterFormatError(ValueError):
    """The data may be sound, so it must not be reported as damaged, or overwritten."""


def check_version(found: int, supported: int, what: object) -> None:
    """`what` names the file or the state in the error."""
    if found > supported:
        raise LaterFormatError(
            f"{what} was written by a later version of hf_optim: its format is {found}, and this version reads up to "
            f"{supported}. Upgrade hf_optim."
        )


def write_record(file: Path, version: int, content: Mapping[str, Any], **json_options: Any) -> None:
    """Write a JSON object atomically, with its version first."""
    write_text(file, json.dumps({VERSION_KEY: version, **content}, **{"indent": 2, **json_options}) + "\n")


@contextmanager
def read_record(
    file: Path, supported: int, remedy: str = "Restore it, or delete it to go on without."
) -> Iterator[dict[str, Any]]:
    """Yield what `write_record` stored, less its version. A block that trips over the content reports damage."""
    try:
        content = json.loads(file.read_text(encoding="utf-8"))
        check_version(content.pop(VERSION_KEY), supported, file)
        yield content
    except LaterFormatError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{file} is damaged ({error!r}). {remedy}") from error
