"""Loggers that speak once per run, not once per process."""

import logging
import os


def get_logger(name: str) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.addFilter(lambda record: os.environ.get("RANK", "0") == "0")
    return logger
