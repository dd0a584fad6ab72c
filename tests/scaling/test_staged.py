from importlib.util import find_spec

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.processes import run
from tests.scaling.recipes import make_inputs

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")


@pytest.mark.parametrize(
    "runs",
    [
        ["fsdp:hybrid with LoRA", "launched fsdp:fusion"],
        pytest.param(["zero:fusion", "launched zero:hybrid"], marks=needs_deepspeed),
    ],
    ids=["fsdp", "zero"],
)
@pytest.mark.slow
def test_staged_recipes_end_with_the_weights_of_ddp(tmp_path, runs):
    make_inputs(tmp_path)
    cases = [name.split(":") for name in runs]
    printed = run("-m", "tests.scaling.staged", tmp_path, *runs, *(f"ddp:{case}" for _, case in cases)).stdout
    assert printed.count("Stage evaluate") == 4
    initial = load_file(tmp_path / "pivot" / "model.safetensors")
    for back_end, case in cases:
        whole, sharded = (load_file(tmp_path / name / case / "out" / "model.safetensors") for name in ("ddp", back_end))
        assert_close(sharded, whole, rtol=0, atol=2e-5)
        assert max((whole[name] - weight).abs().max() for name, weight in initial.items()) > 2e-4
