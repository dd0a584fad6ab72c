"""Run under torchrun with two processes. Each rank's findings go to FOLDER/RANK.pt."""

import math
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

from hf_optim.utils.shards import is_sharded, reshard, whole
from tests import tiny
from tests.trainers.test_pazo import MEZO_RATE, build, choice_rows, completion_rows, guided_trainers, token_rows


def main(folder):
    settings, found = {**MEZO_RATE, "probe_size": 0.01, "per_device_train_batch_size": 2}, {}
    for rows in (choice_rows, completion_rows, token_rows):
        trainer = build(folder, rows(), settings=settings)
        trainer.train()
        found[rows.__name__] = tiny.weights(trainer.model)
    assert dist.get_world_size() == 2

    model = tiny.model()
    torch.manual_seed(dist.get_rank())  # so that the adapters start out different
    trainer = build(
        folder, choice_rows(), get_peft_model(model, LoraConfig()), {**settings, "preconditioner": "tensor"}
    )
    profiler = torch.profiler.profile(record_shapes=True)
    trainer.create_optimizer().register_step_pre_hook(
        lambda *_: None if trainer.state.global_step else profiler.start()
    )
    trainer.train()
    profiler.stop()
    shapes = [shape for event in profiler.events() if event.name.startswith("gloo:") for shape in event.input_shapes]
    found["largest message"] = max(map(math.prod, shapes))
    found["is wrapped"] = trainer.model_wrapped is not trainer.model
    found["adapter"] = tiny.weights(trainer.model)

    for way, options in (("replicated", {}), ("sharded", {"fsdp": True})):
        for name, trainer in guided_trainers(folder, per_device_train_batch_size=2, **options):
            trainer.train()
            assert is_sharded(trainer.model) == bool(options)
            reshard(trainer.model)
            found[name, way] = {key: whole(weight.detach()) for key, weight in trainer.model.named_parameters()}
    torch.save(found, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
