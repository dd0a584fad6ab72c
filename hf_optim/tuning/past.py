"""The curve sampler of a study, from its `sampler` and the `past` studies that it learns from."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hf_optim.tuning.curves import Array, Curves, CurveSampler, Forecast
from hf_optim.tuning.gaussian_process import GaussianProcessSampler
from hf_optim.tuning.space import Space, plain
from hf_optim.tuning.storage import is_in_database
from hf_optim.tuning.study import Study
from hf_optim.tuning.transformer import TransformerSampler
from hf_optim.utils.options import one_of

Name = str | os.PathLike[str]
Past = Name | Study | Iterable[Name | Study] | None


def listed(past: Past) -> list[Name | Study]:
    if past is None:
        return []
    entries: list[Any] = list(past) if isinstance(past, Iterable) and not isinstance(past, str) else [past]
    for entry in entries:
        if not isinstance(entry, str | os.PathLike | Study):
            raise ValueError(
                f"`past` takes the folders of earlier studies, or `Study` objects; got a {type(entry).__name__}. "
                "`Curves` go to the sampler, as in `GaussianProcessSampler(past)`."
            )
    return entries


def past_curves(past: Past, space: Space, settings: Mapping[str, Any], storage: str | None) -> list[Curves]:
    """Their curves in the coordinates of `space`. One that is kept in a database is looked for in `storage`."""
    curves = []
    for number, entry in enumerate(listed(past)):
        if isinstance(entry, Study):
            study, name = entry, f"`past[{number}]`"
        else:
            study, name = Study.load(entry, storage=storage if is_in_database(Path(entry)) else None), str(entry)
        if not study.pool or not study.observations:
            raise ValueError(f"The past study {name} has no learning curves: it is MaxUCB's, or empty. Leave it out.")
        if not space.covers(study.settings["space"]):
            raise ValueError(
                f"The past study {name} searched another space. Use that space or wider ranges, or leave the study out."
            )
        for key in ("metric", "greater_is_better", "bounds"):
            if (value := study.settings[key]) != plain(settings[key]):
                raise ValueError(f"The past study {name} has `{key}: {value}`. Use that, or leave it out.")
        curves.append(study._curves_in(space))
    return curves


def curve_sampler(sampler: CurveSampler | Name | None, past: list[Curves], folder: Path) -> CurveSampler | None:
    """None leaves the choice to `FreezeThaw`."""
    if sampler is None:
        return GaussianProcessSampler(past) if past else None
    if not isinstance(sampler, str | os.PathLike):
        if past:
            raise ValueError("A `sampler` that is built already cannot learn from `past`. Remove one of the two.")
        return sampler
    if Path(sampler).is_dir():
        if past:
            raise ValueError(f"The sampler in {sampler} is trained already, so remove `past`.")
        return TransformerSampler.from_pretrained(sampler)
    one_of("pretrained", "gaussian_process", "transformer").check("sampler", sampler)
    if sampler == "pretrained":
        if past:
            raise ValueError("`sampler: pretrained` cannot learn from `past`. Remove one of the two.")
        return None
    return GaussianProcessSampler(past) if sampler == "gaussian_process" else _FittedAtFirstUse(past, folder)


class _FittedAtFirstUse:
    """Fitting takes minutes, so it waits until the trainer and the metric have passed their checks."""

    def __init__(self, past: list[Curves], folder: Path) -> None:
        self._past, self._folder = past, folder / "sampler"
        self._sampler: TransformerSampler | None = None

    def forecast(self, curves: Curves, order: Array) -> Forecast:
        if self._sampler is None:
            checkpoint = self._folder / "_fitting.safetensors"
            self._sampler = TransformerSampler.fit(
                self._past, dimensions=curves.configs.shape[1], checkpoint_path=checkpoint
            )
            self._sampler.save_pretrained(self._folder)
        return self._sampler.forecast(curves, order)
