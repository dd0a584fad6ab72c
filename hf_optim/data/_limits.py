"""Bounds on one row of a file. They are far above real data, and stop a damaged file from filling the memory."""

from hf_optim.data._errors import RowError

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 32

ROW_TOO_LONG = (
    f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Look for a quote that is never closed, "
    "or shorten the row."
)
ROW_TOO_DEEP = f"lists and objects are nested deeper than the limit of {MAX_NESTING} levels. Flatten the row."


def check_nesting(value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for item in level
            if isinstance(item, dict | list)
            for child in (item.values() if isinstance(item, dict) else item)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise RowError(ROW_TOO_DEEP)
