"""The exact_head recipe's flags, and the rows and model that they name."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import transformers
from datasets import Dataset
from peft import get_peft_model
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import nn
from trl import ModelConfig, get_peft_config

from hf_optim._cli.common.arguments import RecipeArguments
from hf_optim._cli.common.columns import matching
from hf_optim._cli.common.splits import load_splits
from hf_optim._cli.exact_head.targets import Targets, read_targets, read_texts
from hf_optim._logging import get_logger
from hf_optim._options import one_of
from hf_optim.data.holdout import input_keys
from hf_optim.reporting._plot import History
from hf_optim.scoring._checkpoints import Checkpoint
from hf_optim.trainers._arguments import as_mapping
from hf_optim.trainers._exact_head import ExactHeadConfig

logger = get_logger(__name__)

_TASKS = ("classification", "regression")
_ACCESS = ("revision", "token", "cache_dir", "subfolder", "trust_remote_code")


@dataclass
class LabelledTextArguments(RecipeArguments):
    text_columns: list[str] | None = field(
        default=None, metadata={"help": "One column, or two for pairs. By default `text`, or the only other column."}
    )
    label_columns: list[str] = field(
        default_factory=lambda: ["label"], metadata={"help": "A column of classes, or any columns of numbers."}
    )
    task: str | None = field(default=None, metadata={"help": "By default the labels decide.", "choices": _TASKS})


def trainer_arguments(recipe: LabelledTextArguments, args: ExactHeadConfig, model: ModelConfig) -> dict[str, Any]:
    one_of(*_TASKS, None).check("task", recipe.task)
    recipe.refuse_streaming("The head is solved on all rows")
    if model.load_in_4bit or model.load_in_8bit:
        raise ValueError("The head would be exact only for the quantised encoder. Remove `load_in_4bit` or `_8bit`.")

    def keys(rows: Dataset) -> list[str]:
        return input_keys(rows.select_columns(_columns(recipe, rows)[0]))

    loaded = zip(("train", "eval"), load_splits(recipe, args.seed, feedback=False, keys=keys), strict=True)
    splits = {split: rows for split, rows in loaded if rows is not None}
    text_columns, label_columns = _columns(recipe, splits["train"])
    texts = {split: [read_texts(rows, name, split) for name in text_columns] for split, rows in splits.items()}
    targets = read_targets(splits, label_columns, recipe.task)
    if args.should_log:
        what = "numbers" if targets.is_regression else "classes"
        print(f"Predicting the {what} {targets.names!r:.200} from {text_columns}, on {len(splits['train'])} rows")
    if "eval" not in splits:
        args.eval_on_start = False

    name = model.model_name_or_path
    options = {"trust_remote_code": args.trust_remote_code, **as_mapping("model_init_kwargs", args.model_init_kwargs)}
    checkpoint = Checkpoint(name, options, causal=False)
    if checkpoint.base is not None:
        raise ValueError(f"{name} is an adapter. Merge it into its base model, and name the result.")
    checkpoint.check_loadable()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **{k: options[k] for k in _ACCESS if k in options})
    if tokenizer.pad_token is None:
        raise ValueError(f"The tokenizer of {name} cannot pad. Name an encoder, such as a BERT or a RoBERTa.")
    classifier, new_modules = _load_classifier(name, options, targets, args.seed)
    # The saved tokenizer then cuts texts as they were cut in training.
    tokenizer.model_max_length = _max_length(args.max_length, classifier, tokenizer, len(text_columns) == 2)
    rows = {f"{split}_dataset": _encoded(tokenizer, texts[split], targets.values[split], split) for split in splits}
    if (adapter := get_peft_config(model)) is not None:
        adapter.task_type = "SEQ_CLS"
        adapter.modules_to_save = sorted({*(adapter.modules_to_save or ()), *new_modules})
        is_known = classifier.config.model_type in TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        if not (is_known or adapter.target_modules or adapter.target_parameters):
            adapter.target_modules = _encoder_layers(classifier, new_modules)
        classifier = get_peft_model(classifier, adapter)
    return {"model": classifier, "processing_class": tokenizer, **rows}


def _columns(recipe: LabelledTextArguments, rows: Dataset) -> tuple[list[str], list[str]]:
    """Those of the texts, and those of the labels."""
    labels = matching(recipe.label_columns, rows.column_names, "label_columns")
    others = [name for name in rows.column_names if name not in labels]
    if recipe.text_columns is None and "text" not in others and len(others) != 1:
        raise ValueError(f"Which of the columns {others!r:.500} holds the text? Name one, or two, in `text_columns`.")
    columns = matching(recipe.text_columns or (["text"] if "text" in others else others), others, "text_columns")
    if len(columns) > 2:
        raise ValueError(f"`text_columns` names {columns}, but a model reads one text or a pair. Keep one or two.")
    return columns, labels


def _load_classifier(name: str, options: dict[str, Any], targets: Targets, seed: int) -> tuple[Any, set[str]]:
    """With the modules that the checkpoint lacks, such as a pooler, which an adapter must train and save whole."""
    head = {
        "id2label": dict(enumerate(targets.names)),
        "label2id": {label: place for place, label in enumerate(targets.names)},
        "problem_type": "regression" if targets.is_regression else "single_label_classification",
    }
    transformers.set_seed(seed)
    with _without_load_report():
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            name,
            **{"dtype": "float32", "use_safetensors": True, **options, **head},
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    new = {key.rpartition(".")[0] for key in (*report["missing_keys"], *(row[0] for row in report["mismatched_keys"]))}
    inner = {module for module in new if module.startswith(f"{model.base_model_prefix}.")}
    if untrained := sorted(module for module in inner if "pooler" not in module):
        raise ValueError(
            f"{name} has no weights that fit {untrained!s:.300}, so the encoder would be partly random. Check the "
            "checkpoint, and any sizes in `model_init_kwargs`."
        )
    return model, inner | {module.partition(".")[0] for module in new - inner}


def _encoder_layers(classifier: Any, new_modules: set[str]) -> set[str]:
    """The pretrained linear layers, for an architecture in which PEFT has no default for LoRA."""
    modules = classifier.base_model.named_modules(prefix=classifier.base_model_prefix)
    return {name for name, module in modules if isinstance(module, nn.Linear)} - new_modules


@contextmanager
def _without_load_report() -> Iterator[None]:
    """It would warn, at length, that the head is new."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _max_length(asked: int | None, model: Any, tokenizer: Any, is_pair: bool) -> int:
    # RoBERTa's positions start after its padding index.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    unused = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
    most = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 2**20) - unused)
    least = tokenizer.num_special_tokens_to_add(is_pair) + 1 + is_pair
    if asked is not None and not least <= asked <= most:
        raise ValueError(f"`max_length` must be from {least} to {most} for this model, got {asked}.")
    return asked or most


def _encoded(tokenizer: Any, texts: list[list[str]], labels: list[Any], split: str) -> Dataset:
    limit = tokenizer.model_max_length
    if cut := sum(len(ids) > limit for ids in tokenizer(*texts, truncation=True, max_length=limit + 1)["input_ids"]):
        logger.warning("%d of the %d %s rows are cut to `max_length`, %d tokens.", cut, len(labels), split, limit)
    return Dataset.from_dict({**tokenizer(*texts, truncation=True), "labels": labels})


def summary(history: History) -> str:
    """The last held-out result, beside that of the untouched encoder under its exact head."""
    results = [entry for entry in history if "eval_loss" in entry]
    is_regression = "eval_mse" in results[0]
    title, key, form = ("mean squared error", "mse", ".4g") if is_regression else ("accuracy", "accuracy", ".1%")
    before = f"{results[0][f'eval_{key}']:{form}} with the head alone, " * (results[0]["step"] == 0)
    return f"Held-out {title}: {before}{results[-1][f'eval_{key}']:{form}} after fine-tuning"
