"""Run by `test_incidents.py`: recipes on two hosts, beside each other, and on disks that fail. Prints what happened."""

import json
import os
import resource
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

from transformers import Trainer

from tests.forks import fork, preload, rank_settings, wait
from tests.scaling.recipes import make_inputs, run_recipe


def start(root, name, case, env=None, prepare=None, **changes):
    def work():
        if prepare is not None:
            prepare()
        run_recipe(root, case, **changes)

    (root / name).mkdir(exist_ok=True)
    return fork(work, {"HF_OPTIM_CACHE": "cache", **(env or {})}, root / name, "log")


def at_step(step, action):
    def patch():
        original = Trainer.get_batch_samples

        def then(self, *args):
            if self.state.global_step == step:
                action()
            return original(self, *args)

        Trainer.get_batch_samples = then

    return patch


def on_two_hosts(root, name, case, second=None, **changes):
    """Each has its own folder and cache, and no launcher stops one when the other dies."""
    hosts = zip(rank_settings(hosts=2), (None, second), strict=True)
    return wait(
        [start(root, f"{name} {n}", case, env, prepare, **changes) for n, (env, prepare) in enumerate(hosts)], 200
    )


def fill_disk():
    """Every write beyond this size then fails, as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def main(root):
    preload()
    assert wait([fork(partial(make_inputs, root), log=os.devnull)]) == [0]
    from hf_optim.trainers import checkpoints

    checkpoints._PATIENCE = 0.2
    codes, die = {}, at_step(5, lambda: os.kill(os.getpid(), signal.SIGKILL))
    for name, case, changes in (
        ("sharded", "infifpo", {"fsdp": True}),
        ("sadl", "pretrain with SADL", {}),
        ("ddp", "infifpo", {}),
    ):
        codes[name] = on_two_hosts(root, name, case, **changes)
        codes[f"{name}, dead rank"] = on_two_hosts(root, f"{name} broken", case, die, **changes)
        if name == "ddp":  # only the second host can see this
            os.truncate(root / "ddp broken 1" / "out" / "checkpoint-4" / "rng_state_1.pth", 100)
        codes[f"{name}, resumed"] = on_two_hosts(root, f"{name} broken", case, **changes)
    codes["pipeline"] = on_two_hosts(root, "pipeline", "hybrid_cot", fsdp=True, use_peft=True)

    shared = {"HF_OPTIM_CACHE": root / "shared cache"}
    codes["one cache"] = wait([start(root, f"twin {n}", "infifpo_pipeline", shared) for n in range(2)])
    codes["alone"] = wait([start(root, "alone", "infifpo")])
    codes["full disk"] = wait([start(root, "full disk", "infifpo", prepare=at_step(5, fill_disk))])
    codes["full disk, resumed"] = wait([start(root, "full disk", "infifpo")])
    shutil.copytree(root / "alone", root / "overwritten")
    codes["overwritten"] = wait(
        [
            start(
                root,
                "overwritten",
                "infifpo",
                prepare=at_step(5, fill_disk),
                seed=1,
                save_strategy="no",
                overwrite_output_dir=True,
            )
        ]
    )
    codes["no cache"] = wait([start(root, "no cache", "infifpo", {"HF_OPTIM_CACHE": root / "text.txt"})])
    print(json.dumps(codes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
