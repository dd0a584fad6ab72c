"""Training with sharded weights. The model is sharded when the trainer is built, so that it never has to fit whole."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import fsdp2_prepare_model
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AutoProcessor, Trainer, TrainingArguments, set_seed
from trl.trainer.utils import create_model_from_path

from hf_optim.optim.sadl import SHARDING_OBSTACLE
from hf_optim.scoring.sharding import load_on_first_rank, shard_blocks, values_of_first_rank
from hf_optim.utils.patching import replaced
from hf_optim.utils.shards import check_layout, is_sharded, whole

_QUANTISED = "Quantised weights cannot be sharded here. Use DDP for QLoRA, or FSDP2 with plain LoRA."


def asks_for(args: TrainingArguments, back_end: str) -> bool:
    """Whether the config or the launcher has switched on "fsdp" or "deepspeed"."""
    return bool(getattr(args, back_end)) or os.environ.get(f"ACCELERATE_USE_{back_end.upper()}", "").lower() == "true"


def refuse_sharding(args: TrainingArguments, reason: str) -> None:
    """For a method that needs whole weights on every rank."""
    for back_end in ("fsdp", "deepspeed"):
        if asks_for(args, back_end):
            raise ValueError(f"`{back_end}` is not supported: {reason}. Remove it, and use DDP.")


def _fsdp_option(args: TrainingArguments, name: str, variable: str = "") -> str:
    return str((args.fsdp_config or {}).get(name, os.environ.get(variable or f"FSDP_{name.upper()}"))).lower()


def check_back_end(args: TrainingArguments) -> None:
    """Refuse what a sharded run would get wrong, as far as the config shows it."""
    optimizer = getattr(args, "_named_optimizer", None)
    if asks_for(args, "fsdp"):
        _check_fsdp(args, optimizer)
    elif asks_for(args, "deepspeed"):
        _check_deepspeed(args, optimizer)


def _check_fsdp(args: TrainingArguments, optimizer: str | None) -> None:
    if args.world_size == 1:
        raise ValueError("`fsdp` needs several processes. Start them with `accelerate launch`, or remove it.")
    if _fsdp_option(args, "version") == "1":
        raise ValueError("FSDP 1 flattens the weights, and is not supported. Set `fsdp_version: 2`.")
    if "true" in (_fsdp_option(args, "cpu_offload", "FSDP_OFFLOAD_PARAMS"), _fsdp_option(args, "xla")):
        raise ValueError("FSDP's offloading to the CPU is not supported. Switch it off.")
    if args.fp16:
        raise ValueError("FSDP is not supported with `fp16`. Use `bf16`.")
    if optimizer == "sadl":
        raise ValueError(f"SADL cannot train sharded weights: {SHARDING_OBSTACLE}.")


def _check_deepspeed(args: TrainingArguments, optimizer: str | None) -> None:
    if args.use_cpu or "LOCAL_RANK" not in os.environ:
        raise ValueError("DeepSpeed is off with `use_cpu` or without a launcher. Use `accelerate launch`.")
    if args.world_size != int(os.environ.get("WORLD_SIZE", "1")):
        raise ValueError("DeepSpeed needs a GPU to train on several processes. On a CPU, use FSDP2.")
    if optimizer:
        raise ValueError(f"DeepSpeed flattens the weights, which {optimizer} needs as they are. Use FSDP2.")
    plugin = getattr(args, "deepspeed_plugin", None)
    zero = plugin.deepspeed_config.get("zero_optimization", {}) if plugin else {}
    if zero.get("stage") == 3 and not zero.get("stage3_gather_16bit_weights_on_model_save"):
        raise ValueError("ZeRO-3 would save no model. Set `stage3_gather_16bit_weights_on_model_save`.")


def loads_on_first_rank(model: Any, args: TrainingArguments) -> bool:
    """Kernels of the user's choice may change the weights' layout, and cannot be set up on the meta device."""
    return isinstance(model, str) and asks_for(args, "fsdp") and "kernel_config" not in (args.model_init_kwargs or {})


def set_up_sharding(trainer: Trainer) -> None:
    """Take a model that FSDP2 already shards, or shard it if the config asks for that.

    Accelerate shards it, except on a CPU. Given two CPU processes and an FSDP2 plugin, Accelerate 1.16 wraps the whole
    model in DDP. There `shard_blocks` does it, which source models need on every device anyway.
    """
    model, args, accelerator = trainer.model, trainer.args, trainer.accelerator
    if asks_for(args, "fsdp") and not is_sharded(model):
        if trainer.optimizer is not None:
            raise ValueError("Sharding replaces the weights that `optimizers` holds. Pass `optimizer_cls_and_kwargs`.")
        if getattr(model, "is_quantized", False):
            raise ValueError(_QUANTISED)
        if _fsdp_option(args, "activation_checkpointing") == "true":  # Accelerate skips it on a sharded model
            args.activation_checkpointing = True
        if trainer.is_fsdp_enabled:
            with values_of_first_rank(model, args.device, masters=accelerator.mixed_precision != "no"):
                shard_with_accelerate(accelerator, model)
        else:
            shard_blocks(model, args.device)
    for name, weight in model.named_parameters():
        check_layout(weight, name)
    is_prepared_upstream = trainer.is_fsdp_enabled or getattr(trainer, "is_distributed_loading_by_transformers", False)
    if is_sharded(model) and not is_prepared_upstream:
        prepare = partial(accelerator.prepare_model, device_placement=False, evaluation_mode=True)
        accelerator.prepare_model = lambda model, **_: prepare(model)  # autocast, but no DDP
        _average_unsharded(model)


def reducing_each_batch(accelerator: Any, model: nn.Module) -> AbstractContextManager[None]:
    """Under FSDP2, gradients are reduced after every micro-batch. `no_sync` would keep them whole on each rank."""
    if not is_sharded(model):
        return nullcontext()
    state = accelerator.gradient_state
    return replaced(state, plugin_kwargs={**state.plugin_kwargs, "sync_each_batch": True})


def shard_with_accelerate(accelerator: Any, model: nn.Module) -> None:
    """As the launcher's settings say, but the embeddings and the head stay in the root unit, as in `shard_blocks`.

    TRL's fused head never calls its module. In a unit of its own, its gradient would not be averaged over the ranks.
    """
    with (
        replaced(model, get_input_embeddings=lambda: None, get_output_embeddings=lambda: None),
        # Accelerate's own way to send the weights ties the head again, which fails on an adapter's copy of it.
        replaced(accelerator.state.fsdp_plugin, cpu_ram_efficient_loading=False),
    ):
        fsdp2_prepare_model(accelerator, model)


def load_policy(name: str, args: TrainingArguments, trainer_kwargs: dict[str, Any]) -> nn.Module:
    """As TRL would, but on one rank. What TRL's trainers take only beside a name is settled in `trainer_kwargs`."""
    options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
    options["device_map"] = None
    quantization = trainer_kwargs.get("quantization_config") or options.get("quantization_config")
    if quantization is not None and not getattr(quantization, "dequantize", False):
        raise ValueError(_QUANTISED)
    if trainer_kwargs.pop("quantization_config", None) is not None:
        options["quantization_config"] = quantization
    if trainer_kwargs.get("processing_class") is None and options.get("revision"):
        hub = {key: options[key] for key in ("revision", "trust_remote_code")}
        trainer_kwargs["processing_class"] = AutoProcessor.from_pretrained(name, **hub)
    set_seed(args.seed)  # for weights that the checkpoint lacks
    return load_on_first_rank(lambda **placement: create_model_from_path(name, **options | placement))


def _average_unsharded(model: nn.Module) -> None:
    """An adapter that was added after sharding is whole on every rank, and FSDP2 does not know of it."""

    def average(weight: Tensor) -> None:
        assert weight.grad is not None
        dist.all_reduce(weight.grad.div_(dist.get_world_size()))

    for weight in model.parameters():
        if weight.requires_grad and not isinstance(weight, DTensor):
            dist.broadcast(weight.detach(), 0)
            weight.register_post_accumulate_grad_hook(average)


@torch.no_grad()
def whole_state(model: nn.Module, keep: bool) -> dict[str, Tensor]:
    """What a save needs, gathered one tensor at a time, on the CPU of the ranks that `keep` it. Ties stay."""
    gathered: dict[int, Tensor] = {}
    tensors = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        # PEFT saves frozen embeddings too, if they were resized.
        is_saved = tensor.requires_grad or not isinstance(model, PeftModel) or "embed" in name or "lm_head" in name
        if id(tensor) not in gathered and is_saved:
            full = whole(tensor.detach())
            gathered[id(tensor)] = full.cpu() if keep else torch.empty(0)  # every rank takes part in each gather
    return {name: gathered[id(tensor)] for name, tensor in tensors.items() if id(tensor) in gathered} if keep else {}
