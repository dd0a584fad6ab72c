"""The losses on pairs. An entry in `CASES` gets all of `test_contract.py`."""

from math import exp, log
from typing import NamedTuple


class Case(NamedTuple):
    name: str
    formula: object  # on plain floats: the chosen and the rejected answer's log-ratios, and beta
    per_token: bool = False


CASES = [
    Case("ipo", lambda w, r, beta: (w - r - 0.5 / beta) ** 2, per_token=True),
    Case("sigmoid", lambda w, r, beta: log(1 + exp(beta * (r - w)))),
    Case("sigmoid_norm", lambda w, r, beta: log(1 + exp(beta * (r - w))), per_token=True),
]
