import math

import pytest
import torch
from torch import nn

from hf_optim import PaZO
from hf_optim.optim.pazo import preconditioners
from hf_optim.optim.pazo.preconditioners import PRECONDITIONERS
from tests import tiny
from tests.optim.cases import Bowl, assert_equal, through_a_file

ALL = pytest.mark.parametrize("preconditioner", [name for name in PRECONDITIONERS if name != "guided"])
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
SIZES = (6, 10)


def run(model, optimizer, steps):
    for step in steps:
        optimizer.step(lambda step=step: model(step))
    return tiny.weights(model)


class Quadratic:
    """½ θᵀHθ over a few tensors. `seen` keeps the points at which it was evaluated."""

    def __init__(self, hessian, sizes=SIZES):
        self.hessian = hessian.double()
        self.weights = [nn.Parameter(part.clone()) for part in self.hessian.diag().rsqrt().split(sizes)]
        self.seen = []

    @property
    def point(self):
        return torch.cat(self.weights).detach()

    def __call__(self):
        self.seen = [*self.seen[-5:], point := self.point]
        return point @ self.hessian @ point / 2


def ill_conditioned(size=16):
    return torch.logspace(0, -3, size, dtype=torch.float64).diag()


def rotated(hessian):
    basis = torch.linalg.qr(torch.randn(hessian.shape, generator=torch.Generator().manual_seed(0)).double()).Q
    return basis @ hessian @ basis.T


@pytest.mark.parametrize("preconditioner", ["tensor", "element", "hizoo", "mezo", "block"])
def test_steps_follow_the_formulas(preconditioner, monkeypatch):
    """The probe is read off the points that the loss saw; all else is computed here, in float64."""
    monkeypatch.setattr(preconditioners, "_RESET_INTERVAL", 27)
    loss, rate, eta, mu, decay = Quadratic(rotated(ill_conditioned())), 0.05, 0.02, 0.1, 0.1
    options = {} if preconditioner == "mezo" else {"adaptation_rate": rate}
    optimizer = PaZO(loss.weights, eta, mu, preconditioner=preconditioner, weight_decay=decay, **options)
    mezo = preconditioners.Preconditioner(list(optimizer._slots()), {}, {}, 0, None)
    sizes = torch.tensor(SIZES)
    theta, s, b, v, samples = loss.point, torch.ones(16).double(), 0.0, 0.0, [[], []]
    for t in range(1, 32):
        seeds = [direction.seed for direction in mezo.directions(t - 1).values()]
        z = torch.cat([preconditioners.normal(seed, 0, n, theta.device) for seed, n in zip(seeds, SIZES, strict=True)])
        z, turn = z.double(), (t - 1) % 2
        loss.seen = []
        optimizer.step(loss)
        assert len(loss.seen) == (2 if preconditioner in ("mezo", "block") else 3)
        u = (loss.seen[0] - loss.seen[1]) / (2 * mu)
        strength = (u.square() * s).split(SIZES)
        signs = torch.tensor(
            [(a.sum() / c.square().sum() - 1) * 2 for a, c in zip(strength, z.split(SIZES), strict=True)]
        )
        expected = z / s.sqrt()
        if preconditioner == "tensor":
            assert signs.abs().tolist() == pytest.approx([1, 1])
            expected *= (1 + 0.5 * signs.repeat_interleave(sizes)).sqrt()
        if preconditioner == "block":  # within its first 20 samples, a block's estimate is their mean
            means = [sum(taken) / len(taken) for taken in samples if taken] or [1.0]
            traces = [(sum(taken) + sum(means) / len(means)) / (len(taken) + 1) for taken in samples]
            share = traces[turn] / sum(traces)
            expected = z * (torch.arange(2).repeat_interleave(sizes) == turn) / math.sqrt(share)
        torch.testing.assert_close(u, expected)
        p, c = (theta @ loss.hessian @ u).item(), (u @ loss.hessian @ u).item()
        if preconditioner == "block":
            samples[turn].append(p * p * share)
        if preconditioner == "hizoo":
            s = (1 - rate) * s + rate * abs(c) / 2 * s * z**2
            u = z / s.sqrt()
        theta = theta - eta * (p * u + decay * theta)
        if t > 20 and preconditioner in ("tensor", "element"):
            r = max(-3, min(3, (c - b) / v**0.5))
            by_tensor = (r * signs - 0.5 * max(b, 0) / v**0.5 * sizes / 16).repeat_interleave(sizes)
            s = s * torch.exp(rate * (by_tensor if preconditioner == "tensor" else r * (z**2 - 1) / 2**0.5))
            s = (s / s.mean()).clamp(0.1, 10) if t % 27 else torch.ones_like(s)
        w, e = max(1 / t, 0.05), c - b
        b, v = b + w * e, (1 - w) * (v + w * e * e)
        torch.testing.assert_close(loss.point, theta)


def left_after(steps, hessian, lr, sizes=SIZES, **options):
    loss = Quadratic(hessian, sizes)
    start, optimizer = (
        loss().item(),
        PaZO(loss.weights, lr, **options, **({"hessian": hessian} if "order" in options else {})),
    )
    for _ in range(steps):
        optimizer.step(loss)
    return loss().item() / start


def test_on_an_ill_conditioned_quadratic_the_order_one_half_wins():
    hessian, best = rotated(ill_conditioned()), {}
    for order in (0, 0.25, 0.5, 1):
        shaped = torch.linalg.eigvalsh(hessian) ** (1 - 2 * order)
        rate = 1 / (shaped.sum() + 2 * shaped.max()).item()
        best[order] = min(left_after(300, hessian, factor * rate, order=order) for factor in (1, 1.5))
    assert best.pop(0.5) < 1e-6 < 1e-4 < min(best.values())


def test_a_known_hessian_shapes_the_probe_by_its_inverse_root():
    loss = Quadratic(rotated(ill_conditioned(4)), (1, 3))
    start, optimizer, probes = loss.point, PaZO(loss.weights, 0.0, 1.0, hessian=loss.hessian, directions=500), []
    optimizer.step(lambda: probes.append(loss.point - start) or 0.0)
    # E[u uᵀ] = H⁻¹, which makes the mean step Newton's.
    product = torch.stack(probes).T.cov(correction=0) @ loss.hessian
    assert torch.linalg.eigvals(product).real.tolist() == pytest.approx([1] * 4, abs=0.2)


def test_a_diagonal_hessian_may_come_in_any_form_and_follows_the_given_order():
    diagonal, ends = torch.rand(11, generator=torch.Generator().manual_seed(0)).double() + 0.1, []
    parts = [diagonal[:5], diagonal[5:].view(2, 3)]
    for hessian in (diagonal.diag(), diagonal, parts, {"weights.1": parts[1], "weights.0": parts[0]}):
        model = Bowl(shapes=[(5,), (2, 3)])  # the groups put the vector last
        ends.append(run(model, PaZO(model, 0.01, hessian=hessian, order=0.3), range(3)))
        torch.testing.assert_close(ends[-1], ends[0])


@pytest.mark.parametrize("preconditioner", ["block", "tensor", "element"])
def test_an_estimate_beats_mezo_where_the_curvatures_differ(preconditioner):
    hessian = torch.tensor([1.0] * 6 + [0.01] * 10).diag()
    options = {"preconditioner": preconditioner, "adaptation_rate": 0.05}
    rate = 0.12 if preconditioner == "block" else 0.08
    assert left_after(500, hessian, rate, **options) < 0.3 * left_after(500, hessian, 0.12, preconditioner="mezo")


@pytest.mark.parametrize("preconditioner", ["element", "hizoo"])
def test_an_estimate_that_stands_still_is_mezo(preconditioner):
    ours, mezo = Bowl(), Bowl()
    expected = run(mezo, PaZO(mezo, 0.01, preconditioner="mezo"), range(25))
    assert_equal(run(ours, PaZO(ours, 0.01, preconditioner=preconditioner, adaptation_rate=0), range(25)), expected)


def test_a_relative_rate_does_not_depend_on_the_scale_of_the_weights():
    # The same problem with weights 100 times smaller, and so with a probe 100 times smaller.
    shares = [left_after(200, ill_conditioned() * s**2, 0.05, relative_lr=True, probe_size=1e-3 / s) for s in (1, 100)]
    assert shares[0] == pytest.approx(shares[1]) and shares[0] < 0.8


@ALL
@DTYPES
def test_probing_never_damages_the_weights_even_after_an_exception(preconditioner, dtype):
    model = Bowl(dtype)
    before, optimizer = tiny.weights(model), PaZO(model, 0.0, preconditioner=preconditioner, weight_decay=0.1)
    run(model, optimizer, range(25))
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(lambda: (model(0), (_ for _ in ()).throw(KeyboardInterrupt)))
    assert_equal(tiny.weights(model), before)
    assert all(type(weight) is nn.Parameter and weight.grad is None for weight in model.parameters())


def test_an_exception_discards_the_micro_batches_of_its_step():
    clean, model = Bowl(), Bowl()
    optimizer = PaZO(model, 0.01)
    optimizer.probe(lambda: model(7))
    with pytest.raises(ZeroDivisionError):
        optimizer.probe(lambda: 1 / 0)
    assert_equal(run(model, optimizer, range(2)), run(clean, PaZO(clean, 0.01), range(2)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("preconditioner", ["mezo", "element"])
def test_tiny_steps_add_up_in_half_precision(dtype, preconditioner):
    moved = {}
    for precision in (torch.float32, dtype):
        weight = nn.Parameter(torch.full((200, 200), 1.5, dtype=precision))
        optimizer = PaZO([weight], torch.finfo(dtype).eps / 20, 0.5, preconditioner=preconditioner)
        losses = iter(([0.5, -0.5, 0.0] if preconditioner == "element" else [0.5, -0.5]) * 20)  # a slope of 1
        for _ in range(20):
            optimizer.step(lambda losses=losses: next(losses))
        moved[precision] = weight.double().flatten() - 1.5
    exact = moved[torch.float32]
    assert (moved[dtype] @ exact / (exact @ exact)).item() == pytest.approx(1, abs=0.06)


def test_a_probe_below_the_spacing_of_bf16_is_felt_on_average():
    gains, seen = nn.Parameter(torch.ones(50_000, dtype=torch.bfloat16)), []
    exact = nn.Parameter(gains.detach().double())
    for weight in (gains, exact):
        PaZO([weight], 1e-6).step(lambda weight=weight: seen.append(weight.double() - 1) or 0.0)
    assert (seen[0] @ seen[2] / (seen[2] @ seen[2])).item() == pytest.approx(1, abs=0.05)


def test_probes_share_their_dropout_and_noise_leaves_the_global_generator_alone():
    model, masks = Bowl(), []
    optimizer = PaZO(model, 1e-6, preconditioner="tensor")
    for _ in range(2):
        optimizer.step(lambda: masks.append(torch.rand(()).item()) or model(0))
    assert len(set(masks[:3])) == len(set(masks[3:])) == 1 and masks[0] != masks[3]
    state = torch.get_rng_state()
    run(model, optimizer, range(2))
    assert torch.get_rng_state().equal(state)


@ALL
def test_micro_batches_share_their_directions(preconditioner):
    whole, parts = Bowl(), Bowl()
    first, second = (PaZO(model, 0.003, preconditioner=preconditioner, directions=3) for model in (whole, parts))
    for step in range(9):
        first.step(lambda step=step: whole(step) + whole(step + 50))
        second.probe(lambda step=step: parts(step))
        second.step(lambda step=step: parts(step + 50))
    torch.testing.assert_close(tiny.weights(parts), tiny.weights(whole))


def test_several_directions_are_averaged():
    loss = Quadratic(ill_conditioned())
    start = loss.point
    PaZO(loss.weights, 0.1, 1.0, preconditioner="mezo", directions=3).step(loss)
    probes = torch.stack(loss.seen[::2]) - start
    torch.testing.assert_close(loss.point, start - 0.1 * probes.T @ probes @ loss.hessian @ start / 3)


@ALL
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_equals_the_unbroken_one(preconditioner, dtype):
    model, later = Bowl(dtype), Bowl(dtype)
    optimizer, resumed = (PaZO(m, 0.01, 0.05, preconditioner=preconditioner, relative_lr=True) for m in (model, later))
    run(model, optimizer, range(23))
    later.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_equal(run(later, resumed, range(23, 28)), run(model, optimizer, range(23, 28)))
    held = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    assert bool(held) == (preconditioner in ("element", "hizoo"))


def test_a_non_finite_loss_is_reported_and_changes_nothing():
    clean, model = Bowl(), Bowl()
    optimizer = PaZO(model, 0.01)
    with pytest.warns(RuntimeWarning, match="the loss is not finite at step 1"):
        optimizer.step(lambda: math.nan)
    assert_equal(run(model, optimizer, range(8)), run(clean, PaZO(clean, 0.01), range(8)))


def test_a_flat_loss_is_reported_and_does_not_inflate_the_next_relative_step():
    weight = nn.Parameter(torch.zeros(50, dtype=torch.float64))
    optimizer = PaZO([weight], 0.01, relative_lr=True)
    with pytest.warns(RuntimeWarning, match="`probe_size`"):
        for _ in range(30):
            optimizer.step(lambda: 1.0)
    optimizer.probe(lambda: -9 * weight.sum())
    optimizer.zero_grad()
    optimizer.step(lambda: weight.sum())
    assert weight.sum().item() == pytest.approx(-0.01 / 20)  # the first step of the ramp


def test_autocast_sees_each_update():
    layer, ones = nn.Linear(8, 1), torch.ones(8)
    with torch.autocast("cpu", torch.bfloat16):
        before = layer(ones).item()
        PaZO(layer, 0.1, 0.1, preconditioner="tensor").step(lambda: layer(ones).float())
        assert layer(ones).item() < before


def test_a_half_precision_loss_is_warned_of():
    model = Bowl()
    with pytest.warns(RuntimeWarning, match=r"logits.float\(\)"):
        PaZO(model, 1e-6).step(lambda: model(0).bfloat16())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model: PaZO(model, 1e-6).step(), "needs a closure"),
        (lambda model: PaZO(model, 1e-6, order=1), "Pass `hessian`"),
        (lambda model: PaZO(model, 1e-6, hessian=torch.ones(3)), "must be a matrix of side"),
        (lambda model: PaZO(model.weights[-1:], 1e-6, hessian=-torch.eye(6)), "positive definite"),
        (lambda model: PaZO(model, 1e-6, preconditioner="guided"), "needs `relative_lr=True`"),
        (lambda model: PaZO(model, 1e-6, probe_size=0), "`probe_size` must be"),
        (lambda model: PaZO(model.requires_grad_(False), 1e-6).step(float), "after `get_peft_model`"),
    ],
)
def test_misuse_is_refused_with_the_remedy(action, message):
    with pytest.raises(ValueError, match=message):
        action(Bowl())
