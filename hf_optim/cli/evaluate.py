"""`hf-optim evaluate`: a model beside the one it was trained from."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from hf_optim.scripts.arguments import add_data_flags, command_parser, reading_options
from hf_optim.synthesis.decoding import Sampling
from hf_optim.synthesis.problems import PromptArguments
from hf_optim.synthesis.sampling import BATCH_SIZE
from hf_optim.tasks import evaluate_model
from hf_optim.utils.ranks import rank_and_world_size

_KINDS = {
    "preferences": "pairs, for preference accuracy",
    "answers": "prompts with an `answer`, for answer accuracy and mean tokens",
    "perplexity": "`text`, or `prompt` and `completion`",
    "prompts": "held-out prompts for `--judge`; by default those of `--preferences` and `--answers`",
}
_SAMPLING = {
    "temperature": "0 is greedy",
    "top_p": "draw from the likeliest tokens that together have this probability",
    "top_k": "draw from this many tokens; 0 keeps all",
    "max_new_tokens": "cut a response off after so many",
    "seed": "of the responses",
    "num_responses": "to each problem",
}


def main(argv: list[str]) -> None:
    parser = _parser()
    options = parser.parse_args(argv)

    def given(*names: str) -> dict[str, Any]:
        return {name: getattr(options, name) for name in names if getattr(options, name) != parser.get_default(name)}

    before = options.before or True
    evaluation = evaluate_model(
        options.model,
        before=False if str(before).lower() == "none" else before,
        dataset_kwargs=reading_options(options),
        answer_kwargs=given(*_SAMPLING, *vars(PromptArguments())),
        task_kwargs=given("include_path", "num_fewshot", "apply_chat_template", "allow_code_execution"),
        update_card=not options.no_card,
        **given(*_KINDS, "tasks", "limit", "output", "overwrite_output_dir"),
        **given("judge", "push_to_hub", "hub_model_id", "hub_private_repo"),
        **given("batch_size", "dtype", "trust_remote_code", "cache_dir"),
    )
    if rank_and_world_size()[0] > 0:
        return
    print(evaluation)
    if evaluation.card:
        print(f"The results are in {evaluation.card}")
        if evaluation.repo_id:
            print(f"Pushed the card and the results to {evaluation.repo_id}")
    elif Path(options.model).is_dir() and not (options.no_card or options.output):
        print(
            f"hf_optim did not train {options.model}, so nothing was written there. `--output FILE` saves the "
            "results, and `--overwrite_output_dir` adds them to its card."
        )


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("evaluate")
    add = parser.add_argument
    add("model", help="a Hub id or a folder; the card of one that we trained gets the results")
    add("--before", help="the model to compare with, or `none`; by default the one that MODEL was trained from")
    for kind, content in _KINDS.items():
        add(f"--{kind}", nargs="+", action="extend", default=[], metavar="DATA", help=content)
    add("--judge", help="for the win rate: math, last_number, a reward model, a chat model, or FILE.py:FUNCTION")
    add("--tasks", nargs="+", action="extend", default=[], metavar="TASK", help="of lm-eval; `infifpo` is that paper's")
    add("--limit", type=int, help="take the first rows of each data set and task")
    add("--output", type=Path, help="a JSON file for the results")
    add("--no_card", action="store_true", help="write nothing into the model's folder")
    add("--push_to_hub", action="store_true", help="upload the updated card and the results, but no weights")
    add("--hub_model_id", help="by default the repository that the run pushed to, or the folder's name")
    add("--hub_private_repo", action="store_true", help="make a new repository private")
    add("--overwrite_output_dir", action="store_true", help="write into any model's card, and over any `--output`")
    add("--batch_size", type=int, default=BATCH_SIZE, help="for generating, judging and tasks")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="by default the models'; float32 if they differ")
    add("--trust_remote_code", action="store_true", help="run the code that comes with the models")
    add("--cache_dir", help="for scores, samples and verdicts")
    add_data_flags(parser, split="`test`, else `validation`")
    add = parser.add_argument_group("answers, and responses to be judged").add_argument
    for name, default in {**vars(Sampling(temperature=0)), "num_responses": 1}.items():
        add(f"--{name}", type=type(default), default=default, help=f"{_SAMPLING[name]} (default: %(default)s)")
    for option in fields(PromptArguments):
        action: Any = argparse.BooleanOptionalAction if option.name == "chat_prompts" else "store"
        add(f"--{option.name}", action=action, help=option.metadata["help"])
    add = parser.add_argument_group("tasks").add_argument
    add("--include_path", help="a folder of your own task files")
    add("--num_fewshot", type=int, help="solved examples before each question; by default each task's own")
    add("--apply_chat_template", action="store_true", help="put each question through the model's chat template")
    add("--allow_code_execution", action="store_true", help="for tasks that run the model's code; use a sandbox")
    return parser
