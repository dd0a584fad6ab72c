"""Sampling from an OpenAI-compatible server, such as vLLM or llama.cpp."""

import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

from hf_optim._options import POSITIVE, WHOLE
from hf_optim.scoring._encoding import Example
from hf_optim.scoring._reasoning import with_reasoning
from hf_optim.synthesis._tokens import Sampling
from hf_optim.synthesis._work import Progress

# The text, its number of tokens, and whether it hit the length limit.
Response = list[Any]

_PASSING_STATUSES = (408, 409, 425, 429, 500, 502, 503, 504)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_REMEDIES = {
    401: "Set `api_key_env` to the name of a variable that holds a valid key.",
    403: "Set `api_key_env` to the name of a variable that holds a valid key.",
    404: "Check `model`, and that `base_url` ends as the server expects, usually in /v1.",
}


@dataclass(frozen=True)
class Server:
    """A model behind an OpenAI-compatible API. Conversations go to `/chat/completions`, and text to `/completions`.

    Args:
        base_url: Such as `http://localhost:8000/v1`.
        model: The name under which it is served. Samples are cached under this name, whatever the address.
        api_key_env: The environment variable that holds the key. Without it, no key is sent.
        timeout: Seconds to wait for a reply.
        retries: How often a request is repeated after a time-out, a busy server or a reply that was cut off.
        extra_body: Added to each request, such as `{"min_p": 0}`.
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


class _Passing(Exception):
    """A fault that may be gone at the next try, after the pause that the server asked for."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


def ask_server(
    server: Server, requested: Iterator[tuple[int, int, Example, int]], sampling: Sampling, concurrency: int
) -> Progress[Response]:
    """Responses to (index, row, prompt, seed). After a failure, those under way are still awaited and yielded."""
    pool, stop = ThreadPoolExecutor(concurrency), threading.Event()
    pending: dict[Future[Response | None], int] = {}
    failure: BaseException | None = None
    try:
        while True:
            for index, row, example, seed in islice(requested, 0 if failure else concurrency - len(pending)):
                pending[pool.submit(_with_retries, server, _body(server, example, sampling, seed), row, stop)] = index
            if not pending:
                break
            done = {future: pending.pop(future) for future in wait(pending, return_when=FIRST_COMPLETED).done}
            if failure := failure or next(filter(None, (future.exception() for future in done)), None):
                stop.set()
            yield {
                index: reply for future, index in done.items() if not future.exception() and (reply := future.result())
            }
    finally:
        stop.set()
        pool.shutdown(wait=False)
    if failure:
        raise failure


def _body(server: Server, example: Example, sampling: Sampling, seed: int) -> dict[str, Any]:
    body: dict[str, Any] = {"model": server.model, "seed": seed, "max_tokens": sampling.max_new_tokens}
    body |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
    body |= {"top_k": sampling.top_k} if sampling.top_k else {}
    if isinstance(example.prompt, str):
        return {**body, "prompt": example.prompt, **(server.extra_body or {})}
    body["messages"] = [{key: value for key, value in turn.items() if value is not None} for turn in example.prompt]
    options = dict(example.template_kwargs)
    body |= {"tools": options.pop("tools")} if "tools" in options else {}
    return {**body, **({"chat_template_kwargs": options} if options else {}), **(server.extra_body or {})}


def _with_retries(server: Server, body: dict[str, Any], row: int, stop: threading.Event) -> Response | None:
    for attempt in range(server.retries + 1):
        try:
            return _request(server, body, row)
        except _Passing as fault:
            cause = str(fault)
            if attempt < server.retries and stop.wait(min(max(_FIRST_PAUSE * 2**attempt, fault.pause), _LONGEST_PAUSE)):
                return None
    raise ConnectionError(
        f"{server.base_url} gave no answer to row {row} in {server.retries + 1} tries; the last: {cause}. The samples "
        "drawn so far are kept. Check the server, or raise `timeout` or `retries`, and run again."
    )


def _request(server: Server, body: dict[str, Any], row: int) -> Response:
    import requests  # here, since the trainers import this package and do not need it

    url = server.base_url.rstrip("/") + ("/chat/completions" if "messages" in body else "/completions")
    key = os.environ[server.api_key_env].strip() if server.api_key_env else ""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        reply = requests.post(url, json=body, headers=headers, timeout=server.timeout, allow_redirects=False)
    except requests.RequestException as error:
        raise _Passing(
            "it timed out" if isinstance(error, requests.Timeout) else f"the connection failed ({type(error).__name__})"
        ) from None
    if reply.status_code == 200:
        return _parsed(reply)
    cause = f"HTTP {reply.status_code} {(reply.text.replace(key, '***') if key else reply.text)[:300].strip()}"
    if reply.status_code in _PASSING_STATUSES:
        pause = reply.headers.get("Retry-After", "")
        raise _Passing(cause, float(pause) if pause.isdigit() else 0.0)
    remedy = _REMEDIES.get(reply.status_code, "Correct the row, `max_new_tokens` or `extra_body`.")
    raise ValueError(f"{url} refuses row {row}: {cause}. The samples drawn so far are kept. {remedy}")


def _parsed(reply: Any) -> Response:
    try:
        content = reply.json()
        choice, num_tokens = content["choices"][0], int(content["usage"]["completion_tokens"])
        reason, message = choice["finish_reason"], choice.get("message") or {"content": choice["text"]}
        reasoning, text = message.get("reasoning_content") or message.get("reasoning"), message.get("content") or ""
        text = text if isinstance(text, str) else "".join(part.get("text", "") for part in text)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _Passing(f"its reply is cut off, or lacks `choices` or `usage` ({error!r:.80})") from None
    if reason in (None, "abort", "error"):
        raise _Passing(f"it ended the answer with the reason {reason!r}")
    is_cut = reason in ("length", "content_filter", "tool_calls")
    return [with_reasoning(reasoning, text, is_cut).encode(errors="replace").decode(), num_tokens, is_cut]
