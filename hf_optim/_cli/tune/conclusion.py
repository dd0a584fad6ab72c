"""What the command leaves and says when a study has ended."""

from pathlib import Path

import yaml

from hf_optim._cli.tune.recipe import TunableRecipe
from hf_optim._files import write_text
from hf_optim._secrets import redacted
from hf_optim.tuning._space import Space
from hf_optim.tuning._study import Study

_CONFIG_NAME = "best_config.yaml"


def conclude(study: Study, recipe: TunableRecipe, space: Space, folder: Path) -> None:
    best, settings = study.best, study.settings
    assert best is not None
    config = {**recipe.settings_with(space.params(best.point)), "output_dir": str(folder / "rerun")}
    command = f"hf-optim {recipe.name}" if not recipe.name.endswith(".py") else f"python {recipe.name}"
    write_text(folder / _CONFIG_NAME, yaml.safe_dump(redacted(config), sort_keys=False, allow_unicode=True))
    trials = {seen.trial: seen.error is not None for seen in study.observations}
    failures = f" ({sum(trials.values())} failed)" if any(trials.values()) else ""
    pool = f" from a pool of {len(study.pool)}" if study.pool else ""
    print(f"Stopped, as {study.stop_reason}.")
    print(f"Trials: {len(trials)}{pool}{failures}. Cost in {settings['cost']}: {study.spent:.0f}.")
    before = "" if study.baseline is None else f" ({study.baseline:.4g} before training)"
    where = f"after segment {best.segment} of {settings['segments']}" if best.arm is None else f"of the arm {best.arm}"
    print(f"The {study._superlative} {settings['metric']}: {best.value:.4g}{before}, in trial {best.trial} {where}")
    for name, value in best.params.items():
        print(f"  {name}: {value:.4g}" if isinstance(value, float) else f"  {name}: {value}")
    print(f"The model is in {folder / 'best'}, and the plot in {folder / 'study.png'}.")
    print(f"To train it in full again: {command} --config {folder / _CONFIG_NAME}")
