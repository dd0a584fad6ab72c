"""Which parameters SARA projects."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from hf_optim.optim.state import Parameters, Slot, as_list, is_named, usual_groups

# Embeddings and output heads, for parameters known only by name and for heads that the model does not declare.
_UNPROJECTED = re.compile(r"embed|(^|\.)(wte|wpe|shared|lm_head|head|score|classifier|qa_outputs)\.")


def make_groups(params: Parameters, target_modules: Sequence[str] | str | None) -> list[Any]:
    entries = as_list(params)
    if not is_named(entries):
        if target_modules is not None:
            raise ValueError("`target_modules` needs names. Pass the model, or `model.named_parameters()`.")
        return entries
    chosen = _projected_names(entries, params if isinstance(params, nn.Module) else None, target_modules)
    return usual_groups(entries, lambda name, weight: {} if name in chosen else {"rank": None})


def is_projected(slot: Slot) -> bool:
    return slot.group["rank"] is not None and _is_matrix(slot.weight)


def _is_matrix(weight: Tensor) -> bool:
    """Or a stack of them, as experts' weights are."""
    return weight.ndim in (2, 3) and min(weight.shape) > 1


def _projected_names(
    named: list[tuple[str, Tensor]], model: nn.Module | None, target_modules: Sequence[str] | str | None
) -> set[str]:
    matrices = {name: weight for name, weight in named if _is_matrix(weight)}
    if target_modules is not None:
        patterns = [target_modules] if isinstance(target_modules, str) else target_modules
        return {name for pattern in patterns for name in _matches(pattern, matrices)}
    excluded = set() if model is None else _embeddings_and_convolutions(model)
    return {name for name, weight in matrices.items() if id(weight) not in excluded and not _UNPROJECTED.search(name)}


def _matches(pattern: str, matrices: dict[str, Tensor]) -> list[str]:
    names = [name for name, weight in matrices.items() if weight.requires_grad]
    try:
        found = [name for name in matrices if re.search(pattern, name)]
    except (re.error, TypeError) as error:
        raise ValueError(f"{pattern!r} in `target_modules` is not a regular expression: {error}.") from error
    if set(found).isdisjoint(names):
        raise ValueError(
            f"{pattern!r} in `target_modules` matches no matrix that is trained. Use a part of a name such as "
            f"{names[1:4]}."
        )
    return found


def _embeddings_and_convolutions(model: nn.Module) -> set[int]:
    modules = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.Conv1d)]
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return {id(weight) for module in [*modules, head] if module is not None for weight in module.parameters()}
