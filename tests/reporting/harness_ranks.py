"""Run by `test_harness_ranks.py` on two ranks: `hf-optim evaluate` twice, and the requests that each rank answered."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from hf_optim.cli import evaluate

TASKS = ["choices", "one_row", "texts", "answers"]


def measured(folder, model, name):
    """The texts of the requests that reached this process's model."""
    from lm_eval.models.huggingface import HFLM

    flags = ["--tasks", *TASKS, "--include_path", folder / "tasks", "--cache_dir", folder / name]
    with ExitStack() as stack:
        stack.enter_context(mock.patch("lm_eval.evaluator.add_env_info"))  # it takes seconds, and is not read
        spies = [
            stack.enter_context(mock.patch.object(HFLM, kind, autospec=True, side_effect=getattr(HFLM, kind)))
            for kind in ("loglikelihood", "loglikelihood_rolling", "generate_until")
        ]
        evaluate.main(list(map(str, [model, "--no_card", "--output", folder / f"{name}.json", *flags])))
    requests = [request for spy in spies for call in spy.call_args_list for request in call.args[1]]
    return [[text for text in request.args if isinstance(text, str)] for request in requests]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    # As in a staged recipe under ZeRO-3, where `generate` keeps the ranks in step unless it is told not to.
    with mock.patch("transformers.generation.utils.is_deepspeed_zero3_enabled", return_value=True):
        requests = [measured(folder, sys.argv[2], "ranks") for _ in range(2)]
    (folder / f"requests_{os.environ['RANK']}.json").write_text(json.dumps(requests))
