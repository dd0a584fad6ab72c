"""A liquid-cooling control benchmark, after LC-Opt (Naug et al., 2025, arXiv:2511.00116).

Importing it registers the Gymnasium environment `LiquidCooling-v0`.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from hf_optim._extras import require

if TYPE_CHECKING:
    from hf_optim.cooling._day import Controller, Day, simulate
    from hf_optim.cooling._explaining import Explanation, explain
    from hf_optim.cooling._fmu import FMUPlant
    from hf_optim.cooling._gymnasium import LiquidCoolingEnv
    from hf_optim.cooling._layout import Layout
    from hf_optim.cooling._pettingzoo import LiquidCoolingParallelEnv
    from hf_optim.cooling._plant import Controls, HeatRecovery, Plant, Readings, ReducedOrderPlant
    from hf_optim.cooling._plot import plot_days
    from hf_optim.cooling._ppo.policy import Policy
    from hf_optim.cooling._ppo.training import train_policy
    from hf_optim.cooling._rules import FixedSetpoints, Guideline36
    from hf_optim.cooling._trees import TreePolicy, distill
    from hf_optim.cooling._workload import Workload, generate_workload
    from hf_optim.cooling._workload_file import read_workload

__all__ = [
    "Controller",
    "Controls",
    "Day",
    "Explanation",
    "FMUPlant",
    "FixedSetpoints",
    "Guideline36",
    "HeatRecovery",
    "Layout",
    "LiquidCoolingEnv",
    "LiquidCoolingParallelEnv",
    "Plant",
    "Policy",
    "Readings",
    "ReducedOrderPlant",
    "TreePolicy",
    "Workload",
    "distill",
    "explain",
    "generate_workload",
    "plot_days",
    "read_workload",
    "simulate",
    "train_policy",
]

# Each name is loaded on first use, so that an environment waits for neither PPO nor a language model.
_NAMES = {
    "_day": ("Controller", "Day", "simulate"),
    "_explaining": ("Explanation", "explain"),
    "_fmu": ("FMUPlant",),
    "_gymnasium": ("LiquidCoolingEnv",),
    "_layout": ("Layout",),
    "_pettingzoo": ("LiquidCoolingParallelEnv",),
    "_plant": ("Controls", "HeatRecovery", "Plant", "Readings", "ReducedOrderPlant"),
    "_plot": ("plot_days",),
    "_ppo.policy": ("Policy",),
    "_ppo.training": ("train_policy",),
    "_rules": ("FixedSetpoints", "Guideline36"),
    "_trees": ("TreePolicy", "distill"),
    "_workload": ("Workload", "generate_workload"),
    "_workload_file": ("read_workload",),
}
_HOME = {name: module for module, names in _NAMES.items() for name in names}

for _package in ("gymnasium", "pettingzoo", "stable_baselines3", "fmpy", "numba", "sklearn", "matplotlib"):
    if find_spec(_package) is None:
        require(_package, extra="cooling", purpose="The cooling benchmark")
import_module("gymnasium").register(
    "LiquidCooling-v0",
    entry_point=f"{__name__}._gymnasium:LiquidCoolingEnv",
    vector_entry_point=f"{__name__}._gymnasium:LiquidCoolingVectorEnv",
)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
