"""Measuring a model beside the one that it was trained from."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from datasets import Dataset

from hf_optim.data import load_feedback
from hf_optim.data.demo import GENERATED
from hf_optim.data.errors import MissingColumnError, MissingSplitError
from hf_optim.data.layouts import standardize
from hf_optim.data.load import load_rows, renamed
from hf_optim.reporting.card import label, publish_evaluation, read_card
from hf_optim.reporting.harness import HarnessTasks
from hf_optim.reporting.record import RunRecord, is_ours
from hf_optim.reporting.results import EVALUATION_NAME, Evaluation, Result, results_text
from hf_optim.reporting.suites import Answers, Preferences, Suite, Texts, Workplace, measure
from hf_optim.reporting.win_rate import WinRate
from hf_optim.scoring.sources import Source, SourceLike, SourceModel
from hf_optim.synthesis.decoding import Sampling
from hf_optim.synthesis.judging import MATH, RewardFunction
from hf_optim.synthesis.named_judges import LAST_NUMBER, NamedJudge, check_plain_numbers
from hf_optim.synthesis.problems import PromptArguments, as_problems, with_readable_answers
from hf_optim.synthesis.sampling import BATCH_SIZE
from hf_optim.synthesis.work import by_prompt, process_device
from hf_optim.trainers.pushing import ensure_repo, push_evaluation
from hf_optim.utils.cache import cache_root
from hf_optim.utils.folders import Name, OccupiedFolderError, locked, together
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT, optional
from hf_optim.utils.ranks import gather_over_ranks, rank_and_world_size

logger = get_logger(__name__)

Data: TypeAlias = Name | Dataset | Sequence[Name | Dataset] | Mapping[str, Name | Dataset] | None

# A demo's own held-out rows are measured by the first of these columns that they have.
_DEMO_KINDS = {"chosen": "preferences", "answer": "answers", "completion": "perplexity", "text": "perplexity"}


@dataclass(frozen=True)
class ModelEvaluation:
    """What `evaluate_model` measured. `print` shows it as a table.

    Attributes:
        model: The model's name.
        before: The name of the model that it was compared with, if any.
        results: One for each metric on each data set.
        card: The model card that got the results, if any.
        repo_id: The repository on the Hub that got the card, if any.
    """

    model: str
    before: str | None
    results: list[Result]
    card: Path | None
    repo_id: str | None = None

    def __str__(self) -> str:
        title = f"Before: {self.before}\nAfter:  {self.model}" if self.before else self.model
        return f"{title}\n\n{results_text(self.results)}"


def evaluate_model(
    model: Name,
    *,
    before: Name | bool = True,
    preferences: Data = None,
    answers: Data = None,
    perplexity: Data = None,
    judge: SourceLike | RewardFunction | None = None,
    prompts: Data = None,
    tasks: Sequence[str] = (),
    limit: int | None = None,
    dataset_kwargs: Mapping[str, Any] | None = None,
    answer_kwargs: Mapping[str, Any] | None = None,
    task_kwargs: Mapping[str, Any] | None = None,
    output: Name | None = None,
    update_card: bool = True,
    push_to_hub: bool = False,
    hub_model_id: str | None = None,
    hub_private_repo: bool = False,
    overwrite_output_dir: bool = False,
    batch_size: int = BATCH_SIZE,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    cache_dir: Name | None = None,
) -> ModelEvaluation:
    """Measure a model beside the one that it was trained from, as `hf-optim evaluate` does.

    Each kind of data is a `Dataset`, a file, a folder or a name on the Hub; a list of those; or a mapping from the
    names that the table should show. With no data, a demo's model is measured on that demo's held-out rows.

    Shares have Wilson's interval, and their paired change Agresti and Min's; means and perplexities have a normal one.
    Several responses to one problem count as one row. Rows that are unjudged for either model are left out for both,
    and counted. A chat model judges by which of the letters A and B it finds likelier, and generates nothing. The tasks
    of "infifpo" lack TheoremQA, which `lm-eval` does not have, and their prompts may differ from the paper's. Only
    GSM8K, MATH, HumanEval, BBH and IFEval are checked against it.

    Args:
        model: A Hub id or a folder.
        before: The model to compare with. True is the one that `model` was trained from, if known. False is none.
        preferences: Pairs, for `preference_accuracy`.
        answers: Rows of `prompt` and `answer`, for `answer_accuracy` and `mean_tokens`. It needs the `math` extra.
        perplexity: Rows of `text`, or of `prompt` and `completion`. It counts each text's EOS, and reads a text beyond
            the context in overlapping windows.
        judge: For `win_rate` against the model before: any judge of the pipelines, a chat model, or a function of
            `prompts`, `first` and `second` that returns a higher number the more it prefers the first.
        prompts: Held-out prompts for `judge`. By default those of `preferences` and `answers`.
        tasks: Tasks of `lm-eval`. "infifpo" stands for that paper's.
        limit: Take the first rows of each data set and task.
        dataset_kwargs: `load_feedback`'s `split` (by default "test", else "validation" or the only one), `name`,
            `columns` and `encoding`. Only `columns` applies to a `Dataset`.
        answer_kwargs: `temperature` (0), `top_p`, `top_k`, `max_new_tokens`, `seed`, `num_responses`, `chat_prompts`,
            `system_prompt` and `instruction`, for `answers` and for `judge`.
        task_kwargs: `include_path`, `num_fewshot`, `apply_chat_template` and `allow_code_execution`.
        output: A JSON file for the results.
        update_card: Add the results to the card in the model's folder, if one of our trainers saved it.
        push_to_hub: Upload that card and the results, without local paths. The weights are not uploaded.
        hub_model_id: The repository. By default the one that the run pushed to, or else the folder's name.
        hub_private_repo: Make it private if it is new, as it also is if the run asked for that.
        overwrite_output_dir: Also write into any other model's card, and over any file at `output`.
        batch_size: For generating, judging and tasks.
        dtype: By default the models' own, or float32 if they differ.
        trust_remote_code: Run the code that comes with the models.
        cache_dir: For scores, samples and verdicts.
    """
    optional(COUNT).check("limit", limit)
    COUNT.check("batch_size", batch_size)
    folder = Path(model)
    record = RunRecord.load(folder) if folder.is_dir() else None

    given = {"preferences": preferences, "answers": answers, "perplexity": perplexity, "prompts": prompts}
    data = {kind: _named(sources) for kind, sources in given.items()}
    if not tasks and not any(data.values()):
        data |= _demo_data(record)
    if judge is not None and not (data["prompts"] or data["preferences"] or data["answers"]):
        raise ValueError("`judge` needs held-out prompts. Give `prompts`.")
    for names, needs, is_given in (
        # `seed` may stay, since scripts pass it to every command.
        (
            [name for name in answer_kwargs or () if name != "seed"],
            "`answers` or `judge`",
            data["answers"] or judge is not None,
        ),
        (list(task_kwargs or ()), "`tasks`", tasks),
        (["prompts"] * bool(data["prompts"]), "`judge`", judge is not None),
        (["hub_model_id"] * bool(hub_model_id) + ["hub_private_repo"] * hub_private_repo, "`push_to_hub`", push_to_hub),
    ):
        if names and not is_given:
            raise ValueError(f"`{names[0]}` applies only with {needs}. Give that too, or remove it.")
    update_card = update_card and folder.is_dir() and (is_ours(folder) or overwrite_output_dir)
    if push_to_hub and not update_card:
        raise ValueError(
            "`push_to_hub` uploads the card in the model's folder, which this call would not update. Give a folder "
            "(`hf download ID --local-dir DIR` makes one), and no `no_card`. If hf_optim did not train the model, "
            "also set `overwrite_output_dir`."
        )

    loading = {"trust_remote_code": trust_remote_code, **({"dtype": dtype} if dtype else {})}
    after = Source.of(SourceModel(os.fspath(model), model_init_kwargs=loading))
    if before is True:
        before_name, role = record.base_model if record else None, "base model (`before` names another, or none)"
    else:
        before_name, role = os.fspath(before) if before else None, "`before` model"
    baseline = Source.of(SourceModel(before_name, model_init_kwargs=loading), role) if before_name else None

    if judge is not None and baseline is None:
        raise ValueError("`judge` compares two models' answers, and only one is given. Name the other as `before`.")

    rows = _read(data, dataset_kwargs or {}, limit)
    suites: list[Suite] = [Preferences(name, pairs) for name, pairs in rows["preferences"].items()]
    suites += [_answers(name, problems, after, answer_kwargs or {}) for name, problems in rows["answers"].items()]
    suites += [_texts(name, texts) for name, texts in rows["perplexity"].items()]
    if judge is not None:
        named = NamedJudge(judge, trust_remote_code, may_compare=True)
        held_out = rows["prompts"] or rows["preferences"] | rows["answers"]
        suites += [_win_rate(name, own, after, named, answer_kwargs or {}) for name, own in held_out.items()]
    if tasks:
        suites.append(HarnessTasks([tasks] if isinstance(tasks, str) else tasks, limit=limit, **task_kwargs or {}))
    if output:
        _check_output(Path(output), overwrite_output_dir)

    is_first, repo_id, run = rank_and_world_size()[0] == 0, None, record.args if record else {}
    if push_to_hub:  # a token that may not write shows before the work
        with together(gather_over_ranks):
            if is_first:
                name = hub_model_id or run.get("hub_model_id") or folder.resolve().name
                repo_id = ensure_repo(name, hub_private_repo or run.get("hub_private_repo"))
    # The lock also keeps a run from replacing the weights while they are measured.
    with locked(folder, is_writer=is_first, gather=gather_over_ranks) if update_card else nullcontext():
        evaluation = Evaluation.of(folder) if update_card else Evaluation(after.fingerprint)
        if update_card:
            read_card(folder)  # a damaged card is refused before the work
        results = measure(suites, baseline, after, Workplace(cache_root(cache_dir), process_device(), batch_size))
        if is_first and output:
            Evaluation(evaluation.weights, results).save(Path(output))
        if is_first and update_card:
            evaluation.add(results)
            publish_evaluation(folder, evaluation)
        if repo_id:
            is_the_runs = hub_model_id in (None, run.get("hub_model_id"))
            push_evaluation(folder, repo_id, run.get("hub_revision") if is_the_runs else None)
    card = folder / "README.md" if update_card else None
    return ModelEvaluation(os.fspath(model), before_name or None, results, card, repo_id)


def _named(data: Data) -> dict[str, Name | Dataset]:
    """Each data set under its name in the table."""
    if data is None or isinstance(data, Mapping):
        return dict(data or {})
    named: dict[str, Name | Dataset] = {}
    for number, source in enumerate([data] if isinstance(data, str | os.PathLike | Dataset) else data, start=1):
        name = "dataset" if isinstance(source, Dataset) else label(os.fspath(source))
        if name in named and not isinstance(source, Dataset):
            name = f"{Path(source).parent.name} {name}"
        named[f"{name} {number}" if name in named else name] = source
    return named


def _demo_data(record: RunRecord | None) -> dict[str, dict[str, Name | Dataset]]:
    if record and record.dataset in GENERATED:
        columns = GENERATED[record.dataset]("test").column_names
        for column, kind in _DEMO_KINDS.items():
            if column in columns:
                return {kind: _named(record.dataset)}
    raise ValueError("There is nothing to measure. Give `preferences`, `answers`, `perplexity`, `prompts` or `tasks`.")


def _read(
    data: dict[str, dict[str, Name | Dataset]], options: Mapping[str, Any], limit: int | None
) -> dict[str, dict[str, Dataset]]:
    found: dict[str, dict[str, Dataset]] = {kind: {} for kind in data}
    for kind, sources in data.items():
        for name, source in sources.items():
            try:
                rows = _load(source, kind == "preferences", **options)
            except MissingColumnError:
                if sum(map(len, data.values())) == 1:
                    raise
                logger.warning("The column mapping does not fit %s, so that is read as it is.", name)
                rows = _load(source, kind == "preferences", **{**options, "columns": None})
            found[kind][name] = rows.select(range(min(limit or len(rows), len(rows))))
    return found


def _load(source: Name | Dataset, is_feedback: bool, split: str | None = None, **options: Any) -> Dataset:
    if isinstance(source, Dataset):
        columns = options.get("columns")
        return standardize(source, columns) if is_feedback else renamed(source, columns, "The dataset")
    path = os.fspath(source)
    if path in GENERATED:
        return GENERATED[path]("test")
    load: Callable[..., Dataset] = load_feedback if is_feedback else load_rows
    try:
        return load(path, split=split or "test", **options)
    except MissingSplitError as error:
        if split or (len(error.available) > 1 and "validation" not in error.available):
            raise
        return load(path, split="validation" if "validation" in error.available else None, **options)


def _answers(name: str, rows: Dataset, model: Source, options: Mapping[str, Any]) -> Answers:
    prompting, settings = _sampling(options)
    problems = with_readable_answers(as_problems(rows, name, prompting, model.tokenizer), name)
    return Answers(name, problems, **settings, unreadable=len(rows) - len(problems))


def _win_rate(name: str, rows: Dataset, model: Source, judge: NamedJudge, options: Mapping[str, Any]) -> WinRate:
    prompting, settings = _sampling(options)
    if "chosen" in rows.column_names:  # whose prompt may be implicit
        rows = standardize(rows, source=name)
    rows = as_problems(rows, name, prompting, model.tokenizer)
    # Several pairs may share a prompt, which is still one trial.
    rows = problems = rows.select([indices[0] for indices in by_prompt(rows).values()])
    if judge.settings == MATH:
        problems = with_readable_answers(rows, name)
    elif judge.settings == LAST_NUMBER:
        check_plain_numbers(rows, name)
    title = f"{name}, judged by {label(judge.provenance['model'])}"
    return WinRate(title, problems, **settings, named=judge, unreadable=len(rows) - len(problems))


def _sampling(options: Mapping[str, Any]) -> tuple[PromptArguments, dict[str, Any]]:
    """`answer_kwargs`, as the form of the prompts and the settings of a suite that samples."""
    options = {"temperature": 0, **options}
    num_responses = options.pop("num_responses", 1)
    COUNT.check("num_responses", num_responses)
    prompting = PromptArguments(**{key: options.pop(key) for key in vars(PromptArguments()) if key in options})
    return prompting, {"sampling": Sampling(**options), "num_responses": num_responses, "prompting": vars(prompting)}


def _texts(name: str, rows: Dataset) -> Texts:
    columns = rows.column_names
    if "text" not in columns and not {"prompt", "completion"} <= set(columns):
        raise ValueError(
            f"{name} has the columns {columns}, but perplexity needs `text`, or `prompt` and `completion`. Map yours "
            "with `--dataset_columns text=NAME`."
        )
    return Texts(name, rows)


def _check_output(file: Path, overwrite: bool) -> None:
    """Only an earlier `output` is replaced unasked."""
    if file.is_dir():
        raise ValueError(f"`output` ({file}) is a folder. Name a JSON file.")
    if file.exists() and not overwrite:
        with suppress(ValueError):
            if file.name != EVALUATION_NAME and Evaluation.load(file):
                return
        raise OccupiedFolderError(
            f"`output` ({file}) holds something else. Name another file, or set `overwrite_output_dir` to replace it."
        )
