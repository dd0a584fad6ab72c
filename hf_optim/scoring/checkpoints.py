"""Models named by a Hub id or a folder: checking, identifying and loading them, and their dtypes."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from peft import PeftConfig
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from hf_optim.scoring.architecture import require_causal
from hf_optim.scoring.fingerprint import digest, digest_config, digest_files
from hf_optim.scoring.sharding import loading_whole

_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")
# These change no score, and so are left out of the fingerprint.
_PLACEMENT_OPTIONS = (
    *("token", "proxies", "cache_dir", "local_files_only", "trust_remote_code"),
    *("device_map", "max_memory", "offload_folder"),
)
_QUANTIZATION_OPTIONS = ("quantization_config", "load_in_4bit", "load_in_8bit")
_LOAD_OPTIONS = ("dtype", "attn_implementation", "use_safetensors", *_QUANTIZATION_OPTIONS)
_WEIGHT_SUFFIXES = (".safetensors", ".bin")

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Rounding that keeps a smaller share of a change than this has erased most of it.
ENOUGH_KEPT = 0.5
_STORED = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_SAMPLE_SIZE = 4096
_PRIME = 2_654_435_761  # as a stride, it favours no row and no column


class Checkpoint:
    """A model, or an adapter on one, known to exist and by default to be causal. `load` reads its weights."""

    def __init__(
        self, name: str, init_kwargs: Mapping[str, Any] | None = None, role: str = "model", causal: bool = True
    ) -> None:
        self.name = name
        self._role = role
        self._init_kwargs = dict(init_kwargs or {})
        self._hub_kwargs = {key: self._init_kwargs[key] for key in _HUB_OPTIONS if key in self._init_kwargs}
        self.trusts_code = bool(self._init_kwargs.get("trust_remote_code", False))
        with self._explained("load"):
            adapter = cached_file(
                name, "adapter_config.json", _raise_exceptions_for_missing_entries=False, **self._hub_kwargs
            )
        self.base: Checkpoint | None = None
        if adapter is not None:
            self.folder = Path(adapter).parent
            base_kwargs = {k: v for k, v in self._init_kwargs.items() if k not in ("revision", "subfolder")}
            base_name = PeftConfig.from_pretrained(str(self.folder)).base_model_name_or_path
            self.base = Checkpoint(base_name, base_kwargs, f"base of the {role}", causal)
            self.config: PreTrainedConfig = self.base.config
        else:
            with self._explained("load"):
                self.config = AutoConfig.from_pretrained(name, trust_remote_code=self.trusts_code, **self._hub_kwargs)
                self.folder = Path(cached_file(name, "config.json", **self._hub_kwargs)).parent
            if causal:
                require_causal(self.config, self.config.architectures or [self._auto_class_name()], name)

    def check_loadable(self, allow_pickles: bool = False) -> None:
        """Find what would make loading fail, as far as that is possible without downloading the weights."""
        known = (*_HUB_OPTIONS, *_PLACEMENT_OPTIONS, *_LOAD_OPTIONS)
        for key in self._init_kwargs:
            if key not in known and not hasattr(self.config, key) and (meant := get_close_matches(key, known, 1, 0.85)):
                raise ValueError(f"The {self._role} {self.name!r} has the option {key!r}. Did you mean {meant[0]!r}?")
        if not self.is_local:
            return
        files = self.weight_files()
        if not files:
            raise ValueError(f"The {self._role} {self.name!r} holds no weights. Save it with `save_pretrained`.")
        safe = [file for file in files if file.suffix == ".safetensors"]
        if not safe and not allow_pickles and self._init_kwargs.get("use_safetensors", True):
            raise ValueError(
                f"The {self._role} {self.name!r} has only pickled weights. If you trust them, set `use_safetensors` "
                "to false in its `model_init_kwargs`."
            )
        for file in safe:
            try:
                safe_open(file, "numpy")  # torch's own mapping fails on a file that is larger than the memory
            except SafetensorError as error:
                raise ValueError(f"{file} of the {self._role} is damaged ({error}). Copy or save it again.") from error

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def can_be_sharded(self) -> bool:
        placed = (*_QUANTIZATION_OPTIONS, "device_map", "kernel_config")
        return not any(map(self._init_kwargs.get, placed)) and not getattr(self.config, "quantization_config", None)

    @property
    def language_model_class(self) -> Any:
        is_text_only = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING or self.trusts_code
        return AutoModelForCausalLM if is_text_only else AutoModelForImageTextToText

    def weight_files(self) -> list[Path]:
        """The weight files on this machine."""
        files = (file for file in self.folder.iterdir() if file.name != "training_args.bin")
        return sorted(file for file in files if file.suffix in _WEIGHT_SUFFIXES)

    def file(self, name: str) -> Path | None:
        """One of its files, downloaded if need be."""
        with self._explained(f"fetch {name} of"):
            found = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False, **self._hub_kwargs)
        return None if found is None else Path(found)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.base is not None and not (self.folder / "tokenizer_config.json").exists():
            return self.base.tokenizer()
        with self._explained("load the tokenizer of"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.trusts_code, **self._hub_kwargs)
        # Without vocabulary files Transformers builds an empty tokenizer and says nothing.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ValueError(f"The {self._role} {self.name!r} has no tokenizer. Pass one as `processing_class`.")
        return tokenizer

    def fingerprint(self) -> str:
        """A digest of the weights and how they are loaded. A Hub snapshot's folder is named after its commit."""
        if self.is_local:
            weights = digest_files([*self.weight_files(), *self.folder.glob("adapter_config.json")])
        else:
            weights = digest(self.folder.parts[self.folder.parts.index("snapshots") + 1 :])
        options = sorted((k, v) for k, v in self._init_kwargs.items() if k not in _PLACEMENT_OPTIONS)
        return digest([weights, digest_config(self.config), options, self.base and self.base.fingerprint()])

    def code(self) -> list[str]:
        """A digest of the model's own Python files, if they are run and no commit pins them."""
        if self.base is not None:
            return self.base.code()
        is_run = self.is_local and self.trusts_code and hasattr(self.config, "auto_map")
        return [digest_files(self.folder.rglob("*.py"))] if is_run else []

    def generation_settings(self) -> dict[str, Any]:
        """Its generation config, or else the special tokens of its config. An adapter has those of its base."""
        if self.base is not None:
            return self.base.generation_settings()
        if file := self.file("generation_config.json"):
            return json.loads(file.read_text(encoding="utf-8"))
        return special_ids(self.config)

    def load(self, device: torch.device, auto_class: Any = None, widen: bool = True, **options: Any) -> PreTrainedModel:
        """The frozen model on `device`, in its checkpoint's dtype unless the options say otherwise."""
        kwargs = {"dtype": "auto", "use_safetensors": True, "trust_remote_code": False, **self._init_kwargs, **options}
        bits = {name: kwargs.pop(name) for name in ("load_in_4bit", "load_in_8bit") if name in kwargs}
        if any(bits.values()):
            kwargs["quantization_config"] = {**bits, "bnb_4bit_quant_type": "nf4"}
        if isinstance(kwargs.get("quantization_config"), Mapping):
            kwargs["quantization_config"] = _bitsandbytes_config(kwargs["quantization_config"], device)
        if device.type != "cpu":
            kwargs.setdefault("device_map", {"": device})
        auto_class = auto_class or self.language_model_class
        with self._explained("load"), loading_whole():
            model, report = auto_class.from_pretrained(self.name, output_loading_info=True, **kwargs)
        if report["missing_keys"]:
            raise ValueError(
                f"The {self._role} {self.name!r} lacks the weights {sorted(report['missing_keys'])[:3]}, which would "
                f"be random. Use a complete checkpoint that `{auto_class.__name__}` loads."
            )
        if widen and device.type == "cpu" and not has_fast_bfloat16(device):
            _compute_in_float32(model)
        return model.eval().requires_grad_(False)

    def _auto_class_name(self) -> str:
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), None)
        return self.config.model_type if model_class is None else model_class.__name__

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            raise ValueError(
                f"Cannot {action} the {self._role} {self.name!r}. Check the spelling: it must be a model on the Hub "
                f"(log in for a private or gated one) or a folder written by `save_pretrained`. Cause: {error}"
            ) from error


def special_ids(config: PreTrainedConfig) -> dict[str, Any]:
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {name: getattr(config.get_text_config(), name, None) for name in names}


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices in hardware; emulation is ten times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "cpu" or torch.cpu._is_avx512_bf16_supported()


def _bitsandbytes_config(options: Mapping[str, Any], device: torch.device) -> BitsAndBytesConfig:
    compute_dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    return BitsAndBytesConfig(**{"bnb_4bit_compute_dtype": compute_dtype, **options})


class _Widen(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _compute_in_float32(model: nn.Module) -> None:
    """Keep half-precision weights as they are, and widen each for the moment that it is used."""
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if type(parameter) is nn.Parameter and parameter.dtype in (torch.bfloat16, torch.float16):
                parametrize.register_parametrization(module, name, _Widen(), unsafe=True)


# Dtypes, and how much of a change survives rounding


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_half(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2


def set_config_dtype(config_file: Path, dtype: torch.dtype) -> None:
    """Make a saved config name this dtype, which `from_pretrained` then loads the weights in."""

    def restated(config: dict[str, Any]) -> dict[str, Any]:
        return {**config, "dtype": dtype_name(dtype)} if config.get("dtype") in tuple(DTYPES) else config

    config = json.loads(config_file.read_text(encoding="utf-8"), object_hook=restated)  # sub-models have their own
    config_file.write_text(json.dumps({**config, "dtype": dtype_name(dtype)}, indent=2) + "\n", encoding="utf-8")


class Dtypes(NamedTuple):
    """The dtype of most of a model's numbers, and the tensors that it keeps wider, such as a router's bias."""

    main: torch.dtype
    wide: frozenset[str] = frozenset()

    @classmethod
    def of_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        floats = {name: t for name, t in tensors.items() if isinstance(t, Tensor) and t.dtype in _STORED.values()}
        return cls._of({name: (t.dtype, max(t.numel(), 1)) for name, t in floats.items()})  # ZeRO-3's look empty

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """From the headers of its files or, if those are not on this machine, from its config."""
        checkpoint, found = checkpoint.base or checkpoint, {}
        for file in (file for file in checkpoint.weight_files() if file.suffix == ".safetensors"):
            with safe_open(file, "numpy") as stored:
                for name in stored.keys():  # noqa: SIM118
                    header = stored.get_slice(name)
                    if dtype := _STORED.get(header.get_dtype()):
                        found[name] = dtype, prod(header.get_shape())
        return cls._of(found) if found else cls(checkpoint.config.dtype or torch.float32)

    @classmethod
    def _of(cls, tensors: Mapping[str, tuple[torch.dtype, int]]) -> Self:
        counts = Counter({torch.float32: 0})
        for dtype, count in tensors.values():
            counts[dtype] += count
        main = counts.most_common(1)[0][0]
        return cls(main, frozenset(name for name, (dtype, _) in tensors.items() if dtype.itemsize > main.itemsize))


class Sample(NamedTuple):
    """A few thousand of a tensor's values, from places that depend on its size alone. They stand in for a copy."""

    values: Tensor
    size: int

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        size = tensor.numel()
        places = torch.arange(min(size, _SAMPLE_SIZE), device=tensor.device) * _PRIME % max(size, 1)
        return cls(tensor.detach().reshape(-1)[places].float().cpu(), size)


def rounding_sums(pairs: Iterable[tuple[Sample, Sample]], dtype: torch.dtype) -> Tensor:
    """Estimates of ⟨rounded change, change⟩ and ‖change‖², from samples of each tensor before and after the change."""
    sums = torch.zeros(2, dtype=torch.float64)
    for before, after in pairs:
        change = after.values.double() - before.values
        rounded = after.values.to(dtype).double() - before.values.to(dtype).double()
        sums += torch.stack([rounded @ change, change @ change]) * after.size / max(len(change), 1)
    return sums


def share_kept(sums: Tensor) -> float:
    """How far the rounded weights have come in the direction of the change: 1 is all the way."""
    along, whole = sums.tolist()
    return along / whole if whole else 1.0
