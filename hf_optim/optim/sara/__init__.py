"""SARA: full-rank steps from a low-rank state, in sampled subspaces."""

from hf_optim.optim.sara.optimizer import SARA

__all__ = ["SARA"]
