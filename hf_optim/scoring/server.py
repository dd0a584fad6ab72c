"""A model behind an OpenAI-compatible server, and the client with which it is sampled and scores.

`requests` does the HTTP. The retry loop is ours because most faults come after the status 200, within the reply: of the
eight kinds that the tests' server produces, urllib3's `Retry` repeats three.
"""

import json
import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import KW_ONLY, dataclass, field
from itertools import islice
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from transformers import PreTrainedTokenizerBase

from hf_optim.utils.options import COUNT, POSITIVE, WHOLE

Key = TypeVar("Key")
Result = TypeVar("Result")

_TRANSIENT_STATUSES = (408, 409, 425, 429, 500, 502, 503, 504)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_REMEDIES = {
    401: "Set `api_key_env` to the name of a variable that holds a valid key.",
    403: "Set `api_key_env` to the name of a variable that holds a valid key.",
    404: "Check `model`, and that `base_url` ends as the server expects, usually in /v1.",
}


@dataclass(frozen=True)
class Server:
    """A model behind an OpenAI-compatible API, to sample from, or to score with as one of the `source_models`.

    In sampling, a response whose `max_new_tokens` exceeds the context gets the tokens that are left. A field that you
    did not set and that the server does not know is left out, with a warning. Reasoning that it returns apart is put
    between `<think>` tags. Filtered replies and tool calls count as cut off. A call that failed resumes if the address,
    the name and the listed weights are the same.

    As a source, its scores are cached under the served name, the weights that it lists, and its scores of a fixed text.
    So other weights under the same name are scored anew, unless they move those by under 0.01 a token. Other hardware
    may count as other weights. Neither the key nor the address is stored.

    Args:
        base_url: Such as `http://localhost:8000/v1`.
        model: The name under which it is served.
        api_key_env: The environment variable that holds the key. Without it, no key is sent.
        timeout: Seconds of silence after which a request is given up. Samples are streamed, so they may take longer.
        retries: How often a request is repeated after a time-out, a busy server or a reply that was cut off.
        extra_body: Added to each request, such as `{"min_p": 0.05}`. None removes a field.
        chat_template_kwargs: Passed to its chat template.
        name: For a source: what logs and the model card call it. By default the last part of `model`.
        processing_class: For a source: its tokenizer, or the name of one. By default that of `model`, or else of the
            checkpoint that the server says it has loaded.
        concurrency: For a source: how many sequences it is asked to score at once.
    """

    base_url: str = field(repr=False)
    model: str
    _: KW_ONLY
    api_key_env: str | None = None
    timeout: float = 600.0
    retries: int = 6
    extra_body: Mapping[str, Any] | None = field(default=None, repr=False)
    chat_template_kwargs: Mapping[str, Any] | None = None
    name: str | None = None
    processing_class: PreTrainedTokenizerBase | str | None = None
    concurrency: int = 32

    def __post_init__(self) -> None:
        if not _is_plain_url(self.base_url):
            raise ValueError("`base_url` must be like http://localhost:8000/v1, with no key in it: use `api_key_env`.")
        if not isinstance(self.model, str) or not self.model:
            raise ValueError("A server's `model` must be the name under which it is served, as a string.")
        POSITIVE.check("timeout", self.timeout)
        WHOLE.check("retries", self.retries)
        COUNT.check("concurrency", self.concurrency)
        for name in ("extra_body", "chat_template_kwargs"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise ValueError(f"A server's `{name}` must be a mapping.")
        if self.api_key_env is not None and not os.environ.get(self.api_key_env):
            raise ValueError(
                "The environment variable that `api_key_env` names is empty or not set. Export your key in it. "
                "`api_key_env` takes the variable's name, not the key itself."
            )


def _is_plain_url(text: str) -> bool:
    try:
        url = urlsplit(str(text))
        is_whole = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:  # its message may quote a password
        return False
    return is_whole and not ("@" in url.netloc or url.query or url.fragment)


class Listing(NamedTuple):
    """What a server says about one model under `/models`. All is None if it does not say.

    Attributes:
        weights: vLLM's `root` and `parent`, and llama.cpp's `meta`.
        base: The checkpoint that it has loaded; for an adapter, that of its parent.
        context: The most tokens of a request and its answer.
    """

    weights: list[Any] | None
    base: str | None
    context: int | None


class TransientError(Exception):
    """A fault that may be gone at the next try, after the pause that the server asked for."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class RequestRefused(Exception):
    """The server does not take the request as it is."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status, self.message = status, message


class Client:
    """Sends requests from several threads. After `concurrently` has ended, it no longer tries one again."""

    def __init__(self, server: Server) -> None:
        self.server = server
        url = urlsplit(server.base_url)
        self.address = f"{url.scheme}://{url.netloc}"  # for messages: some gateways have the key in the path
        self._key = os.environ[server.api_key_env].strip() if server.api_key_env else ""
        # Once `stopping`, nothing is tried again. Once `abandoned`, streams are closed too.
        self.stopping, self.abandoned = threading.Event(), threading.Event()

    def concurrently(
        self, tasks: Iterable[tuple[Key, Callable[[], Result]]], concurrency: int
    ) -> Generator[dict[Key, Result], None, None]:
        """The results as they come. After a failure, the tasks under way are still awaited and yielded."""
        pool, waiting = ThreadPoolExecutor(concurrency), iter(tasks)
        pending: dict[Future[Result], Key] = {}
        failure: BaseException | None = None
        try:
            while True:
                for key, task in islice(waiting, 0 if failure else concurrency - len(pending)):
                    pending[pool.submit(task)] = key
                if not pending:
                    break
                results = {}
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    key = pending.pop(future)
                    if future.exception():
                        failure = failure or future.exception()
                        self.stopping.set()
                    else:
                        results[key] = future.result()
                yield results
        finally:
            self.stopping.set()
            self.abandoned.set()
            pool.shutdown(wait=False)
        if failure:
            raise failure

    def with_retries(self, attempt: Callable[[], Result], what: str, remedy: str, kept: str = "") -> Result:
        """For the messages: `what` is asked, `remedy` helps if the server refuses it, and `kept` says what is safe."""
        retries = self.server.retries
        for number in range(retries + 1):
            try:
                return attempt()
            except RequestRefused as refusal:
                cause = f"{self.address} refuses {what}: HTTP {refusal.status} {self.redacted(refusal.message)}."
                raise ValueError(" ".join(filter(None, [cause, kept, _REMEDIES.get(refusal.status, remedy)]))) from None
            except TransientError as error:
                last = self.redacted(str(error))
                pause = min(max(_FIRST_PAUSE * 2**number, error.pause), _LONGEST_PAUSE)
                if number < retries and self.stopping.wait(pause):
                    break
        cause = f"{self.address} gave no answer to {what} in {number + 1} tries; the last: {last}."
        remedy = "Check the server, or raise `timeout` or `retries`, and run again."
        raise ConnectionError(" ".join(filter(None, [cause, kept, remedy])))

    def redacted(self, text: str) -> str:
        """A server may quote the key."""
        return (text.replace(self._key, "***") if self._key else text)[:300].strip()

    def listing(self) -> Listing:
        """Raises `TransientError` if the server cannot be reached."""
        try:
            cards = self.request("/models", None, _read_cards)
        except (RequestRefused, ValueError, LookupError, TypeError):
            cards = {}
        card = cards.get(self.server.model, {})
        base = cards.get(card.get("parent"), card)
        weights = [card.get(name) for name in ("root", "parent", "meta")]
        context = card.get("max_model_len") or base.get("max_model_len")
        return Listing(weights if any(weights) else None, base.get("root"), context)

    def request(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], Result]) -> Result:
        """One try: a POST, or a GET if there is no `body`. `read` gets the `requests` response if its status is 200."""
        import requests  # here, since the trainers import this package and do not need it

        method, url = "GET" if body is None else "POST", self.server.base_url.rstrip("/") + path
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        options: dict[str, Any] = {"timeout": self.server.timeout, "allow_redirects": False, "stream": True}
        try:
            with requests.request(method, url, json=body, headers=headers, **options) as response:
                if response.status_code == 200:
                    return read(response)
                status, text, pause = response.status_code, response.text, response.headers.get("Retry-After", "")
        except requests.RequestException as error:
            is_silent = isinstance(error, requests.Timeout) or "timed out" in str(error)  # the latter within a stream
            cause = "it timed out" if is_silent else f"the connection failed ({type(error).__name__})"
            raise TransientError(cause) from None
        if status in _TRANSIENT_STATUSES:
            raise TransientError(f"HTTP {status} {text}", float(pause) if pause.isdigit() else 0.0)
        raise RequestRefused(status, text)


def _read_cards(response: Any) -> dict[Any, dict[str, Any]]:
    return {card["id"]: card for card in json.loads(response.content)["data"]}
