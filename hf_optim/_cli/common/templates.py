"""The templates of the pazo and order_examples recipes."""

from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from trl import ModelConfig

from hf_optim._cli.common.arguments import RecipeArguments
from hf_optim._cli.common.splits import load_splits
from hf_optim._fields import option
from hf_optim.data._plain import column_names
from hf_optim.data._templates import Template
from hf_optim.data.holdout import prompt_keys
from hf_optim.trainers._pazo.config import PaZOConfig
from hf_optim.trainers._pazo.trainer import checkpoint_of


@dataclass
class ClassificationArguments(RecipeArguments):
    template: str | None = option(None, "sst2 or rte, for rows with those tasks' columns.")
    prompt_template: str | None = option(
        None, "Your own, with columns in braces: '{review} It was'. It replaces `template`."
    )
    choices: list[str] | None = field(
        default=None, metadata={"help": "The words for the labels 0, 1, ..., with their leading spaces."}
    )
    class_names: list[str] | None = field(
        default=None, metadata={"help": "What the data calls those labels, if not 0, 1, ... or the choices."}
    )


def template_for(recipe: ClassificationArguments, args: PaZOConfig, model: ModelConfig) -> Template | None:
    saved_as = checkpoint_of(model.model_name_or_path, args).config.architectures or ()
    is_masked = any(name in MODEL_FOR_MASKED_LM_MAPPING_NAMES.values() for name in saved_as)
    if is_masked and model.lora_task_type == "CAUSAL_LM":  # TRL's default; PEFT has no task type for these
        model.lora_task_type = None
    return template_of(recipe, is_masked)


def template_of(recipe: ClassificationArguments, is_masked: bool = False) -> Template | None:
    named = None if recipe.template is None else Template.named(recipe.template, is_masked)
    prompt = recipe.prompt_template or (named.prompt if named else None)
    choices = recipe.choices or (named.choices if named else None)
    if not (prompt or choices or recipe.class_names):
        return None
    if not prompt or not isinstance(choices, list | tuple):
        raise ValueError("A template needs both `prompt_template` and a list of `choices`. Set the other too.")
    return Template(prompt, tuple(choices), tuple(recipe.class_names or ()))


def prompted_splits(recipe: ClassificationArguments, template: Template | None, seed: int) -> tuple[Any, Any]:
    """The training and held-out rows, through the template if there is one."""

    def keys(rows: Dataset) -> list[str]:
        return prompt_keys(rows if template is None else template.apply(rows, "train"))

    train, held_out = load_splits(recipe, seed, feedback=False, keys=keys)
    if template is not None:
        return template.apply(train, "train"), None if held_out is None else template.apply(held_out, "eval")
    if "prompt" not in (columns := column_names(train)):
        raise ValueError(f"The data has the columns {columns}, and no `prompt`. Set `template` or `prompt_template`.")
    return train, held_out
