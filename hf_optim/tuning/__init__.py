"""Searchers that know what compute costs, and a driver that runs any Trainer for them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hf_optim.utils.imports import require

if TYPE_CHECKING:
    from hf_optim.tuning.arms import Arm
    from hf_optim.tuning.curves import Curves, CurveSampler
    from hf_optim.tuning.estimators import MaxUCBSearchCV
    from hf_optim.tuning.freeze_thaw import FreezeThaw, ScoredSegment
    from hf_optim.tuning.gaussian_process import GaussianProcessSampler
    from hf_optim.tuning.max_ucb import MaxUCB
    from hf_optim.tuning.optuna_sampler import MaxUCBSampler
    from hf_optim.tuning.searches import tune_freeze_thaw, tune_max_ucb
    from hf_optim.tuning.study import Observation, ScoreScale, Study
    from hf_optim.tuning.transformer import TransformerSampler
    from hf_optim.tuning.utility import Choice, Utility, ask_choices, fit_utility, read_choices

__all__ = [
    "Arm",
    "Choice",
    "CurveSampler",
    "Curves",
    "FreezeThaw",
    "GaussianProcessSampler",
    "MaxUCB",
    "MaxUCBSampler",
    "MaxUCBSearchCV",
    "Observation",
    "ScoreScale",
    "ScoredSegment",
    "Study",
    "TransformerSampler",
    "Utility",
    "ask_choices",
    "fit_utility",
    "read_choices",
    "tune_freeze_thaw",
    "tune_max_ucb",
]

# Each name is loaded on first use, so that a searcher needs neither Transformers nor the other searchers' packages.
_NAMES = {
    "arms": ("Arm",),
    "curves": ("CurveSampler", "Curves"),
    "estimators": ("MaxUCBSearchCV",),
    "freeze_thaw": ("FreezeThaw", "ScoredSegment"),
    "gaussian_process": ("GaussianProcessSampler",),
    "max_ucb": ("MaxUCB",),
    "optuna_sampler": ("MaxUCBSampler",),
    "searches": ("tune_freeze_thaw", "tune_max_ucb"),
    "study": ("Observation", "ScoreScale", "Study"),
    "transformer": ("TransformerSampler",),
    "utility": ("Choice", "Utility", "ask_choices", "fit_utility", "read_choices"),
}
_HOME = {name: module for module, names in _NAMES.items() for name in names}
_NEEDS = {
    **dict.fromkeys(("freeze_thaw", "gaussian_process", "transformer"), "scipy"),
    "estimators": "sklearn",
    **dict.fromkeys(("optuna_sampler", "searches"), "optuna"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if package := _NEEDS.get(_HOME[name]):
        require(package, extra="tuning", purpose=f"`{name}`")
    return getattr(import_module(f"{__name__}.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
