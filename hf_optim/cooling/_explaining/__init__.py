"""Explanations of a step in plain language, whose numbers are all computed."""

from hf_optim.cooling._explaining.agents import Explanation, explain

__all__ = ["Explanation", "explain"]
