"""Digests of everything that a score depends on."""

import inspect
import json
import site
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hf_optim.scoring.architecture import base_model
from hf_optim.utils.shards import whole

# Bookkeeping that trainers and `save_pretrained` rewrite, and that no forward pass of ours reads.
_IDLE_FIELDS = {
    *("_name_or_path", "architectures", "transformers_version", "dtype", "use_cache", "output_router_logits"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "distributed_config"),
    *("base_model_name_or_path", "inference_mode", "peft_version", "auto_mapping"),
}
_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[1]),
)


def as_json(value: Any) -> str:
    """A value made of JSON's types, sets, configs and things with a stable `str`."""

    def plain(item: Any) -> Any:
        if hasattr(item, "to_dict"):
            return item.to_dict()
        return sorted(item) if isinstance(item, set | frozenset) else str(item)

    return json.dumps(value, default=plain)


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(as_json(value).encode())


def digest_tensors(tensors: Iterable[tuple[str, Tensor]]) -> str:
    state = xxhash.xxh3_128()
    for name, tensor in tensors:
        state.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        state.update(whole(tensor.detach()).cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()


def digest_files(files: Iterable[Path]) -> str:
    state = xxhash.xxh3_128()
    for file in sorted(files):
        with file.open("rb") as stream:
            while block := stream.read(2**24):
                state.update(block)
    return state.hexdigest()


def digest_rows(rows: Dataset) -> str:
    """Of the content, wherever it is stored."""
    state = xxhash.xxh3_128(repr(rows.column_names).encode())
    for table in rows.with_format("arrow").iter(1000):
        # Taking the rows copies them, which drops what a slice keeps of its neighbours.
        for batch in table.take(list(range(len(table)))).combine_chunks().to_batches():
            state.update(batch.serialize())
    return state.hexdigest()


def digest_config(config: PreTrainedConfig) -> str:
    return digest(sorted((name, value) for name, value in config.to_dict().items() if name not in _IDLE_FIELDS))


def digest_model(model: nn.Module) -> str:
    """The digest of a loaded model. A LoRA adapter that is still zero leaves it unchanged, whatever its seed."""
    weights = {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    adapters = getattr(model, "peft_config", {})
    outputs = [weight for name, weight in weights.items() if ".lora_B." in name or ".lora_embedding_A." in name]
    is_plain_lora = all(config.peft_type == "LORA" and not config.use_dora for config in adapters.values())
    settings: list[Any] = []
    if is_plain_lora and not any(weight.any() for weight in outputs):
        weights = {_bare_name(name): weight for name, weight in weights.items() if ".lora_" not in name}
    else:
        # Modules of a disabled adapter say so themselves; the config does not.
        settings = [getattr(module, "_disable_adapters", None) for module in model.modules()]
        settings += [getattr(model, "active_adapter", None) if hasattr(model, "get_base_model") else None]
        settings += [digest_config(config) for config in adapters.values()]
    return digest([digest_config(base_model(model).config), settings, digest_tensors(sorted(weights.items()))])


def digest_tokenizer(tokenizer: PreTrainedTokenizerBase) -> str:
    """Of how it turns text into ids and back. Its chat template is not a part of that."""
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        del rules["truncation"], rules["padding"]  # each call sets these
    else:
        rules = [type(tokenizer).__name__, sorted(tokenizer.get_vocab().items())]
    return digest([rules, sorted(tokenizer.special_tokens_map.items()), tokenizer.split_special_tokens])


def digest_code(model: nn.Module) -> list[str]:
    """A digest of each file outside the installed libraries that holds a `forward` of this model. Usually none."""
    forwards = {inspect.unwrap(type(module).forward) for module in model.modules()}
    digests = set()
    for code in (forward.__code__ for forward in forwards if hasattr(forward, "__code__")):
        file = Path(code.co_filename)
        if not is_library_file(file):  # a notebook's code has no file
            digests.add(digest_files([file]) if file.is_file() else digest([code.co_code, code.co_consts]))
    return sorted(digests)


def is_library_file(file: Path) -> bool:
    """Whether it belongs to Python, to an installed package or to this one."""
    return any(file.is_relative_to(folder) for folder in _LIBRARIES)


def digest_arithmetic(device: torch.device) -> str:
    """The kind of device, and the autocast dtype in force there."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return digest([device.type, autocast])


def _bare_name(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".base_layer", "")
