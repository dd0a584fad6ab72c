"""One config and one thin trainer per method."""

from hf_optim.trainers._infifpo import InfiFPOConfig, InfiFPOTrainer
from hf_optim.trainers._pro import PROTrainer
from hf_optim.trainers._pro_config import PROConfig

__all__ = ["InfiFPOConfig", "InfiFPOTrainer", "PROConfig", "PROTrainer"]
