"""What may be written down of a user's settings: only what is known to be safe.

There are two forms. `recordable` is for files on the user's disk, which keep local paths. `shareable` makes of that
what may leave the machine.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

WITHHELD = "<withheld>"
HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/[\w.-]+)?", re.ASCII)

# The settings whose text is recorded, at any depth. Numbers, switches and enums always are.
_SAFE_TEXT = frozenset(
    " ".join(
        (
            # Models, data and folders
            "model model_name_or_path base_model_name_or_path source_models tokenizer_name processing_class name",
            "revision model_revision subfolder dataset_name eval_dataset_name dataset_config dataset_train_split",
            "dataset_test_split unlabeled_dataset_name retained_dataset_name retained_dataset_columns",
            "path data_dir data_files split output_dir cache_dir offload_folder chat_template_path",
            "resume_from_checkpoint hub_model_id hub_revision deepspeed fsdp_config accelerator_config",
            # How rows are read
            "dataset_columns dataset_encoding dataset_text_field columns text_columns label_columns feature_columns",
            "image_column label_names length_column_name template prompt_template choices class_names task eos_token",
            "pad_token truncation_mode packing_strategy train_sampling_strategy label_balancing",
            # Transformers' choices
            "lr_scheduler_type optim optim_target_modules mode decay_type warmup_type metric_for_best_model report_to",
            "eval_strategy logging_strategy save_strategy hub_strategy log_level log_level_replica debug ddp_backend",
            "include_for_metrics include_num_input_tokens_seen dataloader_multiprocessing_context torch_compile_mode",
            "torch_compile_backend dtype torch_dtype attn_implementation device_map fsdp auto_wrap_policy device",
            "state_dict_type transformer_layer_cls_to_wrap experts_implementation rope_type reasoning_effort",
            # Adapters and quantisation
            "peft_type peft_version task_type target_modules target_parameters exclude_modules modules_to_save bias",
            "init_lora_weights layers_pattern megatron_core lora_target_modules lora_target_parameters lora_task_type",
            "lora_modules_to_save quant_method bnb_4bit_quant_type bnb_4bit_quant_storage bnb_4bit_compute_dtype",
            "llm_int8_skip_modules",
            # The methods and optimizers
            "loss_type f_divergence_type fusion pools objective augmentations optimizers schedules losses export_dtype",
            "method",
            "optimizer base blocks decomposition exchange inner moments preconditioner sketch subspace",
        )
    ).split()
)
# Mappings whose keys are the user's, and whose values are all of one safe kind.
_SAFE_MAPPINGS = ("dataset_columns", "retained_dataset_columns", "data_files", "device_map")
# A command line's form of a mapping, which is safe as long as its values are numbers and switches.
_PLAIN_PAIRS = re.compile(r"(\s*\w+\s*=\s*([-+.\de]{1,12}|true|false)\s*(,|$))*", re.IGNORECASE)
_SAFE_VARIABLES = re.compile(
    r"CUDA_VISIBLE_DEVICES|(OMP|MKL)_NUM_THREADS|PYTORCH_(CUDA_)?ALLOC_CONF|CUBLAS_WORKSPACE_CONFIG|"
    r"TOKENIZERS_PARALLELISM|HF_(HOME|HUB_CACHE|HUB_OFFLINE|DATASETS_CACHE|OPTIM_CACHE)|NCCL_(DEBUG|\w+_DISABLE)"
)
# These give access and change no result, so not even a digest is kept, and a run resumes with new ones.
_ACCESS = ("token", "hub_token", "use_auth_token", "proxies")

_MARK = re.compile(r"<withheld( [0-9a-f]+)?>")
_URL = re.compile(r"\b([A-Za-z][\w+]*://)(\S*)")
# The host and the path, where they can be told from a user, a password and a query.
_URL_PARTS = re.compile(r"(?:[^/?#]*@)?([\w.-]*(?::\d+)?)(/[\w./%+~=-]*)?(?:[?#;][^@]*)?")
_FOLDERS = re.compile(r"""(?<![^\s"'=(])(?:(?:~|\.\.?)?/|[A-Za-z]:\\)\S.*[/\\](?=\S)""")
_NAME_KEY = re.compile(r"(^|_)(path|dir|file|folder|checkpoint|model|dataset|dataset_name)$")


def plain(value: Any) -> Any:
    """In JSON's types. An unknown object stands as its `repr`, less any address."""

    def convert(item: Any) -> Any:
        if isinstance(item, Enum):
            return item.value
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if hasattr(item, "to_dict") and hasattr(item, "from_dict"):  # a config
            return item.to_dict()
        if isinstance(item, set | frozenset):
            return sorted(item, key=str)
        return dict(item) if isinstance(item, Mapping) else re.sub(r" at 0x\w+", "", repr(item))

    return json.loads(json.dumps(value, default=convert))


def recordable(settings: Any, also_safe: Collection[str] = ()) -> Any:
    """The settings without any text that is not known to be safe. Applied to its own result, it changes nothing.

    Such text becomes a mark with a slow digest, by which a resumed run notices a change.
    """

    def clean(key: str, value: Any) -> Any:
        if key in _ACCESS:
            return None
        mapping = _parsed(value) if isinstance(value, str) and value.lstrip().startswith("{") else None
        if mapping is not None:
            cleaned = clean(key, mapping)
            return value if cleaned == mapping else cleaned
        if isinstance(value, list):
            return [clean(key, item) for item in value]
        if isinstance(value, dict):
            if key == "env":
                return {name: item for name, item in value.items() if _SAFE_VARIABLES.fullmatch(name)}
            return {safe_text(name): clean(key if key in _SAFE_MAPPINGS else name, v) for name, v in value.items()}
        if not isinstance(value, str) or value in ("", "auto") or _MARK.fullmatch(value):
            return value
        is_listed = key.rpartition(".")[2] in _SAFE_TEXT or key in also_safe
        is_safe = is_listed or (key == "optim_args" and _PLAIN_PAIRS.fullmatch(value))
        return safe_text(value) if is_safe else _mark(key, value)

    return clean("", plain(settings))


def safe_text(text: str) -> str:
    """With each URL cut down to its host and path."""

    def cut(url: re.Match[str]) -> str:
        parts = _URL_PARTS.fullmatch(url[2])
        return url[1] + (parts[1] + (parts[2] or "") if parts else "...")

    return _URL.sub(cut, text)


def safe_facts(value: Any) -> Any:
    """For what our own code chose to record, such as a run's models, where only a URL can hold a secret."""
    return _map_text(plain(value), lambda key, text: safe_text(text))


def shareable(value: Any) -> Any:
    """What was recorded, without its digests of withheld text, and with only the last part of each path and URL."""

    def cut(key: str, text: str) -> str:
        if _MARK.fullmatch(text):
            return WITHHELD
        text = _FOLDERS.sub("./", _URL.sub(lambda url: shareable_name(url[0]), text))
        return shareable_name(text) if _NAME_KEY.search(key) else text

    return _map_text(value, cut)


def without_paths(config: Any) -> Any:
    """For another library's file, whose other text, such as tokens and labels, may only look like a path."""
    return _map_text(config, lambda key, text: shareable_name(text) if _NAME_KEY.search(key) else text)


def shareable_name(name: str) -> str:
    """A Hub id stays. A local path becomes `./LAST_PART`, which cannot be mistaken for someone else's repository."""
    if url := _URL.search(safe_text(name)):
        host, _, path = url[2].partition("/")
        file = path.rpartition("/")[2]
        return f"{url[1]}{host}/.../{file}" if "." in file.strip(".") else f"{url[1]}{host}"
    has_folders = "/" in name or "\\" in name
    is_local = (not HUB_ID.fullmatch(name) or os.path.exists(name)) if has_folders else os.path.isdir(name)  # noqa: PTH110, PTH112
    return f"./{Path(name).name}" if is_local else name


def is_withheld(value: Any) -> bool:
    """Whether a mark stands anywhere in it."""
    return _MARK.search(str(value)) is not None


def refuse_withheld(configs: Iterable[Any]) -> None:
    """A setting that was left out of a file must be given again, or the run would silently differ."""
    for config in configs:
        for name, value in vars(config).items():
            if isinstance(value, str | list | dict) and is_withheld(value):
                raise ValueError(
                    f"`{name}` holds `{WITHHELD}`, which replaces a secret in a saved config. Put its value there, or "
                    f"give it as `--{name}`."
                )


def changed(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The names of the settings that differ. The earlier ones may be in either form, or whole as in older files."""
    then, now = _without_none(recordable(then)), _without_none(recordable(now))
    shared = shareable(now)
    return [name for name in {**then, **now} if then.get(name) not in (now.get(name), shared.get(name))]


@cache
def _mark(key: str, text: str) -> str:
    digest = hashlib.scrypt(text.encode(errors="replace"), salt=f"hf_optim {key}".encode(), n=2**14, r=8, p=1, dklen=8)
    return f"<withheld {digest.hex()}>"


def _parsed(text: str) -> Any:
    """A flag gives a mapping as JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return None


def _without_none(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    cleaned = {key: _without_none(item) for key, item in value.items()}
    return {key: item for key, item in cleaned.items() if item not in (None, {})}


def _map_text(value: Any, change: Any, key: str = "") -> Any:
    if isinstance(value, list):
        return [_map_text(item, change, key) for item in value]
    if isinstance(value, dict):
        return {change("", name): _map_text(item, change, name) for name, item in value.items()}
    return change(key, value) if isinstance(value, str) else value
