"""SADL: data-parallel AdamW over a slow link."""

from hf_optim.optim.sadl.optimizer import SADL, SHARDING_OBSTACLE

__all__ = ["SADL", "SHARDING_OBSTACLE"]
