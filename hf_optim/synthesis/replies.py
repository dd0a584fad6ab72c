"""Reading the reply of an OpenAI-compatible API, whether it is streamed or comes whole."""

import json
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from hf_optim.scoring._reasoning import with_reasoning


class Reply(NamedTuple):
    text: str
    num_tokens: int
    is_cut: bool
    prompt_tokens: int | None


class PassingFault(Exception):
    """A fault that may be gone at the next try, after the pause that the server asked for."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class Refusal(Exception):
    """The server does not take the request as it is."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status, self.message = status, message


def read_reply(response: Any, abandoned: threading.Event) -> Reply:
    """From a `requests` response with the status 200. A whole reply reads as a stream of one event."""
    is_stream = "text/event-stream" in response.headers.get("Content-Type", "")
    thoughts, texts, usage, reason = list[str](), list[str](), dict[str, Any](), None
    try:
        for event in _events(response) if is_stream else [json.loads(response.content)]:
            if abandoned.is_set():  # closing the connection also frees the server
                raise PassingFault("the answer is no longer wanted")
            if error := event.get("error"):
                raise _fault_of(error)
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                if not choice.get("index"):
                    part = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
                    thoughts.append(part.get("reasoning_content") or part.get("reasoning") or "")
                    texts.append(_plain_text(part.get("content") or ""))
                    reason = choice.get("finish_reason") or reason
        if reason in (None, "abort", "error"):
            raise PassingFault(f"it ended the answer with the reason {reason!r}")
        if is_stream and not usage:
            raise Refusal(400, "A `stream` from this server does not count its tokens.")
        is_cut = reason in ("length", "content_filter", "tool_calls")
        text = with_reasoning("".join(thoughts), "".join(texts), is_cut).encode(errors="replace").decode()
        return Reply(text, int(usage["completion_tokens"]), is_cut, usage.get("prompt_tokens"))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise PassingFault(f"its reply is cut off, or lacks `choices` or `usage` ({type(error).__name__})") from None


def _events(response: Any) -> Iterator[Any]:
    """Server-sent events. They are split as bytes, since Python also breaks text at some characters of an answer."""
    for line in response.iter_lines():
        field, _, data = line.partition(b":")
        if field == b"data" and data.strip() == b"[DONE]":
            return
        if field == b"data" and data.strip():
            yield json.loads(data)


def _fault_of(error: Any) -> Exception:
    """A stream has sent its status before anything goes wrong, so the error comes as an event."""
    if isinstance(error, dict) and error.get("code") == 400:
        return Refusal(400, str(error.get("message")))
    return PassingFault(f"it reported the error {error}")


def _plain_text(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
