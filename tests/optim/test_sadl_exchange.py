"""SADL's default method, on ranks that one process simulates. `test_two_ranks.py` shows that real ranks agree."""

import copy
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import TrainingArguments

from benchmarks._counting import counts_by_step, operations
from benchmarks._exchange import EchoLink, LinkedSADL, linked_ranks, together
from hf_optim import SADL
from hf_optim.optim.sadl import pieces
from hf_optim.optim.sadl.exchange import decode, encode
from tests import tiny
from tests.optim import reference
from tests.optim.cases import Bowl, assert_equal, bowl_loss, through_a_file

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SHAPES = [(20, 30), (16, 16), (6,)]  # over several blocks, exactly one, and a part of one


def ranks_of(count, dtype=torch.float64, **options):
    models = [Bowl(dtype, SHAPES) for _ in range(count)]
    return models, linked_ranks(models, 0.01, **options)


def train(models, optimizers, steps, spoilt=None):
    """Each rank has its own batch. `spoilt` is the step and rank of a non-finite loss."""
    for step in steps:
        for rank, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            optimizer.train()
            (model(step * len(models) + rank) * (math.nan if (step, rank) == spoilt else 1)).backward()
        together(SADL.step, optimizers)
        for model in models:
            model.zero_grad()
    for model in models[1:]:
        assert_equal(tiny.weights(model), tiny.weights(models[0]))
    return tiny.weights(models[0])


def signs(vector):
    """A block's signs, times 1.3 of its mean size in bfloat16."""
    blocks = vector.flatten().split(256)
    return torch.cat([(1.3 * b.abs().mean()).bfloat16().double() * (2.0 * (b > 0) - 1) for b in blocks]).view_as(vector)


@pytest.mark.parametrize("count", [2, 3])
def test_steps_follow_the_formulas(count, monkeypatch):
    monkeypatch.setattr(pieces, "_CPU_CHUNK", 512)
    # Whole blocks where the mean is relayed, since its scale also counts the padding.
    models = [Bowl(shapes=SHAPES if count == 2 else [(32, 24), (16, 16)]) for _ in range(count)]
    optimizers = linked_ranks([model.parameters() for model in models], 0.01, betas=(0.9, 0.999), weight_decay=0.3)
    ranks = [reference.AdamW(model.parameters()) for model in models]
    consensus = [weight.clone() for weight in ranks[0].w]
    unrelayed, delay = [torch.zeros_like(weight) for weight in consensus], min(count - 1, 2)
    sent = None
    for step in range(15):
        for number, rank in enumerate(ranks):
            point = [weight.clone().requires_grad_() for weight in rank.w]
            rank.step(torch.autograd.grad(bowl_loss(point, step * count + number), point), [(0.01, 0.3)] * len(point))
        if sent is not None and (step + 1) % 4 == delay:
            for index, weight in enumerate(consensus):
                mean = sum(message[index] for message in sent) / count
                if count > 2:
                    wanted = unrelayed[index] + mean
                    mean = signs(wanted)
                    unrelayed[index] = wanted - mean
                weight += mean
                for rank, message in zip(ranks, sent, strict=True):
                    rank.w[index] += mean - message[index]
        if (step + 1) % 4 == 0:
            sent = [[signs(own - shared) for own, shared in zip(rank.w, consensus, strict=True)] for rank in ranks]
        torch.testing.assert_close(list(train(models, optimizers, [step]).values()), consensus, rtol=0, atol=1e-9)
    assert not consensus[0].equal(Bowl(shapes=[consensus[0].shape]).weights[0])


def test_a_message_holds_eight_signs_in_a_byte_and_a_scale():
    block = torch.full((1, 256), -2.0)
    block[0, [0, 7, 9]] = 2.0
    message = encode(block)
    assert message[0, :32].tolist() == [0b10000001, 0b10] + [0] * 30 and message.shape == (1, 34)
    torch.testing.assert_close(decode(message, torch.float32), 1.3 * block, rtol=2**-8, atol=0)


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize(("options", "saving"), [({}, 120.5), ({"compression": 0.1, "local_steps": 35}, 361.4)])
def test_the_saving_over_a_ring_all_reduce_holds_on_any_number_of_ranks(count, options, saving):
    models = [Bowl(torch.float32, [(64, 32)]) for _ in range(count)]
    optimizers = linked_ranks(models, 0.01, **options)
    train(models, optimizers, range(14))  # 12 steps are sent by now
    assert 12 * 2 * (count - 1) / count * 4 * 2048 / optimizers[0].link.sent == pytest.approx(saving, abs=0.1)


def test_a_step_does_not_wait_for_what_it_sends():
    models, optimizers = ranks_of(2)
    train(models[:1], optimizers[:1], range(4))  # while the other rank has sent nothing
    assert optimizers[0].link.sent > 0


def mean_of_own_weights(models, optimizers):
    own = []
    for model, optimizer in zip(models, optimizers, strict=True):
        optimizer.train()
        own.append(nn.utils.parameters_to_vector(model.parameters()).detach())
        optimizer.eval()
    return torch.stack(own).mean(0)


@pytest.mark.parametrize("count", [2, 4])
def test_flush_brings_the_latest_steps_into_the_model_once(count):
    models, optimizers = ranks_of(count)
    train(models, optimizers, range(3))  # nothing has been sent
    mean, start = mean_of_own_weights(models, optimizers), nn.utils.parameters_to_vector(models[0].parameters())
    together(SADL.flush, optimizers)
    flushed = train(models, optimizers, [])
    assert (nn.utils.parameters_to_vector(flushed.values()) - mean).norm() < 0.35 * (start - mean).norm()
    together(SADL.flush, optimizers)
    assert_equal(tiny.weights(models[0]), flushed)


def test_a_trainers_last_step_flushes(monkeypatch):
    models, optimizers = ranks_of(2)
    train(models, optimizers, range(3))
    together(SADL.flush, optimizers)
    others, their_optimizers = ranks_of(2)
    for step in range(3):
        trainer = SimpleNamespace(state=SimpleNamespace(global_step=step, max_steps=3))
        monkeypatch.setattr("hf_optim.optim.sadl.optimizer.calling_trainer", lambda trainer=trainer: trainer)
        last = train(others, their_optimizers, [step])
    assert_equal(last, tiny.weights(models[0]))


def resumed(models, states, **options):
    later = [copy.deepcopy(models[0]) for _ in states]
    optimizers = linked_ranks(later, 0.01, **options)
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(state)
    return later, optimizers


@pytest.mark.parametrize(("count", "steps"), [(2, 8), (3, 8), (3, 9), (3, 10)], ids=["two", "sent", "relayed", "idle"])
def test_ranks_resume_bit_for_bit_wherever_the_round_is(count, steps):
    models, optimizers = ranks_of(count, torch.bfloat16)
    train(models, optimizers, range(steps))
    later = resumed(models, [through_a_file(optimizer.state_dict()) for optimizer in optimizers])
    assert_equal(train(*later, range(steps, 15)), train(models, optimizers, range(steps, 15)))


def test_the_first_ranks_state_goes_on_on_any_number_of_ranks():
    models, optimizers = ranks_of(3)
    train(models, optimizers, range(4))  # on its way
    state, own = through_a_file(optimizers[0].state_dict()), mean_of_own_weights(models[:1], optimizers[:1])
    for count in (2, 3):
        later = resumed(models, [state] * count)
        assert mean_of_own_weights(*later).allclose(own)
        assert not train(*later, range(4, 10))["weights.0"].equal(models[0].weights[0])

    alone = SADL(models[0], 0.01)
    alone.load_state_dict(state)
    for group in alone.param_groups:
        group["lr"] = 0.0
    train(models[:1], [alone], [4])
    assert nn.utils.parameters_to_vector(models[0].parameters()).allclose(own)


def test_a_rank_that_skips_a_step_keeps_time_with_the_others():
    models, optimizers = ranks_of(3)
    with pytest.warns(RuntimeWarning, match="not finite at step 4"):
        weights = train(models, optimizers, range(10), spoilt=(3, 1))
    assert all(weight.isfinite().all() for weight in weights.values())
    assert len({optimizer.link.sent for optimizer in optimizers}) == 1


def test_a_frozen_weight_stays_and_an_unfrozen_one_joins():
    models, optimizers = ranks_of(3)
    start = tiny.weights(models[0])
    for model in models:
        model.weights[1].requires_grad_(False)
    train(models, optimizers, range(8))
    assert models[0].weights[1].equal(start["weights.1"])
    for model in models:
        model.weights[1].requires_grad_(True)
    assert not train(models, optimizers, range(8, 14))["weights.1"].equal(start["weights.1"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_steps_far_below_the_spacing_of_half_precision_add_up(dtype):
    weights = [nn.Parameter(torch.full((64, 96), 1.5, dtype=dtype)) for _ in range(2)]
    lr = torch.finfo(dtype).eps / 20
    optimizers = linked_ranks([[weight] for weight in weights], lr)
    for _ in range(40):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            optimizer.train()
            weight.grad = torch.ones_like(weight)
            optimizer.step()
    together(SADL.flush, optimizers)
    assert (1.5 - weights[0].double().mean().item()) / (40 * lr) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "build", [partial(LinkedSADL, EchoLink(4)), partial(SADL, exchange="updates")], ids=["default", "paper"]
)
def test_more_tensors_take_no_more_operations(build):
    pytest.importorskip("triton")
    models = [Bowl(torch.bfloat16, [(64, 32)] * layers).to("meta") for layers in (2, 4)]
    few, many = (counts_by_step(build(model, 0.01), 10)[6:] for model in models)  # with a whole round
    assert few == many and max(map(operations, many)) < 100


@pytest.mark.parametrize(
    ("settings", "options", "betas"),
    [
        ({}, {}, (0.8, 0.999)),
        ({"adam_beta2": 0.95}, {}, (0.8, 0.95)),
        ({"adam_beta1": 0.85}, {}, (0.85, 0.999)),
        ({}, {"betas": (0.9, 0.99)}, (0.9, 0.99)),
        ({}, {"exchange": "updates"}, (0.9, 0.999)),
    ],
)
def test_its_lower_momentum_gives_way_to_what_the_user_chose(settings, options, betas, tmp_path):
    config = TrainingArguments(**tiny.settings(tmp_path, **settings))
    assert SADL._from_config(config, Bowl(), **options).defaults["betas"] == betas


def test_an_option_of_the_papers_method_selects_it_and_says_so():
    with pytest.warns(UserWarning, match="`split` selects the paper's SADL"):
        assert SADL(Bowl(), 0.01, split=True).defaults["exchange"] == "updates"
    assert SADL(Bowl(), 0.01).defaults["exchange"] == "weights"
