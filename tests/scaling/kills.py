"""Kill each recipe at seeded random points, run the same command again, and compare with an unbroken run.

python -m tests.scaling.kills --kills 112
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from torch.nn.modules.module import register_module_forward_pre_hook

from tests.forks import fork, preload, wait
from tests.scaling.recipes import make_inputs, run_recipe, settings_of, weights_in

# By the innermost of these functions that is running.
PHASES = {
    **dict.fromkeys(("_save_checkpoint", "save_model", "write_merge", "save_rows", "_write", "_save"), "saving"),
    **dict.fromkeys(("_generate", "draw"), "sampling"),
    **dict.fromkeys(("add_to_rows", "_annotate", "save_scored"), "scoring"),
    "training_step": "training",
}


def watched(root, case, fatal=None, delay=0.0):
    """Log every pass of a model and every change of a file, and die at event number `fatal`, or just after it."""
    log, count = os.open("events", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 0
    die = partial(os.kill, os.getpid(), signal.SIGKILL)

    def event(kind):
        nonlocal count
        names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        os.write(log, f"{kind} {next(filter(None, map(PHASES.get, names)), 'other')}\n".encode())
        count += 1
        if count - 1 == fatal:
            threading.Timer(delay, die).start() if delay else die()

    def on_audit(name, arguments):
        is_write = name == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or name in ("os.rename", "os.remove", "os.mkdir")) and "pycache" not in str(arguments[0]):
            event("file")

    sys.addaudithook(on_audit)
    register_module_forward_pre_hook(
        lambda module, _: event("pass") if type(module).__name__.endswith("DecoderLayer") else None
    )
    run_recipe(root, case)


def attempt(root, folder, case, fatal=None, delay=0.0):
    folder.mkdir(exist_ok=True)
    (code,) = wait([fork(partial(watched, root, case, fatal, delay), {"HF_OPTIM_CACHE": "cache"}, folder, "log")])
    assert code in (0, -signal.SIGKILL if fatal is not None else 0), f"{case}:\n{(folder / 'log').read_text()[-3000:]}"
    return code, [line.split() for line in (folder / "events").read_text().splitlines()]


def passes(events):
    return sum(kind == "pass" for kind, _ in events)


def trials(root, case, count, rng):
    """Each phase of the recipe gets its turn."""
    _, events = attempt(root, root / case, case)
    phases = sorted({phase for _, phase in events} - {"other"})
    first = rng.randrange(len(phases))
    for number in range(count):
        phase, folder = phases[(first + number) % len(phases)], root / "killed"
        fatal = rng.choice([index for index, (_, name) in enumerate(events) if name == phase])
        code, before = attempt(root, folder, case, fatal, rng.choice([0, rng.uniform(0, 0.003)]))
        _, after = attempt(root, folder, case)
        yield {
            "case": case,
            "phase": phase,
            "killed": code != 0,
            "same": weights_in(folder) == weights_in(root / case),
            "repeated": (passes(before) + passes(after)) / passes(events) - 1,
        }
        shutil.rmtree(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=112)
    parser.add_argument("--cases", nargs="+", default=list(settings_of("")))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    preload()
    rng, outcomes = random.Random(options.seed), []
    with tempfile.TemporaryDirectory() as folder:
        assert wait([fork(partial(make_inputs, Path(folder)), log=os.devnull)]) == [0]
        for case in options.cases:
            for outcome in trials(Path(folder), case, options.kills // len(options.cases), rng):
                print(json.dumps(outcome), flush=True)
                outcomes.append(outcome)
    repeated = [outcome["repeated"] for outcome in outcomes]
    print(
        f"Kills by phase: {dict(Counter(outcome['phase'] for outcome in outcomes if outcome['killed']))}",
        file=sys.stderr,
    )
    print(
        f"The same weights, bit for bit: {sum(outcome['same'] for outcome in outcomes)} of {len(outcomes)}",
        file=sys.stderr,
    )
    print(
        f"Passes repeated: {sum(repeated) / len(repeated):.1%} on average, {max(repeated):.1%} at most", file=sys.stderr
    )


if __name__ == "__main__":
    main()
