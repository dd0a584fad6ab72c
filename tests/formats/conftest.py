import shutil

import pytest
import torch

from tests.formats.runs import HERE


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """What keys hold on purpose is set as it was: the kind of device, and the versions of the libraries that judge."""
    shutil.copytree(HERE / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr("hf_optim.synthesis.judging.version", lambda name: "0.9.0")
    monkeypatch.setattr("hf_optim.reporting.harness.version", lambda name: "0.4.13")
