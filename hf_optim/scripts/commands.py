"""The table of commands. It imports nothing heavy, so that `hf-optim --help` is instant."""

from pathlib import Path
from typing import NamedTuple

from hf_optim.utils.files import shipped


class Command(NamedTuple):
    purpose: str
    extra: str | None = None  # the one that its default run needs
    is_tunable: bool = False  # its recipe defines `ARGUMENTS` and `make_trainer`

    @property
    def sentence(self) -> str:
        return f"{self.purpose[0].upper()}{self.purpose[1:]}."


# Each has a `main(argv)` in recipes/NAME.py.
RECIPES = {
    "infifpo": Command("fuse source models into a pivot with InfiFPO", is_tunable=True),
    "infifpo_pipeline": Command("run InfiFPO from prompts alone, sampling and judging first"),
    "hybrid_cot": Command("teach a model to think at length only where that helps"),
    "pro": Command("align a model with PRO on pairs, binary feedback or scores", is_tunable=True),
    "dpo": Command("align a model with plain DPO, as a baseline", is_tunable=True),
    "pazo": Command("fine-tune in the memory of inference", is_tunable=True),
    "pretrain": Command("pretrain a Llama from scratch, with any of our optimizers", is_tunable=True),
    "sft": Command("fine-tune on text or chats, with any of our optimizers", is_tunable=True),
    "constrained": Command("fine-tune under a limit on what the model may forget", is_tunable=True),
    "mat_agent": Command("train a multi-label classifier while agents choose how", is_tunable=True),
    "exact_head": Command("fine-tune an encoder while its linear head is solved exactly", is_tunable=True),
    "order_examples": Command("find the order of few-shot examples with the lowest loss"),
    "restore_image": Command("denoise, deblur or inpaint an image with a diffusion model", "diffusion"),
    "rank_models": Command("rank models by the equilibrium of their win rates"),
}
# Each has a `main(argv)` in hf_optim.cli.NAME.
TOOLS = {
    "tune": Command("search for a recipe's best settings, or for the best recipe", "tuning"),
    "sources": Command("show what each source model knows that the pivot does not"),
    "score": Command("score pairs with source models, and save the scores as columns"),
    "evaluate": Command("measure a model beside the one it was trained from"),
    "inspect": Command("show what a feedback file is understood to hold"),
    "report": Command("draw the training curves of one or several runs", "plot"),
    "cooling": Command("train and compare controllers of a liquid-cooled data centre", "cooling"),
}
COMMANDS = RECIPES | TOOLS

# Inherited flags that a command refuses, beside those in its config's `_unsupported`. `--help` leaves them out.
_STREAMING = ("dataset_streaming", "streaming")
_SHARDING = ("fsdp", "fsdp_config", "deepspeed")
REFUSED_FLAGS = {
    **dict.fromkeys(("infifpo_pipeline", "hybrid_cot", "order_examples", "score", "sources"), _STREAMING),
    "constrained": _SHARDING,
    "exact_head": (
        *_STREAMING,
        *_SHARDING,
        "load_in_4bit",
        "load_in_8bit",
        "bnb_4bit_quant_type",
        "bnb_4bit_quant_storage",
        "use_bnb_nested_quant",
    ),
    "mat_agent": (*_STREAMING, *_SHARDING, "label_names"),
    "pazo": (
        "deepspeed",
        "max_grad_norm",
        "label_smoothing_factor",
        "batch_eval_metrics",
        "include_num_input_tokens_seen",
    ),
}


def recipe_file(name: str) -> Path:
    return shipped("recipes") / f"{name}.py"


def tunable_recipes() -> dict[str, Path]:
    return {name: recipe_file(name) for name, command in RECIPES.items() if command.is_tunable}
