"""What all our optimizers share: checked parameter groups, a trainer's settings, and a versioned state."""

import copy
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from hf_optim.optim.precision import derive_seed
from hf_optim.utils.files import VERSION_KEY, check_version
from hf_optim.utils.options import Rule
from hf_optim.utils.shards import check_layout, group_of, local, reshard, shard_of

Parameters = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
Group = dict[str, Any]

# An optimizer's options, and the fields of `TrainingArguments` that say the same.
_FIELDS = {
    "lr": ("learning_rate",),
    "weight_decay": ("weight_decay",),
    "betas": ("adam_beta1", "adam_beta2"),
    "eps": ("adam_epsilon",),
}

FORMAT_VERSION = 1
_MAX_SKIPPED_STEPS = 10


# Parameter groups


def as_list(params: Parameters) -> list[Any]:
    if isinstance(params, str):
        raise TypeError(
            f"Expected a model, not its name. Where the trainer loads {params!r}, let it build the optimizer too: "
            "`trainer.optimizer_cls_and_kwargs = SARA.factory, {}`, or the same with another class."
        )
    if isinstance(params, Tensor | set | dict):
        raise TypeError(
            f"Expected a model, or a list of parameters, named parameters or groups, not a {type(params).__name__}."
        )
    if not isinstance(params, nn.Module):
        return list(params)
    reshard(params)
    return list(params.named_parameters())


def is_named(params: list[Any]) -> bool:
    return all(isinstance(entry, tuple) for entry in params)


def usual_groups(
    params: Parameters, options_for: Callable[[str, Tensor], dict[str, Any]] = lambda name, weight: {}
) -> list[Any]:
    """Groups for a model or named parameters, with no weight decay on vectors. Anything else stays as it is.

    Frozen parameters are kept, as they may be unfrozen later; they cost nothing until then.
    """
    entries = as_list(params)
    if not is_named(entries):
        return entries
    groups: dict[Any, Group] = {}
    # Matrices first, since Trainer logs the first group's learning rate.
    for name, weight in sorted(entries, key=lambda entry: entry[1].ndim < 2):
        if weight.is_floating_point() or weight.requires_grad:  # else quantised
            options = options_for(name, weight) | ({"weight_decay": 0.0} if weight.ndim < 2 else {})
            groups.setdefault(tuple(options.items()), {"params": [], **options})["params"].append((name, weight))
    return list(groups.values())


# A trainer's settings


def calling_trainer() -> Any:
    """The trainer that is building its optimizer or training; None in a plain loop.

    Trainer shows its config neither to a factory nor to an optimizer, so we look for it among the callers. A config
    kept from earlier would not do: TRL's trainers copy theirs, and a hyperparameter search edits the copy.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in ("create_optimizer", "training_step", "train"):
            caller = frame.f_locals.get("self")
            if hasattr(caller, "optimizer_cls_and_kwargs"):
                return caller
        frame = frame.f_back
    return None


def _adam_settings(config: Any) -> dict[str, Any]:
    return {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_epsilon}


def options_from(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` options over the config's. Adam's are included only if changed, as some optimizers lack them."""
    changed = [name for name, fields in _FIELDS.items() if any(_is_changed(config, field) for field in fields)]
    values = {"lr": config.learning_rate, "weight_decay": config.weight_decay, **_adam_settings(config)}
    for name in changed:
        own = given.get(name, values[name])
        if (tuple(own) if isinstance(own, list) else own) != values[name]:
            fields = " and ".join(f"`{field}`" for field in _FIELDS[name])
            raise ValueError(
                f"The optimizer's `{name}={own}` would replace the config's {values[name]}. Keep {fields}, and remove "
                f"`{name}` from the optimizer's options."
            )
    general = {"lr": config.learning_rate, "weight_decay": config.weight_decay, "seed": config.seed}
    return {**general, **{name: values[name] for name in changed}, **given}


def _is_changed(config: Any, field: str) -> bool:
    return getattr(config, field) != getattr(type(config), field)


def check_per_layer(config: Any) -> None:
    """Refuse the settings that need all gradients at once."""
    needed = []
    if config.gradient_accumulation_steps > 1:
        needed.append("set `gradient_accumulation_steps=1`")
    if config.world_size > 1:
        needed.append("run one process")
    if config.fp16:
        needed.append("use bf16 in place of fp16")
    if (config.max_grad_norm or 0) > 0:
        needed.append("set `max_grad_norm=0`")
    if needed:
        raise ValueError(
            "`per_layer` frees each gradient at once, so none can be accumulated, exchanged, unscaled or clipped. "
            f"Remove it, or {' and '.join(needed)}."
        )


# The base class


class Slot(NamedTuple):
    """One parameter and its place in the optimizer."""

    weight: Tensor
    group: Group
    name: str
    position: int

    @property
    def part(self) -> Tensor:
        """What this rank holds of the weight: all of it, unless it is sharded."""
        return local(self.weight)


class BaseOptimizer(torch.optim.Optimizer):
    """A subclass that sets `_name` is found by `names.py`. `_rules` lists its options, for checks and cards."""

    # The name under which the state is stored, and configs ask for the optimizer.
    _name: ClassVar[str]
    _rules: ClassVar[dict[str, Rule]]
    # Options that belong to the optimizer as a whole, so that groups may not differ in them.
    _shared_options: ClassVar[tuple[str, ...]] = ("seed",)
    _model: weakref.ref[nn.Module] | None = None
    _skipped_in_a_row = 0
    _trainable_at_start = 0

    def __init__(self, groups: list[Any], defaults: dict[str, Any], source: Any) -> None:
        """`source` is what the user passed, and may be a model."""
        self._check_options(defaults)
        # Stored beside the parameters' state: plain numbers only.
        self._progress: dict[str, Any] = {"step": 0}
        self._model = weakref.ref(source) if isinstance(source, nn.Module) else None
        super().__init__(groups, defaults)
        self._trainable_at_start = self._trainable_count()

    @property
    def _live_model(self) -> nn.Module | None:
        """The model, if the optimizer was given one and it still exists."""
        return self._model() if self._model else None

    def _trainable_count(self) -> int:
        return sum(slot.weight.numel() for slot in self._trained())

    @classmethod
    def factory(cls) -> Callable[..., Self]:
        """For a trainer's `optimizer_cls_and_kwargs=(cls.factory, {...})`.

        The trainer then builds the optimizer from its final model, with any adapters and sharding in place, and from
        its own `learning_rate`, `weight_decay`, `adam_beta1`, `adam_beta2`, `adam_epsilon` and `seed`.

        Returns:
            A function that takes the model and the constructor's options.
        """
        if (trainer := calling_trainer()) is None:
            return cls._builder()
        if trainer.is_deepspeed_enabled:
            raise ValueError(f"DeepSpeed flattens the weights, which {cls.__name__} needs as they are. Use FSDP2.")
        return partial(cls._from_config, trainer.args)

    @classmethod
    def _builder(cls) -> Callable[..., Self]:
        return cls

    @classmethod
    def _has_betas(cls, options: Group) -> bool:
        return "betas" in cls._rules

    @classmethod
    def _from_config(cls, config: Any, params: Any, /, **given: Any) -> Self:
        adam = _adam_settings(config) if cls._has_betas(given) else {}
        return cls._builder()(params, **adam | options_from(config, given))

    def _check_options(self, options: Group) -> None:
        for name, rule in self._rules.items():
            rule.check(name, options[name])
            options[name] = _plain(options[name])

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, as in torch.

        Args:
            param_group: `params`, and any options that differ for them. Options of the whole optimizer, such as
                `seed`, are refused.
        """
        options = {**self.defaults, **param_group}
        self._check_options(options)
        for name in self._shared_options:
            if options[name] != self.defaults[name]:
                raise ValueError(f"`{name}` applies to all of {type(self).__name__}. Pass it there, not in a group.")
        super().add_param_group(param_group)
        param_group.update({name: options[name] for name in self._rules})
        weights = param_group["params"]
        if any(weight.is_complex() for weight in weights):
            raise ValueError(f"{type(self).__name__} takes no complex parameters. Give those to another optimizer.")
        self._check_shards()
        if len(set(weights)) < len(weights):  # tied weights, listed under each of their names
            first: dict[Tensor, int] = {}
            for index, weight in enumerate(weights):
                first.setdefault(weight, index)
            for key in {"params", "param_names"} & param_group.keys():
                param_group[key] = [param_group[key][index] for index in first.values()]

    def _check_shards(self) -> None:
        """Also before the first step, since Accelerate shards the parameters of an optimizer that is already built."""
        for slot in self._slots():
            check_layout(slot.weight, slot.name)
            if group_of(slot.weight) is not None and (obstacle := self._sharding_obstacle(slot)):
                raise ValueError(f"{type(self).__name__} cannot train sharded weights: {obstacle}.")

    def _sharding_obstacle(self, slot: Slot) -> str | None:
        return None

    def _shard(self) -> list[int] | None:
        """Which of how many shards the state belongs to."""
        return shard_of(slot.weight for slot in self._slots())

    @property
    def _shared(self) -> Group:
        """Where `_shared_options` are read."""
        return self.param_groups[0]

    def _options(self) -> dict[str, Any]:
        """What it runs with, for a run's record."""
        return {name: self.defaults[name] for name in self._rules}

    def _slots(self) -> Iterator[Slot]:
        position = 0
        for group in self.param_groups:
            for index, weight in enumerate(group["params"]):
                name = group["param_names"][index] if "param_names" in group else f"parameter {position}"
                yield Slot(weight, group, name, position)
                position += 1

    def _trained(self) -> list[Slot]:
        return [slot for slot in self._slots() if slot.weight.requires_grad]

    def _seed(self, slot: Slot, purpose: str = "rounding") -> int:
        """Fresh at each step, and the same on every rank and after a resume."""
        return derive_seed(self._shared["seed"], purpose, slot.position, self._progress["step"])

    def _count_step(self, non_finite: str | None) -> None:
        """`non_finite` names what kept the step from being taken, if anything did."""
        if non_finite is None:
            self._progress["step"] += 1
            self._skipped_in_a_row = 0
            return
        self._progress["skipped"] = self._progress.get("skipped", 0) + 1
        if hasattr(self, "found_inf"):  # a gradient scaler finds its scale by overflowing
            return
        self._skipped_in_a_row += 1
        report = f"{non_finite} is not finite at step {self._progress['step'] + self._progress['skipped']}"
        if self._skipped_in_a_row >= _MAX_SKIPPED_STEPS:
            raise FloatingPointError(
                f"{type(self).__name__}: {report}, for {self._skipped_in_a_row} steps in a row. Lower the learning "
                "rate, or check the data."
            )
        warnings.warn(f"{type(self).__name__} skipped an update: {report}.", RuntimeWarning, stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs. Of sharded weights, it holds this rank's part.

        Returns:
            Torch's `state` and `param_groups`, and a versioned header. It loads with `weights_only=True`.
        """
        header = {"optimizer": self._name, VERSION_KEY: FORMAT_VERSION, **copy.deepcopy(self._progress)}
        options = {name: self.defaults[name] for name in self._rules}
        shapes = [list(slot.weight.shape) for slot in self._slots()]
        if shard := self._shard():
            header["shard"] = shard
        return {**super().state_dict(), "hf_optim": {**header, "shapes": shapes, "options": options}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved state, whose options win over the constructor's, with a warning.

        Args:
            state_dict: From `state_dict` of the same kind of optimizer, over parameters of the same shapes.
        """
        progress = self._checked_progress(state_dict)
        # torch would cast the state to each parameter's dtype, which rounds float32 moments and 8-bit codes.
        super().load_state_dict({**state_dict, "state": {}})
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        for key, slot in zip(keys, self._slots(), strict=True):
            if key in state_dict["state"]:
                self.state[slot.weight] = copied_to(state_dict["state"][key], slot.weight.device)
        self._progress = progress

    def _checked_progress(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        progress = copy.deepcopy(state_dict.get("hf_optim", {}))
        if progress.pop("shard", None) != self._shard():
            raise ValueError(
                "This optimizer state belongs to weights that are sharded differently. Load each rank's own, on as "
                "many processes as saved it, or save and load it with a trainer or `torch.distributed.checkpoint`."
            )
        if (writer := progress.pop("optimizer", "another optimizer")) != self._name:
            raise ValueError(
                f"This state was saved by {writer}, not by {self._name}. Resume with that optimizer, or load only the "
                "model's weights."
            )
        check_version(progress.pop(VERSION_KEY), FORMAT_VERSION, "This optimizer state")
        if progress.pop("shapes") != [list(slot.weight.shape) for slot in self._slots()]:
            raise ValueError(
                "This optimizer state belongs to other parameters. Build the model, its adapters and the optimizer as "
                "in the run that saved it."
            )
        options = progress.pop("options")
        if changed := {name: value for name, value in options.items() if value != self.defaults[name]}:
            warnings.warn(f"{type(self).__name__} goes on with the loaded state's options: {changed}.", stacklevel=3)
            self.defaults.update(changed)
        return progress

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_progress": self._progress}


def copied_to(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {name: value.to(device, copy=True) if isinstance(value, Tensor) else value for name, value in state.items()}


def _plain(value: Any) -> Any:
    """Sweeps yield NumPy scalars, which `weights_only` loading refuses."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value
