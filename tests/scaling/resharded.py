"""Run by `test_resharded.py`: saves on one process and on two ranks, and goes on from both on three."""

import os
import shutil
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from hf_optim import PaZO, PaZOConfig, PaZOTrainer, PROConfig, PROTrainer
from hf_optim.trainers.checkpoints import load_resharded_state, rank_file, save_rank_state
from hf_optim.trainers.sft import SupervisedConfig, SupervisedTrainer
from hf_optim.utils.shards import local, own_rows
from tests import tiny
from tests.forks import fork, preload, rank_settings, wait
from tests.optim import cases as optim
from tests.scaling.sharded import SHAPES, GradientsStaySharded, accelerates_own_route, weights_of
from tests.trainers.conftest import builder

# The variants whose state is laid out in another way.
VARIANTS = ("fira", "transport", "adafactor", "8bit", "adaptor_around_msam")
OPTIMIZERS = {name: optim.CASES[name].build for name in (*optim.MAIN, *VARIANTS) if name != "sadl"} | {
    # Only the first matrix is projected.
    "int8": partial(optim.MAIN["sara"].build, state_dtype="int8", target_modules="weights.0"),
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), lr=1e-2),
    "pazo": partial(PaZO, lr=1e-3, preconditioner="tensor"),
}


def world_size():
    return int(os.environ.get("WORLD_SIZE", "1"))


def bowl_run(name, steps, save_to=None, resume_from=None):
    """The weights after these steps. SARA's subspaces are refreshed at steps 0 and 3."""
    model = optim.Bowl(shapes=SHAPES)
    if world_size() > 1:
        fully_shard(model, mesh=init_device_mesh("cpu", (world_size(),)))
    optimizer = OPTIMIZERS[name](model)
    scheduler = LambdaLR(optimizer, lambda step: 0.9**step)
    if resume_from is not None:
        for weight, stored in zip(model.parameters(), torch.load(resume_from / "weights.pt").values(), strict=True):
            local(weight).detach().copy_(stored[own_rows(weight)])
        load_resharded_state(resume_from, optimizer, scheduler)
    for step in steps:
        if isinstance(optimizer, PaZO):
            optimizer.step(partial(model, step))
        else:
            optim.run(model, optimizer, [step])
        scheduler.step()
    weights = weights_of(model)
    if save_to is not None:
        save_to.mkdir(parents=True, exist_ok=True)
        if world_size() > 1:
            save_rank_state(rank_file(save_to, dist.get_rank(), world_size()), model, optimizer, scheduler)
        else:
            torch.save(optimizer.state_dict(), save_to / "optimizer.pt")
            torch.save(scheduler.state_dict(), save_to / "scheduler.pt")
        if os.environ.get("RANK", "0") == "0":
            torch.save(weights, save_to / "weights.pt")
    return weights


def trainers(root, folder):
    """Six shuffled rows in a step, however many processes share them. Step 2 is in the middle of an epoch."""
    common = {"model": str(root / "pivot"), "fsdp": world_size() > 1 or None, "learning_rate": 1e-3, "max_steps": 4}
    common |= {"save_strategy": "steps", "save_steps": 2, "activation_checkpointing": False}
    common |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6 // world_size()}
    answers = tiny.pairs(18, sides=("completion",))
    lora = LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    pro = builder(PROTrainer, PROConfig, folder / "pro", train_dataset=tiny.pairs(17), adam_epsilon=1e-5, **common)
    sft = builder(SupervisedTrainer, SupervisedConfig, folder / "sft", adam_epsilon=1e-5, **common)
    pazo = builder(PaZOTrainer, PaZOConfig, folder / "pazo", train_dataset=answers, **common)
    return {
        "pro": partial(pro, optimizer="sara", optimizer_kwargs={"rank": 4, "update_interval": 3, "subspace": "random"}),
        "pazo": partial(pazo, learning_rate=1e-4, relative_lr=False),
        "sft": partial(sft, train_dataset=answers, peft_config=lora),  # last, as it takes Accelerate's route
    }


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.step


def trained(name, build, resume_from=None, last_step=4):
    is_by_accelerate = name == "sft" and world_size() > 1
    with accelerates_own_route() if is_by_accelerate else nullcontext():
        trainer, watch = build(callbacks=[StopAt(last_step)]), GradientsStaySharded()
        trainer.add_callback(watch)
        trainer.train(resume_from)
    assert trainer.is_fsdp_enabled == is_by_accelerate
    assert watch.passes > 0 or not is_by_accelerate
    return weights_of(trainer.model)


def checkpoint(root, ranks, name):
    return root / str(ranks) / name / "out" / "checkpoint-2"


def join(root):
    sys.modules["matplotlib"] = None  # drawing would take most of the time
    PROConfig(**tiny.settings(root))


def save(root):
    join(root)
    for name in OPTIMIZERS:
        bowl_run(name, range(2), save_to=root / f"bowl {world_size()}" / name)
    for name, build in trainers(root, root / str(world_size())).items():
        trained(name, build, last_step=2)


def resume(root):
    join(root)
    results, builders = {}, trainers(root, root / "3")
    for ranks in (1, 2):
        for name in OPTIMIZERS:
            results["bowl", name, ranks] = bowl_run(name, range(2, 4), resume_from=root / f"bowl {ranks}" / name)
    with pytest.raises(ValueError, match=r"lacks rank_1_of_2\.pt on some host"):
        builders["pro"]().train(root / "one host")
    for name, build in builders.items():
        for ranks in (1, 2):
            results[name, ranks] = trained(name, build, checkpoint(root, ranks, name))
    if dist.get_rank() == 2:
        torch.save(results, root / "resumed.pt")


def on_ranks(work, *counts):
    cache = {"HF_OPTIM_CACHE": folder / "cache"}
    settings = [env for count in counts for env in (rank_settings(ranks=count) if count > 1 else [{}])]
    assert set(wait([fork(partial(work, folder), env | cache) for env in settings])) == {0}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    preload()
    on_ranks(lambda root: tiny.save(root / "pivot", "qwen2", tiny.tokenizer(), num_hidden_layers=1), 1)
    on_ranks(save, 1, 2)
    shutil.copytree(checkpoint(folder, 2, "pro"), folder / "one host", ignore=shutil.ignore_patterns("rank_1_*"))
    on_ranks(resume, 3)
