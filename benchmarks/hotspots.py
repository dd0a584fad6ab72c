"""Where each step's time goes, at SmolLM2-135M's shapes, and how far it is from the machine's limit.

A step's limit is the longer of two times: its matrix products at the best measured rate, and one read and write of the
memory that it must change, at the bandwidth of a plain sweep.
"""

import argparse
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from _common import MODEL, print_table
from _shapes import median_seconds, with_random_gradients
from torch.profiler import profile
from transformers import AutoModelForCausalLM

from hf_optim import ALTO, MSAM, SARA, PaZO
from hf_optim.scoring.engine import Engine
from hf_optim.scoring.rendering import Encoded

PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm")
# A name, the work, its operations in matrix products, and the bytes that it must move.
Step = tuple[str, Callable[[], Any], float, float]


def steps() -> Iterator[Step]:
    model, rng = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), random.Random(0)
    engine, head, size = Engine(model), model.lm_head.weight.numel(), model.num_parameters()

    def ids(count: int) -> list[int]:
        return rng.choices(range(40000), k=count)

    pairs = engine.packer([Encoded(ids(96), [ids(64), ids(64)]) for _ in range(4)])
    flops = 6 * ((size - head) * pairs.input_ids.numel() + head * len(pairs.targets))
    yield "A preference batch, both passes", lambda: engine(pairs).logps.sum().backward(), flops, 0
    phrases, pazo = engine.packer([Encoded(ids(14), [ids(1)]) for _ in range(16)]), PaZO(model, 1e-6)
    flops = 4 * (size - head) * phrases.input_ids.numel()
    yield "PaZO, block", lambda: pazo.step(lambda: engine(phrases, normalize=False).logps.mean()), flops, 0
    model = with_random_gradients(MODEL)
    # Each reads the gradient, and reads and writes the weights and its full-size buffers.
    for kind, buffers in ((MSAM, 2), (ALTO, 3)):
        optimizer = kind(model, 1e-5)
        yield kind.__name__, lambda o=optimizer: (o.train(), o.step()), 0, 4 * size * (3 + 2 * buffers)  # type: ignore[misc]
    yield "SARA, between refreshes", SARA(model, 1e-5, rank=128).step, 4 * 128 * (size - head), 4 * size * 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="how the steps' names begin, such as MSAM ALTO")
    wanted = tuple(parser.parse_args().only)
    matrix, vector = torch.randn(2048, 2048), torch.ones(2**27)
    rate, bandwidth, rows = 2 * 2048**3 / median_seconds({"product": lambda: matrix @ matrix})["product"], 0.0, []
    for name, work, flops, moved in (step for step in steps() if step[0].startswith(wanted)):
        # In turns with the sweep, since a shared machine's bandwidth drifts.
        times = median_seconds({name: work, "sweep": lambda: vector.mul_(1.0)}, repeats=3 if flops else 9, warm_ups=2)
        seconds, bandwidth = times[name], 2 * vector.nbytes / times["sweep"]
        with profile() as profiled:
            work()
        costs: dict[str, float] = {}
        for event in profiled.key_averages():
            key = "matrix products" if event.key in PRODUCTS else event.key.removeprefix("aten::")
            key = "our kernels and Python" if key.startswith("Optimizer.step") else key
            costs[key] = costs.get(key, 0) + event.self_cpu_time_total
        largest = sorted(costs, key=lambda key: -costs[key])[:4]
        shares = ", ".join(f"{key} {costs[key] / sum(costs.values()):.0%}" for key in largest)
        rows.append([name, f"{seconds:.2f}", f"{seconds / max(flops / rate, moved / bandwidth):.1f}", shares])
    print_table(["Step", "Seconds", "Times the limit", "Largest costs"], rows)
    print(f"\nLimits: {rate / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s")


if __name__ == "__main__":
    main()
