"""Tasks of EleutherAI's `lm-eval`, on one rank or several.

With `lm-eval`'s own split, the few-shot examples depend on the number of ranks, a task with fewer rows than ranks
fails, and only the first rank gets a result.
"""

import copy
import json
import logging
import math
import os
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import patch_environment
from datasets import Dataset

from hf_optim.reporting.results import Estimate, Observed, Result, around
from hf_optim.reporting.suites import Workplace
from hf_optim.scoring.fingerprint import digest, digest_files, digest_rows
from hf_optim.scoring.sources import Source
from hf_optim.synthesis.work import progress_bar
from hf_optim.utils.cache import Journal
from hf_optim.utils.imports import require
from hf_optim.utils.patching import without_cudnn_attention
from hf_optim.utils.ranks import gather_over_ranks, is_first_on_host, rank_and_world_size, require_same_on_all_ranks
from hf_optim.utils.secrets import plain

_REQUEST_TYPES = ("loglikelihood", "loglikelihood_rolling", "generate_until")
_SEED = 1234  # lm-eval's, which it gives to the first rank
FORMAT_VERSION = 2
# InfiFPO's benchmarks but TheoremQA, which `lm-eval` lacks.
TASK_LISTS = {
    "infifpo": (
        *("gsm8k", "minerva_math", "mbpp", "humaneval", "bbh"),
        *("arc_challenge", "mmlu", "ifeval", "drop", "hellaswag"),
    )
}
_RUN_CODE = ("humaneval", "mbpp")
_SHARES = ("acc", "exact_match", "pass@", "pass_at", "math_verify", "prompt_level", "inst_level", "em")


class HarnessTasks:
    """Tasks whose names are known and whose data has loaded. Each is cached once it has been measured."""

    def __init__(
        self,
        names: Sequence[str],
        include_path: str | None = None,
        allow_code_execution: bool = False,
        *,
        limit: int | None = None,
        num_fewshot: int | None = None,
        apply_chat_template: bool = False,
    ) -> None:
        tasks = require("lm_eval.tasks", extra="lm-eval", purpose="Running `lm-eval` tasks")
        self._names = list(dict.fromkeys(task for name in names for task in TASK_LISTS.get(name, [name])))
        self._options = {
            "limit": limit,
            "num_fewshot": num_fewshot,
            "apply_chat_template": apply_chat_template,
            "confirm_run_unsafe_code": allow_code_execution,
        }
        if include_path is not None and not Path(include_path).is_dir():
            raise ValueError(f"`include_path={include_path!r}` is not a folder of task files. Check the spelling.")
        self.own_files = (
            digest_files(f for f in Path(include_path).rglob("*") if f.is_file() and f.suffix != ".pyc")
            if include_path
            else None
        )
        self._manager = tasks.TaskManager(include_path=include_path, include_defaults=False)
        if not set(self._names) <= set(self._manager.all_tasks):  # indexing the built-in ones takes seconds
            self._manager = tasks.TaskManager(include_path=include_path)
        for name in self._names:
            if name not in self._manager.all_tasks:
                hint = "".join(f" Did you mean {m!r}?" for m in get_close_matches(name, self._manager.all_tasks, 1))
                raise ValueError(f"`lm-eval` has no task {name!r}.{hint} `lm-eval ls tasks` lists them.")
            if name.startswith(_RUN_CODE) and not allow_code_execution:
                raise ValueError(
                    f"The task {name!r} runs code that the model writes. In a sandbox, set `allow_code_execution`."
                )
        if allow_code_execution:
            os.environ["HF_ALLOW_CODE_EVAL"] = "1"
        self._tasks = [self._load(name) for name in self._names]
        self._contents = [digest(list(map(_content, loaded))) for loaded in self._tasks]

    def _load(self, name: str) -> list[Any]:
        """The group of this name, or else its task, or all the tasks with this tag."""
        try:
            with _seeded():
                loaded = self._manager.load([name])
        except Exception as error:
            raise ValueError(
                f"Cannot load the task {name!r}, or its data. Leave it out, or fix this: {error}"
            ) from error
        return [loaded["groups"][name]] if name in loaded["groups"] else list(loaded["tasks"].values())

    def check(self, model: Source) -> None:
        if self._options["apply_chat_template"] and model.tokenizer.chat_template is None:
            raise ValueError(f"{model.name} has no chat template. Remove `apply_chat_template`.")

    def compare(self, before: Source | None, after: Source, place: Workplace) -> list[Result]:
        old, new = ({} if model is None else self._measure(model, place) for model in (before, after))
        settings = {"lm_eval": version("lm_eval"), **{k: v for k, v in self._options.items() if v not in (None, False)}}
        results, origin = [], before.origin if before else None
        for (task, metric), (value, error, rows) in new.items():
            is_share, earlier, difference = metric.startswith(_SHARES), None, None
            if (task, metric) in old:
                old_value, old_error, _ = old[task, metric]
                earlier = _estimate(old_value, old_error, rows, is_share)
                # `lm-eval` gives no rows to pair, so this interval is wider than it need be.
                difference = around(value - old_value, math.hypot(error, old_error) if error and old_error else None)
            now = _estimate(value, error, rows, is_share)
            results.append(Result(task, metric, rows, is_share, now, earlier, difference, origin, settings))
        return results

    def _measure(self, model: Source, place: Workplace) -> dict[tuple[str, str], tuple[float, float | None, int]]:
        journal = Journal[str](place.cache_dir / "tasks" / f"v{FORMAT_VERSION}" / model.fingerprint)
        shared = [version("lm_eval"), self._options, self.own_files, model.text_key, place.device.type]
        keys = [digest([name, content, shared]) for name, content in zip(self._names, self._contents, strict=True)]
        require_same_on_all_ranks(digest(keys), "tasks")
        found: dict[str, str] = {}
        for cached in gather_over_ranks({key: journal.entries[key] for key in keys if key in journal.entries}):
            found |= cached
        if missing := {key: tasks for key, tasks in zip(keys, self._tasks, strict=True) if key not in found}:
            with model.loaded(place.device, generates=True) as loaded, torch.no_grad(), without_cudnn_attention():
                wrapped = _wrapped(loaded, model.tokenizer, place.batch_size)
                for key, tasks in progress_bar(f"Tasks for {model.name}", iterable=missing.items()):
                    found[key] = _run_on_all_ranks(wrapped, partial(self._run, tasks))
                    if is_first_on_host():
                        journal.add(found)
                del loaded, wrapped  # so that the next model finds the memory free
        return {(task, metric): tuple(rest) for key in keys for task, metric, *rest in json.loads(found[key])}

    def _run(self, tasks: list[Any], model: Any) -> str:
        """The figures, as JSON."""
        from lm_eval import simple_evaluate

        options = {"task_manager": self._manager, "log_samples": False, "bootstrap_iters": 1000, **self._options}
        with patch_environment(local_rank="0"):  # under any other, `lm-eval` does the work and returns nothing
            return json.dumps(_figures(simple_evaluate(model, tasks=tasks, **options)))


def _content(task: Any) -> Any:
    """A task's rows and settings, or those of a group's tasks. Either may come from outside `include_path`."""
    if hasattr(task, "get_all_tasks"):
        return [plain(task.to_dict()), *map(_content, task.get_all_tasks())]
    splits = task.dataset if isinstance(task.dataset, Mapping) else {"": task.dataset or ()}
    rows = {
        name: digest_rows(split) if isinstance(split, Dataset) else digest(list(split))
        for name, split in splits.items()
    }
    settings = {key: value for key, value in task.dump_config().items() if key not in ("metadata", "dataset_kwargs")}
    # `lm-eval` gives a function's source, or else its `str`, which holds an address.
    return [rows, re.sub(r" at 0x\w+", "", json.dumps(plain(settings)))]


@contextmanager
def _seeded() -> Iterator[None]:
    """As `lm-eval` seeds before it loads tasks, of which some shuffle their choices."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(1234)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _wrapped(model: torch.nn.Module, tokenizer: Any, batch_size: int) -> Any:
    """`lm-eval` warns twice that it is given a loaded model, which the user cannot change."""
    from lm_eval.models.huggingface import HFLM

    def is_shown(record: logging.LogRecord) -> bool:
        return "`pretrained`" not in record.getMessage()

    (logger := logging.getLogger(HFLM.__module__)).addFilter(is_shown)
    try:
        return HFLM(model, tokenizer=tokenizer, batch_size=batch_size)
    finally:
        logger.removeFilter(is_shown)


def _figures(output: dict[str, Any]) -> list[tuple[str, str, float, float | None, int]]:
    """Each metric's value, standard error and rows. A group that has figures of its own stands for its members."""
    members = output.get("group_subtasks", {})

    def rows(task: str) -> int:
        return sum(map(rows, members[task])) if members.get(task) else output["n-samples"][task]["effective"]

    def of(task: str) -> list[tuple[str, str, float, float | None, int]]:
        values, figures = output["results"].get(task, {}), []
        for key, value in values.items():
            metric, _, variant = key.partition(",")
            if variant and not metric.endswith("_stderr") and isinstance(value, int | float):
                error = values.get(f"{metric}_stderr,{variant}")
                error = float(error) if isinstance(error, int | float) and math.isfinite(error) else None
                figures.append((task, key.removesuffix(",none"), float(value), error, rows(task)))
        return figures or [figure for member in members.get(task, ()) for figure in of(member)]

    inner = {member for group in members.values() for member in group}
    return [figure for task in output["results"] if task not in inner for figure in of(task)]


def _estimate(value: float, error: float | None, rows: int, is_share: bool) -> Estimate:
    return Observed("share", [value] * rows).estimate() if is_share and 0 <= value <= 1 else around(value, error)


# Several ranks: the first runs the task, and all of them answer its requests.


def _run_on_all_ranks(model: Any, run: Callable[[Any], str]) -> str:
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
