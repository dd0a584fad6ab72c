"""Where files live, and how they are written."""

import errno
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The disk is full, over its quota or read-only.
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)


def shipped(folder: str) -> Path:
    """`recipes` or `model_cards`: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parent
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
