import gc
import logging
import os
import sys

# Set before the libraries read them. Two workers share the cores, and tiny models gain nothing from threads.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton kernels then run on the CPU


def pytest_collection_finish():
    """Freeing a source model runs the collector, which would otherwise walk all the imported libraries each time."""
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_OPTIM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def warned(caplog):
    """A function that lists the package's warnings that contain some text."""
    from hf_optim.scoring.engine import _warn_once

    _warn_once.cache_clear()
    caplog.set_level(logging.WARNING)
    return lambda text="": [
        record.getMessage()
        for record in caplog.records
        if record.name.startswith("hf_optim") and text in record.getMessage()
    ]


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Folders with a pivot and two sources, each with its own tokenizer. Tests must not change them."""
    from tests import tiny

    root = tmp_path_factory.mktemp("models")
    return {
        "pivot": tiny.save(root / "pivot", "llama", tiny.tokenizer()),
        "qwen": tiny.save(root / "qwen", "qwen3", tiny.tokenizer(330, bos=False), seed=1),
        "gpt2": tiny.save(root / "gpt2", "gpt2", tiny.tokenizer(280, template=None, bos=False), seed=2),
    }


@pytest.fixture
def scored_rows(monkeypatch):
    """Records (model name, rows) for every batch that a scoring pass runs."""
    from hf_optim.scoring.cache import ScoringPass

    calls, score = [], ScoringPass._score

    def recording(self, engine, rows):
        calls.append((os.path.basename(engine.name), len(rows)))  # noqa: PTH119
        return score(self, engine, rows)

    monkeypatch.setattr(ScoringPass, "_score", recording)
    return calls


@pytest.fixture
def hf_optim(monkeypatch, capsys):
    """Runs the command in this process, and returns what it printed."""
    from hf_optim.cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hf-optim", *map(str, arguments)])
        capsys.readouterr()
        main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def stand_in(monkeypatch):
    """The stand-in Hub, for this process."""
    from huggingface_hub import constants, hf_api

    from tests.cli import hub

    with hub.serve() as server:
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("transformers.trainer.hf_api", lambda: hf_api.api, raising=False)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        yield server
