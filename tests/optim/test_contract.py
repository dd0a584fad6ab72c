"""What every optimizer owes a plain training loop."""

import copy
import gc
import math

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from hf_optim.optim.names import gradient_optimizers
from tests import tiny
from tests.optim.cases import CASES, MAIN, Bowl, assert_equal, bowl_loss, over, run, through_a_file

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
IDS = torch.randint(300, (4, 12), generator=torch.Generator().manual_seed(0))


def test_every_optimizer_has_a_case():
    assert sorted(case.name for case in MAIN.values()) == list(gradient_optimizers())


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 3, 1 - (step - 2) / 20))


@over({name: case for name, case in CASES.items() if case.transcription})
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-7), (torch.float32, 2e-4)])
def test_steps_follow_the_formulas_with_two_groups_decay_and_a_schedule(case, dtype, tolerance):
    model = Bowl(dtype)
    weights = list(model.parameters())
    optimizer = case.build([{"params": weights[:2]}, {"params": weights[2:], "lr": 0.03}], weight_decay=0.2)
    scheduler, expected = warm_up(optimizer), case.transcription(weights)
    for step in range(8):
        point = [weight.clone().requires_grad_() for weight in expected.point()]
        factor = scheduler.lr_lambdas[0](step)
        settings = [(lr * factor, 0.2) for lr in (0.01, 0.01, 0.03, 0.03, 0.03)]
        expected.step(torch.autograd.grad(bowl_loss(point, step), point), settings)
        run(model, optimizer, [step], scheduler)
        torch.testing.assert_close([weight.double() for weight in weights], expected.w, rtol=0, atol=tolerance)


@over(CASES)
def test_accumulated_micro_batches_make_one_step(case):
    whole, parts = Bowl(), Bowl()
    for model in (whole, parts):
        optimizer = case.build(model)
        for step in range(4):
            for batch in [[0, 1]] if model is whole else [[0], [1]]:
                sum(model(2 * step + index) for index in batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(tiny.weights(parts), tiny.weights(whole))


@over(CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_far_below_the_spacing_of_half_precision_add_up(case, dtype):
    slope = torch.randn(64, 96, generator=torch.Generator().manual_seed(0)).to(dtype)
    moved = {}
    for precision in (torch.float32, dtype):
        weight = nn.Parameter(torch.full(slope.shape, 1.5, dtype=precision))
        # A step is about a twentieth of the spacing, so rounding to nearest would lose all of it.
        optimizer = case.build([weight], lr=torch.finfo(dtype).eps / 20, weight_decay=0.0)
        for _ in range(60):
            optimizer.train()
            weight.grad = slope.to(precision)
            optimizer.step()
        moved[precision] = weight.double().flatten() - 1.5
    exact = moved[torch.float32]
    # A random subspace moves the weights so little that the rounding's noise is a sixth of that.
    assert (moved[dtype] @ exact / (exact @ exact)).item() == pytest.approx(
        1, abs=0.35 if case.name == "sara" else 0.15
    )


@over(CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(case, dtype):
    model = Bowl(dtype)
    optimizer = case.build(model, seed=np.int64(3))
    scheduler = warm_up(optimizer)
    run(model, optimizer, range(5), scheduler)  # between refreshes, and inside a round
    saved = through_a_file([part.state_dict() for part in (model, optimizer, scheduler)])
    expected = run(model, optimizer, range(5, 10), scheduler)

    model = Bowl(dtype)
    optimizer = case.build(model, seed=3)
    scheduler = warm_up(optimizer)
    for part, state in zip((model, optimizer, scheduler), saved, strict=True):
        part.load_state_dict(state)
    assert_equal(optimizer.state_dict(), saved[1])
    torch.manual_seed(123)
    assert_equal(run(model, optimizer, range(5, 10), scheduler), expected)


@over(MAIN)
def test_a_state_that_does_not_belong_is_refused(case):
    model = Bowl()
    optimizer = case.build(model)
    with pytest.raises(ValueError, match="saved by another optimizer"):
        optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())
    with pytest.raises(ValueError, match="other parameters"):
        optimizer.load_state_dict(case.build(Bowl(shapes=[(3, 4)])).state_dict())
    later = optimizer.state_dict()
    later.get("exploration_adaptor", later)["hf_optim"]["format_version"] += 1
    with pytest.raises(ValueError, match="later version"):
        optimizer.load_state_dict(later)


@over({name: case for name, case in CASES.items() if name != "local_steps"})
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_non_finite_gradient_is_reported_and_changes_nothing(case, value):
    clean, model = Bowl(torch.float32), Bowl(torch.float32)
    expected = run(clean, case.build(clean), range(6))
    optimizer = case.build(model)
    run(model, optimizer, range(3))
    model(3).backward()
    model.weights[2].grad[1, 1] = value
    with pytest.warns(RuntimeWarning, match="weights.2 is not finite at step 4"):
        optimizer.step()
    optimizer.zero_grad()
    torch.testing.assert_close(run(model, optimizer, range(3, 6)), expected)


@over(MAIN)
def test_a_run_that_stays_non_finite_is_stopped(case):
    model = Bowl()
    optimizer = case.build(model)
    with pytest.warns(RuntimeWarning), pytest.raises(FloatingPointError, match="10 steps in a row"):
        for step in range(10):
            (model(step) * math.nan).backward()
            optimizer.step()
    assert_equal(tiny.weights(model), tiny.weights(Bowl()))


@over(MAIN)
@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_gradient_scaler_changes_nothing_even_when_it_overflows(case, unscale_first):
    plain, model = Bowl(torch.float32), Bowl(torch.float32)
    expected = run(plain, case.build(plain), range(5))
    optimizer, scaler = case.build(model), torch.amp.GradScaler("cpu", init_scale=1024)
    for step in (0, 1, 2, None, 3, 4):
        before = tiny.weights(model)
        scaler.scale(model(step) if step is not None else model(0) * math.inf).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step is None:
            torch.testing.assert_close(tiny.weights(model), before)
    torch.testing.assert_close(tiny.weights(model), expected)


@over(MAIN)
def test_a_step_inside_autocast_keeps_its_precision(case):
    plain, model = Bowl(torch.float32), Bowl(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        inside = run(model, case.build(model), range(3))
    assert_equal(inside, run(plain, case.build(plain), range(3)))


def test_a_loaded_states_options_win_with_a_warning():
    optimizer = MAIN["sara"].build(Bowl(), rank=5)
    with pytest.warns(UserWarning, match="{'rank': 3}"):
        optimizer.load_state_dict(MAIN["sara"].build(Bowl()).state_dict())
    assert optimizer._options()["rank"] == optimizer.param_groups[0]["rank"] == 3


def losses_of(model, optimizer, steps=8):
    def closure():
        optimizer.zero_grad()
        loss = model(IDS, labels=IDS).loss
        loss.backward()
        return loss.item()

    return [optimizer.step(closure) for _ in range(steps)]


@over(MAIN)
@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "mixtral"], ids=["tied", "conv1d", "experts"])
def test_every_weight_of_a_model_learns(case, architecture):
    model = tiny.model(architecture)
    before, losses = tiny.weights(model), losses_of(model, case.build(model))
    assert losses[-1] < losses[0] - 0.1
    assert [name for name, weight in tiny.weights(model).items() if weight.equal(before[name])] == []


@over(MAIN)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_tied_weight_is_stepped_once_however_often_it_is_listed(case):
    if case.name == "exploration_adaptor":
        pytest.skip("the base optimizer decides")
    once, twice = Bowl(), Bowl()
    expected = run(once, case.build(list(once.parameters())), range(3))
    assert_equal(run(twice, case.build([*twice.parameters(), twice.weights[0]]), range(3)), expected)


@over(CASES)
def test_lora_learns_and_the_base_stays(case):
    model = get_peft_model(tiny.model(), LoraConfig(r=2, lora_alpha=8))
    frozen = {name: weight.clone() for name, weight in model.named_parameters() if not weight.requires_grad}
    losses = losses_of(model, case.build(model))
    assert losses[-1] < losses[0] - 0.01
    assert_equal({name: model.get_parameter(name) for name in frozen}, frozen)


@over(MAIN)
def test_a_weight_with_unusual_strides_takes_the_same_steps(case):
    plain, strided = Bowl(), Bowl()
    strided.weights[0].data = strided.weights[0].data.T.contiguous().T
    torch.testing.assert_close(run(strided, case.build(strided), range(4)), run(plain, case.build(plain), range(4)))


@over(MAIN)
def test_vectors_are_not_decayed_when_the_groups_are_made_for_you(case):
    for source in (lambda model: model, lambda model: model.named_parameters()):
        groups = case.build(source(tiny.model()), weight_decay=0.1).param_groups
        assert {(weight.ndim, group["weight_decay"]) for group in groups for weight in group["params"]} == {
            (1, 0.0),
            (2, 0.1),
        }


@over(CASES)
def test_steps_leave_the_gradients_and_the_global_generator_alone(case):
    model = Bowl()
    optimizer, generator = case.build(model), torch.get_rng_state()
    for step in range(2):
        model(step).backward()
        gradients = [weight.grad.clone() for weight in model.parameters()]
        optimizer.step()
        torch.testing.assert_close([weight.grad for weight in model.parameters()], gradients, rtol=0, atol=0)
    assert torch.get_rng_state().equal(generator)


@over(MAIN)
def test_a_copy_goes_on_like_the_original_and_no_hook_outlives_either(case):
    gc.collect()
    hooks, model = len(nn.modules.module._global_forward_pre_hooks), Bowl()
    optimizer = case.build(model)
    run(model, optimizer, range(2))
    twins = copy.deepcopy((model, optimizer))
    assert_equal(run(*twins, range(2, 5)), run(model, optimizer, range(2, 5)))
    del optimizer, twins
    gc.collect()
    assert len(nn.modules.module._global_forward_pre_hooks) == hooks


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sara", {"rank": 0}, "`rank` must be a whole number"),
        ("sara", {"subspace": "best"}, "one of 'sampled', 'top', 'random'"),
        ("sara", {"lr": "1e-3"}, "In YAML, write"),
        ("sadl", {"compression": 100}, "share of numbers sent"),
        ("sadl", {"exchange": "weights", "split": True}, "`split=True` does not work"),
        ("msam", {"rho": -1}, "`rho` must be"),
        ("msam", {"momentum": 0.5}, "`momentum` has no effect"),
        ("alto", {"beta": 0.1}, "unstable"),
        ("alto", {"betas": (0.9, 1.0)}, "`betas` must be"),
        ("adaptor", {"alpha": 100}, "unstable"),
        ("adaptor", {"base": MAIN["sadl"].kind}, "Wrap another optimizer"),
        ("adaptor", {"base": "Adamm"}, "`base` must be"),
    ],
)
def test_a_bad_option_is_refused_by_name(name, options, message):
    with pytest.raises(ValueError, match=message):
        MAIN[name].build(Bowl(), **options)


def test_groups_are_checked_too():
    for name, group, message in [
        ("sadl", {"compression": 0.5}, "applies to all of SADL"),
        ("sara", {"update_proj_gap": 50}, "Call it `update_interval`"),
        ("alto", {"lr": -1}, "`lr` must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            MAIN[name].build([{"params": Bowl().parameters(), **group}])
