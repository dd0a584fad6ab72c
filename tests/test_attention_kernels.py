"""cuDNN's attention is off during our passes, and only then. The switch exists without a GPU too."""

import pytest
import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_optim import PaZO
from hf_optim.synthesis.decoding import Draft, Sampling, generate
from hf_optim.utils.patching import without_cudnn_attention
from tests import tiny


def watched(model):
    seen = []
    model.register_forward_pre_hook(lambda *_: seen.append(cuda.cudnn_sdp_enabled()))
    return seen


def test_the_callers_choice_of_kernels_is_kept_and_restored():
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        with pytest.raises(KeyError), without_cudnn_attention():
            assert not cuda.cudnn_sdp_enabled() and not cuda.flash_sdp_enabled()
            raise KeyError
        assert cuda.cudnn_sdp_enabled()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), without_cudnn_attention():
        assert cuda.cudnn_sdp_enabled()
    with sdpa_kernel(SDPBackend.MATH):
        with without_cudnn_attention():
            pass
        assert not cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("architecture", ["llama", "mistral_window"])
def test_the_sampler_leaves_it_on_between_its_yields(architecture):
    model = tiny.model(architecture).eval()
    seen, drafts = watched(model), [Draft(index, [5, 6, 7], 2 + index, "") for index in range(2)]
    between = [cuda.cudnn_sdp_enabled() for _ in generate(model, iter(drafts), Sampling(), 2)]
    assert between == [True, True] and set(seen) == {False}


def test_pazo_probes_without_it():
    model, ids = tiny.model(), torch.tensor([[5, 6, 7]])
    seen = watched(model)
    PaZO(model, 1e-6).step(lambda: model(ids, labels=ids).loss)
    assert seen == [False, False] and cuda.cudnn_sdp_enabled()
