"""Every recipe on tiny models, for the scripts that kill it, starve it and spread it over hosts."""

import os
import sys
from pathlib import Path

import yaml

from hf_optim.cli.main import main
from tests import tiny

JUDGES = """
def is_even(completions, **columns):
    return [len(completion[0]["content"]) % 2 == 0 for completion in completions]
"""


def make_inputs(root):
    for name, architecture in (("pivot", "llama"), ("source", "qwen3")):
        tiny.save(root / name, architecture, tiny.tokenizer(), attention_dropout=0.1)
    tiny.pairs(12).to_json(root / "pairs.jsonl")
    tiny.mixture(12).to_json(root / "mixture.jsonl")
    tiny.pairs(12, sides=("completion",)).to_json(root / "answers.jsonl")
    tiny.pairs(12, sides=()).to_json(root / "prompts.jsonl")
    (root / "text.txt").write_text("\n\n".join(tiny.pairs(40)["chosen"]))
    (root / "judges.py").write_text(JUDGES)


def settings_of(root):
    """By the name of a case, whose first word is its recipe."""
    model, source = (
        {"model_name_or_path": f"{root}/pivot"},
        {"source_models": [f"{root}/source"], "fusion": "max_margin"},
    )
    sampling = {"judge": f"{root}/judges.py:is_even", "max_new_tokens": 5, "sampling_batch_size": 4}
    sampling |= {**model, "dataset_name": f"{root}/prompts.jsonl", "test_split_size": 0.2}
    sampling |= {"sft_kwargs": {"max_steps": 4}}
    llama = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 280, "max_length": 8}
    sadl = {"optimizer": "sadl", "optimizer_kwargs": {"compression": 0.01}}
    return {
        "infifpo": {**model, **source, "dataset_name": f"{root}/pairs.jsonl", "precompute_ref_batch_size": 2},
        "pro with LoRA": {**model, "dataset_name": f"{root}/mixture.jsonl", "use_peft": True, "merge_adapter": True},
        "sft with MSAM": {**model, "dataset_name": f"{root}/answers.jsonl", "optimizer": "msam"},
        "pazo": {**model, "dataset_name": f"{root}/answers.jsonl", "learning_rate": 1e-4, "relative_lr": False},
        "pretrain with SADL": {**llama, **sadl, "dataset_name": f"{root}/text.txt"},
        "hybrid_cot": {**sampling, "short_dataset_name": f"{root}/answers.jsonl", "num_responses": 2},
        "infifpo_pipeline": {**sampling, **source, "source_num_responses": 2, "pivot_num_responses": 2},
    }


def run_recipe(root, case, **changes):
    """Into `out` in the working directory, ending in the middle of an epoch."""
    steps = {
        "max_steps": 7,
        "per_device_train_batch_size": 2,
        "save_strategy": "steps",
        "save_steps": 2,
        "save_total_limit": 2,
    }
    settings = tiny.settings(
        Path(), **{**steps, "activation_checkpointing": False, **settings_of(root)[case], **changes}
    )
    config = Path(f"run_{os.getpid()}.yaml")
    config.write_text(yaml.safe_dump(settings))
    sys.modules["matplotlib"] = None  # drawing would take most of the time
    sys.argv = ["hf-optim", case.split()[0], "--config", str(config)]
    main()


def weights_in(folder):
    """As bytes, which can be compared without a tensor operation."""
    return (folder / "out" / "model.safetensors").read_bytes()
