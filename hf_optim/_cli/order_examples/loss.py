"""The search's objective: a language model's loss under an order of the examples."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_optim._cache import cache_root
from hf_optim._cli.order_examples.arguments import OrderArguments
from hf_optim._cli.order_examples.rows import Row, Rows, answers_of, few_shot_prompt
from hf_optim.scoring._architecture import context_length
from hf_optim.scoring._cache import score_cache, sequence_keys
from hf_optim.scoring._encoding import Encoded, Encoder, Example
from hf_optim.scoring._engine import Engine
from hf_optim.scoring._fingerprint import digest
from hf_optim.scoring._ranks import rank_and_world_size
from hf_optim.scoring._sources import Source, SourceModel
from hf_optim.synthesis._work import process_device

Order = Iterable[int]


class Measures(NamedTuple):
    """For each row. Completions have no `is_right`."""

    losses: NDArray[np.float64]
    is_right: NDArray[np.bool_] | None


class FewShotLoss(ExitStack):
    """From an order of the examples to the mean loss of the search rows. The model is loaded at the first cache miss.

    A completion's loss is its negative log-probability per token. For choices it is the cross-entropy of those scores.
    """

    def __init__(self, recipe: OrderArguments, rows: Rows) -> None:
        super().__init__()
        self._recipe, self._rows = recipe, rows
        device = process_device()
        if rank_and_world_size()[1] > 1:
            raise ValueError("This recipe runs in one process. Start it with `python`.")
        spec = SourceModel(recipe.model_name_or_path, model_init_kwargs={"dtype": recipe.dtype} if recipe.dtype else {})
        source = Source.of(spec, trust_remote_code=recipe.trust_remote_code)
        self._encoder = Encoder(source.tokenizer)
        self._pass = source.scoring_pass(cache_root(recipe.cache_dir), device, recipe.batch_size)
        # A pass would open the model, and read the cache, anew for each order.
        self._cache = score_cache(self._pass.cache_dir, self._pass.model_key)
        self._engine: Engine | None = None
        encoded = self._encode(range(len(rows.examples)), rows.search + rows.held_out)
        longest = max(len(prompt) + max(map(len, answers)) for prompt, answers in encoded)
        if longest > (context := context_length(source.config) or longest):
            raise ValueError(
                f"The examples and a row take {longest:,} tokens, but the model reads {context:,}. Use fewer or "
                "shorter examples."
            )
        self.identity = {"model_name_or_path": self._pass.model_key, "tokenised rows": digest(encoded)}

    def __call__(self, order: Order) -> float:
        return float(self.measure(order, self._rows.search).losses.mean())

    def measure(self, order: Order, rows: list[Row]) -> Measures:
        encoded, size = self._encode(order, rows), self._recipe.batch_size
        scores = [each for start in range(0, len(rows), size) for each in self._scores(encoded[start : start + size])]
        if "completion" in rows[0]:
            return Measures(-np.concatenate(scores), None)
        pairs = [(each, row["label"]) for each, row in zip(scores, rows, strict=True)]
        losses = np.array([np.logaddexp.reduce(each) - each[label] for each, label in pairs])
        return Measures(losses, np.array([each.argmax() == label for each, label in pairs]))

    def _encode(self, order: Order, rows: list[Row]) -> list[Encoded]:
        examples, encoded = [self._rows.examples[index] for index in order], []
        for row in rows:
            prompt, answers = few_shot_prompt(examples, row["prompt"], self._recipe.separator), answers_of(row)
            # No plain-text example ends in EOS, so the answer does not either.
            is_open = isinstance(prompt, str) or "choices" in row
            unfinished = frozenset(range(len(answers)) if is_open else ())
            encoded.append(self._encoder.encode(Example(prompt, answers, unfinished=unfinished)))
        return encoded

    def _scores(self, batch: list[Encoded]) -> list[NDArray[np.float64]]:
        """Each answer's log-probability per token."""
        keys, known = [sequence_keys(row) for row in batch], self._cache.entries
        flat = [key for group in keys for key in group]
        if not all(key in known for key in flat):
            self._engine = self._engine or self.enter_context(self._pass.open_engine())
            self._cache.add(dict(zip(flat, self._pass._score(self._engine, batch), strict=True)))
        return [
            np.array([known[key] / len(ids) for key, ids in zip(group, row.completion_ids, strict=True)])
            for group, row in zip(keys, batch, strict=True)
        ]
