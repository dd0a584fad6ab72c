"""What every pipeline takes, and what it returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_optim.pipelines.stages import STAGES_FOLDER
from hf_optim.reporting.results import Result, difficulty_text, results_text
from hf_optim.scripts.arguments import RecipeArguments
from hf_optim.synthesis.judging import MATH
from hf_optim.synthesis.problems import PromptArguments
from hf_optim.synthesis.sampling import BATCH_SIZE
from hf_optim.utils.options import option


@dataclass
class PipelineArguments(PromptArguments, RecipeArguments):
    stages: list[str] | None = field(default=None, metadata={"help": "Run only these stages. By default all."})
    judge: str | None = option(
        MATH, "math, last_number, a reward model (in YAML also a mapping), FILE.py:FUNCTION or MODULE:FUNCTION."
    )
    temperature: float = option(0.8, "For sampling; 0 is greedy.")
    top_p: float = option(1.0, "Sample from the likeliest tokens that have this much probability.")
    top_k: int = option(0, "Sample from so many tokens; 0 for all.")
    max_new_tokens: int = option(2048, "A response is cut off there.")
    sampling_batch_size: int = option(BATCH_SIZE, "The most responses under way at once; fewer if they would not fit.")
    judging_batch_size: int = option(8, "Responses in a call to the judge.")
    eval_num_responses: int = option(1, "Responses to each held-out problem.")
    servers: dict[str, Any] | str | None = field(
        default=None, metadata={"help": "`Server` arguments by a model's name, to run it there. JSON in a flag."}
    )
    sft_kwargs: dict[str, Any] | str | None = field(
        default=None,
        metadata={
            "help": "`SFTConfig` options of the supervised stage, as JSON in a flag. By default it has the main "
            "config's batch size, length, precision, optimizer, saving and logging."
        },
    )


@dataclass(frozen=True)
class PipelineResult:
    """What a pipeline did. `print` shows its evaluation.

    Attributes:
        output_dir: The folder of the trained model and its card. The stages' files are in its `_stages`.
        stages: The stages that did work. The others were done before, or were not asked for.
        results: The evaluation in the model's card, if the stage `evaluate` was asked for.
        by_difficulty: For hybrid chain of thought, a row of figures for each difficulty and model.
    """

    output_dir: Path
    stages: list[str]
    results: list[Result]
    by_difficulty: list[dict[str, Any]]
    _has_model: bool

    def __str__(self) -> str:
        parts = [results_text(self.results)] if self.results else []
        if self.by_difficulty:
            parts.append(difficulty_text(self.by_difficulty))
        if self._has_model:
            parts.append(f"The model and its card are in {self.output_dir}")
        else:
            parts.append(f"The stages' files are in {self.output_dir / STAGES_FOLDER}")
        return "\n\n".join(parts)
