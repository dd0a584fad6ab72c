"""Choosing a table's columns by patterns."""

from fnmatch import fnmatchcase


def matching(patterns: list[str], columns: list[str], flag: str) -> list[str]:
    """The columns that the patterns name, such as `Class*`."""
    found: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns):
        named = [pattern] if pattern in columns else [name for name in columns if fnmatchcase(name, pattern)]
        if not named:
            raise ValueError(f"`{flag}` has {pattern!r}, but the columns are {columns!r:.500}. Name some of those.")
        found += named
    return list(dict.fromkeys(found))
