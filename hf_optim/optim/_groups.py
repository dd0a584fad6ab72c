"""From a model, named parameters, parameters or groups to parameter groups."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from hf_optim._shards import reshard

Parameters = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
Group = dict[str, Any]


def as_list(params: Parameters) -> list[Any]:
    if isinstance(params, str):
        raise TypeError(
            f"Expected a model, not its name. Where the trainer loads {params!r}, let it build the optimizer too: "
            "`trainer.optimizer_cls_and_kwargs = SARA.factory, {}`, or the same with another class."
        )
    if isinstance(params, Tensor | set | dict):
        raise TypeError(
            f"Expected a model, or a list of parameters, named parameters or groups, not a {type(params).__name__}."
        )
    if not isinstance(params, nn.Module):
        return list(params)
    reshard(params)
    return list(params.named_parameters())


def is_named(params: list[Any]) -> bool:
    return all(isinstance(entry, tuple) for entry in params)


def usual_groups(
    params: Parameters, options_for: Callable[[str, Tensor], dict[str, Any]] = lambda name, weight: {}
) -> list[Any]:
    """Groups for a model or named parameters, with no weight decay on vectors. Anything else stays as it is.

    Frozen parameters are kept, as they may be unfrozen later; they cost nothing until then.
    """
    entries = as_list(params)
    if not is_named(entries):
        return entries
    groups: dict[Any, Group] = {}
    # Matrices first, since Trainer logs the first group's learning rate.
    for name, weight in sorted(entries, key=lambda entry: entry[1].ndim < 2):
        if weight.is_floating_point() or weight.requires_grad:  # else quantised
            options = options_for(name, weight) | ({"weight_decay": 0.0} if weight.ndim < 2 else {})
            groups.setdefault(tuple(options.items()), {"params": [], **options})["params"].append((name, weight))
    return list(groups.values())
