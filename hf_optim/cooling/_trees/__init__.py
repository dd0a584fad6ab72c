"""Distilling a controller into trees that read as rules."""

from hf_optim.cooling._trees.distilling import distill
from hf_optim.cooling._trees.policy import TreePolicy

__all__ = ["TreePolicy", "distill"]
