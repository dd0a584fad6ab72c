"""Finding the order of few-shot examples with the lowest loss."""

import json
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from tqdm.auto import tqdm

from hf_optim.data.holdout import prompt_keys
from hf_optim.data.load import load_rows, renamed
from hf_optim.data.messages import as_messages
from hf_optim.data.templates import Template
from hf_optim.reporting.results import Estimate, Observed, aligned, change
from hf_optim.scoring.architecture import context_length
from hf_optim.scoring.cache import score_cache, sequence_keys
from hf_optim.scoring.engine import Engine
from hf_optim.scoring.fingerprint import digest
from hf_optim.scoring.rendering import Encoded, Encoder, Example, Text, template_kwargs_of
from hf_optim.scoring.sources import Source, SourceModel
from hf_optim.scripts.arguments import column_mapping
from hf_optim.scripts.splits import ClassificationArguments, Transform, given_or_loaded, load_splits, template_of
from hf_optim.solvers import birkhoff
from hf_optim.synthesis.work import process_device
from hf_optim.trainers.pazo.text_tasks import NO_LABEL, label_index
from hf_optim.utils.cache import cache_root
from hf_optim.utils.files import read_record, write_record, write_text
from hf_optim.utils.folders import Claim, claim
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT, WHOLE, option, optional
from hf_optim.utils.ranks import rank_and_world_size

logger = get_logger(__name__)

_FORMAT_VERSION = 1
_RESULTS = ("examples.jsonl", "prompt.txt", "results.json")
_DEFAULT_FEWSHOT = 8

Row = dict[str, Any]
Order = Iterable[int]


@dataclass
class OrderArguments(ClassificationArguments):
    """The settings of `order_examples`."""

    # Nothing is trained, so these two are no flags here.
    merge_adapter: bool = field(default=False, init=False)
    ignore_bias_buffers: bool = field(default=False, init=False)
    model_name_or_path: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "A causal language model.")
    dtype: str | None = option(None, "The dtype to load it in.")
    trust_remote_code: bool = option(False, "Run the code that comes with the model.")
    output_dir: str = option("runs/order_examples", "The folder that gets the ordered examples and the results.")
    overwrite_output_dir: bool = option(False, "Replace another run's results there.")
    examples: str | None = option(None, "A file of your own examples, in their present order.")
    num_fewshot: int | None = option(
        None, f"Without `examples`: how many to draw from the data; {_DEFAULT_FEWSHOT} if unset."
    )
    separator: str = option("\n\n", "What follows each example in a plain-text prompt.")
    search_rows: int = option(64, "The rows whose loss the search lowers.")
    held_out_rows: int = option(256, "The rows that judge the result, from the held-out data if there is any.")
    max_evaluations: int = option(200, "The most orders to try.")
    random_orders: int = option(5, "How many random orders to measure beside the result.")
    batch_size: int = option(32, "Rows in a call to the model. They share one pass over the examples.")
    cache_dir: str | None = option(None, "Where scores are kept, so that a killed run goes on.")
    seed: int = option(0, "For the choice of rows and for the search.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("search_rows", "held_out_rows", "max_evaluations", "batch_size"):
            COUNT.check(name, getattr(self, name))
        for name in ("random_orders", "seed"):
            WHOLE.check(name, getattr(self, name))
        optional(COUNT).check("num_fewshot", self.num_fewshot)
        if self.examples and self.num_fewshot:
            raise ValueError("All rows of `examples` are used, so remove `num_fewshot`.")
        self.refuse_streaming("Rows are drawn from all of the data")

    def load_splits(self, transform: Transform | None = None) -> tuple[Dataset, Dataset | None]:
        """The rows that these arguments name, and the held-out rows or None. `transform` maps each as it is read."""
        template = template_of(self)

        def keys(rows: Dataset) -> list[str]:
            """Rows that the template turns into the same prompt stay on one side of a split."""
            return prompt_keys(rows if template is None else template.apply(rows, "train"))

        return load_splits(self, self.seed, transform=transform, feedback=False, keys=keys)


@dataclass(frozen=True)
class ExampleOrder:
    """What `order_examples` found. `print` compares it with the given order and with random ones.

    Attributes:
        examples: The examples in the best order.
        order: Their indices in the given order.
        evaluations: How many orders were tried.
        orders: The `search_loss`, the `held_out_loss` and for choices the `held_out_accuracy`, each for the "given"
            order, the mean of the "random" ones, and the "found" one.
        held_out_loss_change: From the given order to the found one.
    """

    examples: list[Row]
    order: list[int]
    evaluations: int
    orders: dict[str, dict[str, float]]
    held_out_loss_change: Estimate

    def __str__(self) -> str:
        titles = [name.replace("held_out", "held-out").replace("_", " ") for name in self.orders["found"]]
        rows = [[name, *(f"{value:.4f}" for value in figures.values())] for name, figures in self.orders.items()]
        value, low, high = self.held_out_loss_change
        interval = "" if low is None else f" (95% interval {low:+.4f} to {high:+.4f})"
        return (
            f"{aligned([['order', *titles], *rows])}\nThe held-out loss changes by {value:+.4f}{interval}.\n"
            f"The best of {self.evaluations} orders is {self.order}."
        )


def order_examples(
    args: OrderArguments,
    train_dataset: Dataset | None = None,
    eval_dataset: Dataset | None = None,
    *,
    progress: bool = True,
) -> ExampleOrder:
    """Find the order of few-shot examples with the lowest loss, as `hf-optim order_examples` does.

    `args.output_dir` gets the ordered examples and the results. Scores are cached, so a stopped run goes on.

    Args:
        args: The model, and the settings of the search.
        train_dataset: Rows with a `prompt` and either a `completion` or `choices` and a `label`, or with the columns of
            the template. By default they are read as the `dataset_*` fields of `args` say.
        eval_dataset: The rows that judge the result. By default further rows of `train_dataset`.
        progress: Show bars.
    """
    rows = _draw_rows(args, *given_or_loaded(args, train_dataset, eval_dataset, args.load_splits))
    count = len(rows.examples)
    with _FewShotLoss(args, rows) as loss, _claim_folder(loss, rows, args) as claimed:
        found = birkhoff.minimize(
            loss, count, range(count), max_evaluations=args.max_evaluations, seed=args.seed, progress=progress
        )
        result = _compare(loss, found, rows, args, progress)
        _save(result, rows, args, claimed)
    return result


# The examples, the rows that they are judged on, and the prompts made of both.


class _Rows(NamedTuple):
    """No prompt occurs twice in them. Each has `choices` and the index `label`, or a `completion`."""

    examples: list[Row]
    search: list[Row]
    held_out: list[Row]


def _draw_rows(args: OrderArguments, train: Dataset, test: Dataset | None) -> _Rows:
    template, rng, seen = template_of(args), random.Random(args.seed), set[str]()
    if template is not None:
        train, test = template.apply(train, "train"), None if test is None else template.apply(test, "eval")
    elif "prompt" not in train.column_names:
        raise ValueError(
            f"The data has the columns {train.column_names}, and no `prompt`. Set `template` or `prompt_template`."
        )

    def unseen(rows: Dataset, name: str) -> Iterator[Row]:
        for index in rng.sample(range(len(rows)), len(rows)):
            row = _checked(rows[index], f"Row {index} of the {name} data")
            if (key := digest(row["prompt"])) not in seen:
                seen.add(key)
                yield row

    pool = unseen(train, "train")
    examples = _own_examples(args, template) or list(islice(pool, args.num_fewshot or _DEFAULT_FEWSHOT))
    seen.update(digest(row["prompt"]) for row in examples)
    search = list(islice(pool, args.search_rows))
    held_out = list(islice(pool if test is None else unseen(test, "held-out"), args.held_out_rows))
    rows = _Rows(examples, search, held_out)
    counts = f"{len(examples)} examples, {len(search)} rows to search on and {len(held_out)} held-out rows"
    if len(examples) < 2 or not search or not held_out:
        raise ValueError(
            f"The distinct prompts give {counts}. At least 2 examples and one row of each other kind are needed. Add "
            "rows, or change `num_fewshot` or `search_rows`."
        )
    if len({(isinstance(row["prompt"], str), "choices" in row) for part in rows for row in part}) > 1:
        raise ValueError("The rows mix text with messages, or `choices` with `completion`. Give all rows one form.")
    if len(search) < args.search_rows or len(held_out) < args.held_out_rows:
        logger.warning("The data has few distinct prompts, so there are only %s.", counts)
    return rows


def _own_examples(args: OrderArguments, template: Template | None) -> list[Row]:
    """In the data's columns, or as `order_examples` saves them."""
    if not args.examples:
        return []
    rows = load_rows(args.examples, encoding=args.dataset_encoding)
    if set(rows.column_names) not in ({"prompt", "completion"}, {"prompt", "choices", "label"}):
        rows = renamed(rows, column_mapping(args.dataset_columns), args.examples)
        rows = rows if template is None else template.apply(rows, "examples")
    return [_checked(row, f"Row {index} of {args.examples}") for index, row in enumerate(rows)]


def _checked(row: Row, place: str) -> Row:
    prompt, completion = row.get("prompt"), row.get("completion")
    try:
        if not prompt or not isinstance(prompt, str | list):
            raise ValueError("`prompt` must be text or a list of messages.")
        if template_kwargs_of(row):
            raise ValueError(
                "rows that share a prompt cannot have their own `tools` or `chat_template_kwargs`. Remove those."
            )
        if row.get("choices") is not None:
            if (label := label_index(row["choices"], row.get("label"))) == NO_LABEL:
                raise ValueError("`label` is missing or −1. Use a split with labels, as set by `dataset_test_split`.")
            return {"prompt": prompt, "choices": row["choices"], "label": label}
        if not completion or not isinstance(completion, type(prompt)):
            raise ValueError("it needs a `completion` in the form of its `prompt`, or `choices` and a `label`.")
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    return {"prompt": prompt, "completion": completion}


def _answers_of(row: Row) -> list[Any]:
    if "completion" in row:
        return [row["completion"]]
    return [text if isinstance(row["prompt"], str) else as_messages(text, "assistant") for text in row["choices"]]


def few_shot_prompt(examples: Sequence[Row], prompt: Text, separator: str) -> Text:
    """The solved examples, then `prompt`. A system message that they share with it stands once, at the start."""
    solved = [row["prompt"] + _answers_of(row)[row.get("label", 0)] for row in examples]
    if isinstance(prompt, str):
        return separator.join([*solved, prompt])
    system = [message for message in prompt[:1] if message["role"] == "system"]
    return system + [message for turns in (*solved, prompt) for message in turns if message not in system]


# The search's objective: a language model's loss under an order of the examples.


class _Measures(NamedTuple):
    """For each row. Completions have no `is_right`."""

    losses: NDArray[np.float64]
    is_right: NDArray[np.bool_] | None


class _FewShotLoss(ExitStack):
    """From an order of the examples to the mean loss of the search rows. The model is loaded at the first cache miss.

    A completion's loss is its negative log-probability per token. For choices it is the cross-entropy of those scores.
    """

    def __init__(self, args: OrderArguments, rows: _Rows) -> None:
        super().__init__()
        self._args, self._rows = args, rows
        device = process_device()
        if rank_and_world_size()[1] > 1:
            raise ValueError("The search runs in one process. Start it with `python`.")
        spec = SourceModel(args.model_name_or_path, model_init_kwargs={"dtype": args.dtype} if args.dtype else {})
        source = Source.of(spec, trust_remote_code=args.trust_remote_code)
        self._encoder = Encoder(source.tokenizer)
        self._pass = source.scoring_pass(cache_root(args.cache_dir), device, args.batch_size)
        # A pass would open the model, and read the cache, anew for each order.
        self._cache = score_cache(self._pass.cache_dir, self._pass.model_key)
        self._engine: Engine | None = None
        encoded = self._encode(range(len(rows.examples)), rows.search + rows.held_out)
        longest = max(len(prompt) + max(map(len, answers)) for prompt, answers in encoded)
        if longest > (context := context_length(source.config) or longest):
            raise ValueError(
                f"The examples and a row take {longest:,} tokens, but the model reads {context:,}. Use fewer or "
                "shorter examples."
            )
        self.identity = {"model_name_or_path": self._pass.model_key, "tokenised rows": digest(encoded)}

    def __call__(self, order: Order) -> float:
        return float(self.measure(order, self._rows.search).losses.mean())

    def measure(self, order: Order, rows: list[Row]) -> _Measures:
        encoded, size = self._encode(order, rows), self._args.batch_size
        scores = [each for start in range(0, len(rows), size) for each in self._scores(encoded[start : start + size])]
        if "completion" in rows[0]:
            return _Measures(-np.concatenate(scores), None)
        pairs = [(each, row["label"]) for each, row in zip(scores, rows, strict=True)]
        losses = np.array([np.logaddexp.reduce(each) - each[label] for each, label in pairs])
        return _Measures(losses, np.array([each.argmax() == label for each, label in pairs]))

    def _encode(self, order: Order, rows: list[Row]) -> list[Encoded]:
        examples, encoded = [self._rows.examples[index] for index in order], []
        for row in rows:
            prompt, answers = few_shot_prompt(examples, row["prompt"], self._args.separator), _answers_of(row)
            # No plain-text example ends in EOS, so the answer does not either.
            is_open = isinstance(prompt, str) or "choices" in row
            unfinished = frozenset(range(len(answers)) if is_open else ())
            encoded.append(self._encoder.encode(Example(prompt, answers, unfinished=unfinished)))
        return encoded

    def _scores(self, batch: list[Encoded]) -> list[NDArray[np.float64]]:
        """Each answer's log-probability per token."""
        keys, known = [sequence_keys(row) for row in batch], self._cache.entries
        flat = [key for group in keys for key in group]
        if not all(key in known for key in flat):
            self._engine = self._engine or self.enter_context(self._pass.open_engine())
            self._cache.add(dict(zip(flat, self._pass._score(self._engine, batch), strict=True)))
        return [
            np.array([known[key] / len(ids) for key, ids in zip(group, row.completion_ids, strict=True)])
            for group, row in zip(keys, batch, strict=True)
        ]


# The output folder, and the comparison of the orders.


def _claim_folder(loss: _FewShotLoss, rows: _Rows, args: OrderArguments) -> AbstractContextManager[Claim]:
    def is_same_run(folder: Path) -> bool:
        """For a folder without `_owner.json`, as the first release left it."""
        with suppress(OSError, ValueError), read_record(folder / "results.json", _FORMAT_VERSION) as stored:
            sizes = {name: len(part) for name, part in rows._asdict().items()}
            if (stored["model"], stored["rows"]) == (args.model_name_or_path, sizes):
                return abs(stored["orders"]["given"]["search_loss"] - loss(range(len(rows.examples)))) < 1e-4
        return False

    settings = {name: getattr(args, name) for name in ("separator", "max_evaluations", "random_orders", "seed")}
    return claim(
        args.output_dir,
        "order_examples",
        {"dataset_name": rows, **loss.identity, **settings},
        results=_RESULTS,
        inputs=[args.model_name_or_path, args.dataset_name, args.eval_dataset_name, args.examples],
        overwrite=args.overwrite_output_dir,
        recognise=is_same_run,
    )


def _compare(
    loss: _FewShotLoss, found: birkhoff.BirkhoffResult, rows: _Rows, args: OrderArguments, progress: bool
) -> ExampleOrder:
    """The given order, random ones and the found one, on the rows that the search never saw."""
    rng, count = np.random.default_rng(args.seed), len(rows.examples)
    orders = [np.arange(count), *(rng.permutation(count) for _ in range(args.random_orders)), found.permutation]
    bar = tqdm(orders, "Held-out rows", disable=not progress)
    given, *others, best = (loss.measure(order, rows.held_out) for order in bar)
    figures = {"given": _means([given], [loss(orders[0])])}
    if others:
        figures["random"] = _means(others, [loss(order) for order in orders[1:-1]])
    figures["found"] = _means([best], [found.value])
    order, difference = (
        found.permutation.tolist(),
        change(Observed("mean", given.losses), Observed("mean", best.losses)),
    )
    return ExampleOrder([rows.examples[index] for index in order], order, found.steps, figures, difference)


def _means(held_out: list[_Measures], search_losses: list[float]) -> dict[str, float]:
    means = {"search_loss": np.mean(search_losses), "held_out_loss": np.mean([each.losses for each in held_out])}
    if are_right := [each.is_right for each in held_out if each.is_right is not None]:
        means["held_out_accuracy"] = np.mean(are_right)
    return {name: float(mean) for name, mean in means.items()}


def _save(result: ExampleOrder, rows: _Rows, args: OrderArguments, claimed: Claim) -> None:
    folder, examples = claimed.path, result.examples
    if claimed.is_same_run and not claimed.leftovers and _has_order(folder, result.order):
        return  # the user may have edited the prompt since
    write_text(folder / "examples.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in examples))
    if isinstance(examples[0]["prompt"], str):
        write_text(folder / "prompt.txt", str(few_shot_prompt(examples, "", args.separator)))
    record = {
        "model": args.model_name_or_path,
        "order": result.order,
        "evaluations": result.evaluations,
        "rows": {name: len(part) for name, part in rows._asdict().items()},
        "orders": result.orders,
        "held_out_loss_change": result.held_out_loss_change._asdict(),
    }
    write_record(folder / "results.json", _FORMAT_VERSION, record)


def _has_order(folder: Path, order: list[int]) -> bool:
    with suppress(OSError, ValueError), read_record(folder / "results.json", _FORMAT_VERSION) as stored:
        return stored["order"] == order and (folder / "examples.jsonl").exists()
    return False
