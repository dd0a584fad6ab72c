"""Run by `test_sharded_memory.py`: builds trainers on three ranks, and saves how far each rank's memory rose."""

import gc
import json
import os
import re
import sys
import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig

from hf_optim import InfiFPOConfig, InfiFPOTrainer, PROConfig, PROTrainer
from tests import tiny
from tests.forks import fork, preload, rank_settings, wait
from tests.scaling.sharded import accelerates_own_route
from tests.trainers.conftest import builder

RANKS = 3
SIZES = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 12, "initializer_range": 0.02}


def private_bytes():
    """Without mapped files, whose pages the ranks share."""
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def rise_of_memory(rises, name):
    gc.collect()
    samples, done = [private_bytes()], threading.Event()

    def watch():
        while not done.wait(0.005):
            samples.append(private_bytes())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield
    done.set()
    watcher.join()
    rises[name] = max(samples) - samples[0]


def make_models(root):
    tiny.save(root / "small", "llama", tiny.tokenizer())
    tiny.save(root / "large", "llama", tiny.tokenizer(), dtype=torch.bfloat16, **SIZES)


def run_rank(root):
    small, large = str(root / "small"), str(root / "large")
    common = {"train_dataset": tiny.pairs(1), "fsdp": True, "precompute_ref_batch_size": 1}
    pro, infifpo = (
        builder(PROTrainer, PROConfig, root, **common),
        builder(InfiFPOTrainer, InfiFPOConfig, root, **common),
    )
    lora = partial(LoraConfig, target_modules=["q_proj"], task_type="CAUSAL_LM")
    source = {"model": large, "model_init_kwargs": {"dtype": "float32"}}
    pro(model=small, peft_config=lora())  # what a first trainer sets up once is not the model's
    rises, stream = {}, tiny.pairs(1).to_iterable_dataset()  # which is not scored before training
    for name, build in {
        "lora": lambda: pro(model=large, peft_config=lora(), train_dataset=stream, max_steps=1),
        "source": lambda: infifpo(model=small, source_models=[source]),
        "ref_model": lambda: pro(model=small, ref_model=large),
        "policy, by Accelerate": lambda: pro(model=large, train_dataset=stream, max_steps=1),
    }.items():
        with accelerates_own_route() if "Accelerate" in name else nullcontext(), rise_of_memory(rises, name):
            build()
    (root / f"rank_{os.environ['RANK']}.json").write_text(json.dumps(rises))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    preload()
    assert wait([fork(partial(make_models, folder))]) == [0]
    cache = {"HF_OPTIM_CACHE": folder / "cache"}
    ranks = [fork(partial(run_rank, folder), env | cache) for env in rank_settings(ranks=RANKS)]
    sys.exit(any(code != 0 for code in wait(ranks)))
