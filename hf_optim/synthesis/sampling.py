"""K responses to each prompt, from a Transformers model or a server."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset

from hf_optim.data.errors import Row
from hf_optim.data.messages import to_text
from hf_optim.scoring.architecture import context_length
from hf_optim.scoring.fingerprint import digest, digest_tokenizer
from hf_optim.scoring.rendering import Example, Text, template_kwargs_of
from hf_optim.scoring.server import Server
from hf_optim.scoring.sources import Source, SourceLike, as_source_model
from hf_optim.scoring.tools import tool_call
from hf_optim.synthesis.decoding import Draft, Sampling, generate
from hf_optim.synthesis.server import Response, ask_server, request_settings, served_weights
from hf_optim.synthesis.work import (
    PROMPT_COLUMNS,
    Progress,
    as_dataset,
    check_text,
    complete,
    process_device,
    shaped_like,
    stored,
)
from hf_optim.utils.cache import Journal, cache_root
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT
from hf_optim.utils.ranks import gather_over_ranks, is_first_on_host

logger = get_logger(__name__)

FORMAT_VERSION = 1
BATCH_SIZE = 32
# In the journal of a server, the key of what it says about its weights.
_WEIGHTS = "weights"


def sample_responses(
    model: SourceLike,
    prompts: Dataset | Sequence[Text],
    *,
    num_responses: int = 1,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    max_new_tokens: int = 1024,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Dataset:
    """Draw responses, and cache each as it ends, so that a second call draws only those that are missing.

    A server's responses are cached only until the call ends without an error, since its model may be another next time.

    Each response has random numbers of its own, which follow from the seed and its prompt. Under a launcher every
    rank must call this; they share the work, and each gets the whole result.

    A finished response gives its row to the next at once. Models with sliding windows, recurrent layers, a multimodal
    wrapper, flash attention or a RoPE that scales with the length, and those that cannot be packed, go through
    `generate` in padded batches. One model's responses must fit in memory.

    Args:
        model: A Hub id, a folder, a model, a `SourceModel` (to give a tokenizer or loading options), or a `Server`.
        prompts: Conversations, or strings, which are continued as they are; or a data set with a `prompt` column.
        num_responses: How many to draw for each prompt.
        temperature: 0 is greedy. Of the model's own generation config, only the stop tokens are used.
        top_p: Draw from the likeliest tokens that together have this probability.
        top_k: Draw from this many of the likeliest tokens; 0 keeps all.
        max_new_tokens: A response is cut off after so many tokens.
        seed: Another seed gives other responses.
        batch_size: Responses under way at once.
        cache_dir: The cache. By default `$HF_OPTIM_CACHE`, or `hf_optim` in the Hugging Face home.
        progress: Draw a bar.

    Returns:
        `num_responses` rows for each prompt, in order: its columns, `completion`, `num_tokens`, and `is_truncated`
        for one that hit `max_new_tokens` or the end of the context.
    """
    sampling = Sampling(temperature, top_p, top_k, max_new_tokens, seed)
    spec = as_source_model(model)
    sampler = Sampler(spec if isinstance(spec, Server) else Source.of(spec), prompts, sampling)
    return sampler.draw(num_responses, batch_size, cache_dir, progress=progress)


class Sampler:
    """Prompts that are checked for one model, which is not loaded before `draw` needs it."""

    def __init__(self, model: Source | Server, prompts: Dataset | Sequence[Text], sampling: Sampling) -> None:
        self._model, self._sampling = model, sampling
        self.name = model.model if isinstance(model, Server) else model.name
        self._rows = as_dataset(prompts, "prompts", ["prompt"])
        self._examples: list[Example] = []
        self._keys: list[tuple[str, int]] = []
        self._lengths: list[int] = []
        seen: Counter[str] = Counter()
        for index, row in enumerate(self._rows.select_columns([c for c in PROMPT_COLUMNS if c in self._rows.features])):
            if not isinstance(row["prompt"], list):
                check_text(row["prompt"], "prompt", index)
            try:
                example = _example(row, is_served=isinstance(model, Server))
            except ValueError as error:
                raise ValueError(f"Row {index} of the prompts: {error}") from error
            self._examples.append(example)
            content = row if isinstance(model, Server) else self._checked_ids(model, example, index)
            key = digest([content, isinstance(example.prompt, str)])
            self._keys.append((key, seen[key]))  # a prompt that stands twice gets other responses the second time
            self._lengths.append(len(str(example.prompt) if isinstance(model, Server) else content))
            seen[key] += 1

    @property
    def fingerprint(self) -> str:
        """Of the model and the settings."""
        model = self._model
        if isinstance(model, Server):
            identity: list[object] = [model.base_url, *request_settings(model)]
        else:
            identity = [model.fingerprint, self._stops]
        return digest([identity, asdict(self._sampling)])

    def draw(
        self,
        count: int,
        batch_size: int = BATCH_SIZE,
        cache_dir: str | os.PathLike[str] | None = None,
        device: torch.device | None = None,
        progress: bool = True,
        keep_served: bool = False,
    ) -> Dataset:
        """With `keep_served` a server's responses stay in `cache_dir`, for a caller that deletes it when it is done."""
        COUNT.check("num_responses", count)
        COUNT.check("batch_size", batch_size)
        device = device or process_device()
        keys = [digest([*key, number]) for key in self._keys for number in range(count)]
        respond = self._ask if isinstance(self._model, Server) else partial(self._generate, device)
        work = partial(respond, keys, batch_size)
        journal = self._journal(cache_root(cache_dir) / "samples" / f"v{FORMAT_VERSION}" / self.fingerprint)
        responses = complete(journal, keys, work, f"Sampling {self.name}" if progress else None, count)
        rows = []
        for index, (text, num_tokens, is_truncated) in enumerate(responses):
            completion = shaped_like(self._examples[index // count].prompt, text)
            rows.append({"completion": completion, "num_tokens": num_tokens, "is_truncated": is_truncated})
        if truncated := sum(row["is_truncated"] for row in rows):
            logger.warning(
                "%d of %d responses of %s were cut off at `max_new_tokens=%d`, or at the end of its context.",
                *(truncated, len(rows), self.name, self._sampling.max_new_tokens),
            )
        samples = stored(rows, self._rows.select([index // count for index in range(len(rows))]))
        if isinstance(self._model, Server) and not keep_served:
            gather_over_ranks(None)  # no rank is still writing them
            if is_first_on_host():
                journal.drop(keys)
            gather_over_ranks(None)
        return samples

    def _journal(self, folder: Path) -> Journal[Response]:
        model = self._model
        if isinstance(model, Source):  # a key holds the prompt's ids, but the value is text that the tokenizer wrote
            return Journal(folder, digest([digest_tokenizer(model.tokenizer), model.code]))
        journal, weights = Journal[Response](folder), served_weights(model)
        if weights:
            if journal.entries.get(_WEIGHTS, [weights]) != [weights]:
                journal.drop(list(journal.entries))
            journal.add({_WEIGHTS: [weights]})
        return journal

    def _checked_ids(self, source: Source, example: Example, index: int) -> list[int]:
        context = context_length(source.config)
        try:
            ids = source.encoder.prompt_ids(example, context)
        except ValueError as error:
            raise ValueError(f"Row {index} of the prompts: {error}") from error
        if context and len(ids) >= context:
            raise ValueError(
                f"Row {index} of the prompts fills the {context} tokens that {source.name} can read. Shorten or "
                "remove it."
            )
        size = getattr(source.config.get_text_config(), "vocab_size", None)
        if size is not None and max(ids) >= size:
            raise ValueError(
                f"A prompt has the token id {max(ids)}, but {source.name} has only {size} tokens. "
                "Pass that model's own tokenizer."
            )
        return ids

    @property
    def _stops(self) -> list[int]:
        """The model's stop tokens, its tokenizer's EOS, and the token with which its template ends a turn."""
        assert isinstance(self._model, Source)
        tokenizer, stops = self._model.tokenizer, [self._model.tokenizer.eos_token_id, *_own_stops(self._model)]
        if not all(isinstance(example.prompt, str) for example in self._examples):
            encoder, added = self._model.encoder, tokenizer.added_tokens_decoder
            closing = tokenizer(encoder.end_of_turn().strip(), add_special_tokens=False)["input_ids"]
            # A token that also ends the reasoning would stop the response before its answer.
            closing = [
                token for token in closing if token not in added or added[token].content not in encoder.marks.closing
            ]
            stops += [token for token in closing[:1] if token in added]
        return sorted(set(stops))

    def _ask(self, keys: list[str], batch_size: int, indices: list[int]) -> Progress[Response]:
        assert isinstance(self._model, Server)
        count, seed = len(keys) // len(self._examples), self._sampling.seed
        requested = (
            (index, index // count, self._examples[index // count], int(digest([seed, keys[index]]), 16) % 2**31)
            # Longest first, so that a prompt which fills the server's context is found at the start.
            for index in sorted(indices, key=lambda index: -self._lengths[index // count])
        )
        return ask_server(self._model, requested, self._sampling, batch_size)

    def _generate(
        self, device: torch.device, keys: list[str], batch_size: int, indices: list[int]
    ) -> Progress[Response]:
        source, sampling, count = self._model, self._sampling, len(keys) // len(self._examples)
        assert isinstance(source, Source)

        def drafts(stop_ids: frozenset[int]) -> Iterator[Draft]:
            """Longest first: rows of like length pad little, and a batch that does not fit fails early."""
            row, ids = -1, []
            for index in sorted(indices, key=lambda index: -self._lengths[index // count]):
                if index // count != row:
                    row = index // count
                    ids = source.encoder.prompt_ids(self._examples[row])
                room = (context_length(source.config) or 2**62) - len(ids)
                yield Draft(index, ids, min(sampling.max_new_tokens, room), f"{sampling.seed}:{keys[index]}", stop_ids)

        with source.loaded(device, generates=True) as model:
            for ended in generate(model, drafts(frozenset(self._stops)), sampling, min(batch_size, len(indices))):
                yield {draft.index: _response(source, self._examples[draft.index // count], draft) for draft in ended}


def _example(row: Row, is_served: bool) -> Example:
    options = template_kwargs_of(row)
    prompt = to_text(row["prompt"], "prompt")
    if is_served and not isinstance(prompt, str):  # the API takes a call's arguments as JSON text
        for turn in prompt:
            if calls := turn.get("tool_calls"):
                turn["tool_calls"] = [tool_call(call, options.get("tools", []), as_text=True) for call in calls]
    return Example(prompt, [], options)


def _own_stops(source: Source) -> list[int]:
    own = source.generation_settings.get("eos_token_id")
    return [own] if isinstance(own, int) else list(own or ())


def _response(source: Source, example: Example, draft: Draft) -> Response:
    # Special tokens stay, since they mark reasoning. Some decoders drop a leading space, unless text precedes it.
    decode = partial(source.tokenizer.decode, clean_up_tokenization_spaces=False)
    ids, lead = draft.ids[: len(draft.ids) - draft.has_stopped], draft.prompt_ids[-8:]
    before, whole = decode(lead), decode(lead + ids)
    text = whole[len(before) :] if whole.startswith(before) else decode(ids)
    if not isinstance(example.prompt, str):
        marks = source.encoder.marks
        text = marks.opened_by(decode(draft.prompt_ids[-64:])) + text.removeprefix(marks.answer)
    return [text, len(draft.ids), not draft.has_stopped]
