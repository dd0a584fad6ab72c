"""How our log lines and figures are set up."""

import logging
import os
from typing import Any

# Matplotlib's settings for our figures. Users' names in a title or a legend stay text.
STYLE: dict[Any, Any] = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


def get_logger(name: str) -> logging.Logger:
    """A logger that is silent on all ranks but the first."""
    logger = logging.getLogger(name)
    logger.addFilter(lambda record: os.environ.get("RANK", "0") == "0")
    return logger
