"""What a step sends to a GPU does not grow with the number of tensors."""

import pytest
import torch

from benchmarks._counting import WAIT, counting, counts_by_step, operations
from benchmarks._exchange import EchoLink, LinkedSADL
from hf_optim.optim.half_precision import MasterWeights, StochasticRoundingAdamW
from tests.optim import cases

pytest.importorskip("triton")

BUILDERS = {name: cases.CASES[name].build for name in ("msam", "msam_sgd", "alto", "sara")} | {
    "rounding": lambda model: StochasticRoundingAdamW(model.parameters()),
    "adaptor": lambda model: cases.MAIN["adaptor"].build(model, foreach=True),  # as on a GPU
    "sadl": lambda model: LinkedSADL(EchoLink(2), model, 1e-2, compression=1.0),  # a round in every step
    "masters": lambda model: MasterWeights(torch.optim.AdamW(model.parameters(), foreach=True)),
}


def test_the_count_is_of_kernels_and_waits():
    tensors = [torch.empty(4, device="meta") for _ in range(3)]
    halves = [tensor.bfloat16() for tensor in tensors]
    with counting() as counts:
        torch._foreach_add_(tensors, tensors)
        torch._foreach_mul_(tensors, halves)
        torch.empty_like(tensors[0]).view(2, 2).sum().item()
        torch.ones(2).sum().item()
    assert counts == {"_foreach_add_": 1, "_foreach_mul_": 3, "sum": 1, WAIT: 1}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", BUILDERS)
def test_more_tensors_take_no_more_operations(name, dtype):
    models = [cases.Bowl(dtype, [(16, 32), (32, 16), (16,)] * layers).to("meta") for layers in (2, 4)]
    # The first two steps also build state and cached tables.
    few, many = (counts_by_step(BUILDERS[name](model), 3)[-1] for model in models)
    assert few == many and 0 < operations(many) < 200
