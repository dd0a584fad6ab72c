"""Numba's compiler, where it can be had."""

from collections.abc import Callable
from typing import Any


def compiled(function: Callable[..., Any], *, parallel: bool = False) -> Any:
    try:
        from numba import njit
    except ImportError:  # on a platform without a wheel, the same code runs, slowly
        return function
    try:
        return njit(parallel=parallel, cache=True)(function)
    except RuntimeError:  # there is no folder to cache it in
        return njit(parallel=parallel)(function)
