from importlib.util import find_spec

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.processes import run
from tests.scaling.recipes import make_inputs

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")


@pytest.mark.parametrize(
    ("back_end", "cases"),
    [
        ("fsdp", ["fusion", "hybrid with LoRA"]),
        pytest.param("zero", ["fusion", "hybrid"], marks=needs_deepspeed),
        pytest.param("launched zero", ["fusion", "hybrid"], marks=needs_deepspeed),
    ],
)
def test_staged_recipes_end_with_the_weights_of_ddp(tmp_path, back_end, cases):
    make_inputs(tmp_path)
    runs = [f"{name}:{case}" for case in cases for name in ("ddp", back_end)]
    printed = run("-m", "tests.scaling.staged", tmp_path, *runs).stdout
    assert printed.count("Stage evaluate") == len(runs)
    initial = load_file(tmp_path / "pivot" / "model.safetensors")
    for case in cases:
        whole, sharded = (load_file(tmp_path / name / case / "out" / "model.safetensors") for name in ("ddp", back_end))
        assert_close(sharded, whole, rtol=0, atol=2e-5)
        assert max((whole[name] - weight).abs().max() for name, weight in initial.items()) > 2e-4
