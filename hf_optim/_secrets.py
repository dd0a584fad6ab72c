"""Keeping access tokens out of files."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Self

_TOKEN_KEYS = ("token", "hub_token", "use_auth_token")
# In the `env` mapping of a recipe's config. Elsewhere such a name, like `eos_token`, is no secret.
_SECRET_VARIABLE = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$", re.IGNORECASE)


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
    return _map_entries(value, lambda key, item: Secret(item) if _is_token(key, item) else item)


def redacted(value: Any) -> Any:
    """A copy of nested dicts and lists in which every token is None, and `env` has no secret variables."""
    return _map_entries(value, _without_secrets)


def _is_token(key: object, item: object) -> bool:
    return key in _TOKEN_KEYS and isinstance(item, str)


def _without_secrets(key: object, item: Any) -> Any:
    if key == "env" and isinstance(item, Mapping):  # left out, since None would be set as the text "None"
        return {name: text for name, text in item.items() if not _SECRET_VARIABLE.search(str(name))}
    return None if _is_token(key, item) else item


def _map_entries(value: Any, change: Callable[[object, Any], Any]) -> Any:
    if isinstance(value, list):
        return [_map_entries(item, change) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {key: _map_entries(change(key, item), change) for key, item in value.items()}
