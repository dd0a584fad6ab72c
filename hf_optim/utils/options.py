"""Options: the rules that they follow, and the fields that become flags."""

import math
import sys
from collections.abc import Callable
from dataclasses import field
from numbers import Integral, Real
from typing import Any, NamedTuple


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wording: str

    def check(self, name: str, value: Any) -> None:
        if not self.holds(value):
            message = f"`{name}` must be {self.wording}, got {value!r}."
            if isinstance(value, str) and "e-" in value:  # YAML reads 1e-3 as text
                message += " In YAML, write a number such as 1e-3 as 1.0e-3."
            raise ValueError(message)


def _is_number(value: Any) -> bool:
    # A learning rate may be a tensor. Whoever holds one has imported torch, so this module need not.
    is_tensor = "torch" in sys.modules and sys.modules["torch"].is_tensor(value)
    return (is_tensor or isinstance(value, Real)) and not isinstance(value, bool) and math.isfinite(value)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def one_of(*choices: Any) -> Rule:
    return Rule(lambda value: value in choices, "one of " + ", ".join(map(repr, choices)))


def optional(rule: Rule) -> Rule:
    return Rule(lambda value: value is None or rule.holds(value), f"{rule.wording}, or None")


NUMBER = Rule(_is_number, "a number")
NOT_NEGATIVE = Rule(lambda value: _is_number(value) and value >= 0, "a number of at least 0")
POSITIVE = Rule(lambda value: _is_number(value) and value > 0, "a positive number")
SHARE = Rule(lambda value: _is_number(value) and 0 <= value <= 1, "a number from 0 to 1")
POSITIVE_SHARE = Rule(lambda value: _is_number(value) and 0 < value <= 1, "above 0 and at most 1")
DECAY_RATE = Rule(lambda value: _is_number(value) and 0 <= value < 1, "at least 0 and below 1")
WHOLE = Rule(lambda value: _is_integer(value) and value >= 0, "a whole number of at least 0")
COUNT = Rule(lambda value: _is_integer(value) and value >= 1, "a whole number of at least 1")
SWITCH = Rule(lambda value: isinstance(value, bool), "True or False")
_BETAS = Rule(
    lambda value: isinstance(value, tuple | list) and len(value) == 2 and all(map(DECAY_RATE.holds, value)),
    "two numbers, each at least 0 and below 1",
)
ADAM_RULES = {"lr": NOT_NEGATIVE, "betas": _BETAS, "eps": POSITIVE, "weight_decay": NOT_NEGATIVE, "seed": WHOLE}


def option(default: Any, text: str) -> Any:
    """A dataclass field that becomes a flag, with `text` as its help."""
    return field(default=default, metadata={"help": text})
