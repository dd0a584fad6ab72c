"""The form in which a trained model is saved for use: its dtype, and its adapter merged if that is asked for.

Checkpoints keep the dtype that is being trained.
"""

import copy
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import TrainingArguments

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
    share_kept,
)
from hf_optim.scoring.sharding import loading_whole
from hf_optim.trainers.arguments import as_mapping
from hf_optim.utils.logging import get_logger
from hf_optim.utils.ranks import gather_over_ranks
from hf_optim.utils.shards import is_sharded, local

logger = get_logger(__name__)

_ADAPTER_PARTS = re.compile(r"^base_model\.model\.|\.base_layer|\.modules_to_save\.[^.]+")


class Plan(NamedTuple):
    """`details` go into the run's record, and from there into its card."""

    dtype: torch.dtype
    details: dict[str, Any]


class Export:
    """Chooses `export_dtype` if that is set, else the dtype that came in, unless it would erase what was learnt.

    A model that trains in half precision is saved so, and an adapter as it was trained.
    """

    def __init__(self, given: Any) -> None:
        """`given` is the trainer's argument, before sharding or DeepSpeed can change its dtype."""
        self._given = os.fspath(given) if isinstance(given, str | os.PathLike) else None
        self._incoming = Dtypes.of_tensors(_tensors(given)) if isinstance(given, nn.Module) else None
        self._initial: dict[str, Sample] = {}
        self._merged: Plan | None = None
        self._has_warned = False
        self.is_merged = False

    def start(self, model: nn.Module, args: TrainingArguments, name: str | None = None) -> None:
        """Note the initial weights. `name` is their checkpoint, for a caller that has loaded it in the user's place."""
        self._args = args
        if name := name or self._given:
            with suppress(ValueError):  # then the loaded model's own dtype stands
                checkpoint = Checkpoint(
                    os.fspath(name), {**self._loading_options, "local_files_only": True}, causal=False
                )
                self._incoming = Dtypes.of_checkpoint(checkpoint)
        if not isinstance(model, PeftModel) and self._wanted(model) != dtype_of(model):
            self._initial = _samples(model)

    def plan(self, model: nn.Module) -> Plan:
        """For saving the model as it is now. If it is sharded, every rank must ask."""
        if self._merged is not None:
            return self._merged
        live = dtype_of(model)
        if isinstance(model, PeftModel):
            return Plan(self._export_dtype or live, {})
        wanted = self._wanted(model)
        now = _samples(model) if is_half(wanted) and wanted != live else {}
        pairs = [(self._initial[name], sample) for name, sample in now.items() if self._is_comparable(name, sample)]
        rounds = any(not sample.values.to(wanted).float().equal(sample.values) for sample in now.values())
        own = rounding_sums(pairs, wanted), len(pairs), rounds
        sums, counts, roundings = zip(*(gather_over_ranks(own) if is_sharded(model) else [own]), strict=True)
        if not any(counts):  # nothing to round, or no way to tell what it would do: ZeRO-3 shows no weights
            return Plan(self._export_dtype or live, {})
        kept = share_kept(torch.stack(sums).sum(0))
        return self._decide(wanted, kept, {"measured_before": "rounding"} if any(roundings) else {})

    def merge(self, model: Any, adapter: Path, has_deepspeed: bool, evaluate: Callable[[], Any] | None) -> nn.Module:
        """The merged model on the ranks that write, and `model` on the others. `adapter` is where that was saved."""
        self.is_merged = True
        # Merging into 4 or 8 bits would round most of the adapter away, and shards cannot be merged into.
        reloads = getattr(base_model(model), "is_quantized", False) or is_sharded(model) or has_deepspeed
        if reloads:
            if not self._args.should_save:
                return model
            model = PeftModel.from_pretrained(self._reload(base_model(model)), adapter, torch_device="cpu")
        plan = self._merged = self.plan_merge(model)
        if reloads:
            plan.details["measured_before"] = "merging"
        elif is_half(plan.dtype):  # all ranks measure what rounding leaves of the adapter
            model.merge_adapter()
            self.round(model, plan)
            if evaluate is not None:
                evaluate()
            return model.unload() if self._args.should_save else model
        if not self._args.should_save:
            return model
        if not is_half(plan.dtype) and is_half(base_model(model).dtype):  # the device may not hold twice the weights
            model.to("cpu", plan.dtype).load_adapter(adapter, model.active_adapter, torch_device="cpu")
        return model.merge_and_unload()

    def plan_merge(self, model: PeftModel) -> Plan:
        """For saving a whole, unquantised model with its adapter merged."""
        wanted = self._wanted(model.get_base_model())
        kept = share_kept(rounding_sums(_merge_samples(model), wanted)) if is_half(wanted) else 1.0
        return self._decide(wanted, kept, {})

    def _reload(self, base: Any) -> nn.Module:
        """Whole and unquantised, on the CPU, and in half precision if it was trained or stored so."""
        options = self._loading_options
        options.pop("quantization_config", None)
        if options.get("dtype") in (None, "float32"):
            options["dtype"] = "auto"
        model_class = next(kind for kind in type(base).__mro__ if not issubclass(kind, FSDPModule))
        with loading_whole():
            return model_class.from_pretrained(base.name_or_path, **options)  # type: ignore[attr-defined]

    @torch.no_grad()
    def round(self, model: nn.Module, plan: Plan) -> None:
        """Give the model the values that it will be saved with. It goes on computing in its own dtype."""
        saved = model if self._merged is None else base_model(model)
        for tensor in self._to_convert(saved, plan).values():
            local(tensor).copy_(local(tensor).to(plan.dtype))

    def convert(self, model: nn.Module, state: dict[str, Tensor] | None, plan: Plan) -> dict[str, Tensor] | None:
        """What to save in place of `state`, which is by default the model's. Copies are made on the CPU."""
        if not (names := self._to_convert(model, plan)):
            return state
        state = model.state_dict() if state is None else state
        # Tied weights must stay one tensor. Each entry is replaced, so that a gathered state is freed on the way.
        places = {name: (state[name].data_ptr(), state[name].shape) for name in names if name in state}
        copies: dict[Any, Tensor] = {}
        for name, place in places.items():
            if place not in copies:
                copies[place] = state[name].to("cpu", plan.dtype)
            state[name] = copies[place]
        return state

    @property
    def _loading_options(self) -> dict[str, Any]:
        """Not every config has these two fields."""
        options = as_mapping("model_init_kwargs", getattr(self._args, "model_init_kwargs", None))
        return {"trust_remote_code": getattr(self._args, "trust_remote_code", False), **options}

    @property
    def _export_dtype(self) -> torch.dtype | None:
        return DTYPES.get(getattr(self._args, "export_dtype", None) or "")

    def _wanted(self, model: nn.Module) -> torch.dtype:
        live = Dtypes.of_tensors(_tensors(model)).main
        came_narrower = self._incoming is not None and self._incoming.main.itemsize < live.itemsize
        return self._export_dtype or (self._incoming.main if self._incoming and came_narrower else live)

    def _is_comparable(self, name: str, sample: Sample) -> bool:
        return name in self._initial and self._initial[name].size == sample.size > 0

    def _decide(self, wanted: torch.dtype, kept: float, details: dict[str, Any]) -> Plan:
        if kept >= ENOUGH_KEPT:
            return Plan(wanted, details)
        name, is_named = dtype_name(wanted), self._export_dtype is not None
        if self._args.should_save and not self._has_warned:
            outcome = (
                "Remove `export_dtype` to keep all of it"
                if is_named
                else f"So the model is saved in float32. Load it so too, or set `export_dtype={name!r}` to round it"
            )
            logger.warning("Rounding to %s keeps only %.0f%% of what was learnt. %s.", name, 100 * kept, outcome)
        self._has_warned = True
        erasure = {"rounding": {"dtype": name, "share_kept": kept}}
        return Plan(wanted, details | erasure) if is_named else Plan(torch.float32, erasure)

    def _to_convert(self, model: nn.Module, plan: Plan) -> dict[str, Tensor]:
        if plan.dtype == dtype_of(model):
            return {}
        wide = self._incoming.wide if self._incoming and not isinstance(model, PeftModel) else ()
        strict = getattr(model, "_keep_in_fp32_modules_strict", None) or ()

        def converts(name: str, tensor: Tensor) -> bool:
            is_saved = tensor.requires_grad or not isinstance(model, PeftModel)
            stays_wide = _ADAPTER_PARTS.sub("", name) in wide or any(part in name for part in strict)
            return tensor.is_floating_point() and is_saved and not (stays_wide and is_half(plan.dtype))

        return {name: tensor for name, tensor in _tensors(model).items() if converts(name, tensor)}


def dtype_of(model: nn.Module) -> torch.dtype:
    """Of what saving the model writes: its weights, or its adapter's."""
    weights = dict(model.named_parameters())
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    return Dtypes.of_tensors(trained if trained and isinstance(model, PeftModel) else weights).main


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def _samples(model: nn.Module) -> dict[str, Sample]:
    """Of this rank's part of each weight."""
    names = {tensor: name for name, tensor in _tensors(model).items() if isinstance(tensor, nn.Parameter)}
    return {name: Sample.of(local(w)) for w, name in names.items() if w.is_floating_point() and not w.is_meta}


def _merge_samples(model: PeftModel) -> Iterator[tuple[Sample, Sample]]:
    """Each adapted weight before and after an exact merge, which is tried on a float32 copy of one layer at a time."""
    for layer in (module for module in model.modules() if isinstance(module, BaseTunerLayer)):
        trial = copy.deepcopy(layer).float()
        before = [Sample.of(weight) for weight in trial.get_base_layer().parameters()]
        trial.merge()
        yield from zip(before, map(Sample.of, trial.get_base_layer().parameters()), strict=True)
