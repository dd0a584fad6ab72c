"""Which of a model's parameters SARA projects."""

import re
from collections.abc import Sequence

from torch import Tensor, nn

# Embeddings and output heads, for parameters known only by name and for heads that the model does not declare.
_UNPROJECTED = re.compile(r"embed|(^|\.)(wte|wpe|shared|lm_head|head|score|classifier|qa_outputs)\.")


def is_matrix(weight: Tensor) -> bool:
    """Or a stack of them, as experts' weights are."""
    return weight.ndim in (2, 3) and min(weight.shape) > 1


def projected_names(
    named: list[tuple[str, Tensor]], model: nn.Module | None, target_modules: Sequence[str] | str | None
) -> set[str]:
    matrices = {name: weight for name, weight in named if is_matrix(weight)}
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
        raise ValueError(f"{pattern!r} in `target_modules` matches no matrix among the trained, such as {names[1:4]}.")
    return found


def _embeddings_and_convolutions(model: nn.Module) -> set[int]:
    modules = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.Conv1d)]
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return {id(weight) for module in [*modules, head] if module is not None for weight in module.parameters()}
