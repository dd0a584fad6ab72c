"""Finds the prompt of a row, wherever its layout keeps it."""

import re
from typing import Any

from hf_optim.data._columns import CONVERSATION, KNOWN, SET_ASIDE, SYNONYMS
from hf_optim.data._errors import Row, RowError, Warn, brief
from hf_optim.data._messages import (
    Messages,
    Text,
    as_messages,
    history_messages,
    is_message,
    is_whole,
    parse_transcript,
    same_turns,
    says,
    shared_characters,
    split_conversations,
    starts_with,
    to_text,
)
from hf_optim.data._values import to_list

_NOTE_NAME = re.compile(
    r"(.*[\s_-])?(id|uuid|source|origin|dataset|subset|split|category|domain|language|model|annotator|date)", re.I
)
_IDENTIFIER = re.compile(r"[\w./:@-]+", re.ASCII)
_NUMERAL = re.compile(r"[\d\s.,-]*")


def only_one(row: Row, names: tuple[str, ...], meaning: str) -> str | None:
    """The one of `names` that the row has."""
    found = [name for name in names if name in row]
    if len(found) > 1:
        raise RowError(f"each of {found} could be the {meaning}. Choose with columns={{{meaning!r}: {found[0]!r}}}.")
    return found[0] if found else None


def read_conversation(value: Any, column: str) -> Messages:
    text = parse_transcript(value) if isinstance(value, str) else value
    return as_messages(to_text(to_list(text, column), column), "user")


def take_prompt(row: Row, completions: list[Text], *, is_instruction: bool) -> Text | None:
    """Remove the prompt's columns from `row` and return the prompt; None if it is implicit in the completions."""
    if column := "prompt" if "prompt" in row else only_one(row, SYNONYMS["prompt"], "prompt"):
        prompt = to_text(row.pop(column), column)
        if isinstance(prompt, list):
            return prompt
        if "input" in row and (is_instruction or column == "instruction"):
            addition = row.pop("input")
            if not isinstance(addition, str):
                raise RowError(f"`input` is {brief(addition)}. Write a string, in quotes.")
            prompt = "\n".join(filter(None, (prompt, addition)))
        elif isinstance(unused := row.get("input"), str) and unused.strip() not in prompt:
            raise RowError(
                "`input` is not part of the prompt. To join it as in Alpaca, name the prompt's column in "
                "columns={'instruction': 'your column'}; to leave it out, pass columns={'input': None}."
            )
        return prompt if is_whole(completions[0]) else _with_earlier_turns(prompt, row, completions)
    if not is_whole(completions[0]) and (column := only_one(row, CONVERSATION, "prompt")):
        conversation = _without_answer(read_conversation(row.pop(column), column), completions)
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
            turns = _without_answer(read_conversation(row[column], column), completions)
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


def check_unused_text(row: Row, guessed_prompt: str, warn: Warn) -> None:
    """Answers often start alike, so their common start is no prompt if another column may hold the real one."""
    for name, value in row.items():
        if name in KNOWN or name.startswith(SET_ASIDE) or not _is_other_text(value, guessed_prompt):
            continue
        doubt = (
            f"there is no prompt column, and the common start of `chosen` and `rejected` leaves out {name!r}. If that "
            f"is the prompt, pass columns={{'prompt': {name!r}}}; if not, set it aside with columns={{{name!r}: None}}."
        )
        if not (_NOTE_NAME.fullmatch(name) or (isinstance(value, str) and _IDENTIFIER.fullmatch(value))):
            raise RowError(doubt)
        warn(doubt)


def _is_other_text(value: Any, prompt: str) -> bool:
    if isinstance(value, str):
        return not _NUMERAL.fullmatch(value) and value.strip() not in prompt
    return isinstance(value, list) and any(map(is_message, value))


def split_implicit(texts: list[Text], *, plain_pair: bool) -> tuple[Text, list[Text]] | None:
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


def add_context(row: Row, prompt: Text) -> Text:
    """Move the system prompt and the earlier turns from `row` to the front of the prompt."""
    systems = [text for name in ("system", "system_prompt") if (text := row.pop(name, "")) != ""]
    history = history_messages(turns) if (turns := row.pop("history", None)) else []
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
