"""What the command leaves and says when a study has ended."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from hf_optim._cli.tune.recipe import TunableRecipe
from hf_optim._files import write_text
from hf_optim._secrets import WITHHELD, is_withheld, plain, recordable
from hf_optim.tuning._space import Params, Space, recordable_params, reportable
from hf_optim.tuning._study import Study

_CONFIG_NAME = "best_config.yaml"
# They only label a run for a tracker, so the file runs without them.
_LABELS = ("run_name", "project", "trackio_")


def conclude(study: Study, recipe: TunableRecipe, space: Space, folder: Path) -> None:
    best, settings = study.best, study.settings
    trials = {seen.trial: seen.error is not None for seen in study.observations}
    failures = f" ({sum(trials.values())} failed)" if any(trials.values()) else ""
    pool = f" from a pool of {len(study.pool)}" if study.pool else ""
    print(f"Stopped, as {study.stop_reason}.")
    print(f"Trials: {len(trials)}{pool}{failures}. Cost in {settings['cost']}: {study.spent:.0f}.")
    if best is None:
        print(f"All trials scored the same {settings['metric']}, so there is no winner.")
        print(f"One trial's model is in {folder / 'tied'}, and the plot in {folder / 'study.png'}.")
        return
    missing = _write_config(recipe, space.params(best.point), folder)
    before = "" if study.baseline is None else f" ({study.baseline:.4g} before training)"
    where = f"after segment {best.segment} of {settings['segments']}" if best.arm is None else f"of the arm {best.arm}"
    print(f"The {study._superlative} {settings['metric']}: {best.value:.4g}{before}, in trial {best.trial} {where}")
    for name, value in recordable_params(best.params).items():
        print(f"  {name}: {value:.4g}" if isinstance(value, float) else f"  {name}: {value}")
    command = f"hf-optim {recipe.name}" if not recipe.name.endswith(".py") else f"python {recipe.name}"
    print(f"The model is in {folder / 'best'}, and the plot in {folder / 'study.png'}.")
    print(f"To train it in full again: {command} --config {folder / _CONFIG_NAME}")
    if missing:
        print(missing)


def _write_config(recipe: TunableRecipe, params: Params, folder: Path) -> str:
    """Returns the sentence that says what the file lacks, if it lacks anything."""
    whole = plain({**recipe.settings_with(params), "output_dir": str(folder / "rerun")})
    safe = recordable(whole, [name.rpartition(".")[2] for name in reportable(params)])
    safe = {key: value for key, value in safe.items() if not (key.startswith(_LABELS) and is_withheld(value))}
    names = ", ".join(dict.fromkeys(_altered(whole, safe)))
    missing = names and f"These may hold secrets, and are not whole in the file. Give them again: {names}"
    text = yaml.safe_dump(_runnable(whole, safe), sort_keys=False, allow_unicode=True)
    write_text(folder / _CONFIG_NAME, (missing and f"# {missing}\n") + text)
    return missing


def _altered(whole: Any, safe: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(whole, dict) and isinstance(safe, dict) and set(safe) <= set(whole):
        for key, value in whole.items():
            yield from _altered(value, safe.get(key), (*path, key))
    elif whole != safe:
        yield ".".join(path)


def _runnable(whole: Any, safe: Any) -> Any:
    """Without the entries of tokens and proxies. A recipe refuses the marks that stay, until a flag replaces them."""
    if isinstance(safe, dict):
        given = whole if isinstance(whole, dict) else {}
        kept = {key: value for key, value in safe.items() if value is not None or given.get(key) is None}
        return {key: _runnable(given.get(key), value) for key, value in kept.items()}
    if isinstance(safe, list):
        return list(map(_runnable, whole if isinstance(whole, list) else safe, safe))
    return WITHHELD if is_withheld(safe) else safe
