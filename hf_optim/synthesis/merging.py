"""The weighted average of two models of one architecture, one tensor at a time."""

import copy
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraModel, PeftConfig, PeftModel, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import get_pattern_key
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_optim.scoring.architecture import base_model
from hf_optim.scoring.checkpoints import (
    DTYPES,
    ENOUGH_KEPT,
    Checkpoint,
    Dtypes,
    Sample,
    dtype_name,
    is_half,
    rounding_sums,
    set_config_dtype,
    share_kept,
)
from hf_optim.utils.files import atomic_path
from hf_optim.utils.folders import LOCK_NAME, MODEL_FILES, OWNER_NAME, check_inputs, existing, locked, occupied, remove
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import SHARE, one_of, optional

logger = get_logger(__name__)

_INDEX_NAME, _SINGLE_NAME = "model.safetensors.index.json", "model.safetensors"
# Constants that old checkpoints store and models no longer read.
_UNREAD = re.compile(r"\.attn\.(masked_)?bias$|rotary_emb\.inv_freq$|\.position_ids$")
_ADAPTER_PARTS = re.compile(r"\.(lora_\w+|modules_to_save)\.")
_LORA_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(\.weight)?")

Name = str | os.PathLike[str]
_CHUNK = 2**20
_LISTED = 8
_REPLACED = (*MODEL_FILES, "checkpoint-*", OWNER_NAME)
# Settings that change what the same weights compute.
_BEHAVIOUR = ("rope_parameters", "num_attention_heads", "hidden_act", "sliding_window")


# Reading tensors from a model, its files or a LoRA adapter


@dataclass(frozen=True)
class _Weights:
    """Tensors by their names without the base model's prefix. Tied tensors have one name, which `aliases` gives."""

    config: Any
    shapes: dict[str, tuple[int, ...]]
    readers: dict[str, Callable[[], Tensor]]
    aliases: dict[str, str]
    prefix: str

    def key(self, name: str) -> str:
        bare = name.removeprefix(f"{self.prefix}.")
        return self.aliases.get(bare, bare)

    def add(self, name: str, shape: Any, read: Callable[[], Tensor]) -> None:
        if not _UNREAD.search(name):
            self.shapes.setdefault(self.key(name), tuple(shape))
            self.readers.setdefault(self.key(name), read)


def _loaded_weights(model: nn.Module, with_adapter: bool = True) -> _Weights:
    base = base_model(model)
    _refuse_quantised(base.config)
    tensors = _without_adapter(base.state_dict(keep_vars=True))
    weights = _empty(base, tensors)
    for name, tensor in tensors.items():
        weights.add(name, tensor.shape, tensor.detach)
    if not with_adapter or not _has_adapter(model):
        return weights
    active = model.active_adapters if isinstance(model, PeftModel) else base.active_adapters()
    if len(active) != 1 or any(getattr(layer, "merged", False) for layer in model.modules()):
        raise ValueError("The short model must have one active adapter that is not merged. Call `merge_and_unload()`.")
    tensors = get_peft_model_state_dict(model, adapter_name=active[0], save_embedding_layers=False)
    return _adapted(weights, model.peft_config[active[0]], tensors)  # type: ignore[index]


def _stored_weights(checkpoint: Checkpoint) -> _Weights:
    if checkpoint.base is not None:
        file = checkpoint.file("adapter_model.safetensors")
        if file is None:
            raise ValueError(f"The adapter {checkpoint.name!r} has no safetensors file. Save it again with PEFT.")
        return _adapted(_stored_weights(checkpoint.base), PeftConfig.from_pretrained(str(file.parent)), load_file(file))
    _refuse_quantised(checkpoint.config)
    with torch.device("meta"):
        empty = checkpoint.language_model_class.from_config(checkpoint.config, trust_remote_code=checkpoint.trusts_code)
    weights = _empty(empty, empty.state_dict(keep_vars=True))
    for shard in _shards_of(checkpoint):
        with safe_open(shard, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118
                weights.add(name, stored.get_slice(name).get_shape(), partial(_read_tensor, shard, name))
    return weights


def _shards_of(checkpoint: Checkpoint) -> list[Path]:
    """The safetensors files that Transformers would load, downloaded if need be."""
    if single := checkpoint.file(_SINGLE_NAME):
        return [single]
    index = checkpoint.file(_INDEX_NAME)
    names = sorted(set(json.loads(index.read_text())["weight_map"].values())) if index else [_SINGLE_NAME]
    files = {name: checkpoint.file(name) if Path(name).name == name else None for name in names}
    if missing := [name for name, file in files.items() if file is None]:
        raise ValueError(f"{checkpoint.name!r} lacks {missing[0]}. Copy it again, or save it with `save_pretrained`.")
    return [file for file in files.values() if file]


def _read_tensor(file: Path, name: str) -> Tensor:
    """The file is mapped anew for each tensor, so that its pages leave memory with that tensor."""
    with safe_open(file, "pt") as stored:
        return stored.get_tensor(name)


def _has_adapter(model: nn.Module) -> bool:
    return isinstance(model, PeftModel) or any(isinstance(module, BaseTunerLayer) for module in model.modules())


def _empty(model: Any, tensors: Mapping[str, Tensor]) -> _Weights:
    weights, first = _Weights(model.config, {}, {}, {}, model.base_model_prefix), dict[int, str]()
    for name, tensor in tensors.items():
        if first.setdefault(id(tensor), weights.key(name)) != weights.key(name):
            weights.aliases[weights.key(name)] = first[id(tensor)]
    return weights


def _without_adapter(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    own = ((name, tensor) for name, tensor in tensors.items() if not _ADAPTER_PARTS.search(name))
    return {name.replace(".base_layer.", ".").replace(".original_module.", "."): tensor for name, tensor in own}


def _refuse_quantised(config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{config.name_or_path!r} is quantised, so it cannot be averaged. Use its original weights.")


def _adapted(base: _Weights, config: Any, adapter: Mapping[str, Tensor]) -> _Weights:
    """The weights that merging the adapter would give, but in float32."""
    if config.peft_type != "LORA" or str(config.init_lora_weights).startswith(("pissa", "olora", "corda", "loftq")):
        raise ValueError("The short model is an adapter, but not plain LoRA. Call `merge_and_unload()` first.")
    rest = {name.removeprefix("base_model.model.").replace(".base_layer.", "."): t for name, t in adapter.items()}
    updates = {}
    for match in filter(None, map(_LORA_FACTOR.fullmatch, list(rest))):
        module, kind, suffix = match[1], match[2] or "", match[3] or ""
        down, up = rest.pop(match[0]), rest.pop(f"{module}.lora_{kind}B{suffix}")
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, module), config.lora_alpha)
        scale = alpha / (math.sqrt(len(down)) if config.use_rslora else len(down))
        updates[f"{module}.weight"] = scale, up, down, bool(kind) or config.fan_in_fan_out
    if unknown := [name for name in (*rest, *updates) if base.key(name) not in base.readers]:
        raise ValueError(
            f"The adapter is not plain LoRA: it has the tensor {unknown[0]}. "
            "Merge it into its base with `merge_and_unload()` first, and pass the result."
        )
    replaced = {name: tensor for name, tensor in rest.items() if not _equal(tensor, base.readers[base.key(name)]())}
    if tied := [name for name in (*replaced, *updates) if base.key(name) in base.aliases.values()]:
        raise ValueError(f"The adapter changes {tied[0]}, which is tied to another tensor. Call `merge_and_unload()`.")
    weights = replace(base, shapes=dict(base.shapes), readers=dict(base.readers))
    for name, tensor in replaced.items():
        weights.shapes[base.key(name)], weights.readers[base.key(name)] = tuple(tensor.shape), tensor.detach
    for name, update in updates.items():
        weights.readers[base.key(name)] = partial(_plus_product, weights.readers[base.key(name)], *update)
    return weights


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first.to(second), second)


def _plus_product(read: Callable[[], Tensor], scale: float, up: Tensor, down: Tensor, is_transposed: bool) -> Tensor:
    product = up.detach().float() @ down.detach().float()
    return (product.T if is_transposed else product).mul_(scale).add_(read().to(product.device))


# Averaging them


def merge_models(
    long: nn.Module | Name, short: nn.Module | Name, *, weight: float = 0.8, dtype: str | None = None
) -> PreTrainedModel:
    """A new model with the tensors `weight · long + (1 − weight) · short`. The inputs are untouched.

    Sums are taken in float32. The config and integer buffers are `long`'s, and tied tensors stay tied.

    DoRA, adapters that change their base (such as PiSSA), and adapters on a tied tensor or on stacked experts need
    `merge_and_unload()` first. Models that seem unrelated get a warning.

    Args:
        long: A model, a Hub id or a folder.
        short: The same, or a LoRA adapter: a `PeftModel`, or its Hub id or folder.
        weight: The share of `long`, from 0 to 1.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`. By default `long`'s, or float32 where rounding to that would
            erase most of what `short` adds.
    """
    _check_options(weight, dtype)
    # Both are loaded, since some architectures name their tensors differently on disk.
    other = _loaded_weights(short if isinstance(short, nn.Module) else _load(short, "short"))
    if isinstance(long, nn.Module):
        # `get_peft_model(long)` puts the adapter's layers into `long` itself.
        if _has_adapter(long) and not (isinstance(short, PeftModel) and base_model(short) is long):
            raise ValueError("The long model has an adapter. Call `merge_and_unload()` on it first.")
        _check_compatible(_loaded_weights(long, with_adapter=False), other)
        merged = _plain_copy(long, short)
    else:
        merged = _load(long, "long").requires_grad_(True)
        _check_compatible(_loaded_weights(merged), other)
    own = _loaded_weights(merged)
    tensors = merged.state_dict(keep_vars=True)
    main = Dtypes.of_tensors(tensors).main
    target = _merged_dtype(own, other, weight, main, dtype)
    for tensor, name in {tensor: name for name, tensor in tensors.items()}.items():  # a tied one once
        if (key := own.key(name)) in own.readers:
            tensor.data = _blend(tensor.detach(), other.readers[key](), weight, _dtype_for(tensor, main, target))
    for config in (merged.config, *(getattr(merged.config, name) for name in merged.config.sub_configs)):
        if config is not None:
            config.dtype = target
    return merged


def merge_checkpoints(
    long: Name,
    short: Name,
    output_dir: Name,
    *,
    weight: float = 0.8,
    dtype: str | None = None,
    progress: bool = True,
    overwrite_output_dir: bool = False,
) -> Path:
    """`merge_models` from disk to disk, in the memory of one shard and one tensor.

    Args:
        long: The Hub id or folder of a model.
        short: The same, or those of a LoRA adapter.
        output_dir: A new or empty folder. It gets `long`'s shards, config and tokenizer once all are complete.
        weight: The share of `long`, from 0 to 1.
        dtype: As in `merge_models`.
        progress: Draw a bar.
        overwrite_output_dir: Replace the model and the checkpoints that `output_dir` holds. Other files stay.

    Returns:
        `output_dir`, as a path.
    """
    _check_options(weight, dtype)
    folder, first, second = Path(output_dir), _checkpoint(long, "long"), _checkpoint(short, "short")
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Choose another `output_dir`.")

    def examine() -> None:
        check_inputs(folder, [first.name, second.name, (second.base or second).name], _REPLACED)
        found = [path for path in existing(folder, ["*"]) if path.name != LOCK_NAME]
        if found and not overwrite_output_dir:
            raise occupied(folder, "files, and so is not empty", found)

    examine()
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="_", dir=folder.resolve().parent) as scratch:
        merged = Path(scratch, "merged")
        write_merge(first, second, merged, weight, progress, dtype)
        with locked(folder, examine):
            for path in existing(folder, _REPLACED):
                remove(path)
            # The config comes last: without it, nothing loads a folder that is still being filled.
            for path in sorted(merged.iterdir(), key=lambda path: path.name == "config.json"):
                shutil.move(path, folder / path.name)
    return folder


def write_merge(
    first: Checkpoint, second: Checkpoint, folder: Path, weight: float, progress: bool = True, dtype: str | None = None
) -> None:
    own, other = _stored_weights(first), _stored_weights(second)
    _check_compatible(own, other)
    tokenizer = _common_tokenizer(first, second)
    main = Dtypes.of_checkpoint(first).main
    target = _merged_dtype(own, other, weight, main, dtype)
    with atomic_path(folder.resolve()) as scratch:
        scratch.mkdir()
        size = 0
        shards = _shards_of(first)
        for shard in tqdm(shards, "Merging", unit="shard", delay=1, disable=not progress):
            size += _merge_shard(shard, own, other, weight, main, target, scratch / shard.name)
        index = [] if shards[0].name == _SINGLE_NAME else [_INDEX_NAME]
        for name in ("config.json", "generation_config.json", *index):
            if file := first.file(name):
                shutil.copyfile(file, scratch / name)
        if target != main:
            set_config_dtype(scratch / "config.json", target)
            _set_total_size(scratch / _INDEX_NAME, size)
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)


def _set_total_size(index: Path, size: int) -> None:
    if index.exists():
        content = json.loads(index.read_text())
        content.setdefault("metadata", {})["total_size"] = size
        index.write_text(json.dumps(content, indent=2))


def _check_options(weight: float, dtype: str | None) -> None:
    SHARE.check("weight", weight)
    optional(one_of(*DTYPES)).check("dtype", dtype)


def _merged_dtype(long: _Weights, short: _Weights, weight: float, own: torch.dtype, named: str | None) -> torch.dtype:
    if named is not None:
        return DTYPES[named]
    if not is_half(own):
        return own

    def samples(key: str) -> tuple[Sample, Sample]:
        ours, theirs = (Sample.of(weights.readers[key]()) for weights in (long, short))
        return ours, Sample(torch.lerp(theirs.values, ours.values, weight), ours.size)

    floats = (key for key, read in long.readers.items() if read().is_floating_point())
    kept = share_kept(rounding_sums(map(samples, floats), own))
    if kept >= ENOUGH_KEPT:
        return own
    logger.warning(
        "Rounding to %s keeps only %.0f%% of what the short model adds, so the merge is in float32.",
        *(dtype_name(own), 100 * kept),
    )
    return torch.float32


def _dtype_for(tensor: Tensor, main: torch.dtype, target: torch.dtype) -> torch.dtype:
    """Integers stay, and so does what the model keeps in a wider dtype than its other weights."""
    return target if tensor.is_floating_point() and tensor.itemsize <= main.itemsize else tensor.dtype


def _common_tokenizer(long: Checkpoint, short: Checkpoint) -> Any:
    """The long model's, if it has one. The short model's must number its tokens alike."""
    first, second = (_tokenizer(checkpoint) for checkpoint in (long, short))
    if first is not None and second is not None:
        ours, theirs = first.get_vocab(), second.get_vocab()
        if moved := sorted(token for token, number in ours.items() if theirs.get(token, number) != number):
            raise ValueError(
                f"The two models number {len(moved)} tokens differently, such as {moved[0]!r}, so their embeddings "
                "cannot be averaged. Make the short model by fine-tuning the long one."
            )
    return first


def _tokenizer(checkpoint: Checkpoint) -> Any:
    try:
        return checkpoint.tokenizer()
    except ValueError:
        return None


def _checkpoint(name: Name, style: str) -> Checkpoint:
    if isinstance(name, nn.Module):
        raise TypeError("`merge_checkpoints` takes Hub ids or folders. For loaded models, use `merge_models`.")
    checkpoint = Checkpoint(os.fspath(name), role=f"{style} model")
    checkpoint.check_loadable()
    if style == "long" and checkpoint.base is not None:
        raise ValueError(f"The long model {name!r} is an adapter. Merge it into its base first.")
    return checkpoint


def _load(name: Name, style: str) -> PreTrainedModel:
    return _checkpoint(name, style).load(torch.device("cpu"), widen=False)


def _plain_copy(long: nn.Module, short: Any) -> Any:
    if not _has_adapter(long):
        return copy.deepcopy(base_model(long))
    tuner: LoraModel = copy.deepcopy(short.base_model)
    merged, own = tuner.unload().requires_grad_(True), _loaded_weights(long, with_adapter=False)
    for key, read in _loaded_weights(merged).readers.items():  # `unload` leaves the adapter's `modules_to_save`
        read().copy_(own.readers[key]())
    return merged


def _merge_shard(
    shard: Path,
    own: _Weights,
    other: _Weights,
    weight: float,
    main: torch.dtype,
    target: torch.dtype,
    destination: Path,
) -> int:
    """Returns the bytes of its tensors."""
    with safe_open(shard, "pt") as stored:
        names = list(stored.keys())
    merged = {}
    for name in names:
        tensor = merged[name] = _read_tensor(shard, name).clone()
        if (key := own.key(name)) in own.readers:
            merged[name] = _blend(tensor, other.readers[key](), weight, _dtype_for(tensor, main, target))
    save_file(merged, destination, metadata={"format": "pt"})
    return sum(tensor.nbytes for tensor in merged.values())


def _blend(long: Tensor, short: Tensor, weight: float, dtype: torch.dtype) -> Tensor:
    """The average in `dtype`. It overwrites `long`, if that has this dtype."""
    if not long.is_floating_point():
        return long
    blend = long if dtype == long.dtype else torch.empty_like(long, dtype=dtype)
    wide = torch.promote_types(long.dtype, torch.float32)
    rows = max(_CHUNK * len(torch.atleast_1d(long)) // max(long.numel(), 1), 1)
    for part, ours, theirs in zip(*(torch.atleast_1d(t).split(rows) for t in (blend, long, short)), strict=True):
        part.copy_(torch.lerp(theirs.to(ours.device, wide), ours.to(wide), weight))
    return blend


def _check_compatible(long: _Weights, short: _Weights) -> None:
    differences = [
        f"{key}: {_describe(long, key)} in the long model, {_describe(short, key)} in the short one"
        for key in {**long.shapes, **short.shapes}
        if long.shapes.get(key) != short.shapes.get(key)
    ]
    if long.config.model_type != short.config.model_type:
        differences.insert(0, f"the architecture: {long.config.model_type} and {short.config.model_type}")
    if differences:
        listed = "".join(f"\n  {line}" for line in differences[:_LISTED])
        if len(differences) > _LISTED:
            listed += f"\n  and {len(differences) - _LISTED} more"
        raise ValueError(
            f"The models cannot be merged. Make the short one by fine-tuning the long one. They differ in{listed}"
        )
    changed = [name for name in _BEHAVIOUR if getattr(long.config, name, None) != getattr(short.config, name, None)]
    if changed:
        logger.warning("The two models differ in %s. The merge has the long model's.", ", ".join(changed))
    _warn_if_unrelated(long, short)


def _describe(weights: _Weights, key: str) -> str:
    return str(list(weights.shapes[key])) if key in weights.shapes else "tied" if key in weights.aliases else "absent"


def _warn_if_unrelated(long: _Weights, short: _Weights) -> None:
    matrices = sorted(key for key, shape in long.shapes.items() if len(shape) == 2)
    if not matrices:
        return
    key = matrices[len(matrices) // 2]
    ours, theirs = (weights.readers[key]().flatten()[:_CHUNK].float().cpu() for weights in (long, short))
    similarity = torch.cosine_similarity(ours, theirs, dim=0).item()
    if ours.any() and similarity < 0.3:
        logger.warning(
            "The two models seem to have no common ancestor (%s has a cosine similarity of %.2f), so their "
            "average is unlikely to work.",
            *(key, similarity),
        )
