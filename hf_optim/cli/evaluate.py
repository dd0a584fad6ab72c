"""`hf-optim evaluate`: a model beside the one it was trained from."""

import argparse
from contextlib import nullcontext, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from datasets import Dataset

from hf_optim.data import load_feedback
from hf_optim.data.demo import GENERATED
from hf_optim.data.errors import MissingColumnError, MissingSplitError
from hf_optim.data.load import load_rows
from hf_optim.pipelines.problems import PromptArguments, as_problems, with_readable_answers
from hf_optim.reporting.card import label, publish_evaluation, read_card
from hf_optim.reporting.harness import HarnessTasks
from hf_optim.reporting.record import RunRecord, is_ours
from hf_optim.reporting.results import EVALUATION_NAME, Evaluation, results_text
from hf_optim.reporting.suites import Answers, Preferences, Suite, Texts, Workplace, measure
from hf_optim.scoring.sources import Source, SourceModel
from hf_optim.scripts.arguments import add_data_flags, command_parser, reading_options
from hf_optim.synthesis.decoding import Sampling
from hf_optim.synthesis.sampling import BATCH_SIZE
from hf_optim.synthesis.work import process_device
from hf_optim.utils.cache import cache_root
from hf_optim.utils.folders import OccupiedFolderError, locked
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT, optional
from hf_optim.utils.ranks import gather_over_ranks, rank_and_world_size

logger = get_logger(__name__)

_KINDS = {
    "preferences": "pairs, for preference accuracy",
    "answers": "prompts with an `answer`, for answer accuracy and mean tokens",
    "perplexity": "`text`, or `prompt` and `completion`",
}
# A demo's own held-out rows are measured by the first of these columns that they have.
_DEMO_KINDS = {"chosen": "preferences", "answer": "answers", "completion": "perplexity", "text": "perplexity"}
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
    for name in ("limit", "num_responses", "batch_size"):
        optional(COUNT).check(name, getattr(options, name))
    folder = Path(options.model)
    record = RunRecord.load(folder) if folder.is_dir() else None
    before_name = options.before or (record.base_model if record else None)
    before_name = None if str(before_name).lower() in ("none", "") else before_name
    loading = {"trust_remote_code": options.trust_remote_code, **({"dtype": options.dtype} if options.dtype else {})}
    after = Source.of(SourceModel(options.model, model_init_kwargs=loading))
    role = "`--before` model" if options.before else "base model (`--before` names another, or `none`)"
    before = Source.of(SourceModel(before_name, model_init_kwargs=loading), role) if before_name else None
    if record and record.dataset in GENERATED and not any(getattr(options, kind) for kind in (*_KINDS, "tasks")):
        columns = GENERATED[record.dataset]("test").column_names
        if kind := next((kind for column, kind in _DEMO_KINDS.items() if column in columns), None):
            setattr(options, kind, [record.dataset])
    _refuse_idle(options, parser)
    suites = _suites(options, after)
    updates_card = folder.is_dir() and not options.no_card and (is_ours(folder) or options.overwrite_output_dir)
    if options.output:
        _check_output(options.output, options.overwrite_output_dir)
    place = Workplace(cache_root(options.cache_dir), process_device(), options.batch_size)
    is_first = rank_and_world_size()[0] == 0

    # The lock also keeps a run from replacing the weights while they are measured.
    with locked(folder, is_writer=is_first, gather=gather_over_ranks) if updates_card else nullcontext():
        evaluation = Evaluation.of(folder) if updates_card else Evaluation(after.fingerprint)
        if updates_card:
            read_card(folder)
        results = measure(suites, before, after, place)
        if not is_first:
            return
        print(f"Before: {before_name}\nAfter:  {options.model}" if before else options.model)
        print(f"\n{results_text(results)}")
        if options.output:
            Evaluation(evaluation.weights, results).save(options.output)
        if updates_card:
            evaluation.add(results)
            publish_evaluation(folder, evaluation)
            print(f"The results are in {folder / 'README.md'}")
        elif folder.is_dir() and not (options.no_card or options.output):
            print(
                f"hf_optim did not train {folder}, so nothing was written there. `--output FILE` saves the results, "
                "and `--overwrite_output_dir` adds them to its card."
            )


def _check_output(file: Path, overwrite: bool) -> None:
    """Only an earlier result of `--output` is replaced unasked."""
    if file.is_dir():
        raise ValueError(f"`--output {file}` is a folder. Name a JSON file.")
    if file.exists() and not overwrite:
        with suppress(ValueError):
            if file.name != EVALUATION_NAME and Evaluation.load(file):
                return
        raise OccupiedFolderError(
            f"`--output {file}` holds something else. Name another file, or set `--overwrite_output_dir` to replace it."
        )


def _refuse_idle(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    # `seed` may stay, since scripts pass it to every command.
    for_answers = [name for name in (*_SAMPLING, *vars(PromptArguments())) if name != "seed"]
    for_tasks = ["include_path", "num_fewshot", "apply_chat_template", "allow_code_execution"]
    for kind, names in (("answers", for_answers), ("tasks", for_tasks)):
        given = [name for name in names if getattr(options, name) != parser.get_default(name)]
        if given and not getattr(options, kind):
            raise ValueError(f"`--{given[0]}` applies to `--{kind}` alone. Remove it.")


def _suites(options: argparse.Namespace, model: Source) -> list[Suite]:
    sampling = Sampling(*(getattr(options, option.name) for option in fields(Sampling)))
    prompting = PromptArguments(*(getattr(options, option.name) for option in fields(PromptArguments)))
    suites: list[Suite] = [Preferences(*data) for data in _data(options, "preferences", load_feedback)]
    for name, rows in _data(options, "answers", load_rows):
        problems = with_readable_answers(as_problems(rows, name, prompting, model.tokenizer), name)
        suites.append(Answers(name, problems, sampling, options.num_responses, prompting=vars(prompting)))
    for name, rows in _data(options, "perplexity", load_rows):
        if "text" not in rows.column_names and not {"prompt", "completion"} <= set(rows.column_names):
            raise ValueError(
                f"{name} has the columns {rows.column_names}, but perplexity needs {_KINDS['perplexity']}."
            )
        suites.append(Texts(name, rows))
    if options.tasks:
        harness = {name: getattr(options, name) for name in ("limit", "num_fewshot", "apply_chat_template")}
        suites.append(HarnessTasks(options.tasks, options.include_path, options.allow_code_execution, **harness))
    if not suites:
        raise ValueError("There is nothing to measure. Give `--preferences`, `--answers`, `--perplexity` or `--tasks`.")
    return suites


def _data(options: argparse.Namespace, kind: str, loader: Any) -> list[tuple[str, Dataset]]:
    found: list[tuple[str, Dataset]] = []
    for source in getattr(options, kind):
        reading = reading_options(options)
        try:
            rows = _load(source, loader, **reading)
        except MissingColumnError:
            if sum(len(getattr(options, name)) for name in _KINDS) == 1:
                raise
            logger.warning("`--dataset_columns` does not fit %s, so that is read as it is.", source)
            rows = _load(source, loader, **{**reading, "columns": None})
        is_taken = label(source) in dict(found)
        name = f"{Path(source).parent.name} {label(source)}" if is_taken else label(source)
        found.append((name, rows.select(range(min(options.limit or len(rows), len(rows))))))
    return found


def _load(source: str, loader: Any, split: str | None, **reading: Any) -> Dataset:
    if source in GENERATED:
        return GENERATED[source]("test")
    try:
        return loader(source, split=split or "test", **reading)
    except MissingSplitError as error:
        if split or len(error.available) > 1:
            raise
        return loader(source, **reading)


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("evaluate")
    add = parser.add_argument
    add("model", help="a Hub id or a folder; the card of one that we trained gets the results")
    add("--before", help="the model to compare with, or `none`; by default the one that MODEL was trained from")
    for kind, content in _KINDS.items():
        add(f"--{kind}", nargs="+", action="extend", default=[], metavar="DATA", help=content)
    add(
        "--tasks",
        nargs="+",
        action="extend",
        default=[],
        metavar="TASK",
        help="of lm-eval; `infifpo` stands for that paper's",
    )
    add("--limit", type=int, help="take the first rows of each data set and task")
    add("--output", type=Path, help="a JSON file for the results")
    add("--no_card", action="store_true", help="write nothing into the model's folder")
    add(
        "--overwrite_output_dir",
        action="store_true",
        help="write into the card of a model that we did not train, and over any `--output`",
    )
    add("--batch_size", type=int, default=BATCH_SIZE, help="for generating, and for tasks")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="by default the models' own, or float32 if they differ",
    )
    add("--trust_remote_code", action="store_true", help="run the code that comes with the models")
    add("--cache_dir", help="for scores and samples")
    add_data_flags(parser, split="test")
    add = parser.add_argument_group("answers").add_argument
    for name, default in {**vars(Sampling(temperature=0)), "num_responses": 1}.items():
        add(f"--{name}", type=type(default), default=default, help=f"{_SAMPLING[name]} (default: %(default)s)")
    for option in fields(PromptArguments):
        is_switch = option.name == "chat_prompts"
        add(
            f"--{option.name}",
            action=argparse.BooleanOptionalAction if is_switch else "store",
            help=option.metadata["help"],
        )
    add = parser.add_argument_group("tasks").add_argument
    add("--include_path", help="a folder of your own task files")
    add("--num_fewshot", type=int, help="solved examples before each question; by default each task's own")
    add("--apply_chat_template", action="store_true", help="put each question through the model's chat template")
    add("--allow_code_execution", action="store_true", help="for tasks that run the model's code; use a sandbox")
    return parser
