"""Whether a stored study is the one that is asked for now."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hf_optim import optim
from hf_optim.tuning.space import Space, reportable
from hf_optim.tuning.study import Study
from hf_optim.utils.secrets import changed, recordable

# By arm, or one under None.
Spaces = Mapping[Any, Space]

# Names and digests that a study writes itself, so they hold no secret.
_SAFE_SETTINGS = (
    *("metric", "scoring", "searcher", "cost", "arms", "class"),
    *("train_dataset", "eval_dataset", "data", "cv", "rows", "tokenizer"),
)
# The first release's studies lack these, or lose them in `upgraded`, and still resume.
_ADDED_LATER = ("files", "class", "rows", "tokenizer", "optimizer")
_CHANGED_DEFAULTS = ("max_length", "relative_lr", "fusion", "method")
_CHANGED_IN_PAZO = ("preconditioner", "lr_scheduler_type")
_RENAMED_TRAINERS = {"BaselineDPOTrainer": "DPOTrainer", "RecordedSFTTrainer": "SupervisedTrainer"}


def described(settings: Mapping[str, Any], key: str = "space") -> dict[Any, Any]:
    """The description of each arm's space, or of one under None.

    A study that has widened a range keeps its `first_space`. Its trainer is known by a point of that.
    """
    entry = settings.get(key, settings["space"])
    return entry if "arms" in settings else {None: entry}


def covers(spaces: Spaces, stored: Study) -> bool:
    """Whether the spaces are the study's, perhaps with wider ranges."""
    earlier = described(stored.settings)
    return earlier.keys() == spaces.keys() and all(spaces[arm].covers(earlier[arm]) for arm in spaces)


def untried_ranges(study: Study) -> list[str]:
    """The parameters whose range was widened, but which no trial has taken beyond its first range."""
    first, names = described(study.settings, "first_space"), []
    for arm, space in described(study.settings).items():
        points = [seen.point for seen in study.observations if seen.arm == arm]
        for name, then in first[arm].items():
            is_widened = isinstance(then, Mapping) and then != space[name]
            if is_widened and all(then["low"] <= point[name] <= then["high"] for point in points):
                names.append(name)
    return list(dict.fromkeys(names))


def differences(stored: Study, fresh: Study, may_widen: bool) -> list[str]:
    """What keeps `stored` from going on as `fresh`. `may_widen` says that their spaces need not be compared."""
    ignored = ["first_space", "migrated", *(["space"] if may_widen else [])]
    sides = [recordable_settings(study.settings) for study in (stored, fresh)]
    then, now = ({key: value for key, value in side.items() if key not in ignored} for side in sides)
    found = list(_differences(then, now))
    if not found and not _same_baseline(stored, fresh):
        return [f"how `{fresh.settings['metric']}` is measured ({stored.baseline} before training)"]
    return found


def first_release_defaults(study: Study, arm: str | None) -> dict[str, Any]:
    """What a study of the first release had for the options whose defaults have changed since; else nothing."""
    trainer = _first_release_trainers(upgraded(study)).get(arm, {})
    args = trainer.get("args", {}) | ({"method": "bandit"} if trainer.get("class") == "MATAgentTrainer" else {})
    names = [*_CHANGED_DEFAULTS, *(_CHANGED_IN_PAZO if trainer.get("class") == "PaZOTrainer" else ())]
    return {name: args[name] for name in names if args.get(name) is not None}


def upgraded(study: Study) -> Study:
    """Rename the settings of a study that the first release began."""
    for trainer in _first_release_trainers(study).values():
        args = trainer["args"]
        trainer["class"] = _RENAMED_TRAINERS.get(trainer["class"], trainer["class"])
        if args.get("relative_lr", False) is None and args["learning_rate"] is not None:  # which made it absolute
            args["relative_lr"] = False
        if args.get("optimizer") is not None:  # which, with `optimizer_kwargs`, says all that the user chose
            trainer["optimizer"] = None
        for kind_and_options in filter(None, trainer["optimizer"] or ()):
            kind_and_options[0] = _renamed_optimizer(kind_and_options[0])
    return study


def _renamed_optimizer(text: str) -> str:
    """The `repr` of one of our classes, or of its `factory`, names a module that has moved."""
    if (match := re.search(r"<class 'hf_optim\.optim\._[\w.]+\.(\w+)'>", text)) is None:
        return text
    kind: Any = getattr(optim, match[1], None)
    return text if kind is None else repr(kind.factory if ".factory " in text else kind)


def _first_release_trainers(study: Study) -> dict[str | None, dict[str, Any]]:
    """The identity of each arm's trainer, or one under None. Empty for a later release's study."""
    settings = study.settings
    if settings.get("files") is not None or "trainer" not in settings:
        return {}
    return settings["trainer"] if "arms" in settings else {None: settings["trainer"]}


def recordable_settings(settings: dict[str, Any]) -> dict[str, Any]:
    spaces = described(settings).values()
    safe = [*_SAFE_SETTINGS, *reportable(name for space in spaces for name in space)]
    return recordable(settings | {"files": {}}, safe) | {"files": settings.get("files")}


def _same_baseline(stored: Study, fresh: Study) -> bool:
    """Another baseline means that the metric's code was edited. The tolerance allows for another device."""
    if stored.baseline is None or fresh.baseline is None or fresh.settings["metric"].endswith(("runtime", "second")):
        return True
    return math.isclose(stored.baseline, fresh.baseline, rel_tol=0.02, abs_tol=1e-3)


def _differences(stored: Any, given: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """The dotted names of the settings that differ."""
    if path[-1:] == ("args",) and isinstance(stored, dict) and isinstance(given, dict):
        # Training arguments come and go with the versions of Transformers.
        common = stored.keys() & given.keys()
        names = changed(*({name: side[name] for name in side if name in common} for side in (stored, given)))
        yield from ("`" + ".".join((*path[1:-1], name)) + "`" for name in names)
    elif isinstance(stored, dict) and isinstance(given, dict):
        for key in {**stored, **given}:
            if stored.get(key) is not None or key not in _ADDED_LATER or "space" in path:
                yield from _differences(stored.get(key), given.get(key), (*path, key))
    elif json.dumps(stored) != json.dumps(given) and stored != given:
        yield "`" + ".".join(key for key in path if key != "trainer") + "`"
