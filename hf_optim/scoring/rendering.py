"""Text to token ids under one model's own tokenizer and chat template, within a length limit."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

Text = str | list[dict[str, Any]]

_MARK = "hf_optim-content"
# For tokenizers without a chat template: "User: Hi\n\nAssistant: Hello".
_PLAIN_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\n\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '\n\n' if not loop.first }}{{ message.role | capitalize }}: "
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content or [] %}{{ part.text }}{% endfor %}{% endif %}"
    "{{ message.tool_calls | tojson if message.tool_calls }}"
    "{% endfor %}"
    "{{ '\n\nAssistant:' if add_generation_prompt }}"
)

WHOLE = -1


@dataclass(frozen=True)
class Example:
    """A prompt and its completions. `unfinished` lists those that were cut short, and so get no closing tokens."""

    prompt: Text
    completions: Sequence[Text]
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    unfinished: frozenset[int] = frozenset()


class Encoded(NamedTuple):
    """`prompt_ids + completion_ids[i]` is the joint encoding of the prompt and completion i. Neither is empty."""

    prompt_ids: list[int]
    completion_ids: list[list[int]]

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + sum(map(len, self.completion_ids))


def common_length(first: list[int], second: list[int]) -> int:
    """How many ids two sequences start with alike."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def template_kwargs_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """What a row's `tools` and `chat_template_kwargs` columns pass to the chat template."""
    tools = row.get("tools")
    kwargs = {"tools": (json.loads(tools) if tools and isinstance(tools, str) else tools) or None}
    kwargs.update(row.get("chat_template_kwargs") or {})
    return {name: value for name, value in kwargs.items() if value is not None}


class Encoder:
    """Renders and tokenises examples as TRL does: prompt and completion together, split where the prompt ends."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_kwargs: Mapping[str, Any] | None = None,
        always_opens: bool = False,
    ) -> None:
        """With `always_opens`, a template that writes no BOS gets the tokenizer's, as in a processor."""
        if tokenizer.eos_token_id is None:
            raise ValueError(
                f"The tokenizer of {tokenizer.name_or_path!r} has no EOS token to close a completion with. "
                "Set `tokenizer.eos_token` and pass the tokenizer as `processing_class`."
            )
        self.tokenizer = tokenizer
        self._always_opens = always_opens
        self._template_kwargs = dict(template_kwargs or {})
        if tokenizer.chat_template is None:
            self._template_kwargs.setdefault("chat_template", _PLAIN_TEMPLATE)
        self._opening_ids = self._find_opening_ids()
        self._closing_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._closing_ids.add(tokenizer.eos_token_id)

    def encode(self, example: Example) -> Encoded:
        texts = [self.render(example, index) for index in (None, *range(len(example.completions)))]
        is_plain = isinstance(example.prompt, str)
        prompt, *joint = ([*self._opening(ids, is_plain), *ids] for ids in self._tokenize(texts)["input_ids"])
        for index, ids in enumerate(joint):
            if index not in example.unfinished and not self._is_closed(ids[common_length(prompt, ids) :], is_plain):
                ids.append(self.tokenizer.eos_token_id)
        # Tokens may merge across the seam, so a completion starts where the encodings part.
        seam = min(common_length(prompt, ids[:-1]) for ids in joint)
        return Encoded(prompt[:seam] or [self._start_id], [ids[seam:] for ids in joint])

    def prompt_ids(self, example: Example) -> list[int]:
        """The prompt as a model is given it to generate from."""
        ids = self._tokenize(self.render(example, None))["input_ids"]
        return [*self._opening(ids, isinstance(example.prompt, str)), *ids] or [self._start_id]

    def end_of_turn(self) -> str:
        """What the chat template puts after an answer."""
        question, answer = ([{"role": role, "content": _MARK}] for role in ("user", "assistant"))
        return Encoder.render(self, Example(question, [answer]), 0).rpartition(_MARK)[2]

    @property
    def has_own_template(self) -> bool:
        return self._template_kwargs.get("chat_template") != _PLAIN_TEMPLATE

    @property
    def _start_id(self) -> int:
        """The first token needs something to be predicted from."""
        return self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def render(self, example: Example, index: int | None) -> str:
        """The prompt followed by completion `index`, or the prompt alone."""
        completion = example.prompt[:0] if index is None else example.completions[index]
        if isinstance(example.prompt, str) and isinstance(completion, str):
            return example.prompt + completion
        if not (isinstance(example.prompt, list) and isinstance(completion, list)):
            raise ValueError("A prompt and its completions must be all strings, or all lists of messages.")
        # Arrow fills the keys that a message lacks with nulls, which templates take for values.
        messages = [
            {key: value for key, value in message.items() if value is not None or key == "content"}
            for message in example.prompt + completion
        ]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=index is None,
                continue_final_message=index in example.unfinished,
                **{**example.template_kwargs, **self._template_kwargs},
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(
                f"The chat template of {self.tokenizer.name_or_path!r} refuses the messages with the roles "
                f"{[message.get('role') for message in messages]}: {error}. Change the row, or pass a tokenizer "
                "with another template as `processing_class`."
            ) from error

    def chat_template(self) -> str:
        """The template in use, as one that a tokenizer can carry."""
        template = self._template_kwargs.get("chat_template", self.tokenizer.chat_template)
        return self.tokenizer.decode(self._opening_ids) + template if template == _PLAIN_TEMPLATE else template

    def characters_dropped(self, example: Example, index: int, max_length: int) -> int:
        """How many characters of `render(example, index)` lie beyond the first `max_length` tokens."""
        text = self.render(example, index)
        encoding = self._tokenize(text, return_offsets_mapping=self.tokenizer.is_fast)
        ids = encoding["input_ids"]
        kept = max_length - len(self._opening(ids, isinstance(example.prompt, str)))
        if kept >= len(ids):
            return 0
        if self.tokenizer.is_fast:
            return len(text) - encoding["offset_mapping"][kept - 1][1]
        return len(self.tokenizer.decode(ids[kept:]))

    def _tokenize(self, text: str | list[str], **kwargs: Any) -> Any:
        # Special tokens are added by hand, since a tokenizer would double those that the text already has.
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **kwargs)

    def _find_opening_ids(self) -> list[int]:
        """The tokens, usually BOS or none, that the tokenizer puts before plain text."""
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        mask = marked["special_tokens_mask"]
        return marked["input_ids"][: mask.index(0)] if 0 in mask else []

    def _opening(self, ids: list[int], is_plain: bool) -> list[int]:
        template_opens = not is_plain and self.has_own_template and not self._always_opens
        return [] if template_opens or ids[: len(self._opening_ids)] == self._opening_ids else self._opening_ids

    def _is_closed(self, ids: list[int], is_plain: bool) -> bool:
        # A template may end a turn with a token of its own, and a line break after it.
        closing_ids = {self.tokenizer.eos_token_id} if is_plain else self._closing_ids
        for token in reversed(ids):
            if token in closing_ids:
                return token != self.tokenizer.unk_token_id or token == self.tokenizer.eos_token_id
            if self.tokenizer.decode([token]).strip():
                break
        return False


# Truncation


def truncate(encoded: Encoded, max_length: int | None) -> Encoded:
    """Keep the first `max_length` tokens of each sequence. A prompt that fills them leaves empty completions."""
    if max_length is None:
        return encoded
    room = max(max_length - len(encoded.prompt_ids), 0)
    return Encoded(encoded.prompt_ids, [ids[:room] for ids in encoded.completion_ids])


def kept_characters(encoder: Encoder, example: Example, index: int, max_length: int) -> int:
    """How many characters of completion `index` fit in `max_length` tokens; the contents of messages add up."""
    dropped = encoder.characters_dropped(example, index, max_length)
    contents = _contents(example.completions[index])
    text = "".join(contents)
    if not text.strip():
        return WHOLE
    kept = len(text) - dropped
    if not isinstance(example.prompt, str):
        rendered = encoder.render(example, index)
        kept = _content_before(rendered, len(rendered) - dropped, contents, default=kept)
    first_visible = len(text) - len(text.lstrip())
    return max(kept, first_visible + 1)


def cut(example: Example, kept: Sequence[int]) -> Example:
    """The example with `kept[i]` characters of completion i, or all of it for `WHOLE`.

    The cut is made once, and in characters, so that every model scores the same text.
    """
    pairs = zip(example.completions, kept, strict=True)
    completions = [text if count == WHOLE else _head(text, count) for text, count in pairs]
    unfinished = example.unfinished | {index for index, count in enumerate(kept) if count != WHOLE}
    return replace(example, completions=completions, unfinished=unfinished)


def _contents(text: Text) -> list[str]:
    if isinstance(text, str):
        return [text]
    return [message["content"] if isinstance(message.get("content"), str) else "" for message in text]


def _content_before(rendered: str, offset: int, contents: list[str], default: int) -> int:
    """Count the characters of `contents` that stand before `offset`; `default` if the template rewrote them."""
    count, end = 0, len(rendered)
    for content in reversed(contents):
        body = content.strip()
        end = rendered.rfind(body, 0, end)
        if end < 0:
            return default
        if offset >= end + len(body):
            count += len(content)
        elif offset > end:
            count += content.index(body) + offset - end
    return count


def _head(text: Text, count: int) -> Text:
    if isinstance(text, str):
        return text[:count]
    for index, content in enumerate(_contents(text)):
        if count <= len(content):
            return [*text[:index], {**text[index], "content": content[:count]}]
        count -= len(content)
    return text
