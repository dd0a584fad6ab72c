"""log p(completion | prompt) from any causal language model."""

from hf_optim.scoring._scorer import Scorer, Scores
from hf_optim.scoring._sources import SourceModel

__all__ = ["Scorer", "Scores", "SourceModel"]
