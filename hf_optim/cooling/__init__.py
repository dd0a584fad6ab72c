"""A liquid-cooling control benchmark, after LC-Opt (Naug et al., 2025, arXiv:2511.00116).

Importing it registers the Gymnasium environment `LiquidCooling-v0`.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from hf_optim.utils.imports import require

if TYPE_CHECKING:
    from hf_optim.cooling.distilling import distill
    from hf_optim.cooling.environments import LiquidCoolingEnv, LiquidCoolingParallelEnv
    from hf_optim.cooling.explanations import Explanation, explain
    from hf_optim.cooling.fmu import FMUPlant
    from hf_optim.cooling.layout import Layout
    from hf_optim.cooling.plant import Controls, HeatRecovery, Plant, Readings, ReducedOrderPlant
    from hf_optim.cooling.policy import Policy
    from hf_optim.cooling.ppo import train_policy
    from hf_optim.cooling.rules import FixedSetpoints, Guideline36
    from hf_optim.cooling.simulation import Controller, Day, plot_days, simulate
    from hf_optim.cooling.trees import TreePolicy
    from hf_optim.cooling.workload import Workload, generate_workload
    from hf_optim.cooling.workload_file import read_workload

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
    "distilling": ("distill",),
    "environments": ("LiquidCoolingEnv", "LiquidCoolingParallelEnv"),
    "explanations": ("Explanation", "explain"),
    "fmu": ("FMUPlant",),
    "layout": ("Layout",),
    "plant": ("Controls", "HeatRecovery", "Plant", "Readings", "ReducedOrderPlant"),
    "policy": ("Policy",),
    "ppo": ("train_policy",),
    "rules": ("FixedSetpoints", "Guideline36"),
    "simulation": ("Controller", "Day", "plot_days", "simulate"),
    "trees": ("TreePolicy",),
    "workload": ("Workload", "generate_workload"),
    "workload_file": ("read_workload",),
}
_HOME = {name: module for module, names in _NAMES.items() for name in names}

for _package in ("gymnasium", "pettingzoo", "stable_baselines3", "fmpy", "numba", "sklearn", "matplotlib"):
    if find_spec(_package) is None:
        require(_package, extra="cooling", purpose="The cooling benchmark")
import_module("gymnasium").register(
    "LiquidCooling-v0",
    entry_point=f"{__name__}.environments:LiquidCoolingEnv",
    vector_entry_point=f"{__name__}.environments:LiquidCoolingVectorEnv",
)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
