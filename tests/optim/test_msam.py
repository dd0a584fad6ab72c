import copy
import pickle

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.optim import lr_scheduler
from transformers import get_cosine_schedule_with_warmup

from hf_optim import MSAM
from tests import tiny
from tests.optim.cases import Bowl, assert_equal, bowl_loss, run

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def vector(model):
    return parameters_to_vector(model.parameters()).detach().double()


def offsets(model, optimizer, steps, after_step=lambda step: None):
    """How far from the resting weights each step's gradient is taken."""
    lengths = []
    for step in range(steps):
        rest, loss = vector(model), model(step)
        lengths.append(round((vector(model) - rest).norm().item(), 6))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)
    return lengths


def trained(dtype=torch.float64, **options):
    model = Bowl(dtype)
    optimizer = MSAM(model, **{"lr": 1e-3, **options})
    run(model, optimizer, range(3))
    return model, optimizer


@pytest.mark.parametrize(
    ("base", "peer"), [("adamw", torch.optim.AdamW), ("sgd", lambda *a, **k: torch.optim.SGD(*a, momentum=0.9, **k))]
)
def test_at_rho_0_it_is_torchs_optimizer(base, peer):
    ours, theirs, options = Bowl(), Bowl(), {"lr": 0.05, "weight_decay": 0.1}
    expected = run(theirs, peer(theirs.parameters(), **options), range(5))
    torch.testing.assert_close(run(ours, MSAM(ours.parameters(), rho=0, base=base, **options), range(5)), expected)


def test_the_offset_has_length_rho_and_points_against_the_momentum():
    model, optimizer = trained(rho=0.7)
    rest = vector(model)
    optimizer.train()
    optimizer.train()
    momentum = parameters_to_vector(optimizer.state[weight]["exp_avg"] for weight in model.parameters())
    torch.testing.assert_close(vector(model) - rest, -0.7 * momentum / momentum.norm())
    for group in optimizer.param_groups:
        group["rho"] = 5.0
    optimizer.eval()
    optimizer.eval()
    torch.testing.assert_close(vector(model), rest)


@pytest.mark.parametrize(
    ("schedule", "options", "still"),
    [
        (lambda o: get_cosine_schedule_with_warmup(o, 4, 20), {}, 4),
        (lambda o: get_cosine_schedule_with_warmup(o, 0, 20), {}, 1),
        (lambda o: get_cosine_schedule_with_warmup(o, 4, 20), {"rho_warmup_steps": 2}, 2),
        (lambda o: lr_scheduler.ConstantLR(o, 0.1, 3), {}, 3),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.01, 10, pct_start=0.5, cycle_momentum=False), {}, 4),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 3, 1e-5), {}, 1),  # its later rise is no warm-up
    ],
)
def test_rho_is_zero_during_the_warm_up(schedule, options, still):
    model = Bowl()
    optimizer = MSAM(model, 1e-3, rho=0.5, **options)
    scheduler = schedule(optimizer)
    assert offsets(model, optimizer, 8, lambda step: scheduler.step()) == [0] * still + [0.5] * (8 - still)


def test_a_warm_up_by_hand_counts_too():
    model = Bowl()
    optimizer = MSAM(model.parameters(), lr=0.01, rho=0.5)
    lengths = offsets(model, optimizer, 5, lambda step: optimizer.param_groups[0].update(lr=0.01 * min(step + 2, 3)))
    assert lengths == [0, 0, 0, 0.5, 0.5]


def test_a_second_schedule_has_its_own_warm_up():
    model = Bowl()
    optimizer = MSAM(model, 1e-3, rho=0.5)
    for _ in range(2):
        scheduler = get_cosine_schedule_with_warmup(optimizer, 2, 20)
        assert offsets(model, optimizer, 4, lambda step, s=scheduler: s.step()) == [0, 0, 0.5, 0.5]


def test_it_gives_way_to_the_next_optimizer():
    model, _optimizer = trained()
    assert offsets(model, torch.optim.SGD(model.parameters(), 0.0), 3) == [0.3, 0, 0]
    torch.testing.assert_close(vector(model), vector(trained()[0]))


def test_a_model_that_trains_in_evaluation_mode_is_perturbed():
    model = Bowl().eval()
    assert offsets(model, MSAM(model.parameters(), 1e-3), 3) == [0, 0.3, 0.3]


def test_a_loop_without_a_module_is_told_what_to_call():
    model, optimizer = trained()
    bowl_loss(model.weights, 0).backward()
    with pytest.warns(RuntimeWarning, match=r"optimizer.train\(\)"):
        optimizer.step()


def test_evaluation_and_other_models_perturb_nothing():
    model, _optimizer = trained()
    rest = vector(model)
    Bowl()(0)
    with torch.no_grad():
        model(0)
    model.eval()(0)
    assert vector(model).equal(rest)
    assert vector(pickle.loads(pickle.dumps(model))).equal(rest)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("event", ["save", "evaluate", "optimizer.state_dict", "load", "drop"])
def test_an_interrupted_step_does_not_leak_perturbed_weights(event, dtype):
    model, optimizer = trained(dtype, rho=3.0)
    rest, saved = vector(model), copy.deepcopy(model.state_dict())
    model(3).backward()
    assert (vector(model) - rest).norm() > 2
    if event == "drop":
        del optimizer
    else:
        with torch.no_grad():
            {
                "save": model.state_dict,
                "evaluate": lambda: model.eval()(0),
                "optimizer.state_dict": optimizer.state_dict,
                "load": lambda: (model.load_state_dict(saved), optimizer.eval()),
            }[event]()
    torch.testing.assert_close(vector(model), rest, rtol=0, atol=1e-12)


def test_an_evaluation_between_micro_batches_leaves_the_run_unchanged():
    ends = []
    for evaluates in (False, True):
        model, optimizer = trained()
        model(3).backward()
        if evaluates:
            with torch.no_grad():
                model.eval()(0)
        ends.append(run(model.train(), optimizer, [4]))
    torch.testing.assert_close(*ends)


def test_an_offset_below_the_spacing_of_bf16_is_kept_on_average():
    model = Bowl(torch.bfloat16, [(300, 300)])
    optimizer = MSAM(model, 1e-3, rho=0.1)
    rest = run(model, optimizer, range(2))
    start, momentum = vector(model), optimizer.state[model.weights[0]]["exp_avg"].flatten().double()
    optimizer.train()
    assert ((start - vector(model)) @ momentum / momentum.norm()).item() == pytest.approx(0.1, rel=0.1)
    optimizer.eval()
    assert_equal(tiny.weights(model), rest)


def test_float32_needs_no_buffer_beyond_adams():
    model, optimizer = trained(torch.float32)
    optimizer.train()
    assert not optimizer._unperturbed
    assert all(optimizer.state[weight].keys() == {"step", "exp_avg", "exp_avg_sq"} for weight in model.parameters())


def test_zero_gradients_give_no_nan():
    model = Bowl()
    optimizer = MSAM(model, 1e-3, weight_decay=0)
    for step in range(3):
        (model(step) * 0).backward()
        optimizer.step()
    assert_equal(tiny.weights(model), tiny.weights(Bowl()))
