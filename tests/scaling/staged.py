"""Run by `test_staged.py`: the staged recipes on two ranks.

python -m tests.scaling.staged FOLDER BACK_END:CASE ...
"""

import gc
import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from accelerate import DistributedType, PartialState
from transformers import PreTrainedModel

from tests.forks import fork, preload, rank_settings, wait
from tests.scaling.recipes import run_recipe
from tests.scaling.sharded import accelerates_own_route

CASES = {
    "fusion": ("infifpo_pipeline", {}),
    "hybrid": ("hybrid_cot", {}),
    "hybrid with LoRA": ("hybrid_cot", {"use_peft": True, "lora_dropout": 0.0}),
}
_AUTOMATIC = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
_ZERO = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True, "stage3_param_persistence_threshold": 0}
BACK_ENDS = {
    "ddp": {},
    "fsdp": {"fsdp": True},
    "launched fsdp": {},
    "zero": {"use_cpu": False, "deepspeed": {**dict.fromkeys(_AUTOMATIC, "auto"), "zero_optimization": _ZERO}},
    "launched zero": {"use_cpu": False},
}
# What `accelerate launch` makes of fsdp2.yaml and zero3.yaml in recipes/accelerate_configs.
_LAUNCHED = {
    "launched fsdp": {
        "ACCELERATE_USE_FSDP": "true",
        "FSDP_VERSION": "2",
        "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
        "FSDP_RESHARD_AFTER_FORWARD": "true",
        "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
        "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT",
    },
    "launched zero": {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3",
        "ACCELERATE_DEEPSPEED_ZERO3_INIT": "true",
        "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL": "true",
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "auto",
        "ACCELERATE_GRADIENT_CLIPPING": "auto",
    },
}


def run_rank(root, back_end, case):
    folder = Path(root, back_end, case)
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ.update(DS_ACCELERATOR="cpu", HF_OPTIM_CACHE=str(folder / "cache"))
    os.environ.update(_LAUNCHED.get(back_end, {}))
    if "zero" in back_end:  # without an accelerator, Accelerate would count one process
        PartialState._prepare_backend = lambda *args: ("gloo", DistributedType.MULTI_CPU)
    recipe, changes = CASES[case]
    # The stages differ in what DeepSpeed's "auto" values resolve to.
    first = {"max_steps": 2, "learning_rate": 1e-3, "adam_epsilon": 1e-5, "gradient_accumulation_steps": 2}
    second = {"max_steps": 2, "learning_rate": 1e-3, "adam_epsilon": 1e-5}
    with accelerates_own_route() if back_end == "launched fsdp" else nullcontext():
        run_recipe(Path(root), recipe, sft_kwargs=first, **second, **changes, **BACK_ENDS[back_end])
    gc.collect()
    # A model that outlived its stage would have taken the next one's memory.
    assert not [found for found in gc.get_objects() if issubclass(type(found), PreTrainedModel)]


if __name__ == "__main__":
    preload()
    for run in sys.argv[2:]:
        ranks = [fork(partial(run_rank, sys.argv[1], *run.split(":")), env) for env in rank_settings()]
        assert wait(ranks) == [0, 0], run
