import pytest

import hf_optim
from tests.processes import run


def test_importing_the_package_loads_nothing_heavy():
    assert run("-c", "import sys, hf_optim; print('torch' in sys.modules)").stdout.strip() == "False"


@pytest.mark.slow
def test_the_gpu_benchmark_runs_through(tmp_path):
    assert "| low_rank | SARA |" in run("benchmarks/gpu.py", "--tiny", "--output", tmp_path).stdout


def test_every_export_resolves():
    assert [getattr(hf_optim, name).__name__ for name in hf_optim.__all__] == hf_optim.__all__
