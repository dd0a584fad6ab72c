"""The public way to score text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from hf_optim.scoring._encoding import Encoded, Example, Text
from hf_optim.scoring._engine import Engine
from hf_optim.scoring._reasoning_encoder import LosslessEncoder


@dataclass(frozen=True)
class Scores:
    """One entry per completion: those of the first prompt, then those of the second, and so on.

    Attributes:
        logps: log p(completion | prompt), summed over the completion's tokens in float32.
        num_tokens: The completion's length, closing tokens included.
    """

    logps: Tensor
    num_tokens: Tensor

    @property
    def mean_logps(self) -> Tensor:
        """The log-probability per token."""
        return self.logps / self.num_tokens


class Scorer:
    """log p(completion | prompt) under a causal language model and its own tokenizer and chat template.

    Args:
        model: A Transformers causal LM, bare or inside PEFT or DDP wrappers. Its mode is left as it is, so call
            `model.eval()` to switch dropout off.
        processing_class: The model's tokenizer.
        chat_template_kwargs: Passed to the chat template, such as `{"enable_thinking": False}`.
    """

    def __init__(
        self,
        model: nn.Module,
        processing_class: PreTrainedTokenizerBase,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._engine = Engine(model)
        self._encoder = LosslessEncoder(processing_class, chat_template_kwargs)

    def score(self, prompts: Sequence[Text], completions: Sequence[Sequence[Text]]) -> Scores:
        """Score one batch in one call to the model. Gradients flow unless they are switched off.

        Args:
            prompts: Strings, or lists of `role`/`content` messages.
            completions: For each prompt, a list of one or more completions in the prompt's form.

        Returns:
            The scores of all completions, in order.
        """
        if isinstance(prompts, str) or not prompts or len(prompts) != len(completions):
            raise ValueError("Pass a non-empty list of prompts, and one list of completions for each prompt.")
        for index, group in enumerate(completions):
            if isinstance(group, str) or not group or isinstance(group[0], Mapping):
                raise ValueError(f"`completions[{index}]` must be a list of completions; write one as `[completion]`.")
        # Each completion finds its own seam, so that its score does not depend on the others.
        singles = (
            self._encoder.encode(Example(prompt, [completion]))
            for prompt, group in zip(prompts, completions, strict=True)
            for completion in group
        )
        encoded = [
            Encoded(prompt_ids, [single.completion_ids[0] for single in group])
            for prompt_ids, group in groupby(singles, key=lambda single: single.prompt_ids)
        ]
        scores = self._engine(self._engine.packer(encoded))
        return Scores(scores.logps, scores.num_tokens)
