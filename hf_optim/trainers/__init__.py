"""One config and one thin trainer per method."""

from hf_optim.trainers._infifpo import InfiFPOConfig, InfiFPOTrainer

__all__ = ["InfiFPOConfig", "InfiFPOTrainer"]
