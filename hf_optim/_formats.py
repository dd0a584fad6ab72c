"""What every stored format shares: a version, and the errors for a later or a damaged file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hf_optim._files import write_text

VERSION_KEY = "format_version"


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
