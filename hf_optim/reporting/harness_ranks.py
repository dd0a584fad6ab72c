"""`lm-eval` on several ranks: the first runs the task, and all of them answer its requests.

With `lm-eval`'s own split, the few-shot examples depend on the number of ranks, a task with fewer rows than ranks
fails, and only the first rank gets a result.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hf_optim.scoring._ranks import gather_over_ranks, rank_and_world_size

_REQUEST_TYPES = ("loglikelihood", "loglikelihood_rolling", "generate_until")
_SEED = 1234  # lm-eval's, which it gives to the first rank


def run_on_all_ranks(model: Any, run: Callable[[Any], str]) -> str:
    """What `run` returns on the first rank, given a copy of the `lm-eval` model that spreads its requests.

    Every rank must call this, and gets the result.
    """
    rank, world_size = rank_and_world_size()
    if world_size == 1:
        return run(model)
    if rank == 0:
        spreading = copy.copy(model)
        for kind in _REQUEST_TYPES:
            setattr(spreading, kind, partial(_spread, model, kind))
        return _from_first_rank(run(spreading))
    torch.manual_seed(_SEED + rank)  # for tasks that sample
    while not isinstance(message := _from_first_rank(), str):
        _answer(model, *message)
    return message


def _from_first_rank(message: Any = None) -> Any:
    return gather_over_ranks(message)[0]


def _spread(model: Any, kind: str, requests: list[Any]) -> list[Any]:
    world_size = rank_and_world_size()[1]
    shares: list[list[Any]] = [[] for _ in range(world_size)]
    documents: dict[tuple[str, int], int] = {}
    owners = []
    for request in requests:
        # The choices of one question stay together, as they can share a pass.
        number = documents.setdefault((request.task_name, request.doc_id), len(documents))
        owners.append(number % world_size)
        shares[owners[-1]].append(request.args)
    answers = [iter(part) for part in _answer(model, *_from_first_rank((kind, shares)))]
    return [next(answers[owner]) for owner in owners]


def _answer(model: Any, kind: str, shares: list[list[Any]]) -> list[list[Any]]:
    """Each rank's answers to its share."""
    from lm_eval.api.instance import Instance

    rank = rank_and_world_size()[0]
    share = shares[rank]
    if kind == "generate_until":  # under ZeRO-3, `generate` would wait at every token for ranks that have other work
        share = [(context, {**options, "synced_gpus": False}) for context, options in share]
    own = [Instance(kind, doc={}, arguments=arguments, idx=0) for arguments in share]
    return gather_over_ranks(getattr(model, kind)(own, disable_tqdm=rank > 0) if own else [])
