"""Run under torchrun with two processes. Each scenario's findings on each rank go to FOLDER/RANK.pt."""

import math
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainerCallback, TrainingArguments
from trl import DPOConfig, DPOTrainer

from hf_optim import SADL, SARA
from hf_optim.optim.sadl.exchange import link_beside
from tests import tiny
from tests.formats import FIXTURES
from tests.optim.cases import CASES, MAIN, Bowl, run
from tests.optim.test_in_trainers import ROWS
from tests.optim.test_sadl_exchange import SHAPES

FOLDER = Path(sys.argv[1])
paper = partial(SADL, exchange="updates")


def trainer_for(model, optimizer, name="run", **changes):
    settings = tiny.settings(FOLDER / name, **{"max_steps": 8, "per_device_train_batch_size": 2, **changes})
    return Trainer(model, TrainingArguments(**settings), train_dataset=ROWS, optimizers=(optimizer, None))


def in_trainer(name, dtype=torch.float32, save_steps=4):
    """An unbroken run, and one resumed from its first checkpoint."""
    ends = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        for checkpoint in (None, str(FOLDER / name / "out" / f"checkpoint-{save_steps}")):
            model = tiny.model("qwen2").to(dtype)
            settings = {"save_strategy": "steps", "save_steps": save_steps, "gradient_accumulation_steps": 2}
            trainer = trainer_for(model, CASES[name].build(model), name, seed=0, **settings)
            torch.manual_seed(dist.get_rank())
            trainer.train(checkpoint)
            ends.append(tiny.weights(model))
            dist.barrier()
    return {"ends": ends, "warnings": [str(w.message) for w in caught if w.category is RuntimeWarning]}


def traffic(build, kind=Trainer):
    """The bytes of every collective that the back end ran, DDP's own included, in steps 3 to 6."""
    model = tiny.model(hidden_size=128, intermediate_size=512, vocab_size=1024)
    if kind is Trainer:
        trainer = trainer_for(model, build(model), max_steps=7, logging_steps=100)
    else:
        args = DPOConfig(**tiny.settings(FOLDER, max_steps=7, logging_steps=100))
        reference = tiny.model(vocab_size=1024)
        options = {"processing_class": tiny.tokenizer(), "optimizers": (build(model), None)}
        trainer = DPOTrainer(model, reference, args, train_dataset=tiny.pairs(48), **options)
    profiler = torch.profiler.profile(record_shapes=True)
    events = {2: profiler.start, 6: profiler.stop}
    trainer.optimizer.register_step_post_hook(
        lambda *_: events.get(trainer.state.global_step + 1, lambda: None)() and None
    )
    trainer.train()
    widths = {"float": 4, "int": 4, "long int": 8, "double": 8, "unsigned char": 1}
    sent = sum(
        math.prod(shape) * widths[dtype]
        for event in profiler.profiler.kineto_results.events()  # the public events lack dtypes in torch 2.11
        if event.name().startswith("gloo:")
        for shape, dtype in zip(event.shapes(), event.dtypes(), strict=True)
    )
    return sent / 4 / (4 * model.num_parameters())


def plain_loop(bucket_cap_mb=25, overflow=False):
    model = Bowl()
    model.unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
    wrapper = DistributedDataParallel(model, bucket_cap_mb=bucket_cap_mb, find_unused_parameters=True)
    optimizer, scaler = paper(model.parameters(), 0.01, 0.25), torch.amp.GradScaler("cpu", init_scale=4)
    for step in (0, 1, *[None] * overflow, 2, 3):
        loss = wrapper(2 * (step or 0) + dist.get_rank())
        scaler.scale(loss * math.inf if step is None and dist.get_rank() == 1 else loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return tiny.weights(model)


def own_states(options):
    """Each rank saves and loads its own state, inside a round."""
    model = Bowl()
    optimizer, steps = SADL(model, 0.01, 0.25, **options), range(dist.get_rank(), 16, 2)
    run(model, optimizer, steps[:3])
    later = Bowl()
    later.load_state_dict(model.state_dict())
    resumed = SADL(later, 0.01, 0.25, **options)
    resumed.load_state_dict(optimizer.state_dict())
    return run(model, optimizer, steps[3:]), run(later, resumed, steps[3:])


def on_real_ranks():
    """The default method as `test_sadl_exchange.py` runs it, then flushed. Two ranks do not relay, so also a shard."""
    model = Bowl(shapes=SHAPES)
    optimizer = SADL(model, 0.01)
    run(model, optimizer, range(dist.get_rank(), 20, 2))
    optimizer.flush()
    return tiny.weights(model), link_beside(None).all_to_all(torch.arange(4).view(2, 2) + 10 * dist.get_rank())()


def from_the_first_release():
    """Each rank's weights were its own. No step moves them here, as the rate is 0."""
    stored = torch.load(FIXTURES / "sadl_exchange_v1" / "first_release.pt", weights_only=True)[dist.get_rank()]
    model = Bowl(torch.float32, stored["shapes"])
    model.load_state_dict(stored["model"])
    optimizer = SADL(model, 0.01, 0.25)
    optimizer.load_state_dict(stored["optimizer"])
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    return stored["model"], run(model, optimizer, range(2))


def consensus_in_trainer(steps):
    """The run ends inside a round. Returns the weights at the end, and those saved."""
    model, stop = tiny.model(), TrainerCallback()
    stop.on_step_end = lambda args, state, control, **_: setattr(
        control, "should_training_stop", state.global_step == steps
    )
    trainer = trainer_for(model, SADL(model, 1e-2), f"consensus {steps}", max_steps=7 if steps > 3 else steps)
    trainer.add_callback(stop)
    trainer.train()
    trainer.save_model()
    dist.barrier()
    return tiny.weights(model), load_file(Path(trainer.args.output_dir, "model.safetensors"))


def batch_norm():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    wrapper, optimizer = DistributedDataParallel(model), SADL(model, 1e-3)
    for _ in range(3):
        wrapper(torch.randn(4, 3) + 5 * dist.get_rank()).square().sum().backward()
        optimizer.step()
    with torch.no_grad():
        return wrapper.eval()(torch.ones(1, 3))


def after_sadl():
    """DDP's all-reduce is back once the optimizer is gone."""
    model = Bowl()
    wrapper = DistributedDataParallel(model)
    run(wrapper, SADL(model, 1e-3), [dist.get_rank()])
    return run(wrapper, torch.optim.SGD(model.parameters(), 0.1), [dist.get_rank()])


def per_layer():
    model = tiny.model()
    try:
        trainer_for(model, SARA(model, 1e-2, per_layer=True)).train()
    except ValueError as error:
        return str(error), model.lm_head.weight.equal(tiny.model().lm_head.weight)


def main():
    TrainingArguments(**tiny.settings(FOLDER)).device  # noqa: B018
    assert dist.get_world_size() == 2
    scenarios = {
        **{name: lambda name=name: in_trainer(name) for name in [*MAIN, "local_steps", "sadl_weights"]},
        **{f"{name} bf16": lambda name=name: in_trainer(name, torch.bfloat16) for name in MAIN},
        "inside a round": lambda: in_trainer("local_steps", save_steps=3),
        "traffic of DDP": lambda: traffic(lambda model: torch.optim.AdamW(model.parameters())),
        "traffic": lambda: traffic(lambda model: paper(model, 1e-3)),
        "traffic in DPO": lambda: traffic(lambda model: paper(model, 1e-3), DPOTrainer),
        "traffic of weights": lambda: traffic(lambda model: SADL(model, 1e-3)),
        "traffic of local steps": lambda: traffic(lambda model: paper(model.parameters(), 1e-3, local_steps=4)),
        "loop": plain_loop,
        "small buckets": lambda: plain_loop(bucket_cap_mb=1e-5),
        "overflow": lambda: plain_loop(overflow=True),
        "own states": lambda: [own_states(options) for options in ({"exchange": "updates", "local_steps": 2}, {})],
        "real ranks": on_real_ranks,
        "first release": from_the_first_release,
        "consensus": lambda: [consensus_in_trainer(steps) for steps in (3, 6)],
        "batch norm": batch_norm,
        "after sadl": after_sadl,
        "per layer": per_layer,
    }
    torch.save({name: scenario() for name, scenario in scenarios.items()}, FOLDER / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
