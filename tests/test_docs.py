"""The manual's examples, page by page and in order. Tiny models and files stand in for those that they name."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from PIL import Image

from hf_optim.scripts import FusionArguments
from tests import tiny
from tests.processes import ROOT

BLOCK = re.compile(r"(?:as `(\S+)`:\n\n)?```(python|bash|yaml)\n(.*?)```", re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]
SLOW = ("cooling.md", "hybrid-cot.md")
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M": "pivot",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "pivot",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "qwen",
    "openai-community/gpt2": "gpt2",
    "org/reasoner": "pivot",
}
# By command: flags that keep it short.
SHORTER = {
    "dpo": "--max_steps 2",
    "infifpo": "--max_steps 2",
    "pazo": "--max_steps 2",
    "constrained": "--max_steps 2 --max_new_tokens 4",
    "pretrain": "--max_steps 2",
    "hybrid_cot": "--max_steps 2 --max_new_tokens 4 --num_responses 2 --judge judge.py:lenient",
}


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_inputs(page, saved):
    for name, model in STAND_INS.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(saved[model])
    Path("recipes").symlink_to(ROOT / "recipes")
    if "restore_image" in page:
        from tests.cli.test_restore_image import save_model

        save_model(Path("google/ddpm-cifar10-32"))
        Image.linear_gradient("L").resize((16, 16)).convert("RGB").save("photo.png")
    if "MiniLM" in page:
        from tests.cli.test_exact_head import save_encoder

        save_encoder(Path("sentence-transformers/all-MiniLM-L6-v2"), "bert")
    write_rows("pairs.jsonl", tiny.pairs(8))
    write_rows("answers.jsonl", ({"prompt": f"{n} + 1 =", "completion": f" {n + 1}"} for n in range(24)))
    write_rows("solutions.jsonl", ({"prompt": f"{n} + 2 =", "completion": f" {n + 2}"} for n in range(8)))
    write_rows("problems.jsonl", ({"prompt": f"{n} + 3 =", "answer": str(n + 3)} for n in range(8)))
    Path("corpus.txt").write_text("".join(f"The number after {n} is {n + 1}.\n\n" for n in range(200)))
    Path("tickets.csv").write_text("body,team\n" + "".join(f"Ticket {n},{'ab'[n % 2]}\n" for n in range(20)))
    Path("matches.csv").write_text("winner,loser\na,b\nb,c\nc,a\n")
    Path("judge.py").write_text("def lenient(completions, **columns):\n    return [1] * len(completions)\n")
    settings = {"model_name_or_path": saved["pivot"], "source_models": [saved["qwen"]], "dataset_name": "pairs.jsonl"}
    Path("run.yaml").write_text(yaml.safe_dump({**settings, "output_dir": "run"}))


def commands(block):
    """The arguments of `hf-optim` for each line. CI itself runs `make`, and a launched recipe is the command."""
    # Random sources know nothing, so the trainer would rightly refuse to let them label rows.
    block = block.replace("\\\n", "").replace("--unlabeled_dataset_name generated:unlabeled", "")
    for line in block.splitlines():
        words = shlex.split(re.sub(r"^accelerate launch .*?recipes/(\w+)\.py", r"hf-optim \1", line), comments=True)
        if words and words[0] not in ("make", "pip", "optuna-dashboard"):
            assert words[0] == "hf-optim", line
            yield [*words[1:], *shlex.split(SHORTER.get(words[1], ""))]


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW)) for page in PAGES]
)
def test_the_examples_run(page, saved, hf_optim, request, tmp_path, monkeypatch):
    text, namespace = page.read_text(), {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_KEY", "key")
    write_inputs(text, saved)
    if "--hub_model_id" in text:
        request.getfixturevalue("stand_in")
    for file, language, block in BLOCK.findall(text):
        if file:
            Path(file).write_text(block)
        elif language == "python":
            exec(block, namespace)
        elif language == "yaml":  # a part of a config, which lists sources
            listed = yaml.safe_load(block)
            assert len(FusionArguments(**listed).sources()) == len(listed["source_models"])
        else:
            for arguments in commands(block):
                assert hf_optim(*arguments).strip(), arguments
