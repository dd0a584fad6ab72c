"""Sampling from an OpenAI-compatible server, such as vLLM or llama.cpp.

`requests` does the HTTP. The retry loop is ours because most faults come after the status 200, within the reply: of the
eight kinds that the tests' server produces, urllib3's `Retry` repeats three.
"""

import json
import os
import re
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from hf_optim.scoring.fingerprint import digest
from hf_optim.scoring.reasoning import with_reasoning
from hf_optim.scoring.rendering import Example
from hf_optim.synthesis.decoding import Sampling
from hf_optim.synthesis.work import Progress
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import POSITIVE, WHOLE

logger = get_logger(__name__)

# The text, its number of tokens, and whether it hit the length limit.
Response = list[Any]

_TRANSIENT_STATUSES = (408, 409, 425, 429, 500, 502, 503, 504)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_REMEDIES = {
    401: "Set `api_key_env` to the name of a variable that holds a valid key.",
    403: "Set `api_key_env` to the name of a variable that holds a valid key.",
    404: "Check `model`, and that `base_url` ends as the server expects, usually in /v1.",
}
_REMEDY = (
    "If the prompt fills the server's context, shorten or remove the row. Otherwise lower `max_new_tokens`, or correct "
    "`extra_body`, where None removes a field."
)
# The values that leave the model's distribution as it is. Where a field is missing, vLLM takes it from the model's
# generation config, and llama.cpp has defaults of its own. A `top_k` of 0 is refused by older vLLM; -1 is not.
_NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_LIMITS = ("max_tokens", "max_completion_tokens")
_CONTEXT = re.compile(r"(?:context length (?:is|of)(?: only)? |max_model_len=(?:max_total_tokens=)?)(\d+)")
_OUTPUT_CAP = re.compile(r"at most (\d+) completion tokens")


class _Reply(NamedTuple):
    text: str
    num_tokens: int
    is_cut: bool
    prompt_tokens: int | None


class _TransientError(Exception):
    """A fault that may be gone at the next try, after the pause that the server asked for."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class _RequestRefused(Exception):
    """The server does not take the request as it is."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status, self.message = status, message


def _read_reply(response: Any, abandoned: threading.Event) -> _Reply:
    """From a `requests` response with the status 200. A whole reply reads as a stream of one event."""
    is_stream = "text/event-stream" in response.headers.get("Content-Type", "")
    thoughts, texts, usage, reason = list[str](), list[str](), dict[str, Any](), None
    try:
        for event in _events(response) if is_stream else [json.loads(response.content)]:
            if abandoned.is_set():  # closing the connection also frees the server
                raise _TransientError("the answer is no longer wanted")
            if error := event.get("error"):
                raise _stream_error(error)
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                if not choice.get("index"):
                    part = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
                    thoughts.append(part.get("reasoning_content") or part.get("reasoning") or "")
                    texts.append(_plain_text(part.get("content") or ""))
                    reason = choice.get("finish_reason") or reason
        if reason in (None, "abort", "error"):
            raise _TransientError(f"it ended the answer with the reason {reason!r}")
        if is_stream and not usage:
            raise _RequestRefused(400, "A `stream` from this server does not count its tokens.")
        is_cut = reason in ("length", "content_filter", "tool_calls")
        text = with_reasoning("".join(thoughts), "".join(texts), is_cut).encode(errors="replace").decode()
        return _Reply(text, int(usage["completion_tokens"]), is_cut, usage.get("prompt_tokens"))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _TransientError(f"its reply is cut off, or lacks `choices` or `usage` ({type(error).__name__})") from None


def _events(response: Any) -> Iterator[Any]:
    """Server-sent events. They are split as bytes, since Python also breaks text at some characters of an answer."""
    for line in response.iter_lines():
        field, _, data = line.partition(b":")
        if field == b"data" and data.strip() == b"[DONE]":
            return
        if field == b"data" and data.strip():
            yield json.loads(data)


def _stream_error(error: Any) -> Exception:
    """A stream has sent its status before anything goes wrong, so the error comes as an event."""
    if isinstance(error, dict) and error.get("code") == 400:
        return _RequestRefused(400, str(error.get("message")))
    return _TransientError(f"it reported the error {error}")


def _plain_text(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


@dataclass(frozen=True)
class Server:
    """A model behind an OpenAI-compatible API. Conversations go to `/chat/completions`, and text to `/completions`.

    Args:
        base_url: Such as `http://localhost:8000/v1`.
        model: The name under which it is served.
        api_key_env: The environment variable that holds the key. Without it, no key is sent.
        timeout: Seconds of silence after which a request is given up. Replies are streamed, so they may take longer.
        retries: How often a request is repeated after a time-out, a busy server or a reply that was cut off.
        extra_body: Added to each request, such as `{"min_p": 0.05}`. None removes a field.
    """

    base_url: str
    model: str
    _: KW_ONLY
    api_key_env: str | None = None
    timeout: float = 600.0
    retries: int = 6
    extra_body: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        url = urlsplit(str(self.base_url))
        if url.scheme not in ("http", "https") or not url.hostname or url.username or url.query:
            raise ValueError("`base_url` must be like http://localhost:8000/v1, with no key in it: use `api_key_env`.")
        POSITIVE.check("timeout", self.timeout)
        WHOLE.check("retries", self.retries)
        if self.api_key_env is not None and not os.environ.get(self.api_key_env):
            raise ValueError("The variable that `api_key_env` names is not set. Give its name, not the key itself.")


def ask_server(
    server: Server, requested: Iterator[tuple[int, int, Example, int]], sampling: Sampling, concurrency: int
) -> Progress[Response]:
    """Responses to (index, row, prompt, seed). After a failure, those under way are still awaited and yielded."""
    pool, client = ThreadPoolExecutor(concurrency), _Client(server)
    pending: dict[Future[Response | None], int] = {}
    failure: BaseException | None = None
    try:
        while True:
            for index, row, example, seed in islice(requested, 0 if failure else concurrency - len(pending)):
                pending[pool.submit(client.ask, _body(server, example, sampling, seed), row)] = index
            if not pending:
                break
            replies = {}
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                index = pending.pop(future)
                if future.exception():
                    failure = failure or future.exception()
                    client.stopping.set()
                elif reply := future.result():  # None if it gave up a retry, after another request's failure
                    replies[index] = reply
            yield replies
    finally:
        client.stopping.set()
        client.abandoned.set()
        pool.shutdown(wait=False)
    if failure:
        raise failure


def served_weights(server: Server) -> str | None:
    """A digest of what the server says it has loaded: vLLM's `root`, llama.cpp's `meta`. None if it does not say."""
    card = _Client(replace(server, timeout=min(server.timeout, 10.0))).cards().get(server.model, {})
    stated = [card.get(name) for name in ("root", "parent", "meta")]
    return digest(stated) if any(stated) else None


def _body(server: Server, example: Example, sampling: Sampling, seed: int) -> dict[str, Any]:
    body: dict[str, Any] = {"model": server.model, "seed": seed, **_NEUTRAL}
    body |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or -1}
    body |= {"max_tokens": sampling.max_new_tokens, "stream": True, "stream_options": {"include_usage": True}}
    if isinstance(example.prompt, str):
        body["prompt"] = example.prompt
    else:
        options = dict(example.template_kwargs)
        body["messages"] = [_without_none(turn) for turn in example.prompt]
        body["tools"] = options.pop("tools", None)
        body["chat_template_kwargs"] = options or None
    body = _without_none({**body, **(server.extra_body or {})})
    if "max_completion_tokens" in body:
        body.pop("max_tokens", None)
    if not body.get("stream"):
        body.pop("stream_options", None)
    return body


def _without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _without(body: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    """The request for an API that refuses these fields. One that refuses `max_tokens` gets its newer name."""
    kept = {name: value for name, value in body.items() if name not in refused}
    if "max_tokens" in refused and "max_tokens" in body:
        kept["max_completion_tokens"] = body["max_tokens"]
    return kept


class _Client:
    """Sends requests from several threads, and learns from the server's refusals what it takes."""

    def __init__(self, server: Server) -> None:
        self._server, self._lock = server, threading.Lock()
        self._key = os.environ[server.api_key_env].strip() if server.api_key_env else ""
        self._refused: dict[str, set[str]] = {"/completions": set(), "/chat/completions": set()}
        # Once `stopping`, nothing is tried again. Once `abandoned`, streams are closed too.
        self.stopping, self.abandoned = threading.Event(), threading.Event()

    def ask(self, body: dict[str, Any], row: int) -> Response | None:
        server, path = self._server, "/chat/completions" if "messages" in body else "/completions"
        for attempt in range(server.retries + 1):
            try:
                reply = self._negotiate(path, body)
                return [reply.text, reply.num_tokens, reply.is_cut]
            except _RequestRefused as refusal:
                raise ValueError(
                    f"{server.base_url} refuses row {row}: HTTP {refusal.status} {self._redacted(refusal.message)}. "
                    f"The samples drawn so far are kept. {_REMEDIES.get(refusal.status, _REMEDY)}"
                ) from None
            except _TransientError as error:
                cause = self._redacted(str(error))
                pause = min(max(_FIRST_PAUSE * 2**attempt, error.pause), _LONGEST_PAUSE)
                if attempt < server.retries and self.stopping.wait(pause):
                    return None
        raise ConnectionError(
            f"{server.base_url} gave no answer to row {row} in {server.retries + 1} tries; the last: {cause}. The "
            "samples drawn so far are kept. Check the server, or raise `timeout` or `retries`, and run again."
        )

    def _redacted(self, text: str) -> str:
        """A server may quote the key."""
        return (text.replace(self._key, "***") if self._key else text)[:300].strip()

    def _negotiate(self, path: str, body: dict[str, Any]) -> _Reply:
        """After a refusal, go on without the optional fields that it names, or else with a limit that fits."""
        refused, is_clamped = set(self._refused[path]), False
        while True:
            sent = _without(body, refused)
            try:
                reply = self._post(path, sent)
            except _RequestRefused as refusal:
                if refusal.status not in (400, 422):
                    raise
                if named := self._optional_fields(sent, refusal.message):
                    refused |= named
                elif not is_clamped and (room := self._room(path, sent, refusal.message)):
                    body, is_clamped = body | {name: min(body[name], room) for name in _LIMITS if name in body}, True
                else:
                    raise
            else:
                self._remember(path, refused)  # only now, since an error about a bad row may quote all of the request
                return reply

    def _optional_fields(self, body: dict[str, Any], message: str) -> set[str]:
        """Those that `message` names, of the fields that the user has not asked for."""
        words, own = set(re.findall(r"\w+", message)), self._server.extra_body or {}
        named = {name for name in words & _NEUTRAL.keys() - own.keys() if body.get(name) == _NEUTRAL[name]}
        if body.get("stream") and words & {"stream", "stream_options"}:
            named |= {"stream", "stream_options"}
        if {"messages", "max_tokens"} <= body.keys() and "max_completion_tokens" in words:
            named.add("max_tokens")
        return named

    def _remember(self, path: str, refused: set[str]) -> None:
        with self._lock:
            new = refused - self._refused[path] - {"max_tokens", "stream_options"}
            self._refused[path] = self._refused[path] | refused
        if new:
            logger.warning("%s refuses %s, so its own defaults apply.", self._server.base_url, ", ".join(sorted(new)))

    def _room(self, path: str, body: dict[str, Any], message: str) -> int | None:
        """The most tokens that the server will add to this prompt, if that can be found out."""
        if cap := _OUTPUT_CAP.search(message):
            return int(cap[1])
        # Asking for one token counts the prompt as the server renders it. The count in a refusal cannot be trusted:
        # vLLM stops tokenizing at the first token too many.
        used = self._post(path, body | {name: 1 for name in _LIMITS if name in body}).prompt_tokens
        stated = _CONTEXT.search(message)
        context = self._context() or (int(stated[1]) if stated else None)
        return context - used if context and used and context > used else None

    def _context(self) -> int | None:
        """As vLLM lists it. An adapter has that of its parent."""
        cards = self.cards()
        card = cards.get(self._server.model, {})
        return card.get("max_model_len") or cards.get(card.get("parent"), {}).get("max_model_len")

    def cards(self) -> dict[Any, dict[str, Any]]:
        """The server's list of its models, by name. Empty if it has none, or cannot be reached."""
        import requests

        try:
            with self._send("GET", "/models") as response:
                return {card["id"]: card for card in response.json()["data"]}
        except (requests.RequestException, ValueError, LookupError, TypeError):
            return {}

    def _post(self, path: str, body: dict[str, Any]) -> _Reply:
        import requests

        try:
            with self._send("POST", path, body) as response:
                if response.status_code == 200:
                    return _read_reply(response, self.abandoned)
                status, text, pause = response.status_code, response.text, response.headers.get("Retry-After", "")
        except requests.RequestException as error:
            is_silent = isinstance(error, requests.Timeout) or "timed out" in str(error)  # the latter within a stream
            cause = "it timed out" if is_silent else f"the connection failed ({type(error).__name__})"
            raise _TransientError(cause) from None
        if status in _TRANSIENT_STATUSES:
            raise _TransientError(f"HTTP {status} {text}", float(pause) if pause.isdigit() else 0.0)
        raise _RequestRefused(status, text)

    def _send(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        import requests  # here, since the trainers import this package and do not need it

        url, timeout = self._server.base_url.rstrip("/") + path, self._server.timeout
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        return requests.request(
            method, url, json=body, headers=headers, timeout=timeout, allow_redirects=False, stream=True
        )
