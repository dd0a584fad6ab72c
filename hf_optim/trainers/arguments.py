"""What all our configs add to `TrainingArguments`, as mixins that go before the parent config."""

import copy
import json
import os
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from transformers import TrainingArguments

from hf_optim.optim.names import NamedOptimizer, check_options, gradient_optimizers, optimizer_class
from hf_optim.optim.state import check_per_layer, options_from
from hf_optim.scoring.architecture import name_of
from hf_optim.scoring.checkpoints import DTYPES, has_fast_bfloat16
from hf_optim.trainers.sharding import asks_for, check_back_end
from hf_optim.utils.options import one_of, option, optional
from hf_optim.utils.secrets import plain, recordable, shareable

# A real base would put its defaults before those of the parent config.
if TYPE_CHECKING:
    from transformers import TrainingArguments as _Parent
else:
    _Parent = object


@dataclass
class CheckedArguments(_Parent):
    """Sound defaults for device and precision, no secret in any log, and no option that is silently ignored."""

    # Options that must keep their default, and why.
    _unsupported: ClassVar[dict[str, str]] = {"parallelism_config": "only DDP, FSDP2 and DeepSpeed ZeRO are supported"}

    overwrite_output_dir: bool = option(False, "Replace another run's model and checkpoints in `output_dir`.")
    export_dtype: str | None = option(
        None,
        f"The saved model's: {', '.join(DTYPES)}. By default that of the model that came in, or float32 where "
        "rounding would erase most of what was learnt.",
    )

    def __post_init__(self) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        has_own_device = os.environ.get("PJRT_DEVICE") or asks_for(self, "deepspeed")
        self.use_cpu: bool = self.use_cpu or (accelerator is None and not has_own_device)
        self.bf16: bool | None
        if self.bf16 is None and not self.fp16:
            # TRL's default, bf16 everywhere, is refused by old GPUs and is ten times slower on most CPUs.
            self.bf16 = not self.use_cpu and accelerator is not None and has_fast_bfloat16(accelerator)
        super().__post_init__()
        self._check()

    def to_dict(self) -> dict[str, Any]:
        """For trackers: text that is not known to be safe is withheld, and no path but `output_dir` is whole."""
        return shareable(recorded_settings(self)) | {"output_dir": self.output_dir}

    def to_json_string(self) -> str:
        """For TensorBoard, whose logs are pushed with the model."""
        return json.dumps(shareable(recorded_settings(self)), indent=2)

    @classmethod
    def _adopt(cls, args: TrainingArguments, **changes: Any) -> Self:
        """A copy of `args` as this class, without running the parents' `__post_init__` on it a second time."""
        adopted = object.__new__(cls)
        # What is no field, such as the distributed state and DeepSpeed's plugin, belongs to the process and is shared.
        adopted.__dict__ = {**defaults_of(cls), **vars(args), **copied_fields(args), **changes}
        return adopted

    def _is_set(self, name: str) -> bool:
        return is_set(self, name)

    def _check(self) -> None:
        """Refuse what the trainer would not honour. Trainers call this again, as fields may be set later."""
        refuse_options(self, {name: reason for name, reason in self._unsupported.items() if self._is_set(name)})
        optional(one_of(*DTYPES)).check("export_dtype", self.export_dtype)
        check_back_end(self)


@dataclass
class OptimizerArguments(CheckedArguments):
    optimizer: str | None = option(
        None, f"One of {', '.join(gradient_optimizers())}. By default adamw, or what `optim` names."
    )
    optimizer_kwargs: dict[str, Any] | str | None = field(
        default=None,
        metadata={"help": "Its options, as JSON in a flag. It also gets the config's rate, decay, betas and seed."},
    )
    logging_nan_inf_filter: bool = option(False, "True would log a diverged loss as 0.")

    def _check(self) -> None:
        super()._check()
        if self.optimizer is not None and (self._is_set("optim") or self.optim_args or self.optim_target_modules):
            raise ValueError("Both `optimizer` and `optim`, or an option of `optim`, are set. Remove one of them.")
        if self._named_optimizer is None:
            if self.optimizer_kwargs:
                raise ValueError("`optimizer_kwargs` needs one of our optimizers. Set `optimizer`, or remove it.")
            return
        options = self._optimizer_options()
        check_options(self._named_optimizer, options)
        self.learning_rate: float = options["lr"]  # for the card
        if options.get("per_layer"):
            check_per_layer(self)

    @property
    def _named_optimizer(self) -> str | None:
        name = None if self.optimizer is None else str(self.optimizer).lower()
        return None if name == "adamw" else name

    def _optimizer_cls_and_kwargs(self) -> tuple[Any, dict[str, Any]] | None:
        """What Trainer takes under that name; None leaves the choice to `optim`."""
        name = self._named_optimizer
        return None if name is None else NamedOptimizer(optimizer_class(name).factory, self._optimizer_options())

    def _optimizer_options(self) -> dict[str, Any]:
        return options_from(self, as_mapping("optimizer_kwargs", self.optimizer_kwargs))


def defaults_of(config_class: Any) -> dict[str, Any]:
    return {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(config_class)}


def recorded_settings(args: TrainingArguments) -> dict[str, Any]:
    """As a run's record holds them. Compare them with `utils.secrets.changed`."""
    return recordable(TrainingArguments.to_dict(args))


def shareable_arguments(args: TrainingArguments) -> TrainingArguments:
    """A copy for `training_args.bin`, which cannot be cleaned once it is pickled."""
    whole, safe = plain(TrainingArguments.to_dict(args)), shareable(recorded_settings(args))
    shared = copy.copy(args)
    for name, value in vars(args).items():
        if name in safe:
            vars(shared)[name] = value if safe[name] == whole[name] else safe[name]
        elif name != "distributed_state" and not isinstance(value, int | float | torch.device):
            vars(shared)[name] = None  # such as DeepSpeed's plugin, which holds its config once more
    return shared


def copied_fields(args: TrainingArguments) -> dict[str, Any]:
    """The config's values, which can be edited at any depth without changing it."""
    return {f.name: _copied(getattr(args, f.name)) for f in fields(args) if f.init}


def _copied(value: Any) -> Any:
    """`deepcopy` would also copy a model that a function among the options is bound to."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_copied, value))
    if is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        vars(value).update(_copied(vars(value)))
    return value


class UsedSettings:
    """Some settings take effect once. A later edit of them would be recorded, and yet not be what runs."""

    ON_BUILDING = (
        *("max_length", "truncation_mode", "packing", "dataset_text_field", "completion_only_loss"),
        *("assistant_only_loss", "ld_alpha", "use_weighting", "sync_ref_model", "unpair", "neftune_noise_alpha"),
    )
    ON_TRAINING = (
        *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim", "optim_args"),
        *("optimizer", "optimizer_kwargs"),
    )

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def note(self, args: TrainingArguments, names: tuple[str, ...]) -> None:
        self._values |= {name: _copied(getattr(args, name, None)) for name in names}

    def check(self, args: TrainingArguments) -> None:
        for name, value in self._values.items():
            if getattr(args, name, None) != value:
                raise ValueError(f"The trainer has already used `{name}={value!r}`. To change it, build a new trainer.")


def is_set(args: TrainingArguments, name: str) -> bool:
    """Whether the config has this option, with another value than its default."""
    defaults = defaults_of(type(args))
    return name in defaults and getattr(args, name) != defaults[name]


def refuse_options(args: TrainingArguments, reasons: Mapping[str, str]) -> None:
    """Raise for the first of these options that is set."""
    for name, reason in reasons.items():
        if is_set(args, name):
            raise ValueError(f"`{name}={getattr(args, name)!r}` is not supported: {reason}. Remove it.")


def as_mapping(name: str, value: Any) -> dict[str, Any]:
    """An option that is a mapping in Python and YAML, and JSON in a flag."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else {} if value is None else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, Mapping):
        raise ValueError(f"""`{name}` must be a mapping; in a flag, JSON such as '{{"rank": 64}}'. Got {value!r}.""")
    return dict(parsed)


def loading_options(args: TrainingArguments) -> dict[str, Any]:
    """What a config passes to `from_pretrained`."""
    return {"trust_remote_code": args.trust_remote_code, **as_mapping("model_init_kwargs", args.model_init_kwargs)}


def default_output_dir(model: str | os.PathLike[str] | torch.nn.Module, method: str) -> str:
    name = name_of(model) if isinstance(model, torch.nn.Module) else model
    return f"{Path(name).name or 'model'}-{method}"
