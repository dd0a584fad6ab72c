"""Searchers that know what compute costs, and a driver that runs any Trainer for them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hf_optim._extras import require

if TYPE_CHECKING:
    from hf_optim.tuning._arms import Arm
    from hf_optim.tuning._choices import Choice, ask_choices, read_choices
    from hf_optim.tuning._curves import Curves, CurveSampler, GaussianProcessSampler, TransformerSampler
    from hf_optim.tuning._estimators import MaxUCBSearchCV
    from hf_optim.tuning._freeze_thaw import FreezeThaw, ScoredSegment
    from hf_optim.tuning._max_ucb import MaxUCB
    from hf_optim.tuning._preferences import fit_utility
    from hf_optim.tuning._scores import ScoreScale
    from hf_optim.tuning._study import Observation, Study
    from hf_optim.tuning._tune_freeze_thaw import tune_freeze_thaw
    from hf_optim.tuning._tune_max_ucb import tune_max_ucb
    from hf_optim.tuning._utility import Utility

__all__ = [
    "Arm",
    "Choice",
    "CurveSampler",
    "Curves",
    "FreezeThaw",
    "GaussianProcessSampler",
    "MaxUCB",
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
_HOME = {
    **dict.fromkeys(("CurveSampler", "Curves", "GaussianProcessSampler", "TransformerSampler"), "_curves"),
    **dict.fromkeys(("Choice", "ask_choices", "read_choices"), "_choices"),
    **dict.fromkeys(("FreezeThaw", "ScoredSegment"), "_freeze_thaw"),
    **dict.fromkeys(("Observation", "Study"), "_study"),
    "Arm": "_arms",
    "MaxUCB": "_max_ucb",
    "MaxUCBSearchCV": "_estimators",
    "ScoreScale": "_scores",
    "Utility": "_utility",
    "fit_utility": "_preferences",
    "tune_freeze_thaw": "_tune_freeze_thaw",
    "tune_max_ucb": "_tune_max_ucb",
}
_NEEDS = {
    **dict.fromkeys(("_curves", "_freeze_thaw", "_tune_freeze_thaw"), "scipy"),
    "_estimators": "sklearn",
    "_tune_max_ucb": "optuna",
}


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if package := _NEEDS.get(_HOME[name]):
        require(package, extra="tuning", purpose=f"`{name}`")
    return getattr(import_module(f"{__name__}.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
