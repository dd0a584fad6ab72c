"""The benchmarks' text data: your own files, or else seeded samples of public data sets from the Hub."""

import gzip
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import load_dataset

from hf_optim.utils.files import write_text

Row = dict[str, Any]
SAMPLES = Path("runs/benchmarks/data")
DATA_HELP = "a folder of NAME_train.* and NAME_validation.* files; by default, samples from the Hub"


@dataclass(frozen=True)
class HubData:
    repo: str
    splits: dict[str, tuple[str, int]]  # by our name: the Hub's, and the rows to draw
    convert: Callable[[Row], Row | str | None]  # None leaves a row out, and a string is plain text
    config: str | None = None
    data_dir: str | None = None
    suffix: str = ".jsonl"


def _short(row: Row, characters: int) -> Row | None:
    return row if len(json.dumps(row)) <= characters else None


def _dialogue(row: Row) -> Row | None:
    """Some of its pairs differ before the last turn, or have an empty answer."""
    (first, _, chosen), (second, _, rejected) = (
        row[side].rpartition("\n\nAssistant:") for side in ("chosen", "rejected")
    )
    if first != second or not chosen.strip() or not rejected.strip() or chosen == rejected:
        return None
    return _short({"chosen": row["chosen"], "rejected": row["rejected"]}, 4000)


def _rated_pair(row: Row) -> Row | None:
    prompt, chosen, rejected = row["chosen"][0]["content"], row["chosen"][-1]["content"], row["rejected"][-1]["content"]
    if row["score_chosen"] == row["score_rejected"] or not (prompt and chosen and rejected):
        return None
    return _short({"prompt": prompt, "chosen": chosen, "rejected": rejected}, 4500)


def _rated_answer(row: Row) -> Row | None:
    """Its `completion` is the whole conversation."""
    texts = [message["content"] for message in row["completion"]]
    if len(texts) != 2 or not all(texts):
        return None
    return _short({"prompt": texts[0], "completion": texts[1], "label": row["label"]}, 3000)


def _science_question(row: Row) -> Row:
    choices = row["choices"]
    return {"question": row["question"], "choices": choices["text"], "answer": choices["label"].index(row["answerKey"])}


def _phrase(row: Row) -> Row | None:
    return {"sentence": row["sentence"].strip(), "label": row["label"]} if len(row["sentence"].split()) >= 4 else None


def _entailment(row: Row) -> Row:
    return {"premise": row["sentence1"], "hypothesis": row["sentence2"], "label": row["label"]}


def _paragraph(row: Row) -> str | None:
    return row["text"].strip() or None


HUB = {
    "pairwise_hh_helpful": HubData("Anthropic/hh-rlhf", {"train": ("train", 1200)}, _dialogue, data_dir="helpful-base"),
    "pairwise_ultrafeedback": HubData(
        "trl-lib/ultrafeedback_binarized", {"train": ("train", 600), "validation": ("test", 85)}, _rated_pair
    ),
    "binary_kto_mix": HubData("argilla/kto-mix-15k", {"train": ("train", 800)}, _rated_answer),
    "rt_polarity": HubData(
        "cornell-movie-review-data/rotten_tomatoes",
        {"train": ("train", 8530), "validation": ("test", 1000)},
        lambda row: {"text": row["text"], "label": bool(row["label"])},
    ),
    "arc_easy": HubData(
        "allenai/ai2_arc", {"train": ("train", 2200), "validation": ("test", 1200)}, _science_question, "ARC-Easy"
    ),
    "sst2": HubData("nyu-mll/glue", {"train": ("train", 4000), "validation": ("validation", 872)}, _phrase, "sst2"),
    "rte": HubData("nyu-mll/glue", {"train": ("train", 2490)}, _entailment, "rte"),
    "gsm8k": HubData("openai/gsm8k", {"validation": ("train", 500)}, lambda row: {"prompt": row["question"]}, "main"),
    "math500": HubData("HuggingFaceH4/MATH-500", {"": ("test", 500)}, lambda row: {"prompt": row["problem"]}),
    "tinystories": HubData(
        "roneneldan/TinyStories",
        {"train": ("train", 4700), "validation": ("validation", 550)},
        _paragraph,
        suffix=".txt",
    ),
    "wikitext2": HubData(
        "Salesforce/wikitext",
        {"train": ("train", 4700), "validation": ("validation", 500)},
        _paragraph,
        "wikitext-2-v1",
        suffix=".txt",
    ),
}


def data_file(folder: Path | None, name: str, split: str = "") -> Path:
    """`NAME_SPLIT.*` in `folder`. Without a folder, a sample from the Hub, which is drawn once."""
    stem = f"{name}_{split}" if split else name
    if folder is not None:
        for file in sorted(folder.glob(f"{stem}.*")):
            return file
        sys.exit(f"error: {folder} holds no {stem}.* file. Add one, or leave out --data to draw from the Hub.")
    if name not in HUB or split not in HUB[name].splits:
        sys.exit(f"error: {stem} is not drawn from the Hub. Pass --data; --help says where to get it.")
    source = HUB[name]
    file = SAMPLES / f"{stem}{source.suffix}"
    if not file.exists():
        hub_split, count = source.splits[split]
        stream = load_dataset(source.repo, source.config, data_dir=source.data_dir, split=hub_split, streaming=True)
        rows = islice(filter(None, map(source.convert, stream.shuffle(seed=0, buffer_size=20_000))), count)
        write_text(file, "".join(f"{row}\n\n" if isinstance(row, str) else f"{json.dumps(row)}\n" for row in rows))
    return file


def read_text(folder: Path | None, name: str, split: str) -> str:
    file = data_file(folder, name, split)
    return (gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()).decode()


def read_rows(folder: Path | None, name: str, split: str) -> list[Row]:
    return [json.loads(line) for line in read_text(folder, name, split).split("\n") if line.strip()]
