"""Models of learning curves for freeze-thaw search."""

from hf_optim.tuning._curves.base import Curves, CurveSampler
from hf_optim.tuning._curves.gaussian_process import GaussianProcessSampler
from hf_optim.tuning._curves.transformer import TransformerSampler

__all__ = ["CurveSampler", "Curves", "GaussianProcessSampler", "TransformerSampler"]
