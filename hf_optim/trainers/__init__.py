"""One config and one thin trainer per method."""

from hf_optim.trainers.constrained import ConstrainedConfig, ConstrainedTrainer
from hf_optim.trainers.dpo import DPOConfig, DPOTrainer
from hf_optim.trainers.exact_head import ExactHeadConfig, ExactHeadTrainer
from hf_optim.trainers.hybrid_cot import HybridCoTConfig, HybridCoTTrainer
from hf_optim.trainers.infifpo.config import InfiFPOConfig
from hf_optim.trainers.infifpo.trainer import InfiFPOTrainer
from hf_optim.trainers.mat_agent.config import MATAgentConfig
from hf_optim.trainers.mat_agent.trainer import MATAgentTrainer
from hf_optim.trainers.pazo.mixin import PaZOConfig, PaZOMixin
from hf_optim.trainers.pazo.trainer import PaZOTrainer
from hf_optim.trainers.pro import PROConfig, PROTrainer
from hf_optim.trainers.sft import PretrainingConfig, PretrainingTrainer, SupervisedConfig, SupervisedTrainer

__all__ = [
    "ConstrainedConfig",
    "ConstrainedTrainer",
    "DPOConfig",
    "DPOTrainer",
    "ExactHeadConfig",
    "ExactHeadTrainer",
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
    "PretrainingConfig",
    "PretrainingTrainer",
    "SupervisedConfig",
    "SupervisedTrainer",
]
