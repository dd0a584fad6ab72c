"""Stock optimizers on half-precision weights, beside the same optimizers in float32."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, AdamW
from torch.utils._pytree import tree_leaves

from hf_optim.optim.half_precision import MasterWeights, StochasticRoundingAdamW
from hf_optim.optim.precision import round_stochastically
from hf_optim.trainers.mat_agent.choices import SwitchingOptimizer
from tests.optim.cases import Bowl, assert_equal, run, through_a_file
from tests.scaling.test_devices import NoStrays, Waits

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
STOCK = {
    "adamw": lambda weights, lr: AdamW(weights, lr, fused=True),
    "sgd": lambda weights, lr: SGD(weights, lr, momentum=0.5),
    "adagrad": lambda weights, lr: Adagrad(weights, lr),
}
BUILDERS = {
    "rounding": lambda weights, lr: StochasticRoundingAdamW(weights, lr=lr),
    **{name: lambda weights, lr, build=build: MasterWeights(build(weights, lr)) for name, build in STOCK.items()},
}


def descend(build, dtype, gradients, lr):
    weight = nn.Parameter(torch.full(gradients[0].shape, 1.5, dtype=dtype))
    optimizer = build([weight], lr)
    for gradient in gradients:
        weight.grad = gradient.to(dtype)
        optimizer.step()
    return weight.detach(), optimizer.state[weight]


def slope(dtype, scale=1.0):
    return (scale * torch.randn(64, 96, generator=torch.Generator().manual_seed(0))).to(dtype)


@HALVES
def test_rounding_adamw_adds_up_small_updates_in_two_half_precision_moments(dtype):
    gradients, lr = [slope(dtype, 1e-4)] * 60, torch.finfo(dtype).eps / 20  # their squares underflow in fp16
    exact = descend(STOCK["adamw"], torch.float32, gradients, lr)[0].double().flatten() - 1.5
    weight, state = descend(BUILDERS["rounding"], dtype, gradients, lr)
    assert ((weight.double().flatten() - 1.5) @ exact / (exact @ exact)).item() == pytest.approx(1, abs=0.05)
    assert sum(tensor.nbytes for tensor in state.values() if tensor.ndim) == 2 * weight.nbytes


def test_a_bf16_second_moment_decays():
    gradients = [slope(torch.bfloat16)] + [torch.zeros(64, 96)] * 400
    second = descend(BUILDERS["rounding"], torch.bfloat16, gradients, 0.0)[1]["exp_avg_sq"]
    assert (second.float() / gradients[0].float().square()).mean().item() == pytest.approx(1e-3 * 0.999**400, rel=0.03)


@HALVES
@pytest.mark.parametrize("name", STOCK)
def test_masters_take_exactly_the_steps_of_float32_and_the_weights_show_them(name, dtype):
    gradients, spacing = [slope(dtype)] * 10, torch.finfo(dtype).eps
    exact = descend(STOCK[name], torch.float32, gradients, spacing / 100)[0]
    weight, state = descend(BUILDERS[name], dtype, gradients, spacing / 100)
    assert_equal(weight + state["master_remainder"], exact)
    assert (weight - exact).abs().max() < spacing
    moved, expected = weight.double().flatten() - 1.5, exact.double().flatten() - 1.5
    assert (moved @ expected / (expected @ expected)).item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("name", ["adam", "lars"])
def test_the_optimizers_that_agents_switch_between_have_masters(name):
    def build(weights, lr):
        return SwitchingOptimizer(weights, {name: lr})

    exact, half = (
        descend(build, dtype, [slope(torch.bfloat16)] * 10, 1e-4 if name == "adam" else 1e-3)[0].double() - 1.5
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert ((half * exact).sum() / exact.square().sum()).item() == pytest.approx(1, abs=0.2)


def test_masters_follow_an_edit_of_the_weights_and_leave_the_gradients():
    weight = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    optimizer = MasterWeights(SGD([weight], 0.25))
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    weight.data.fill_(3)
    optimizer.step()
    assert weight.tolist() == [2.75] * 4 and weight.grad.tolist() == [1] * 4


@HALVES
@pytest.mark.parametrize("name", BUILDERS)
def test_a_resumed_run_and_a_copy_equal_the_unbroken_run(name, dtype):
    model, resumed = Bowl(dtype), Bowl(dtype)
    optimizer, again = (BUILDERS[name](list(bowl.parameters()), 1e-3) for bowl in (model, resumed))
    run(model, optimizer, range(3))
    twins = copy.deepcopy((model, optimizer))
    resumed.load_state_dict(model.state_dict())
    again.load_state_dict(through_a_file(optimizer.state_dict()))
    expected = run(model, optimizer, range(3, 8))
    assert_equal(run(resumed, again, range(3, 8)), expected)
    assert_equal(run(*twins, range(3, 8)), expected)


@pytest.mark.parametrize("name", ["rounding", "adamw"])
def test_the_state_of_stock_adamw_on_bf16_weights_goes_on(name):
    model = Bowl(torch.bfloat16)
    stock = STOCK["adamw"](model.parameters(), 1e-2)
    run(model, stock, range(3))
    wide = copy.deepcopy(model).float()
    ours, exact = BUILDERS[name](list(model.parameters()), 1e-2), AdamW(wide.parameters())
    for optimizer, bowl in ((ours, model), (exact, wide)):
        optimizer.load_state_dict(through_a_file(stock.state_dict()))
        run(bowl, optimizer, [3])
    for got, expected in zip(ours.state.values(), exact.state.values(), strict=True):
        assert got["step"] == 4
        torch.testing.assert_close(got["exp_avg"].float(), expected["exp_avg"], rtol=0.01, atol=2e-3)


def test_a_nan_with_all_its_bits_set_stays_one():
    nan = torch.full((8,), 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    assert round_stochastically(nan, torch.bfloat16, 1).isnan().all()


@pytest.mark.parametrize("name", ["rounding", "sgd"])
def test_a_step_stays_on_the_device_and_never_waits(name):
    model = Bowl(torch.bfloat16).to("meta")
    optimizer = BUILDERS[name](list(model.parameters()), 1e-3)
    with NoStrays(), Waits() as waits:
        for _ in range(2):
            sum(weight.square().sum() for weight in model.weights).backward()
            optimizer.step()
    assert waits.count == 0
    assert all(tensor.is_meta or not tensor.ndim for tensor in tree_leaves(list(optimizer.state.values())))
