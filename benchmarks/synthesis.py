"""The sampler and the merge.

sampling  tokens a second, beside a padded `generate` loop
merging   peak memory of merging two sharded checkpoints

The prompts come from GSM8K and UltraFeedback, and get up to 256 tokens at a temperature of 0.6 and a top-p of 0.95.
"""

import argparse
import resource
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

from _common import MODEL, QUIET, Results, in_fresh_process, print_table
from _data import data_file
from _shapes import LARGE_MODEL
from _sweep import run_part
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, set_seed

from hf_optim import SourceModel
from hf_optim.data.load import load_rows
from hf_optim.synthesis import merge_checkpoints, sample_responses

SAMPLING = {"temperature": 0.6, "top_p": 0.95, "max_new_tokens": 256}
PROMPTS, BATCH = 32, 8


def mixed_prompts(data: Path | None, count: int) -> list[Any]:
    """Word problems, and questions and requests of any length, in turn."""
    problems, chats = (
        load_rows(str(data_file(data, name, "validation"))) for name in ("gsm8k", "pairwise_ultrafeedback")
    )
    texts = (text for pair in zip(problems["prompt"], chats["prompt"], strict=False) for text in pair)
    return [[{"role": "user", "content": text}] if isinstance(text, str) else text for text in islice(texts, count)]


def tokens_a_second(data: Path | None, contender: str) -> dict[str, float]:
    device = "cpu" if QUIET["use_cpu"] else "cuda"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32" if device == "cpu" else "bfloat16").to(device)
    tokenizer, prompts = AutoTokenizer.from_pretrained(MODEL, padding_side="left"), mixed_prompts(data, PROMPTS)
    texts = [tokenizer.apply_chat_template(p, tokenize=False, add_generation_prompt=True) for p in prompts]
    stop = tokenizer.eos_token_id
    config = GenerationConfig(do_sample=True, top_k=0, eos_token_id=stop, pad_token_id=stop, **SAMPLING)
    set_seed(0)
    start, lengths = time.perf_counter(), []
    if contender == "sample_responses":
        with tempfile.TemporaryDirectory() as cache:
            options: dict[str, Any] = {
                "batch_size": BATCH,
                "cache_dir": cache,
                **SAMPLING,
            }
            lengths = list(sample_responses(SourceModel(model), prompts, **options)["num_tokens"])
    else:
        for first in range(0, len(texts), BATCH):
            inputs = tokenizer(texts[first : first + BATCH], padding=True, return_tensors="pt").to(device)
            answers = model.generate(**inputs, generation_config=config)[:, inputs["input_ids"].shape[1] :].tolist()
            lengths += [ids.index(stop) + 1 if stop in ids else len(ids) for ids in answers]
    return {
        "seconds": time.perf_counter() - start,
        "tokens": sum(lengths),
        "shortest": min(lengths),
        "longest": max(lengths),
    }


def sampling(args: argparse.Namespace) -> None:
    results, rows = Results(args.output / "sampling.json", {"model": MODEL, **SAMPLING}), []
    speeds: dict[str, float] = {}
    for name in ("generate, padded", "sample_responses"):
        run = results.get(name, tokens_a_second, args.data, name)
        speeds[name] = run["tokens"] / run["seconds"]
        ratio = speeds[name] / speeds["generate, padded"]
        rows.append(
            [name, run["tokens"], f"{run['shortest']} to {run['longest']}", f"{speeds[name]:.0f}", f"{ratio:.2f}"]
        )
    print_table(["Sampler", "Tokens", "Lengths", "Tokens a second", "Ratio"], rows)


def write_shards(folder: str) -> None:
    AutoModelForCausalLM.from_pretrained(LARGE_MODEL, dtype="bfloat16").save_pretrained(folder, max_shard_size="200MB")


def added_mib(folder: str) -> float:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    merge_checkpoints(folder, folder, f"{folder}/merged")
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def merging(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write_shards, folder)
        sizes = [file.stat().st_size / 2**20 for file in Path(folder).glob("*.safetensors")]
        figures = sum(sizes), max(sizes), in_fresh_process(added_mib, folder)
    print_table(["Each model, MiB", "Largest shard", "Added peak memory"], [[round(size) for size in figures]])


if __name__ == "__main__":
    run_part(__doc__, sampling, merging)
