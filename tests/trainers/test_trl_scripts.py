"""TRL's own scripts, as installed, with another class name or one more argument."""

import json
import math
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_optim
from tests import tiny

PAIRS, COMPLETIONS = tiny.pairs(4, conversational=True), tiny.pairs(4, conversational=True, sides=["completion"])
MESSAGES = Dataset.from_list([{"messages": row["prompt"] + row["completion"]} for row in COMPLETIONS])
# The script, its rows, and what replaces its `DPOTrainer(`, `KTOTrainer(` or `SFTTrainer(`.
SWAPS = {
    "infifpo": ("dpo", PAIRS, "hf_optim.InfiFPOTrainer(source_models=sources,"),
    "pro": ("dpo", PAIRS, "hf_optim.PROTrainer("),
    "hybrid_cot": ("dpo", PAIRS, "hf_optim.HybridCoTTrainer("),
    "pro_on_thumbs": ("kto", tiny.thumbs([True, False] * 2), "hf_optim.PROTrainer("),
    "pazo": ("sft", MESSAGES, "hf_optim.PaZOTrainer("),
    **{
        name: ("sft", MESSAGES, f"SFTTrainer(optimizer_cls_and_kwargs=(hf_optim.{name}.factory, {{}}),")
        for name in ("SARA", "SADL", "MSAM", "ALTO", "ExplorationAdaptor")
    },
}


def run_script(swap, model, sources, folder, *flags):
    script, rows, call = SWAPS[swap]
    for split in ("train", "test"):
        (folder / "data").mkdir(exist_ok=True)
        (folder / "data" / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    text = Path(trl.__file__).with_name("scripts").joinpath(f"{script}.py").read_text()
    original = f"= {script.upper()}Trainer("
    assert text.count(original) == 1
    namespace = {"__name__": "script", "hf_optim": hf_optim, "sources": sources}
    exec(text.replace(original, f"= {call}"), namespace)
    flags = [
        *("--model_name_or_path", model, "--dataset_name", folder / "data", "--output_dir", folder / "out"),
        *("--use_cpu", "--bf16", "false", "--max_steps", 2, "--per_device_train_batch_size", 2),
        *("--eval_strategy", "steps", "--eval_steps", 1, "--save_steps", 2, *flags),
    ]
    namespace["main"](*namespace["make_parser"]().parse_args_and_config(list(map(str, flags))))
    return folder / "out"


@pytest.mark.parametrize("has_adapter", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("swap", SWAPS)
def test_it_trains_evaluates_and_saves(swap, has_adapter, saved, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("hf_optim.trainers.recorder.has_curves", lambda history: False)  # drawing is slow
    flags = ["--learning_rate", 1e-3, *["--use_peft"] * has_adapter]
    out = run_script(swap, saved["pivot"], [saved["qwen"]], tmp_path, *flags)

    history = json.loads((out / "checkpoint-2" / "trainer_state.json").read_text())["log_history"]
    first, second = (entry["eval_loss"] for entry in history if "eval_loss" in entry)
    assert math.isfinite(second) and second != first
    loader = AutoPeftModelForCausalLM if has_adapter else AutoModelForCausalLM
    trained = loader.from_pretrained(out)
    weights = (trained.merge_and_unload() if has_adapter else trained).model.layers[1].self_attn.v_proj.weight
    initial = AutoModelForCausalLM.from_pretrained(saved["pivot"]).model.layers[1].self_attn.v_proj.weight
    assert swap == "pazo" or not weights.equal(initial)  # PaZO moves one kind of tensor a step
    assert AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE and (out / "README.md").exists()
