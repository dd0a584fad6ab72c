"""Converts one row of any layout to a standard row."""

from functools import partial
from typing import Any, Literal

from hf_optim.data._columns import CONVERSATION, CONVERTED, KNOWN, LABEL, PAIR, STANDARD, SYNONYMS, ColumnNames
from hf_optim.data._errors import Doubts, Place, Row, RowError, Warn, error_at
from hf_optim.data._messages import Text, as_messages, is_message, to_text
from hf_optim.data._prompts import (
    add_context,
    check_unused_text,
    only_one,
    read_conversation,
    split_implicit,
    take_prompt,
)
from hf_optim.data._repeats import remove_repeated
from hf_optim.data._values import LabelReader, scores_from_ranks, to_list, to_number

# Marks a flat row until it joins its group: "score" or "rank", whichever its one-item `scores` holds.
FLAT = "__flat__"

_FORMS = (
    ("chosen", "rejected"),
    ("completion", "label"),
    ("completions", "scores"),
    ("completions", "ranks"),
    ("completion", "score"),
    ("completion", "rank"),
)
_SIGNALS = ("label", "score", "rank")
_EXPECTED = "chosen + rejected, completion + label, completion + score or rank, or completions + scores or ranks"
_MEANINGS = {synonym: name for name, synonyms in SYNONYMS.items() for synonym in synonyms}
_NOT_ALWAYS_PRESENT = CONVERTED.union(STANDARD)


def row_kind(row: Row) -> Literal["pairwise", "binary", "scalar"]:
    """The kind of feedback that a standard row holds."""
    pair, binary, scalar = (row.get(first) is not None and row.get(second) is not None for first, second in _FORMS[:3])
    if pair + binary + scalar != 1:
        filled = [name for name, value in row.items() if value is not None]
        raise ValueError(
            f"A row needs exactly one of chosen + rejected, completion + label and completions + scores, but this one "
            f"has {filled}. Read the data with `load_feedback`."
        )
    return "pairwise" if pair else "binary" if binary else "scalar"


def is_ranked_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not is_message(value[0])


class RowConverter:
    """Converts the rows of one data set, and holds the choices that must be the same for all of them."""

    def __init__(self, names: ColumnNames, *, conversational: bool = False, rankings_are_pairs: bool = False) -> None:
        self.names = names
        self.conversational = conversational
        self.rankings_are_pairs = rankings_are_pairs
        self._doubts = Doubts()
        self._read_label = LabelReader()

    def __call__(self, place: Place, source: Row) -> Row:
        """The standard row, without the columns of the other kinds."""
        try:
            return self._convert(source, partial(self._doubts.warn, place))
        except RowError as error:
            raise error_at(place, error) from None

    def _convert(self, source: Row, warn: Warn) -> Row:
        renamed = self.names.rename(source)
        # pandas writes NaN for null. A weight of NaN is more likely a failed division.
        row = {
            name: value
            for name, value in renamed.items()
            if name not in _NOT_ALWAYS_PRESENT or (value is not None and (value == value or name == "weight"))
        }
        if not row.keys().isdisjoint(CONVERTED):
            self._adopt_synonyms(row)
            if "rejected" in row and "chosen" not in row and "chosen" not in renamed:
                _adopt_chosen(row)
        form = _form(row, source, self.names)
        texts, feedback = self._take_feedback(row, form)

        prompt = take_prompt(row, list(texts.values()), is_instruction=self.names.prompt_is_instruction)
        if prompt is not None:
            prompt, completions = remove_repeated(prompt, list(texts.values()))
        elif split := split_implicit(list(texts.values()), plain_pair="chosen" in texts and "prompt" not in renamed):
            prompt, completions = split
            if isinstance(prompt, str):
                check_unused_text(row, prompt, warn)
            else:  # what a second reading would refuse is refused now
                prompt, completions = remove_repeated(prompt, completions)
        elif column := _empty_cells(source, self.names).get("prompt"):
            raise _empty_cell_error(column)
        else:
            raise RowError(
                f"the row has no prompt, and its texts do not start with one. The columns found are {list(source)}. "
                "Fill in `prompt`, or name its column with columns={'prompt': 'your column'}."
            )
        prompt = add_context(row, prompt)
        if self.conversational or isinstance(prompt, list) or any(isinstance(text, list) for text in completions):
            prompt = as_messages(prompt, "user")
            completions = [as_messages(text, "assistant") for text in completions]

        answers = {"completions": completions} if "scores" in feedback else dict(zip(texts, completions, strict=True))
        if "weight" in renamed:
            feedback["weight"] = _weight(row.pop("weight", 1.0))
        return {"prompt": prompt, **answers, **feedback, **row}

    def _adopt_synonyms(self, row: Row) -> None:
        is_rated = "completion" in row and not row.keys().isdisjoint(_SIGNALS)
        for name in () if is_rated or "completions" in row else ("chosen", "rejected"):
            if name not in row and (synonym := only_one(row, SYNONYMS[name], name)):
                row[name] = row.pop(synonym)
        if any("completion" not in form and row.keys() >= set(form) for form in _FORMS):
            return  # beside complete feedback, a column such as `answer` is a note
        lacks_completions = "completions" not in row and ("scores" in row or "ranks" in row)
        if lacks_completions and (synonym := only_one(row, SYNONYMS["completions"], "completions")):
            row["completions"] = row.pop(synonym)
        if "completions" not in row and is_ranked_list(row.get("output")):
            self._adopt_ranked_list(row)
            return
        if row.keys().isdisjoint(_SIGNALS) and (synonym := only_one(row, SYNONYMS["label"], "label")):
            row["label"] = row.pop(synonym)
        if row.keys().isdisjoint(("completion", "completions", "chosen", "rejected")):
            if synonym := only_one(row, SYNONYMS["completion"], "completion"):
                row["completion"] = row.pop(synonym)
            elif column := only_one(row, CONVERSATION, "messages"):
                _adopt_conversation(row, column)

    def _adopt_ranked_list(self, row: Row) -> None:
        outputs = row.pop("output")
        if "scores" in row or "ranks" in row:
            row["completions"] = outputs
        elif self.rankings_are_pairs and len(outputs) == 2:
            row["chosen"], row["rejected"] = outputs
        else:
            row["completions"], row["ranks"] = outputs, list(range(len(outputs)))

    def _take_feedback(self, row: Row, form: tuple[str, str]) -> tuple[dict[str, Text], Row]:
        """Remove the completions and their verdict from `row`."""
        answer, signal = form
        if answer == "chosen":
            return {name: to_text(row.pop(name), name) for name in PAIR if name in row}, {}
        if answer == "completion":
            texts = {answer: to_text(row.pop(answer), answer)}
            if signal == "label":
                return texts, {"label": self._read_label(row.pop(signal))}
            return texts, {"scores": [to_number(row.pop(signal), signal)], FLAT: signal}
        completions = to_list(row.pop(answer), answer)
        numbers = [to_number(value, signal) for value in to_list(row.pop(signal), signal)]
        if not completions or len(completions) != len(numbers):
            raise RowError(
                f"the row has {len(completions)} completions and {len(numbers)} {signal}. Give at least one "
                "completion, and one number for each."
            )
        texts = {str(index): to_text(text, answer) for index, text in enumerate(completions)}
        return texts, {"scores": numbers if signal == "scores" else scores_from_ranks(numbers)}


def _adopt_chosen(row: Row) -> None:
    """ms-swift names only the rejected answer: the chosen one is the response, or ends the conversation."""
    if synonym := only_one(row, SYNONYMS["completion"], "chosen"):
        row["chosen"] = row.pop(synonym)
    elif column := only_one(row, CONVERSATION, "messages"):
        last = read_conversation(row[column], column)[-1]
        if last["role"] == "assistant":
            row["chosen"] = [last]


def _adopt_conversation(row: Row, column: str) -> None:
    """A conversation whose last turn is the completion, and may carry the verdict."""
    *earlier, last = read_conversation(row.pop(column), column)
    if last["role"] != "assistant":
        raise RowError(f"`{column}` ends with a turn of {last['role']!r}. End it with the assistant's rated answer.")
    for key in (*LABEL, "score"):
        if last.get(key) is not None:
            verdict, name = last.pop(key), "score" if key == "score" else "label"
            if row.setdefault(name, verdict) != verdict:
                raise RowError(f"the row's `{name}` and the `{key}` of its last turn differ. Keep one of them.")
    # What is left of these keys is Arrow's padding.
    row["completion"] = [
        {key: value for key, value in message.items() if value is not None or key not in (*LABEL, "score")}
        for message in (*earlier, last)
    ]


def _empty_cells(source: Row, names: ColumnNames) -> dict[str, str]:
    """Our name and the data's for each column without a value."""
    return {
        _MEANINGS.get(ours, ours): theirs
        for ours, (theirs, value) in zip(names.resolve(source), source.items(), strict=True)
        if value is None or (isinstance(value, float) and value != value)
    }


def _empty_cell_error(column: str) -> RowError:
    return RowError(
        f"the `{column}` cell is empty. Fill it in, or remove the row. (In a workbook, a formula is empty until a "
        "spreadsheet program has saved its value.)"
    )


def _form(row: Row, source: Row, names: ColumnNames) -> tuple[str, str]:
    forms = [form for form in _FORMS if form[0] in row and form[1] in row]
    if len(forms) > 1:
        raise RowError(
            f"the row fits {' and '.join(' + '.join(form) for form in forms)}. Empty the cells of all but one, or set "
            f"a column aside with columns={{{forms[-1][1]!r}: None}}."
        )
    if not forms:
        empty = _empty_cells(source, names)
        gaps = [[name for name in form if name not in row] for form in _FORMS]
        if fillable := [gap for gap in gaps if empty.keys() >= set(gap)]:
            raise _empty_cell_error(empty[min(fillable, key=len)[0]])
        known = [theirs for theirs, ours in zip(source, names.resolve(source), strict=True) if ours in KNOWN]
        filled = [name for name in known if source[name] is not None]
        raise RowError(
            f"the row holds no complete feedback: it needs {_EXPECTED}, and has {filled or 'none of them'}. The "
            f"columns found are {list(source)}. Fill in what is missing, or map your names, as in "
            "columns={'prompt': 'question', 'chosen': 'good', 'rejected': 'bad'}."
        )
    if stray := [name for name in ("chosen", "rejected", "completion") if name in row and name not in forms[0]]:
        raise RowError(
            f"the row has {' + '.join(forms[0])}, and also {stray}. Empty that cell, or set the column aside with "
            f"columns={{{stray[0]!r}: None}}."
        )
    return forms[0]


def _weight(value: Any) -> float:
    weight = to_number(value, "weight")
    if weight < 0:
        raise RowError(f"`weight` is {weight}. Write a number of at least 0, or leave it empty for 1.")
    return weight
