"""Without a GPU, the meta device stands in for one: it shows stray CPU tensors, and each wait for a value."""

from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_optim import PaZO
from hf_optim.scoring import attention, head
from hf_optim.scoring.engine import Engine
from hf_optim.scoring.rendering import Encoded
from hf_optim.synthesis.decoding import Draft, Sampling, generate
from tests import tiny
from tests.optim import cases

aten = torch.ops.aten
# What CUDA also lets cross from the CPU.
CROSSING = {aten.copy_, aten._to_copy, aten.index, aten.index_put_}


class NoStrays(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket not in (aten.masked_select, aten.nonzero), f"{func} waits for its result's size"
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if func.overloadpacket not in CROSSING and any(tensor.is_meta for tensor in tensors):
            assert not any(tensor.is_cpu and tensor.ndim for tensor in tensors), f"{func} mixes devices"
        return func(*args, **(kwargs or {}))


class Waits(TorchFunctionMode):
    """Counts the reads of values on the device, and answers them with ones."""

    READS = (
        torch.Tensor.item,
        torch.Tensor.tolist,
        torch.Tensor.__bool__,
        torch.Tensor.__float__,
        torch.Tensor.__int__,
    )
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (*self.READS, torch.Tensor.cpu) and args[0].is_meta:
            self.count += 1
            return func(torch.ones(args[0].shape, dtype=args[0].dtype))
        return func(*args, **(kwargs or {}))


def test_the_stand_in_sees_strays_and_waits():
    with NoStrays(), Waits() as waits:
        float(torch.ones((), device="meta") + torch.ones(()))
        with pytest.raises(AssertionError, match="mixes devices"):
            torch.ones(2, 2, device="meta") @ torch.ones(2, 2)
    assert waits.count == 1


def waits_in_steps(build, copies):
    model = cases.Bowl(torch.bfloat16, cases.SHAPES * copies).to("meta")
    optimizer = build(model)

    def loss():
        return sum(weight.float().square().sum() for weight in model.weights)

    with NoStrays(), Waits() as waits:
        for _ in range(4):
            cases.step_on(loss, optimizer)
    tensors = [leaf for leaf in tree_leaves(list(optimizer.state.values())) if isinstance(leaf, torch.Tensor)]
    assert all(tensor.is_meta or not tensor.ndim for tensor in tensors)
    return waits.count


BUILDERS = {name: case.build for name, case in cases.CASES.items() if name != "8bit"} | {
    f"pazo {kind}": lambda model, kind=kind: PaZO(model, 1e-6, preconditioner=kind)
    for kind in ("block", "tensor", "element", "hizoo")
}


@pytest.mark.parametrize("name", BUILDERS)
def test_an_optimizer_stays_on_the_device_and_never_waits_per_tensor(name):
    assert waits_in_steps(BUILDERS[name], copies=1) == waits_in_steps(BUILDERS[name], copies=2) <= 12


class Launches(list):
    """Stands in for a Triton kernel."""

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.append(
            [item for item in (*args, *kwargs.values()) if torch.is_tensor(item)]
        )


@pytest.mark.parametrize("architecture", ["llama", "gemma_window", "gemma3_vision", "gemma4", "llama4", "qwen3_5"])
def test_packed_scoring_stays_on_the_device_and_never_waits(architecture, monkeypatch):
    kernel, launches = pytest.importorskip("hf_optim.scoring.attention_kernel"), Launches()
    for name in ("_forward", "_backward_queries", "_backward_keys"):
        monkeypatch.setattr(kernel, name, launches)
    for module in (attention, head):
        monkeypatch.setattr(module, "runs_triton", lambda device: True)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device=None: False)
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    engine = Engine(tiny.model(architecture).to("meta"))
    engine.is_checked = True  # the check reads values
    batch = engine.packer([Encoded([1, 2, 3], [[4, 5, 6, 7, 8], [6]]), Encoded([7], [[8, 9, 10]])])
    with NoStrays(), Waits() as waits:
        engine(batch).logps.sum().backward()
    assert waits.count == 0
    assert launches and all(tensor.is_meta for tensors in launches for tensor in tensors)


def test_sampling_stays_on_the_device_and_waits_once_a_token():
    drafts = [Draft(index, [1, 2, 3], 3 + index, "") for index in range(3)]
    with NoStrays(), Waits() as waits:
        list(generate(tiny.model().to("meta"), iter(drafts), Sampling(top_k=5), 2))
    assert [len(draft.ids) for draft in drafts] == [3, 4, 5] and waits.count <= 10
