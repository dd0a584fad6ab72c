import re

import pytest

import hf_optim
from tests.processes import ROOT, run

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def test_importing_the_package_loads_nothing_heavy():
    assert run("-c", "import sys, hf_optim; print('torch' in sys.modules)").stdout.strip() == "False"


@pytest.mark.slow
def test_the_gpu_benchmark_runs_through(tmp_path):
    assert "| low_rank | SARA |" in run("benchmarks/gpu.py", "--tiny", "--output", tmp_path).stdout


def test_every_export_resolves():
    assert [getattr(hf_optim, name).__name__ for name in hf_optim.__all__] == hf_optim.__all__


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_docs_run(page, saved, tmp_path, monkeypatch):
    """Tiny models stand in for the Hub's, as local folders of the same names."""
    stand_ins = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": "pivot",
        "HuggingFaceTB/SmolLM2-360M-Instruct": "qwen",
        "openai-community/gpt2": "gpt2",
    }
    for name, model in stand_ins.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(saved[model])
    if "restore_image(" in page.read_text():
        from tests.cli.test_restore_image import save_model

        save_model(tmp_path / "google" / "ddpm-cifar10-32")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, namespace)
    assert len(namespace) > 1
