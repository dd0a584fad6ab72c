"""Tokenising answers that reason. Many chat templates drop the reasoning, or wrap it in tags of their own."""

import re
from functools import cached_property

from hf_optim.scoring.rendering import Encoded, Encoder, Example, Text

_OPEN, _CLOSE = "<think>", "</think>"
_OPENED = re.compile(r"<think>\s*\Z")
_SWITCHED_OFF = re.compile(r"</think>\s*\Z")
_EMPTY_THOUGHT = re.compile(r"\A\s*<think>\s*</think>\s*")
_OPENING = re.compile(r"\A\s*<think>\n?")

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def opening_in(prompt: str) -> str:
    """The end of a rendered prompt that has begun the reasoning, or nothing."""
    opened = _OPENED.search(prompt[-64:])
    return opened[0] if opened else ""


def with_reasoning(reasoning: str | None, answer: str, is_open: bool = False) -> str:
    """One text, from an API that gives the two apart."""
    if not reasoning:
        return answer
    return f"{_OPEN}\n{reasoning}" if is_open and not answer else f"{_OPEN}\n{reasoning.strip()}\n{_CLOSE}\n\n{answer}"


def _continuation(prompt: str, completion: str, is_finished: bool = True) -> str:
    """What follows a rendered prompt, so that the two hold the completion's reasoning once, in balanced tags."""
    if _SWITCHED_OFF.search(prompt[-64:]):
        completion = _EMPTY_THOUGHT.sub("", completion)
        if _CLOSE in completion or _OPENING.match(completion):
            raise ValueError(
                "Its completion reasons, but its prompt is rendered with thinking switched off. Switch it on in "
                "its `chat_template_kwargs`: the option is `enable_thinking` or `thinking` in most templates."
            )
        return completion
    if not opening_in(prompt):
        return f"{_OPEN}\n{completion}" if _CLOSE in completion and _OPEN not in completion else completion
    if _OPENING.match(completion) or _CLOSE in completion or not is_finished:
        return _OPENING.sub("", completion)
    return f"{_CLOSE}\n\n{completion}"


def split_reasoning(completion: str) -> tuple[str, str]:
    """The reasoning, and what follows it. Reasoning that was never closed is followed by nothing."""
    reasoning, closing, answer = completion.rpartition(_CLOSE)
    if not closing and _OPENING.match(completion):
        reasoning, answer = completion, ""
    return _OPENING.sub("", reasoning), answer


class ReasoningEncoder(Encoder):
    """Renders the prompt as for generation, and appends each answer as it was written."""

    def render(self, example: Example, index: int | None) -> str:
        if index is None or not self._bypasses_template(example):
            return super().render(example, index)
        prompt = super().render(example, None)
        completion, is_finished = example.completions[index], index not in example.unfinished
        if isinstance(example.prompt, str) and isinstance(completion, str):
            return prompt + _continuation(prompt, completion, is_finished)
        answer = _lone_answer(completion)
        if answer is None or isinstance(example.prompt, str):
            return self._through_template(example, index)
        gap = "" if self.has_own_template else " "
        return prompt + gap + _continuation(prompt, answer, is_finished) + (self._end_of_turn if is_finished else "")

    def encode(self, example: Example) -> Encoded:
        encoded = super().encode(example)
        if isinstance(example.prompt, str) or not self._bypasses_template(example):
            return encoded
        prompt = self.prompt_ids(example)
        if encoded.prompt_ids == prompt:
            return encoded
        # Tokens merged across the seam, which they cannot when the model generates.
        text, completions = self.render(example, None), []
        for index, ids in enumerate(encoded.completion_ids):
            joint, rendered = encoded.prompt_ids + ids, self.render(example, index)
            if joint[: len(prompt)] != prompt:
                joint = prompt + self._tokenize(rendered[len(text) :])["input_ids"]
                if index not in example.unfinished and not self._is_closed(joint[len(prompt) :], is_plain=False):
                    joint.append(self.tokenizer.eos_token_id)
            completions.append(joint[len(prompt) :] or [self.tokenizer.eos_token_id])
        return Encoded(prompt, completions)

    def _bypasses_template(self, example: Example) -> bool:
        return True

    @cached_property
    def _end_of_turn(self) -> str:
        return self.end_of_turn()

    def _through_template(self, example: Example, index: int) -> str:
        """Several turns, or tool calls, need the template."""
        rendered = super().render(example, index)
        is_kept = all(reasoning in rendered for reasoning in _reasonings(example.completions[index]))
        if not is_kept or not rendered.startswith(super().render(example, None)):
            raise ValueError(
                f"The chat template of {self.tokenizer.name_or_path!r} drops the reasoning of its completion, or "
                "renders its prompt differently. Give the completion as one message, or use another template."
            )
        return rendered


class LosslessEncoder(ReasoningEncoder):
    """Follows the chat template, as TRL does, unless that would drop an answer's reasoning."""

    def _bypasses_template(self, example: Example) -> bool:
        return any(
            reasoning not in Encoder.render(self, example, index)
            for index, completion in enumerate(example.completions)
            for reasoning in _reasonings(completion)
        )


def _reasonings(completion: Text) -> list[str]:
    turns = completion if isinstance(completion, list) else []
    reasonings = (split_reasoning(_text(turn) or "")[0].strip() for turn in turns)
    return [reasoning for reasoning in reasonings if reasoning]


def _lone_answer(completion: Text) -> str | None:
    if isinstance(completion, str) or len(completion) != 1:
        return None
    (turn,) = completion
    return _text(turn) if turn.get("role") == "assistant" and not turn.get("tool_calls") else None


def _text(turn: dict[str, str]) -> str | None:
    content = turn.get("content") or ""
    if not isinstance(content, str):
        return None
    return with_reasoning(next(filter(None, map(turn.get, _REASONING_KEYS)), None), content)
