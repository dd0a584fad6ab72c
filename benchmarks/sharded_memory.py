"""One rank's peak memory in preference training of Phi-4 under FSDP2, traced with fake tensors on a CPU.

Accelerate shards the model, and the engine takes its GPU branch. Triton kernels allocate nothing, and are skipped.
The figure counts tensors, so a GPU adds its context, NCCL's buffers and what its allocator holds in reserve.
"""

import argparse
import json
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import triton
from accelerate import FullyShardedDataParallelPlugin, PartialState
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, Phi3Config

from hf_optim.scoring import attention, head
from hf_optim.scoring.engine import Engine
from hf_optim.scoring.rendering import Encoded
from hf_optim.trainers.sharding import shard_with_accelerate
from hf_optim.utils.shards import local

PHI_4: dict[str, Any] = {
    **{"hidden_size": 5120, "intermediate_size": 17920, "num_attention_heads": 40, "num_key_value_heads": 10},
    **{"vocab_size": 100352, "max_position_embeddings": 16384, "tie_word_embeddings": False, "pad_token_id": None},
}


def sharded_phi_4(layers: int) -> Any:
    """With float32 masters and bf16 compute, in the units of `recipes/accelerate_configs/fsdp2.yaml`."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Phi3Config(**PHI_4, num_hidden_layers=layers))
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    plugin.set_mixed_precision("bf16")
    # A real Accelerator refuses FSDP without a GPU.
    state, device = SimpleNamespace(fsdp_plugin=plugin), torch.device("cpu")
    accelerator = SimpleNamespace(state=state, device=device, mixed_precision="bf16", is_main_process=False)
    shard_with_accelerate(accelerator, model)
    return model


@contextmanager
def gpu_branch() -> Iterator[None]:
    """Attention and the head allocate what they would on a GPU."""
    with ExitStack() as stack:
        for module in (attention, head):
            stack.enter_context(patch.object(module, "runs_triton", lambda device: True))
        stack.enter_context(patch("trl.kernels.chunked_logprob._use_triton", return_value=True))
        stack.enter_context(patch.object(triton.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None))
        yield


def pair(tokens: int) -> Encoded:
    """The worst case: each side has `tokens`, and they share almost none."""
    chosen, rejected = (random.Random(side).choices(range(PHI_4["vocab_size"]), k=tokens - 1) for side in (0, 1))
    return Encoded([0], [chosen, rejected])


def trace(ranks: int, layers: int, tokens: int, whole_gradients: bool) -> dict[str, float]:
    """Two steps, as AdamW's moments exist only after the first. The second accumulates over two micro-batches."""
    PartialState(cpu=True)
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    model = sharded_phi_4(layers)
    model.train().activation_checkpointing_enable()
    engine = Engine(model)
    engine.is_checked = True  # the check reads values, and runs on two dozen tokens
    batch, tracker = engine.packer([pair(tokens)]), MemTracker()
    vars(tracker._mod_tracker)["register_user_hooks"] = lambda *_: None  # each module's own peak takes minutes to track
    with FakeTensorMode(allow_non_fake_inputs=True), gpu_branch():
        model.to_empty(device="cpu")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        tracker.track_external(*map(local, model.parameters()))
        # DTensor works out shapes on whole fake tensors. Only in a fake mode of their own are they left uncounted.
        with tracker, patch("torch.distributed.tensor._sharding_prop.detect_fake_mode", return_value=None):
            for passes in (1, 2):
                for number in range(1, passes + 1):
                    model.set_requires_gradient_sync(number == passes or not whole_gradients)
                    with torch.autocast("cpu", torch.bfloat16):
                        chosen, rejected = engine(batch).logps
                    torch.nn.functional.softplus(rejected - chosen).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
    dist.destroy_process_group()
    return {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "tokens": batch.input_ids.numel(),
        "peak_gb": tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"] / 1e9,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--layers", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=4096, help="Of each side of the pair.")
    parser.add_argument("--whole_gradients", action="store_true", help="Accumulate under `no_sync`, as Trainer does.")
    print(json.dumps(trace(**vars(parser.parse_args()))))
