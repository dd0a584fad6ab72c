"""Torch optimizers. They need no callback, and import no Hugging Face package."""

from hf_optim.optim._alto import ALTO
from hf_optim.optim._exploration import ExplorationAdaptor
from hf_optim.optim._msam import MSAM
from hf_optim.optim._pazo import PaZO
from hf_optim.optim._sadl import SADL
from hf_optim.optim._sara import SARA

__all__ = ["ALTO", "MSAM", "SADL", "SARA", "ExplorationAdaptor", "PaZO"]
