"""Frozen models that score text: the public `Scorer`, and the sources that trainers load one at a time."""

import gc
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, fields
from difflib import get_close_matches
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from hf_optim.scoring.architecture import base_model, require_causal_model
from hf_optim.scoring.cache import ScoringPass
from hf_optim.scoring.checkpoints import Checkpoint, has_fast_bfloat16, special_ids
from hf_optim.scoring.engine import Engine
from hf_optim.scoring.fingerprint import digest, digest_arithmetic, digest_code, digest_model, digest_tokenizer
from hf_optim.scoring.rendering import Encoded, Encoder, Example, Text
from hf_optim.scoring.served import ServedPass, checkpoint_names, connect, template_kwargs_for
from hf_optim.scoring.server import Server
from hf_optim.scoring.sharding import load_on_first_rank, shard_blocks
from hf_optim.utils.patching import in_eval_mode
from hf_optim.utils.secrets import HUB_ID
from hf_optim.utils.shards import is_sharded, reshard

REWARD_MODEL = "reward model"


@dataclass(frozen=True)
class SourceModel:
    """A frozen model: one whose scores are fused into the pivot, or that samples or judges.

    Args:
        model: A Hub id or a folder (of a model or an adapter), which is loaded only while it scores; or a model.
        processing_class: Its tokenizer, or the name of one. By default the one that is stored with the model.
        name: What logs and the model card call it. By default the last part of its id or path.
        model_init_kwargs: Options of `from_pretrained`, such as `revision`, `dtype` or `quantization_config`.
            `load_in_4bit` and `load_in_8bit` are short for the last. By default it keeps its checkpoint's dtype.
        chat_template_kwargs: Passed to its chat template.
    """

    model: str | os.PathLike[str] | nn.Module
    _: KW_ONLY
    processing_class: PreTrainedTokenizerBase | str | None = None
    name: str | None = None
    model_init_kwargs: Mapping[str, Any] | None = field(default=None, repr=False)
    chat_template_kwargs: Mapping[str, Any] | None = None


SourceLike = SourceModel | Server | str | os.PathLike[str] | nn.Module | Mapping[str, Any]


class Source:
    """A checked `SourceModel`, ready to score."""

    server: Server | None = None

    def __init__(
        self, spec: SourceModel, name: str, trust_remote_code: bool = False, role: str = "source model"
    ) -> None:
        self.name, is_causal = name, role != REWARD_MODEL
        self.origin = _origin(spec.model)
        self.model = spec.model if isinstance(spec.model, nn.Module) else None
        options = {"trust_remote_code": trust_remote_code, **(spec.model_init_kwargs or {})}
        tokenizer = spec.processing_class
        if self.model is None:
            self.checkpoint = Checkpoint(self.origin, options, role, is_causal)
            self.checkpoint.check_loadable()
            tokenizer = tokenizer or self.checkpoint.tokenizer()
        else:
            if spec.model_init_kwargs:
                raise ValueError(f"The {role} {name!r} is already loaded, so remove its `model_init_kwargs`.")
            if is_causal:
                require_causal_model(self.model)
            if tokenizer is None and not self.origin:
                raise ValueError(
                    f"The {role} {name!r} was built in memory, so its tokenizer is unknown. Pass "
                    "`SourceModel(model, processing_class=tokenizer)`."
                )
            tokenizer = tokenizer or Checkpoint(self.origin, options, role, is_causal).tokenizer()
        if isinstance(tokenizer, str):
            try:
                tokenizer = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=trust_remote_code)
            except (OSError, ValueError) as error:
                raise ValueError(
                    f"Cannot load {tokenizer!r}, the `processing_class` of the {role} {name!r}. Check the spelling. "
                    f"Cause: {error}"
                ) from error
        self.tokenizer: PreTrainedTokenizerBase = getattr(tokenizer, "tokenizer", tokenizer)
        self.template_kwargs = dict(spec.chat_template_kwargs or {})
        self.config = self.checkpoint.config if self.model is None else base_model(self.model).config
        if is_causal:
            self.encoder = Encoder(self.tokenizer, self.template_kwargs)
        self._auto_class = None if is_causal else AutoModelForSequenceClassification

    @classmethod
    def of(cls, model: SourceLike, role: str = "model", trust_remote_code: bool = False) -> Self:
        spec = as_source_model(model)
        if isinstance(spec, Server):
            raise ValueError(f"The {role} cannot be a server. Give a Hub id, a folder or a model.")
        return cls(spec, spec.name or Path(_origin(spec.model)).name or role, trust_remote_code, role)

    def scoring_pass(
        self, cache_dir: Path, device: torch.device, batch_size: int | None, shard: bool = False
    ) -> ScoringPass:
        key = digest([self.fingerprint, digest_arithmetic(device), has_fast_bfloat16(device), *self.code])
        return ScoringPass(
            key, lambda: self.open(device, shard=shard), cache_dir, device, batch_size, self.will_be_sharded(shard)
        )

    def will_be_sharded(self, shard: bool) -> bool:
        """`shard` asks to split a model over the ranks as it loads. One that is loaded stays as it is."""
        return shard and self.checkpoint.can_be_sharded if self.model is None else is_sharded(self.model)

    @cached_property
    def fingerprint(self) -> str:
        return self._current_fingerprint()

    @cached_property
    def code(self) -> list[str]:
        """Digests of the model's code, where that is the user's own."""
        return self.checkpoint.code() if self.model is None else digest_code(self.model)

    @cached_property
    def generation_settings(self) -> dict[str, Any]:
        if self.model is None:
            return self.checkpoint.generation_settings()
        config = getattr(base_model(self.model), "generation_config", None)
        return special_ids(self.config) if config is None else config.to_diff_dict()

    @cached_property
    def text_key(self) -> str:
        """A digest of all that decides, beside the `fingerprint`, what the model makes of a text."""
        generation = sorted(item for item in self.generation_settings.items() if item[0] != "transformers_version")
        return digest([self._reading(), generation, special_ids(self.config), self.code])

    def _reading(self) -> list[Any]:
        tokenizer = self.tokenizer
        return [digest_tokenizer(tokenizer), tokenizer.model_max_length, tokenizer.chat_template, self.template_kwargs]

    def _current_fingerprint(self) -> str:
        return self.checkpoint.fingerprint() if self.model is None else digest_model(self.model)

    @contextmanager
    def open(self, device: torch.device, precise: bool = False, shard: bool = False) -> Iterator[Engine]:
        with self.loaded(device, shard=shard) as model:
            yield Engine(model, precise=precise)

    @contextmanager
    def loaded(self, device: torch.device, generates: bool = False, shard: bool = False) -> Iterator[nn.Module]:
        """A model that `generates` reads its weights for each token, so they are widened once, if at all."""
        if self._current_fingerprint() != self.fingerprint:
            raise ValueError(f"The source {self.name!r} has changed since it first scored. Build a new trainer.")
        if self.model is not None:
            with frozen_on(self.model, device):
                yield self.model
            return
        shard = self.will_be_sharded(shard)
        widens_once = generates or shard

        def load(**options: Any) -> PreTrainedModel:
            target = torch.device("cpu") if shard else device
            model = self.checkpoint.load(target, self._auto_class, not widens_once, **options)
            is_slow = device.type == "cpu" and not has_fast_bfloat16(device)
            return model.float() if widens_once and is_slow and not hasattr(model, "hf_quantizer") else model

        # Loading may draw random numbers, and whether it happens depends on the cache.
        with torch.random.fork_rng(devices=[]):
            model = load_on_first_rank(load) if shard else load()
        if shard:
            shard_blocks(model, device)
        try:
            yield model
        finally:
            del model
            gc.collect()
            clear_device_cache()


class ServedSource(Source):
    """A `Server` that has passed its probe. It scores, and has no config and no weights to load."""

    def __init__(self, server: Server, name: str, trust_remote_code: bool = False) -> None:
        self._served = served = connect(server, trust_remote_code)
        self.name, self.server, self.model = name, server, None
        # Never the address or a path on the server. Without an origin, a card shows the name.
        hub_ids = (known for known in checkpoint_names(server, served.listing) if HUB_ID.fullmatch(known))
        self.origin = next((known for known in hub_ids if "/" in known), "")
        self.encoder, self.tokenizer = served.encoder, served.encoder.tokenizer
        self.template_kwargs = template_kwargs_for(server)
        self.fingerprint, self.text_key = served.fingerprint, digest(self._reading())

    def scoring_pass(  # type: ignore[override]
        self, cache_dir: Path, device: torch.device, batch_size: int | None, shard: bool = False
    ) -> ServedPass:
        return ServedPass(self._served, cache_dir)


@contextmanager
def frozen_on(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Put a model in eval mode and, if it waits on the CPU, on `device`; then put it back as it was."""
    base = base_model(model)
    visits = base.device.type == "cpu" != device.type and not getattr(base, "hf_device_map", None)
    try:
        with in_eval_mode(model.to(device) if visits else model):
            yield
    finally:
        reshard(model)
        if visits:
            model.to("cpu")
            clear_device_cache()


def resolve_sources(sources: Iterable[SourceLike] | None, trust_remote_code: bool = False) -> list[Source]:
    """Check every source, without loading any weights, and give each a name of its own. A server is probed."""
    if isinstance(sources, str | os.PathLike | nn.Module | Mapping | SourceModel | Server):
        raise TypeError("`source_models` takes a list: write `source_models=[model]` for a single source.")
    resolved: dict[str, Source] = {}
    for number, spec in enumerate([as_source_model(source) for source in sources or ()], start=1):
        name = spec.name or Path(_origin(spec.model)).name or f"source_{number}"
        if name in resolved and spec.name:
            raise ValueError(f"Two sources are named {name!r}. Give each a name of its own.")
        name = f"{name}_{number}" if name in resolved else name
        if isinstance(spec, Server):
            resolved[name] = ServedSource(spec, name, trust_remote_code)
        else:
            resolved[name] = Source(spec, name, trust_remote_code)
    return list(resolved.values())


def as_source_model(source: SourceLike) -> SourceModel | Server:
    """A mapping with a `base_url` is a server. No message quotes a value, which may hold a key."""
    if isinstance(source, str) and source.lstrip().startswith("{"):  # as a flag gives a mapping
        try:
            source = json.loads(source)
        except json.JSONDecodeError as error:
            raise ValueError(f"A source that starts with {{ must be JSON: {error}.") from None
    if isinstance(source, str | os.PathLike | nn.Module):
        source = SourceModel(source)
    if isinstance(source, Mapping):
        source = _from_mapping(source)
    if not isinstance(source, SourceModel | Server):
        raise ValueError(
            f"A source is a name, a model, a `SourceModel`, a `Server` or a mapping, not {type(source).__name__}."
        )
    if isinstance(source.model, Server) or (isinstance(source.model, str) and "://" in source.model):
        raise ValueError(
            "A source's `model` is not an address. Give a server as `Server(base_url, model)`, or as the mapping "
            '{"base_url": "http://localhost:8000/v1", "model": "org/name"}.'
        )
    return source


def _from_mapping(source: Mapping[str, Any]) -> SourceModel | Server:
    kind = Server if "base_url" in source else SourceModel
    known = [field.name for field in fields(kind)]
    for key in source:
        if key not in known:
            hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(str(key), known, n=1))
            server = "" if kind is Server else " A server has a `base_url`."
            raise ValueError(f"A source has the unknown key {key!r}.{hint} The keys are {known}.{server}")
    if "model" not in source:
        meaning = "the name under which it is served" if kind is Server else "a Hub id or a folder"
        raise ValueError(f"The source with the keys {list(source)} needs a `model`: {meaning}.")
    return kind(**source)


def _origin(model: str | os.PathLike[str] | nn.Module) -> str:
    return base_model(model).config.name_or_path if isinstance(model, nn.Module) else os.fspath(model)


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
        self._encoder = Encoder(processing_class, chat_template_kwargs)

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
