"""PaZO: preconditioned steps from forward passes alone."""

from hf_optim.optim.pazo.optimizer import PaZO

__all__ = ["PaZO"]
