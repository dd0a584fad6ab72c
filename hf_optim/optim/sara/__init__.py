"""SARA: low-rank Adam in sampled subspaces."""

from hf_optim.optim.sara.optimizer import SARA

__all__ = ["SARA"]
