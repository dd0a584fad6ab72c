"""Converting one row of any layout to a standard row."""

import re
from functools import partial
from typing import Any, Literal

from hf_optim.data.columns import (
    CONVERSATION,
    CONVERTED,
    KNOWN,
    LABEL,
    PAIR,
    SET_ASIDE,
    STANDARD,
    SYNONYMS,
    ColumnNames,
    LabelReader,
    scores_from_ranks,
    to_list,
    to_number,
)
from hf_optim.data.errors import Place, Row, RowError, Warn, WarnOnce, brief, error_at
from hf_optim.data.messages import (
    Messages,
    Text,
    as_messages,
    history_messages,
    is_message,
    is_whole,
    parse_transcript,
    remove_repeated,
    same_turns,
    says,
    shared_characters,
    split_conversations,
    starts_with,
    to_text,
)

_NOTE_NAME = re.compile(
    r"(.*[\s_-])?(id|uuid|source|origin|dataset|subset|split|category|domain|language|model|annotator|date)", re.I
)
_IDENTIFIER = re.compile(r"[\w./:@-]+", re.ASCII)
_NUMERAL = re.compile(r"[\d\s.,-]*")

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


# Finding the prompt


def _only_one(row: Row, names: tuple[str, ...], meaning: str) -> str | None:
    """The one of `names` that the row has."""
    found = [name for name in names if name in row]
    if len(found) > 1:
        raise RowError(f"each of {found} could be the {meaning}. Choose with columns={{{meaning!r}: {found[0]!r}}}.")
    return found[0] if found else None


def _read_conversation(value: Any, column: str) -> Messages:
    text = parse_transcript(value) if isinstance(value, str) else value
    return as_messages(to_text(to_list(text, column), column), "user")


def _take_prompt(row: Row, completions: list[Text], *, is_instruction: bool) -> Text | None:
    """Remove the prompt's columns from `row` and return the prompt; None if it is implicit in the completions."""
    column = "prompt" if "prompt" in row else _only_one(row, SYNONYMS["prompt"], "prompt")
    if column:
        prompt = to_text(row.pop(column), column)
        if isinstance(prompt, list):
            return prompt
        if "input" in row and (is_instruction or column == "instruction"):
            addition = row.pop("input")
            if not isinstance(addition, str):
                raise RowError(f"`input` is {brief(addition)}. Write a string, in quotes.")
            prompt = "\n".join(filter(None, (prompt, addition)))
        elif isinstance(row.get("input"), str) and row["input"].strip() not in prompt:
            raise RowError(
                "`input` is not part of the prompt. To join it as in Alpaca, name the prompt's column in "
                "columns={'instruction': 'your column'}; to leave it out, pass columns={'input': None}."
            )
        return prompt if is_whole(completions[0]) else _with_earlier_turns(prompt, row, completions)
    if not is_whole(completions[0]) and (column := _only_one(row, CONVERSATION, "prompt")):
        conversation = _without_answer(_read_conversation(row.pop(column), column), completions)
        if conversation[-1]["role"] == "assistant":
            raise RowError(
                f"`{column}` ends with an assistant turn that is none of the row's answers. End it with the turn "
                "that they reply to."
            )
        return conversation
    if "input" not in row:
        return None
    request = row.pop("input")
    if isinstance(request, dict) and "messages" in request:  # OpenAI's format keeps the tools here too
        row.update({key: value for key, value in request.items() if key != "messages" and value is not None})
        request = request["messages"]
    prompt = to_text(request, "input")
    return prompt if isinstance(prompt, str) else _without_answer(prompt, completions)


def _without_answer(conversation: Messages, completions: list[Text]) -> Messages:
    for completion in completions:
        answer = as_messages(completion, "assistant")
        if len(answer) < len(conversation) and same_turns(conversation[-len(answer) :], answer):
            return conversation[: -len(answer)]
    return conversation


def _with_earlier_turns(prompt: str, row: Row, completions: list[Text]) -> Text:
    """The conversation beside a string prompt, if it repeats the prompt and adds to it."""
    for column in (name for name in CONVERSATION if name in row):
        try:
            turns = _without_answer(_read_conversation(row[column], column), completions)
        except RowError:
            continue  # a note that only shares the name
        candidates = turns
        if turns[-1]["role"] == "assistant":  # some other answer, which has to follow the prompt directly
            turns, candidates = turns[:-1], turns[-2:-1]
        if any(turn["role"] == "user" and says(turn, prompt) for turn in candidates):
            return prompt if same_turns(turns, as_messages(prompt, "user")) else turns
        raise RowError(
            f"`{column}` does not lead up to the prompt, so its turns would be lost. Use them with "
            f"columns={{'prompt': {column!r}}}, or set them aside with columns={{{column!r}: None}}."
        )
    return prompt


def _check_unused_text(row: Row, guessed_prompt: str, warn: Warn) -> None:
    """Answers often start alike, so their common start is no prompt if another column may hold the real one."""
    for name, value in row.items():
        if name in KNOWN or name.startswith(SET_ASIDE) or not _is_other_text(value, guessed_prompt):
            continue
        message = (
            f"there is no prompt column, and the common start of `chosen` and `rejected` leaves out {name!r}. If that "
            f"is the prompt, pass columns={{'prompt': {name!r}}}; if not, set it aside with columns={{{name!r}: None}}."
        )
        if not (_NOTE_NAME.fullmatch(name) or (isinstance(value, str) and _IDENTIFIER.fullmatch(value))):
            raise RowError(message)
        warn(message)  # the column looks like an id or a note


def _is_other_text(value: Any, prompt: str) -> bool:
    if isinstance(value, str):
        return not _NUMERAL.fullmatch(value) and value.strip() not in prompt
    return isinstance(value, list) and any(map(is_message, value))


def _split_implicit(texts: list[Text], *, plain_pair: bool) -> tuple[Text, list[Text]] | None:
    """The prompt that whole texts start with, and the rest of each. None if there is no such prompt."""
    conversations = [text for text in map(parse_transcript, texts) if isinstance(text, list)]
    if len(conversations) == len(texts):
        shared, rests = split_conversations(conversations)
        return (shared, list(rests)) if shared else None
    strings = [text for text in texts if isinstance(text, str)]
    if plain_pair and len(strings) == len(texts) and (length := shared_characters(strings[0], strings[1])):
        prompt = strings[0][:length]
        # A pivot may be whole, like the pair, or only a completion.
        return prompt, [text.removeprefix(prompt) for text in strings]
    return None


def _add_context(row: Row, prompt: Text) -> Text:
    """Move the system prompt and the earlier turns from `row` to the front of the prompt."""
    systems = [row.pop(name, "") for name in ("system", "system_prompt")]
    systems = [text for text in systems if text != ""]
    history = history_messages(row.pop("history", None) or [])
    if not systems and not history:
        return prompt
    messages = as_messages(prompt, "user")
    if not starts_with(messages, history) or len(messages) == len(history):
        start = int(messages[0]["role"] == "system")
        messages = messages[:start] + history + messages[start:]
    for system in reversed(systems):
        opening = as_messages(to_text(system, "system"), "system")
        if not starts_with(messages, opening):
            messages = opening + messages
    return messages


# Converting the row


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
        self._warnings = WarnOnce()
        self._read_label = LabelReader()

    def __call__(self, place: Place, source: Row) -> Row:
        """The standard row, without the columns of the other kinds."""
        try:
            return self._convert(source, partial(self._warnings.warn, place))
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

        prompt = _take_prompt(row, list(texts.values()), is_instruction=self.names.prompt_is_instruction)
        if prompt is not None:
            prompt, completions = remove_repeated(prompt, list(texts.values()))
        elif split := _split_implicit(list(texts.values()), plain_pair="chosen" in texts and "prompt" not in renamed):
            prompt, completions = split
            if isinstance(prompt, str):
                _check_unused_text(row, prompt, warn)
            else:  # what a second reading would refuse is refused now
                prompt, completions = remove_repeated(prompt, completions)
        elif column := _empty_cells(source, self.names).get("prompt"):
            raise _empty_cell_error(column)
        else:
            raise RowError(
                f"the row has no prompt, and its texts do not start with one. The columns found are {list(source)}. "
                "Fill in `prompt`, or name its column with columns={'prompt': 'your column'}."
            )
        prompt = _add_context(row, prompt)
        if self.conversational or isinstance(prompt, list) or any(isinstance(text, list) for text in completions):
            prompt = as_messages(prompt, "user")
            completions = [as_messages(text, "assistant") for text in completions]

        answers = {"completions": completions} if "scores" in feedback else dict(zip(texts, completions, strict=True))
        if "weight" in renamed:
            feedback["weight"] = _weight(row.pop("weight", 1.0))
        return {"prompt": prompt, **answers, **feedback, **row}

    def _adopt_synonyms(self, row: Row) -> None:
        is_rated = "completion" in row and not row.keys().isdisjoint(_SIGNALS)
        if not is_rated and "completions" not in row:
            _adopt_synonym(row, "chosen")
            _adopt_synonym(row, "rejected")
        if any("completion" not in form and row.keys() >= set(form) for form in _FORMS):
            return  # beside complete feedback, a column such as `answer` is a note
        if "scores" in row or "ranks" in row:
            _adopt_synonym(row, "completions")
        if "completions" not in row and is_ranked_list(row.get("output")):
            self._adopt_ranked_list(row)
            return
        if row.keys().isdisjoint(_SIGNALS):
            _adopt_synonym(row, "label")
        if row.keys().isdisjoint(("completion", "completions", "chosen", "rejected")):
            _adopt_synonym(row, "completion")
            if "completion" not in row and (column := _only_one(row, CONVERSATION, "messages")):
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


def _adopt_synonym(row: Row, name: str) -> None:
    """If the row lacks the column `name`, rename its synonym, if there is one."""
    if name not in row and (synonym := _only_one(row, SYNONYMS[name], name)):
        row[name] = row.pop(synonym)


def _adopt_chosen(row: Row) -> None:
    """ms-swift names only the rejected answer: the chosen one is the response, or ends the conversation."""
    if synonym := _only_one(row, SYNONYMS["completion"], "chosen"):
        row["chosen"] = row.pop(synonym)
    elif column := _only_one(row, CONVERSATION, "messages"):
        last = _read_conversation(row[column], column)[-1]
        if last["role"] == "assistant":
            row["chosen"] = [last]


def _adopt_conversation(row: Row, column: str) -> None:
    """A conversation whose last turn is the completion, and may carry the verdict."""
    *earlier, last = _read_conversation(row.pop(column), column)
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
