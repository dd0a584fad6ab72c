"""Keeping access tokens out of files."""

from collections.abc import Mapping
from typing import Any, Self

_TOKEN_KEYS = ("token", "hub_token", "use_auth_token")


class Secret(str):
    """A string that is pickled as None. Trainer pickles its arguments into a file that it uploads."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def guarded(value: Any) -> Any:
    """A copy of nested dicts and lists in which every token is a `Secret`."""
    return _map_tokens(value, Secret)


def redacted(value: Any) -> Any:
    """A copy of nested dicts and lists without their tokens."""
    return _map_tokens(value, lambda token: None)


def _map_tokens(value: Any, replace: Any) -> Any:
    if isinstance(value, list):
        return [_map_tokens(item, replace) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        key: replace(item) if key in _TOKEN_KEYS and isinstance(item, str) else _map_tokens(item, replace)
        for key, item in value.items()
    }
