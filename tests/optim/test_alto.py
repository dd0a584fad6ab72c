import pytest
import torch
from torch import nn

from hf_optim import ALTO, ExplorationAdaptor
from hf_optim.optim.alto import explore, exploring_rates
from tests import tiny
from tests.optim.cases import Bowl, assert_equal, run, through_a_file

BASES = [torch.optim.SGD, torch.optim.RMSprop, torch.optim.Adafactor, torch.optim.Adagrad, torch.optim.Muon]


def test_a_constant_gradient_is_adapted_as_the_formula_says():
    average, rates = torch.zeros((), dtype=torch.float64), exploring_rates({"alpha": -5, "beta": 0.9})
    adapted = [explore([torch.tensor(2.0).double()], [average], *rates)[0].item() for _ in range(4)]
    assert adapted == pytest.approx([2 * (1 - 0.5 * 0.9**k) for k in range(4)])


@pytest.mark.parametrize("base", BASES)
def test_at_alpha_0_the_adaptor_is_its_base(base):
    ours, theirs = (Bowl(torch.float32, [(4, 6), (6, 4)]) for _ in range(2))
    expected = run(theirs, base(theirs.parameters(), lr=0.01), range(4))
    assert_equal(run(ours, ExplorationAdaptor(base(ours.parameters(), lr=0.01), alpha=0), range(4)), expected)


@pytest.mark.parametrize("base", BASES)
def test_any_base_keeps_float32_state_for_bf16_weights_and_resumes(base):
    models = [Bowl(torch.bfloat16, [(4, 6), (6, 4)]) for _ in range(2)]
    first, second = (ExplorationAdaptor(base(model.parameters(), lr=0.01)) for model in models)
    run(models[0], first, range(3))
    state = through_a_file(first.state_dict())
    assert all(value.dtype == torch.float32 for entry in state["state"].values() for value in entry.values())
    models[1].load_state_dict(models[0].state_dict())
    second.load_state_dict(state)
    assert_equal(run(models[1], second, range(3, 6)), run(models[0], first, range(3, 6)))


def test_the_rate_and_new_groups_reach_the_base_after_a_load():
    model = Bowl()
    base = torch.optim.SGD(model.weights[:2], lr=1.0)
    adaptor = ExplorationAdaptor(base)
    adaptor.load_state_dict(adaptor.state_dict())
    adaptor.add_param_group({"params": model.weights[2:]})
    torch.optim.lr_scheduler.ConstantLR(adaptor, 0.25)
    assert [group["lr"] for group in base.param_groups] == [0.25, 0.25]


def test_a_missing_gradient_leaves_the_average_alone():
    model = Bowl()
    adaptor = ExplorationAdaptor(torch.optim.SGD(model.parameters(), lr=0.1))
    run(model, adaptor, [0])
    before = adaptor.state[model.weights[0]]["gradient_average"].clone()
    model.weights[0].requires_grad_(False)
    run(model, adaptor, [1])
    assert adaptor.state[model.weights[0]]["gradient_average"].equal(before)


def test_a_matrix_moves_by_lr_times_its_norm_and_a_vector_by_its_own_rate():
    model = Bowl()
    before = tiny.weights(model)
    after = run(model, ALTO(model, lr=0.02, absolute_lr_scale=0.1), [0])
    shares = [((after[name] - weight).norm() / weight.norm()).item() for name, weight in before.items()]
    assert shares[:4] == pytest.approx([0.02] * 4, rel=1e-4)
    assert (after["weights.4"] - before["weights.4"]).abs().tolist() == pytest.approx([0.002] * 6, rel=1e-3)


def test_a_matrix_that_starts_at_zero_reaches_its_target_after_a_warm_up_and_a_resume():
    weight, target = nn.Parameter(torch.zeros(8, 8)), torch.full((8, 8), 0.5)
    state = None
    for step in range(150):
        optimizer = ALTO([weight], 1e-2)
        if state is not None:
            optimizer.load_state_dict(state)
        optimizer.param_groups[0]["lr"] = 0.01 * min(step / 20, 1)
        weight.grad = weight.detach() - target
        optimizer.step()
        state = optimizer.state_dict()
    torch.testing.assert_close(weight.detach(), target, rtol=0.05, atol=0)
