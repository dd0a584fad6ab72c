"""The fused kernels without a GPU: Triton's in its interpreter, and Numba's beside the formulas."""

import math
from unittest.mock import Mock

import pytest
import torch

from hf_optim.optim import kernels, precision
from tests import tiny
from tests.optim import cases, kernel_checks, test_contract
from tests.processes import run


@pytest.fixture
def interpreter(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off where a GPU runs the same checks")
    interpreted = Mock(wraps=pytest.importorskip(f"{kernels.__name__}.gpu"))
    monkeypatch.setattr(kernels, "triton_on", lambda device: interpreted)
    yield
    assert interpreted.method_calls


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(precision, "_CPU_BUCKET", 1500)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of the NaN
@pytest.mark.parametrize("path", ["interpreter", "small_buckets"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("check", kernel_checks.CHECKS)
def test_a_list_is_updated_as_each_tensor_alone_would_be(check, dtype, path, request):
    request.getfixturevalue(path)
    check(dtype, "cpu")


@pytest.mark.slow
def test_the_kernels_compile_for_a_gpu(tmp_path):
    """The interpreter accepts much that the compiler does not."""
    gpu = pytest.importorskip(f"{kernels.__name__}.gpu")
    result = run("-m", "tests.optim.compiling", env={"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)})
    assert set(result.stdout.split()) == {name for name in vars(gpu) if name.endswith("_kernel")}


def test_other_strides_and_float64_take_the_path_in_torch(monkeypatch):
    monkeypatch.setattr(kernels, "triton_on", lambda device: Mock())
    square = torch.zeros(3, 3)
    assert kernels.gpu_kernels((square, square))
    assert not kernels.gpu_kernels((square, square.T)) and not kernels.gpu_kernels((square, square.double()))
    assert not kernels.gpu_kernels((square, square.to("meta")))


@pytest.mark.slow  # compiles the kernels
@pytest.mark.parametrize("name", ["msam", "alto"])
def test_the_cpu_kernels_keep_the_contract(name, monkeypatch):
    case, compiled = cases.MAIN[name], Mock(wraps=pytest.importorskip(f"{kernels.__name__}.cpu"))
    monkeypatch.setattr(kernels, "_numba", lambda: compiled)
    large = [cases.Bowl(dtype, [(300, 250), (7,), (256, 256), (3, 30001)]) for dtype in (torch.float32, torch.float64)]
    for model in large:
        cases.run(model, case.build(model, eps=1e-3), range(4))
    torch.testing.assert_close(*map(tiny.weights, large), check_dtype=False)
    assert compiled.method_calls

    monkeypatch.setattr(kernels, "_CPU_MINIMUM", 40)
    test_contract.test_steps_follow_the_formulas_with_two_groups_decay_and_a_schedule(case, torch.float32, 2e-4)
    test_contract.test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(case, torch.float32)
    test_contract.test_a_non_finite_gradient_is_reported_and_changes_nothing(case, math.nan)
    test_contract.test_a_gradient_scaler_changes_nothing_even_when_it_overflows(case, False)
