"""log p(completion | prompt) from any causal language model."""

from hf_optim.scoring.sources import Scorer, Scores, SourceModel

__all__ = ["Scorer", "Scores", "SourceModel"]
