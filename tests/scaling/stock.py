"""Run by `test_stock.py` on two ranks: our optimizers in the stock `Trainer` under FSDP2, unbroken and resumed."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from datasets import Dataset
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils._pytree import tree_map_only
from transformers import Trainer, TrainingArguments

from hf_optim.utils.shards import is_sharded
from tests import tiny
from tests.optim import cases
from tests.scaling.sharded import accelerates_own_route, bowl, weights_of

IN_TRAINER = [(name, kind) for name in ("sara", "msam", "alto") for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT")]
VARIANTS = {name: case for name, case in cases.CASES.items() if case.name != "sadl"}
VARIANTS["8bit, embeddings too"] = cases.Case("sara", {**cases.MAIN["sara"].options, "state_dtype": "int8"})
VARIANTS["8bit, unprojected"] = cases.Case("sara", {"rank": None, "state_dtype": "int8"})
IDS = torch.randint(300, (24, 10), generator=torch.Generator().manual_seed(0)).tolist()


def trained(folder, name, kind, resume=None):
    """SARA has refreshed once more by the checkpoint, and does so again after it."""
    settings = {"max_steps": 7, "save_strategy": "no" if resume else "steps", "save_steps": 4, "learning_rate": 1e-2}
    settings |= {"per_device_train_batch_size": 2, "fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": kind}}
    trainer = Trainer(
        tiny.model(),
        TrainingArguments(**tiny.settings(folder, **settings)),
        train_dataset=Dataset.from_dict({"input_ids": IDS, "labels": IDS}),
        optimizer_cls_and_kwargs=(cases.MAIN[name].kind.factory, cases.MAIN[name].options),
    )
    trainer.train(resume and str(Path(trainer.args.output_dir, resume)))
    assert trainer.is_fsdp_enabled and is_sharded(trainer.model)
    return weights_of(trainer.model)


def through_the_first_rank(folder, name):
    """What Accelerate does for a full state, on uneven and empty shards. Returns both runs' weights."""
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    model = bowl(sharded=True)
    optimizer = VARIANTS[name].build(model)
    cases.run(model, optimizer, range(4))
    halfway = {key: weight.clone() for key, weight in model.state_dict().items()}
    gathered = get_optimizer_state_dict(model, optimizer, options=options)
    # As the copy from a GPU does. Torch 2.11 gathers uneven columns into a view, which gloo then broadcasts wrongly.
    saved = cases.through_a_file(tree_map_only(torch.Tensor, torch.Tensor.contiguous, gathered))
    if dist.get_rank() == 0:
        torch.save(saved, folder / f"{name}.bin")
    at_save = weights_of(model)
    cases.run(model, optimizer, range(4, 7))
    unbroken = weights_of(model)

    model.load_state_dict(halfway)
    optimizer = VARIANTS[name].build(model)
    set_optimizer_state_dict(model, optimizer, saved, options=options)
    cases.run(model, optimizer, range(4, 7))
    return {"halfway": at_save, "unbroken": unbroken, "resumed": weights_of(model)}


def main(folder):
    warnings.filterwarnings("error", ".*goes on with the loaded state's options")
    results = {}
    with accelerates_own_route():
        for name, kind in IN_TRAINER:
            results[name, kind] = [
                trained(folder / name / kind, name, kind, resume) for resume in (None, "checkpoint-4")
            ]
    results |= {name: through_the_first_rank(folder, name) for name in VARIANTS}
    torch.save(results, folder / f"rank_{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
