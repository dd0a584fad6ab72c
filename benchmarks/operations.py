"""The operations that each optimizer's step sends to a GPU, at Llama-3-8B's shapes in bf16. It runs without one.

A foreach operation counts once, unless CUDA would take its tensors one by one. On the device it may still be several
launches, as each covers about 20 million elements. A forward-only step is counted without its passes' own operations.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from _common import print_table
from _counting import WAIT, counting, counts_by_step, operations
from _exchange import EchoLink, LinkedSADL
from _mezo import mezo_step
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from hf_optim import ExplorationAdaptor, PaZO
from hf_optim.optim.half_precision import MasterWeights, StochasticRoundingAdamW
from hf_optim.optim.names import gradient_optimizers

SHAPE: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
}
BUILDERS: dict[str, Callable[[nn.Module], Any]] = {
    "AdamW, foreach": lambda model: torch.optim.AdamW(model.parameters(), foreach=True),
    "AdamW, with our rounding": lambda model: StochasticRoundingAdamW(model.parameters()),
    "AdamW, with our masters": lambda model: MasterWeights(torch.optim.AdamW(model.parameters(), foreach=True)),
    **{kind.__name__: partial(kind.factory(), lr=1e-5) for kind in gradient_optimizers().values()},
    "SADL": partial(LinkedSADL, EchoLink(2), lr=1e-5),  # alone, it would be AdamW
    # Torch's default on a GPU, but not on the meta device.
    "ExplorationAdaptor": partial(ExplorationAdaptor.factory(), lr=1e-5, foreach=True),
}
FORWARD_ONLY: dict[str, Callable[[nn.Module], Any]] = {
    "MeZO as published": lambda model: partial(mezo_step, model, seed=0),
    "PaZO": lambda model: PaZO(model, 5e-3, relative_lr=True).step,
    "PaZO, block": lambda model: PaZO(model, 1e-6).step,
}


def llama(layers: int) -> nn.Module:
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(**SHAPE, num_hidden_layers=layers, use_cache=False)).bfloat16().eval()


def usual_step(name: str, model: nn.Module) -> Counter[str]:
    """Not the first, which makes the state and SARA's subspaces. For SADL, the mean over a round."""
    optimizer = BUILDERS[name](model)
    steps = optimizer._round_length() if name == "SADL" else 1
    total = sum(counts_by_step(optimizer, 1 + steps)[1:], Counter[str]())
    return Counter({key: round(count / steps) for key, count in total.items()})


def forward_only(name: str, model: nn.Module) -> Counter[str]:
    ids, step, passes = torch.zeros(1, 8, dtype=torch.long, device="meta"), FORWARD_ONLY[name](model), Counter[str]()
    plain = {}
    for mode in (torch.no_grad, torch.inference_mode):  # they dispatch other operations for the same pass
        with mode(), counting() as counts:
            model(ids, labels=ids)
            plain[torch.is_inference_mode_enabled()] = counts

    def loss() -> torch.Tensor:
        passes.update(plain[torch.is_inference_mode_enabled()])
        return model(ids, labels=ids).loss

    for _ in range(2):
        passes.clear()
        with counting() as counts:
            step(loss)
    return counts - passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 32], help="the depths to count at")
    parser.add_argument("--only", nargs="+", choices=[*BUILDERS, *FORWARD_ONLY], default=[*BUILDERS, *FORWARD_ONLY])
    args, rows = parser.parse_args(), []
    for name in args.only:
        models = map(llama, args.layers)
        found = [usual_step(name, model) if name in BUILDERS else forward_only(name, model) for model in models]
        commonest = ", ".join(f"{key} {count}" for key, count in found[-1].most_common(3) if key != WAIT)
        rows.append([name, *map(operations, found), found[-1][WAIT], commonest])
    print_table(["A step of", *(f"{layers} layers" for layers in args.layers), "Waits", "Commonest"], rows)


if __name__ == "__main__":
    main()
