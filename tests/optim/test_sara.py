import math
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hf_optim import SARA
from hf_optim.optim.sara import storage
from hf_optim.optim.sara import subspace as subspace_module
from hf_optim.optim.sara.subspace import choose_basis, overlap, sample_indices
from tests import tiny
from tests.optim.cases import Bowl, assert_equal, run, through_a_file


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def fixed_steps(grad, steps, **options):
    weight = nn.Parameter(torch.zeros_like(grad))
    optimizer = SARA([weight], **{"lr": 1e-2, **options})
    for _ in range(steps):
        weight.grad = grad
        optimizer.step()
    return weight.detach(), optimizer


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_top_subspace_follows_galore_torch_across_three_refreshes():
    from galore_torch import GaLoreAdamW

    ids = torch.randint(300, (16, 4, 12), generator=seeded())
    ours, theirs = tiny.model(), tiny.model()
    chosen = [weight for name, weight in theirs.named_parameters() if "proj" in name]
    others = [weight for name, weight in theirs.named_parameters() if "proj" not in name]
    projection = {"rank": 4, "update_proj_gap": 4, "scale": 0.25, "proj_type": "std"}
    galore = GaLoreAdamW([{"params": others}, {"params": chosen, **projection}], lr=1e-2)
    sara = SARA(ours, lr=1e-2, rank=4, update_interval=4, subspace="top", inner="adam")
    for rows in ids:
        theirs.zero_grad()
        theirs(rows, labels=rows).loss.backward()
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = other.grad
        sara.step()
        galore.step()
        torch.testing.assert_close(tiny.weights(ours), tiny.weights(theirs), rtol=0, atol=2e-6)


@pytest.mark.parametrize(("rank", "chances"), [(1, [0.4, 0.3, 0.2, 0.1]), (2, [0.7159, 0.6083, 0.4413, 0.2345])])
def test_directions_are_drawn_in_proportion_to_their_singular_values(rank, chances):
    draws = sample_indices(torch.tensor([4.0, 3, 2, 1]).expand(40_000, 4), rank, seeded())
    assert (draws.diff() > 0).all()
    assert (draws.flatten().bincount() / len(draws)).tolist() == pytest.approx(chances, abs=0.01)


def test_the_whole_route_from_a_gradient_draws_with_those_chances():
    left, right = (torch.linalg.qr(torch.randn(size, 4, generator=seeded(size))).Q for size in (4, 9))
    grad = (left * torch.tensor([4.0, 3, 2, 1])) @ right.T
    cosines = left.T @ choose_basis(grad.expand(20_000, 4, 9), 2, "sampled", "gram", seeded())
    assert cosines.abs().amax(1).min() > 0.999
    assert cosines.square().sum(2).mean(0).tolist() == pytest.approx([0.7159, 0.6083, 0.4413, 0.2345], abs=0.015)


@pytest.mark.parametrize("shape", [(24, 60), (60, 24), (24, 24), (3, 24, 30)])
@pytest.mark.parametrize("subspace", ["sampled", "top"])
def test_the_gram_route_finds_the_svds_subspace_at_any_scale(shape, subspace):
    grad = torch.randn(shape, generator=seeded())
    exact = choose_basis(grad.double(), 5, subspace, "svd", seeded()).float()
    for scale in (1e-28, 1.0, 1e15):
        basis = choose_basis(grad * scale, 5, subspace, "gram", seeded())
        torch.testing.assert_close(basis @ basis.mT, exact @ exact.mT, rtol=0, atol=1e-3)
        torch.testing.assert_close(basis.mT @ basis, torch.eye(5).expand(*shape[:-2], 5, 5))


@pytest.mark.parametrize("shape", [(40, 60), (60, 40), (3, 40, 50)])
def test_a_sketch_finds_the_strong_directions_at_any_scale(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=seeded()), full_matrices=False)
    grad = (left * 0.7 ** torch.arange(40)) @ right
    exact = choose_basis(grad.double(), 4, "top", "svd", seeded()).float()
    for scale in (1e-28, 1.0, 1e15):
        basis = choose_basis(grad * scale, 4, "top", "sketch", seeded())
        assert overlap(basis, exact) > 0.999
        torch.testing.assert_close(basis.mT @ basis, torch.eye(4).expand(*shape[:-2], 4, 4))


@pytest.mark.parametrize("decomposition", ["gram", "sketch"])
@pytest.mark.parametrize("size", [32, 256])
def test_a_null_direction_is_never_drawn_before_a_real_one(size, decomposition):
    for seed in range(10):
        grad = torch.randn(size, 8, generator=seeded(seed)) @ torch.randn(8, 2 * size, generator=seeded(99))
        basis = choose_basis(grad, 8, "sampled", decomposition, seeded(seed))
        assert (basis @ basis.T @ grad - grad).norm() < 1e-4 * grad.norm()


def test_sampling_breaks_the_frozen_subspace():
    grad = torch.randn(32, 48, generator=seeded(), dtype=torch.float64)
    ranks, overlaps = {}, {}
    for subspace in ("top", "sampled", "random"):
        weight, optimizer = fixed_steps(grad, 12, rank=4, update_interval=2, subspace=subspace, inner="adam")
        ranks[subspace], overlaps[subspace] = torch.linalg.matrix_rank(weight), optimizer.subspace_overlap()
    assert ranks["top"] == 4 < ranks["sampled"]
    assert overlaps["top"] == pytest.approx(1) and max(overlaps["sampled"], overlaps["random"]) < 0.6


def test_overlap_with_an_anchor():
    model = Bowl()
    optimizer = SARA(model, 1e-2, rank=2, update_interval=2)
    run(model, optimizer, range(1))
    anchor = optimizer.subspaces()
    assert optimizer.subspace_overlap() is None and optimizer.subspace_overlap(anchor) == pytest.approx(1)
    run(model, optimizer, range(2))
    assert optimizer.subspace_overlap(anchor) == pytest.approx(optimizer.subspace_overlap())
    assert overlap(torch.eye(4)[:, :2], torch.eye(4)[:, 1:3]) == 0.5


@pytest.mark.parametrize("inner", ["muon", "adam", "adafactor", "adam_mini", "adam_8bit"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("grad", [torch.zeros(6, 9), torch.ones(9, 6), torch.ones(2, 3, 4, 5), torch.ones(())])
def test_degenerate_gradients_and_an_oversized_rank_step_cleanly(inner, dtype, grad):
    weight, _ = fixed_steps(grad.to(dtype), 3, rank=100, update_interval=1, inner=inner, residual=True)
    assert weight.isfinite().all() and weight.any() == grad.any()


def test_a_zero_gradient_does_not_silence_firas_residual():
    weight = nn.Parameter(torch.zeros(8, 12))
    optimizer = SARA([weight], 1e-2, rank=2, inner="adam", residual=True)
    for grad in (torch.zeros(8, 12), torch.randn(8, 12, generator=seeded())):
        weight.grad = grad
        optimizer.step()
    assert torch.linalg.matrix_rank(weight) == 8


@pytest.mark.parametrize("shape", [(24, 60), (60, 24), (3, 24, 30)])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_the_default_step_has_full_rank_and_an_rms_of_lr_whatever_the_gradients_size(shape, size):
    weight, _ = fixed_steps(size * torch.randn(shape, generator=seeded()), 1, rank=4, lr=1.0)
    assert weight.square().mean().sqrt().item() == pytest.approx(1, rel=1e-4)
    assert (torch.linalg.matrix_rank(weight) == 24).all()


def test_rounding_noise_does_not_become_a_step():
    grad = torch.randn(24, 2, generator=seeded()) @ torch.randn(2, 60, generator=seeded(1))
    grad[5], grad[:, 7] = 0, 0
    weight, _ = fixed_steps(grad, 3, rank=8, lr=1.0)
    assert weight[5].abs().max() < 0.08 and not weight[:, 7].any()


@pytest.mark.parametrize("interval", [2, 200])
def test_an_idle_expert_stays_where_it_is(interval):
    grad = torch.randn(2, 8, 12, generator=seeded())
    weight, optimizer = fixed_steps(grad, 2, rank=2, update_interval=interval)
    before = weight.clone()
    grad[1] = 0
    optimizer.step()
    assert weight[1].equal(before[1]) and not weight[0].equal(before[0])


class Operations(TorchDispatchMode):
    """Counts the operations that compute, and so leaves out views."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view and "dot" not in str(function)  # the CPU's own way to a norm
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("inner", ["muon", "adam"])
def test_matrices_of_one_shape_step_together_as_each_would_alone(inner):
    counts, options = [], {"rank": 3, "inner": inner, "subspace": "top", "update_interval": 3}
    for copies in (1, 4):
        model = Bowl(shapes=[(6, 10), (10, 6), (2, 5, 7), (6,)] * copies)
        optimizer = SARA(model, 1e-2, **options)
        run(model, optimizer, range(4))
        model(4).backward()
        with Operations() as operations:
            optimizer.step()
        counts.append(operations.count)
    assert counts[0] == counts[1]
    alone = Bowl(shapes=[weight.shape for weight in model.weights])
    run(alone, SARA([{"params": weight} for weight in alone.weights], 1e-2, **options), range(5))
    torch.testing.assert_close(tiny.weights(model), tiny.weights(alone))


@pytest.mark.parametrize(("state_dtype", "tolerance"), [("bfloat16", 0.02), ("int8", 0.1)])
@pytest.mark.parametrize("rank", [8, None])
def test_a_smaller_state_stays_close_to_float32_and_resumes_exactly(state_dtype, tolerance, rank, monkeypatch):
    monkeypatch.setattr(storage, "_PIECE", 1024)
    moved = []
    for dtype, resumes in (("float32", False), (state_dtype, False), (state_dtype, True)):
        model = Bowl(torch.float32, [(40, 70)])
        start, optimizer = model.weights[0].clone(), SARA(model, 1e-4, rank, 4, state_dtype=dtype)
        run(model, optimizer, range(5))
        if resumes:
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        moved.append(run(model, optimizer, range(5, 10))["weights.0"] - start)
    assert (moved[1] - moved[0]).norm() < tolerance * moved[0].norm()
    assert_equal(moved[2], moved[1])


def test_a_rare_tokens_8_bit_moments_do_not_make_its_step_explode():
    grad = torch.ones(4, 64)
    grad[0] = 1e-4
    weight, optimizer = fixed_steps(grad, 1, rank=None, state_dtype="int8", lr=1.0, eps=1e-8)
    grad[0] = 0
    optimizer.step()
    assert weight.abs().max() < 5


def test_a_state_from_before_state_dtype_goes_on_with_the_papers_rule_in_float32():
    former = {"inner": "adam", "scale": 0.25, "residual": False, "moments": "keep", "state_dtype": "float32"}
    model = Bowl(torch.bfloat16)
    optimizer = SARA(model, 1e-2, 3, 3, **former)
    run(model, optimizer, range(2))
    weights, state = through_a_file([model.state_dict(), optimizer.state_dict()])
    for options in (state["hf_optim"]["options"], *state["param_groups"]):
        del options["state_dtype"]
    expected = run(model, optimizer, range(2, 5))
    model.load_state_dict(weights)
    optimizer = SARA(model, 1e-2, 3, 3)
    with pytest.warns(UserWarning, match="'inner': 'adam'"):
        optimizer.load_state_dict(state)
    assert_equal(run(model, optimizer, range(2, 5)), expected)
    assert optimizer._options().items() >= former.items()


@pytest.mark.parametrize("moments", ["keep", "transport"])
def test_8_bit_adam_stays_close_to_adam(moments):
    ends = {}
    for inner in ("adam", "adam_8bit"):
        model = Bowl(torch.float32, [(40, 70)])
        start, optimizer = model.weights[0].clone(), SARA(model, 1e-4, 8, 4, inner=inner, moments=moments)
        ends[inner] = run(model, optimizer, range(10))["weights.0"] - start
    assert (ends["adam_8bit"] - ends["adam"]).norm() < 0.1 * ends["adam"].norm()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 4 * 8 * (64 + 96)),
        ({"state_dtype": "bfloat16"}, 2 * 8 * (64 + 96)),
        ({"state_dtype": "int8"}, 2 * 64 * 8 + 8 * 96 + 4 * 3),
        ({"rank": None, "state_dtype": "bfloat16"}, 2 * 2 * 64 * 96),
        ({"rank": None, "state_dtype": "int8"}, 2 * (64 * 96 + 4 * 24)),
        ({"inner": "adam"}, 4 * (64 * 8 + 2 * 8 * 96)),
        ({"inner": "adam_mini"}, 4 * (64 * 8 + 8 * 96 + 8)),
        ({"inner": "adafactor", "betas": (0.0, 0.999)}, 4 * (64 * 8 + 8 + 96)),
        ({"inner": "adam_8bit"}, 4 * 64 * 8 + 2 * (8 * 96 + 4 * 3)),
    ],
)
def test_the_state_takes_the_documented_bytes(options, expected):
    _, optimizer = fixed_steps(torch.randn(96, 64, generator=seeded()), 2, **{"rank": 8, **options})
    (state,) = optimizer.state.values()
    assert sum(value.untyped_storage().nbytes() for value in state.values() if torch.is_tensor(value)) == expected


def test_decompositions_run_only_on_schedule(monkeypatch):
    calls, spectrum = [], subspace_module.gram_spectrum
    monkeypatch.setattr(subspace_module, "gram_spectrum", lambda grad: calls.append(grad) or spectrum(grad))
    fixed_steps(torch.ones(4, 6), 11, update_interval=5)
    assert len(calls) == 3


@pytest.mark.parametrize(("architecture", "count"), [("llama", 14), ("qwen2", 14), ("gpt2", 8), ("mixtral", 14)])
def test_all_matrices_but_embeddings_and_the_head_are_projected(architecture, count):
    model = tiny.model(architecture)
    for source in (model, model.named_parameters()):
        names = [name for group in SARA(source, 1e-2).param_groups if group["rank"] for name in group["param_names"]]
        assert len(names) == count and all(".layers." in name or ".h." in name for name in names)


def test_target_modules_choose_the_matrices():
    groups = SARA(tiny.model(), 1e-2, target_modules=["q_proj", r"0\.mlp"]).param_groups
    names = Counter(name.split(".")[3] for group in groups if group["rank"] for name in group["param_names"])
    assert names == {"self_attn": 2, "mlp": 3}
    with pytest.raises(ValueError, match="'c_attn' in `target_modules` matches no matrix"):
        SARA(tiny.model(), 1e-2, target_modules=["q_proj", "c_attn"])


def test_per_layer_updates_equal_ordinary_ones_and_hold_one_gradient_at_a_time():
    ids, ends = torch.randint(300, (6, 2, 8), generator=seeded()), {}
    for per_layer in (False, True):
        model, held = tiny.model("qwen2"), []
        optimizer = SARA(model, 1e-2, rank=4, update_interval=2, per_layer=per_layer)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        model.model.embed_tokens.weight.register_hook(
            lambda _, model=model, held=held: held.append(sum(w.grad is not None for w in model.parameters()))
        )
        for rows in ids:
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
            model(rows, labels=rows).loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        ends[per_layer] = tiny.weights(model)
    torch.testing.assert_close(ends[True], ends[False], rtol=0, atol=1e-4)  # a stack sums in another order
    assert max(held) == 0


def test_per_layer_updates_refuse_accumulation_and_skip_non_finite_gradients():
    model = Bowl()
    optimizer = SARA(model, 1e-2, per_layer=True)
    (model(0) * math.nan).backward()
    with pytest.warns(RuntimeWarning, match="not finite at step 1"):
        optimizer.step()
    assert_equal(tiny.weights(model), tiny.weights(Bowl()))
    model(0).backward()
    with pytest.raises(ValueError, match="gradient_accumulation_steps=1"):
        model(1).backward()
