"""One config and one thin trainer per method."""

from hf_optim.trainers._constrained.config import ConstrainedConfig
from hf_optim.trainers._constrained.trainer import ConstrainedTrainer
from hf_optim.trainers._dpo import DPOConfig, DPOTrainer
from hf_optim.trainers._hybrid_cot import HybridCoTConfig, HybridCoTTrainer
from hf_optim.trainers._infifpo.config import InfiFPOConfig
from hf_optim.trainers._infifpo.trainer import InfiFPOTrainer
from hf_optim.trainers._mat_agent.config import MATAgentConfig
from hf_optim.trainers._mat_agent.trainer import MATAgentTrainer
from hf_optim.trainers._pazo.config import PaZOConfig
from hf_optim.trainers._pazo.mixin import PaZOMixin
from hf_optim.trainers._pazo.trainer import PaZOTrainer
from hf_optim.trainers._pro.config import PROConfig
from hf_optim.trainers._pro.trainer import PROTrainer

__all__ = [
    "ConstrainedConfig",
    "ConstrainedTrainer",
    "DPOConfig",
    "DPOTrainer",
    "HybridCoTConfig",
    "HybridCoTTrainer",
    "InfiFPOConfig",
    "InfiFPOTrainer",
    "MATAgentConfig",
    "MATAgentTrainer",
    "PROConfig",
    "PROTrainer",
    "PaZOConfig",
    "PaZOMixin",
    "PaZOTrainer",
]
