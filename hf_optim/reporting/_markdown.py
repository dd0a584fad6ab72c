"""Users' names in a card: as text, and without their local paths."""

import re
from pathlib import Path
from typing import Any

from hf_optim._secrets import HUB_ID, shareable, shareable_name


class Markdown(str):
    """Text that may be inserted as it is."""


def escaped(value: Any) -> str:
    """Whatever a user named a thing, it shows as text."""
    if isinstance(value, Markdown):
        return value
    text = f"{value:.4g}" if isinstance(value, float) else " ".join(shareable(str(value)).split())
    # An underscore inside a word is no emphasis, and escaping it would make names hard to search for.
    return re.sub(r"[\\`*\[\]<>|#&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", text)


def hub_id(name: str | None) -> str | None:
    return name if name and HUB_ID.fullmatch(name) and not Path(name).exists() else None


def label(name: str | None) -> str:
    return hub_id(name) or Path(shareable_name(name or "")).name or "unnamed"


def link(name: str | None, kind: str = "") -> Markdown:
    text = escaped(label(name))
    return Markdown(f"[{text}](https://huggingface.co/{kind}{name})" if hub_id(name) else text)


def table(rows: list[list[str]]) -> str:
    header, *body = ("| " + " | ".join(map(escaped, row)) + " |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])
