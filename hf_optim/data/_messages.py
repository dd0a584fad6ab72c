"""Conversations: their spellings, and where the prompt ends."""

import re
from typing import Any

from hf_optim.data._errors import RowError, brief
from hf_optim.data._values import parse_literal, to_list

Messages = list[dict[str, Any]]
Text = str | Messages

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function_call")} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "observation": "tool",
}
_TRANSCRIPT_START = re.compile(r"\s*(Human|System):")
_TURN = re.compile(r"(?:\A\s*(System|Human)|\r?\n\r?\n(Human|Assistant)): ?")
_TURN_ON_NEXT_LINE = re.compile(r"(?:\A\s*(System|Human)|\r?\n(Human|Assistant)): ?")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or ("from" in value and "value" in value))


def is_role(value: Any) -> bool:
    return isinstance(value, str) and value.lower() in _ROLES


def to_text(value: Any, column: str) -> Text:
    """A string as it is; a message or a list of them as role/content messages."""
    if isinstance(value, str):
        return value
    if is_message(value):
        value = [value]
    if not isinstance(value, list) or not value or not all(map(is_message, value)):
        raise RowError(
            f"`{column}` is {brief(value)}. Write a string (in quotes, even if it is a number) or a list of messages "
            "with `role` and `content`."
        )
    return [_to_message(message, column) for message in value]


def _to_message(message: dict[str, Any], column: str) -> dict[str, Any]:
    if message.get("role") is None:
        others = {key: value for key, value in message.items() if key not in ("from", "value", "role", "content")}
        message = {"role": message.get("from"), "content": message.get("value"), **others}
    role, content = message["role"], message.get("content")
    has_content = isinstance(content, str | list) or (content is None and message.get("tool_calls"))
    if not isinstance(role, str) or not has_content:
        raise RowError(f"`{column}` holds the message {brief(message)}. Give it a `role` and a `content`, as strings.")
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        message = {**message, "content": "".join(part["text"] for part in content)}
    if role == "function_call" and isinstance(content, str) and (parsed := parse_literal(content)):
        calls = [{"type": "function", "function": call} for call in (parsed if isinstance(parsed, list) else [parsed])]
        return {**message, "role": "assistant", "content": "", "tool_calls": calls}
    return {**message, "role": _ROLES.get(role.lower(), role)}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def as_messages(text: Text, role: str) -> Messages:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def parse_transcript(text: Text) -> Text:
    """The turns of a `Human:`/`Assistant:` transcript. Anything else is returned as it is."""
    if not isinstance(text, str) or not _TRANSCRIPT_START.match(text) or "\nAssistant:" not in text:
        return text
    parts = (_TURN if re.search(r"\n\r?\nAssistant:", text) else _TURN_ON_NEXT_LINE).split(text)
    return [
        {"role": _ROLES[(first or later).lower()], "content": content}
        for first, later, content in zip(parts[1::3], parts[2::3], parts[3::3], strict=True)
    ]


def history_messages(history: Any) -> Messages:
    """Earlier turns, given as messages or as Alpaca's [question, answer] pairs."""
    messages: Messages = []
    for turn in to_list(history, "history"):
        if is_message(turn):
            messages.append(_to_message(turn, "history"))
        elif isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn):
            messages += as_messages(turn[0], "user") + as_messages(turn[1], "assistant")
        else:
            raise RowError(f"`history` holds {brief(turn)}. Write each turn as [question, answer] or as a message.")
    return messages


def _said(message: dict[str, Any]) -> dict[str, Any]:
    # Arrow pads a message with null for each key that another message of its column has.
    return {key: value for key, value in message.items() if value is not None}


def starts_with(messages: Messages, start: Messages) -> bool:
    return len(messages) >= len(start) and all(_said(a) == _said(b) for a, b in zip(messages, start, strict=False))


def same_turns(first: Messages, second: Messages) -> bool:
    """Whether the same is said, apart from white space around it and notes beside it."""
    return list(map(_gist, first)) == list(map(_gist, second))


def _gist(message: dict[str, Any]) -> tuple[Any, ...]:
    content = message.get("content") or ""
    return message["role"], content.strip() if isinstance(content, str) else content, message.get("tool_calls") or None


def says(message: dict[str, Any], text: str) -> bool:
    return isinstance(content := message.get("content"), str) and text.strip() in content


def is_whole(completion: Text) -> bool:
    """Whether a completion is a conversation of its own, and not only the answer."""
    opening = ("system", "developer", "user")
    return isinstance(completion, list) and len(completion) > 1 and completion[0]["role"] in opening


def split_conversations(conversations: list[Messages]) -> tuple[Messages, list[Messages]]:
    """The turns that all share, and the rest of each: at least its last turn."""
    first, shared, longest = conversations[0], 0, min(map(len, conversations)) - 1
    while shared < longest and all(_said(other[shared]) == _said(first[shared]) for other in conversations):
        shared += 1
    return first[:shared], [conversation[shared:] for conversation in conversations]


def shared_characters(chosen: str, rejected: str) -> int:
    """The length of the prompt that `trl.extract_prompt` finds. Calling it would import torch."""
    for index, (a, b) in enumerate(zip(chosen, rejected, strict=False)):
        if a != b:
            return index - 1 if index and chosen[index - 1] == " " else index
    return max(min(len(chosen), len(rejected)) - 1, 0)
