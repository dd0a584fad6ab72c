"""Run by `test_zero.py`, on two ranks under DeepSpeed's CPU back end and in one process without it."""

import os
import sys
from pathlib import Path

import pytest
import torch
from accelerate import DistributedType, PartialState
from safetensors.torch import load_file

from hf_optim import InfiFPOConfig, InfiFPOTrainer
from tests import tiny
from tests.trainers.conftest import builder

STAGES = (1, 2, 3)


def build(folder, models, stage=None, **changes):
    options = {"per_device_train_batch_size": 4}
    if stage is not None:
        automatic = dict.fromkeys(
            ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
        )
        zero = {
            "stage": stage,
            "stage3_gather_16bit_weights_on_model_save": True,
            "stage3_param_persistence_threshold": 0,
        }
        options = {
            "per_device_train_batch_size": 2,
            "use_cpu": False,
            "deepspeed": {**automatic, "zero_optimization": zero},
        }
    options |= {"model": str(models / "pivot"), "source_models": [models / "qwen"], "train_dataset": tiny.pairs(16)}
    options |= {"train_sampling_strategy": "sequential", "gradient_accumulation_steps": 2, "max_steps": 4}
    options |= {"learning_rate": 1e-3, "adam_epsilon": 1e-5, "save_strategy": "steps", "save_steps": 2}
    return builder(InfiFPOTrainer, InfiFPOConfig, folder, fusion="max_margin", **options)(**changes)


def outcome(trainer, resume=None):
    trainer.train(resume)
    held_out = trainer.evaluate(tiny.pairs(4, seed=1))["eval_loss"]
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    weights = load_file(Path(trainer.args.output_dir, "model.safetensors"))
    return {
        "losses": tiny.logged(trainer, "loss"),
        "held out": held_out,
        "weights": {k: v.clone() for k, v in weights.items()},
    }


def main(folder, models):
    os.environ.update(DS_ACCELERATOR="cpu", HF_OPTIM_CACHE=str(folder / "cache"))
    sys.modules["matplotlib"] = None
    with pytest.raises(ValueError, match="needs a GPU"):
        build(folder, models, 1)
    PartialState._prepare_backend = lambda *args: ("gloo", DistributedType.MULTI_CPU)  # so that it counts both
    results = {}
    for stage in STAGES:
        own = folder / str(stage)
        trainer = build(own, models, stage)
        results[stage] = outcome(trainer)
        assert trainer.args.world_size == 2 and trainer.deepspeed.zero_optimization_stage() == stage
        results[f"{stage}, resumed"] = outcome(build(own, models, stage), own / "out" / "checkpoint-2")
    with pytest.raises(ValueError, match="flattens"):
        build(folder, models, 3, optimizer="sara")
    torch.save(results, folder / f"rank_{os.environ['RANK']}.pt")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
