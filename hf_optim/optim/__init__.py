"""Torch optimizers. They need no callback, and import no Hugging Face package."""

from hf_optim.optim.alto import ALTO, ExplorationAdaptor
from hf_optim.optim.msam import MSAM
from hf_optim.optim.pazo.optimizer import PaZO
from hf_optim.optim.sadl import SADL
from hf_optim.optim.sara.optimizer import SARA

__all__ = ["ALTO", "MSAM", "SADL", "SARA", "ExplorationAdaptor", "PaZO"]
