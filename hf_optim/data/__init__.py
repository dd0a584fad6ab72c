"""Users' files and column layouts, read into datasets in TRL's shapes."""

from hf_optim.data._load import load_feedback

__all__ = ["load_feedback"]
