"""PaZO's kernel, SARA's exchanges, the sampler and the reward model on a GPU."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForSequenceClassification

from hf_optim import PaZO, SourceModel
from hf_optim.optim.pazo import noise
from hf_optim.optim.pazo.noise import Direction, shift_range
from hf_optim.synthesis import judge_responses
from hf_optim.synthesis.decoding import Draft, Sampling, generate
from tests import tiny
from tests.optim import sara_ranks
from tests.optim.test_noise import assert_same_stream, through_every_entry

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:PaZO's noise is many times slower without Triton"),
]


class Attention(TorchDispatchMode):
    """The attention kernels that ran."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "attention" in func.__name__:
            self.names.add(func.__name__)
        return func(*args, **(kwargs or {}))


def test_the_triton_kernel_gives_the_bits_of_the_plain_operations(monkeypatch):
    monkeypatch.setattr(noise, "_cpu_kernels", lambda: None)
    (found, with_roots), (expected, expected_with_roots) = (
        through_every_entry(torch.bfloat16, device) for device in ("cuda", "cpu")
    )
    assert_close(found, expected, rtol=0, atol=0)
    assert_same_stream(with_roots, expected_with_roots)


def test_one_launch_covers_more_than_two_billion_weights(monkeypatch):
    if torch.cuda.mem_get_info()[0] < 5 * 2**30:
        pytest.skip("needs 5 GiB")
    monkeypatch.setattr(noise, "_cpu_kernels", lambda: None)
    weight, direction = torch.ones(2**31 + 4096, dtype=torch.bfloat16, device="cuda"), Direction(2**40 + 7, 0.1)
    found, end = shift_range(weight, direction, 0, weight)[-8192:].cpu(), torch.ones(8192, dtype=torch.bfloat16)
    assert found.equal(shift_range(end, direction._replace(offset=2**31 - 4096), 0, end))


def test_pazo_takes_the_cpus_steps(monkeypatch):
    monkeypatch.setattr(noise, "_cpu_kernels", lambda: None)

    def trained(device):
        model, ids = tiny.model().to(device).eval(), torch.arange(5, 37, device=device).view(2, 16)
        optimizer = PaZO(model, lr=1e-3, probe_size=1e-2, preconditioner="mezo")
        for _ in range(3):
            optimizer.step(lambda: model(ids, labels=ids).loss)
        return torch.cat([weight.detach().flatten().cpu() for weight in model.parameters()])

    start, expected = torch.cat([weight.detach().flatten() for weight in tiny.model().parameters()]), trained("cpu")
    assert (trained("cuda") - expected).norm() < 0.01 * (expected - start).norm()


def test_no_pass_runs_cudnns_attention(tmp_path):
    model = tiny.model(hidden_size=256, head_dim=64).to("cuda", torch.bfloat16).eval()
    model.config.num_labels, model.config.pad_token_id = 1, 301
    judge = AutoModelForSequenceClassification.from_config(model.config).to("cuda", torch.bfloat16).eval()
    ids, rows = torch.arange(5, 37, device="cuda").view(2, 16), tiny.pairs(4, sides=("completion",))
    for work in (
        lambda: list(generate(model, iter([Draft(0, [5, 6, 7], 4, "")]), Sampling(), 1)),
        lambda: judge_responses(rows, SourceModel(judge, processing_class=tiny.tokenizer()), cache_dir=tmp_path),
        lambda: PaZO(model, 1e-6).step(lambda: model(ids, labels=ids).loss),
    ):
        with Attention() as attention:
            work()
        assert attention.names and not any("cudnn" in name for name in attention.names)


def test_saras_exchanges_run_under_nccl():
    def trained(wrap):
        model = sara_ranks.Matrices(torch.float32).cuda()
        return sara_ranks.train(wrap(model), sara_ranks.build(model.parameters()), [0])

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        found = trained(DistributedDataParallel)
    finally:
        dist.destroy_process_group()
    assert_close(found, trained(lambda model: model))
