"""Run by `test_kernels.py`, outside Triton's interpreter: compiles each kernel for an H100, which takes no GPU."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hf_optim import ALTO
from hf_optim.optim import kernels
from hf_optim.optim.kernels import gpu
from hf_optim.optim.precision import AdamTensors, adamw_update, add_scaled, round_into

TYPES = {torch.int64: "*i64", torch.float32: "*fp32", float: "fp32"}


def compile_in_place_of_launch(kernel, grid):
    def launch(*arguments, num_warps, **constants):
        types = [TYPES[getattr(argument, "dtype", type(argument))] for argument in arguments]
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        source, target = ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32)
        code = triton.compile(source, target, {"num_warps": num_warps}).asm["ptx"]
        assert ("ld.global.v4" in code) == constants["ALIGNED"], "aligned tensors are read 16 bytes at once"
        print(kernel.fn.__name__)

    return launch


def main():
    triton.runtime.KernelInterface.__getitem__ = compile_in_place_of_launch
    kernels.triton_on = lambda device: gpu
    weight, values = torch.ones(4, 16, dtype=torch.bfloat16), torch.ones(4, 16)
    round_into([weight.half()], [values], [0])
    add_scaled([weight[0, :5]], [values[0, :5]], 1.0, [0])
    adamw_update([AdamTensors(weight, weight, [weight, values, values], 1)], lr=0.1, betas=(0.9, 0.99), eps=1e-8)
    weight.grad = weight.clone()
    ALTO([weight], 0.1).step()


if __name__ == "__main__":
    main()
