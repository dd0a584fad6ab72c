"""Fine-tuning under a limit on what the model may forget."""

from hf_optim.trainers.constrained.config import ConstrainedConfig
from hf_optim.trainers.constrained.trainer import ConstrainedTrainer

__all__ = ["ConstrainedConfig", "ConstrainedTrainer"]
