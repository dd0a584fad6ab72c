"""The losses on pairs, on plain floats. An entry in `CASES` gets all of `test_contract.py`."""

from math import exp, log, sqrt
from types import SimpleNamespace
from typing import NamedTuple

SMOOTHING, TAU = 0.1, 0.05


class Case(NamedTuple):
    name: str
    formula: object  # from the chosen and the rejected answer's log-ratios, and beta
    per_token: bool = False


def options(beta):
    divergence = {"f_divergence_type": "reverse_kl", "f_alpha_divergence_coef": 0.5}
    return SimpleNamespace(beta=beta, label_smoothing=SMOOTHING, discopop_tau=TAU, **divergence)


def sigma(x):
    return 1 / (1 + exp(-x)) if x > -700 else 0.0


def softplus(x):
    return log(1 + exp(x))


def smoothed(z):
    return (1 - SMOOTHING) * softplus(-z) + SMOOTHING * softplus(z)


def robust(w, r, beta):
    z = beta * (w - r)
    return ((1 - SMOOTHING) * softplus(-z) - SMOOTHING * softplus(z)) / (1 - 2 * SMOOTHING)


def udpo(w, r, beta):
    z, a = beta * (w - r), SMOOTHING / (1 - SMOOTHING)
    return -(1 + sqrt(a)) / (1 - sqrt(a)) * log((exp(z) + a) / (exp(z) + 1))


def exo_pair(w, r, beta):
    z = beta * (w - r)
    return sigma(z) * log(sigma(z) / (1 - SMOOTHING)) + sigma(-z) * log(sigma(-z) / SMOOTHING)


def discopop(w, r, beta):
    z = beta * (w - r)
    return sigma(-z / TAU) * softplus(-z) + sigma(z / TAU) * exp(-z)


CASES = [
    Case("sigmoid", lambda w, r, beta: softplus(beta * (r - w))),
    Case("sigmoid_norm", lambda w, r, beta: softplus(beta * (r - w)), per_token=True),
    Case("ipo", lambda w, r, beta: (w - r - 0.5 / beta) ** 2, per_token=True),
    Case("hinge", lambda w, r, beta: max(0, 1 - beta * (w - r))),
    Case("robust", robust),
    Case("udpo", udpo),
    Case("exo_pair", exo_pair),
    Case("discopop", discopop),
    Case("nca_pair", lambda w, r, beta: softplus(-beta * w) + (softplus(beta * w) + softplus(beta * r)) / 2),
    Case("bco_pair", lambda w, r, beta: softplus(-beta * w) + softplus(beta * r)),
    Case("sppo_hard", lambda w, r, beta: (w - 0.5 / beta) ** 2 + (r + 0.5 / beta) ** 2),
    Case("apo_zero", lambda w, r, beta: 1 - sigma(beta * w) + sigma(beta * r)),
    Case("apo_down", lambda w, r, beta: sigma(beta * w) + 1 - sigma(beta * (w - r))),
    # On one row there is nothing to sort. `tests/trainers/test_dpo.py` compares whole batches with TRL's.
    Case("aot", lambda w, r, beta: smoothed(beta * (w - r))),
    Case("aot_unpaired", lambda w, r, beta: smoothed(beta * (w - r))),
]
