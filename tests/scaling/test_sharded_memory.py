import json
import sys
from importlib.util import find_spec

import pytest
from safetensors.torch import load_file

from tests.processes import run
from tests.scaling import host_memory


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_only_the_first_rank_ever_holds_a_whole_model(tmp_path):
    # With this threshold, freed tensors go back to the system at once.
    run("-m", host_memory.__name__, tmp_path, env={"MALLOC_MMAP_THRESHOLD_": "65536"})
    whole = 4 * sum(weight.numel() for weight in load_file(tmp_path / "large" / "model.safetensors").values())
    first, *others = (json.loads((tmp_path / f"rank_{n}.json").read_text()) for n in range(host_memory.RANKS))
    assert len(first) == 4 and min(first.values()) > 0.9 * whole
    # On a CPU, a rank's own shard is in host memory too, and so are the blocks that it gathers.
    assert max(rise for rises in others for rise in rises.values()) < 0.75 * whole


@pytest.mark.skipif(not find_spec("triton"), reason="the trace takes the GPU's branch")
@pytest.mark.slow
def test_phi_4_fits_80_gb_on_eight_ranks():
    """One of its 40 layers is traced. Each other adds its weights, gradients and moments, and its saved input."""
    traced = json.loads(run("benchmarks/sharded_memory.py", "--layers", 1).stdout.splitlines()[-1])
    state, layer = 16 / 8 / 1e9, traced["parameters"] - 2 * 100352 * 5120
    assert layer == pytest.approx((14.66e9 - 2 * 100352 * 5120) / 40, rel=1e-3) and traced["tokens"] > 8000
    assert traced["peak_gb"] > state * traced["parameters"]
    assert traced["peak_gb"] + 39 * (state * layer + traced["tokens"] * 5120 * 2 / 1e9) < 60
