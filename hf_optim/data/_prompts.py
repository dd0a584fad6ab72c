"""Finds the prompt of a row, wherever its layout keeps it."""

from typing import Any

from hf_optim.data._columns import CONVERSATION, SYNONYMS
from hf_optim.data._errors import Row, RowError, brief
from hf_optim.data._messages import (
    Messages,
    Text,
    as_messages,
    history_messages,
    parse_transcript,
    shared_characters,
    split_conversations,
    starts_with,
    to_text,
)
from hf_optim.data._values import to_list


def only_one(row: Row, names: tuple[str, ...], meaning: str) -> str | None:
    """The one of `names` that the row has."""
    found = [name for name in names if name in row]
    if len(found) > 1:
        raise RowError(f"each of {found} could be the {meaning}. Choose with columns={{{meaning!r}: {found[0]!r}}}.")
    return found[0] if found else None


def read_conversation(value: Any, column: str) -> Messages:
    text = parse_transcript(value) if isinstance(value, str) else value
    return as_messages(to_text(to_list(text, column), column), "user")


def take_prompt(row: Row, completions: list[Text]) -> Text | None:
    """Remove the prompt's columns from `row` and return the prompt; None if it is implicit in the completions."""
    if "prompt" in row:
        return to_text(row.pop("prompt"), "prompt")
    if column := only_one(row, SYNONYMS["prompt"], "prompt"):
        prompt = to_text(row.pop(column), column)
        if column == "instruction" and isinstance(prompt, str) and "input" in row:
            addition = row.pop("input")
            if not isinstance(addition, str):
                raise RowError(f"`input` is {brief(addition)}. Write a string, in quotes.")
            return "\n".join(filter(None, (prompt, addition)))
        return prompt
    if not _is_whole(completions[0]) and (column := only_one(row, CONVERSATION, "prompt")):
        return read_conversation(row.pop(column), column)
    if "input" not in row:
        return None
    request = row.pop("input")
    if isinstance(request, dict) and "messages" in request:  # OpenAI's format keeps the tools here too
        row.update({key: value for key, value in request.items() if key != "messages" and value is not None})
        request = request["messages"]
    return to_text(request, "input")


def _is_whole(completion: Text) -> bool:
    return isinstance(completion, list) and len(completion) > 1 and completion[0]["role"] in ("system", "user")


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


def remove_repeated(prompt: Text, completions: list[Text]) -> tuple[Text, list[Text]]:
    """Where completions are whole conversations, move the turns that repeat the prompt out of them."""
    whole = [text for text in completions if isinstance(text, list) and _is_whole(text)]
    if not whole:
        return prompt, completions
    if isinstance(prompt, str):
        shared, _ = split_conversations(whole)
        if not any(_says(message, prompt) for message in shared):
            raise RowError(
                f"the prompt {brief(prompt)} is not one of the turns that the conversations share. Correct it, or "
                "take the prompt from the conversations with columns={'prompt': None}."
            )
        prompt = shared
    length = len(prompt)
    return prompt, [
        text[length:] if isinstance(text, list) and len(text) > length and starts_with(text, prompt) else text
        for text in completions
    ]


def _says(message: dict[str, Any], text: str) -> bool:
    return isinstance(content := message.get("content"), str) and text.strip() in content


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
