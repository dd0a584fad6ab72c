"""Run by `test_small_updates.py` on two ranks: bf16 weights under DDP and FSDP2, unbroken, resumed and exported."""

import os
import sys
from itertools import product
from pathlib import Path

import torch

from hf_optim import PROConfig, PROTrainer
from hf_optim.utils.shards import reshard, whole
from tests import tiny
from tests.trainers.conftest import builder


def weights(trainer):
    reshard(trainer.model)
    return {name: whole(weight.detach()).clone() for name, weight in trainer.model.named_parameters()}


def main(folder, half):
    results = {}
    for is_sharded, optim in product((False, True), ("adamw_torch", "rmsprop")):
        name = f"{optim}_{is_sharded}"
        options = {"model": half, "train_dataset": tiny.pairs(16), "model_init_kwargs": {"dtype": "bfloat16"}}
        options |= {"save_strategy": "steps", "save_steps": 2, "max_steps": 3, "fsdp": is_sharded or None}
        rate = 1e-4 if optim == "adamw_torch" else 1e-5  # RMSprop's first steps are ten times its rate
        build = builder(PROTrainer, PROConfig, folder / name, optim=optim, learning_rate=rate, **options)
        unbroken = build()
        start = weights(unbroken)
        unbroken.train()
        resumed = build()
        resumed.train(folder / name / "out" / "checkpoint-2")
        results[name] = {"start": start, "unbroken": weights(unbroken), "resumed": weights(resumed)}
    for name, rate in (("large", 1e-2), ("tiny", 1e-7)):  # float32 shards of a bf16 checkpoint
        options = {"model": half, "train_dataset": tiny.pairs(8), "fsdp": True, "learning_rate": rate}
        trainer = builder(PROTrainer, PROConfig, folder / name, **options)()
        trainer.train()
        trainer.save_model()
    torch.save(results, folder / f"rank_{os.environ['RANK']}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
