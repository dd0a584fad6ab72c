"""Where the cache lies."""

import os
from pathlib import Path

from huggingface_hub.constants import HF_HOME


def cache_root(cache_dir: str | os.PathLike[str] | None = None, *, outside: str | None = None) -> Path:
    """`cache_dir` if given, else `$HF_OPTIM_CACHE`, else `hf_optim` in the Hugging Face home."""
    root = Path(cache_dir or os.environ.get("HF_OPTIM_CACHE") or Path(HF_HOME, "hf_optim")).expanduser().resolve()
    if outside is not None and root.is_relative_to(Path(outside).resolve()):
        raise ValueError(f"The cache {root} lies in `output_dir`, all of which a push uploads. Move one of the two.")
    return root
