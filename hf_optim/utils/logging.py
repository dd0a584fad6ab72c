"""How our log lines and figures are set up."""

import logging
import os
from typing import Any

# Loggers that speak once per run, not once per process.


def get_logger(name: str) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.addFilter(lambda record: os.environ.get("RANK", "0") == "0")
    return logger


# Matplotlib's settings for our figures. Users' names in a title or a legend stay text.

STYLE: dict[Any, Any] = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
