"""The benchmarks' samples, drawn from local folders that have the Hub's names and columns."""

import json
from pathlib import Path

import pytest
import yaml

from benchmarks._data import HUB, data_file, read_rows, read_text


def chat(*texts):
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]


DIALOGUE = "\n\nHuman: Hi\n\nAssistant:"
# By name: a row as it is published, one to leave out, and what the first becomes.
CASES = {
    "pairwise_hh_helpful": (
        {"chosen": f"{DIALOGUE} Hello", "rejected": f"{DIALOGUE} No"},
        {"chosen": f"{DIALOGUE} Hello", "rejected": f"{DIALOGUE} "},
        {"chosen": f"{DIALOGUE} Hello", "rejected": f"{DIALOGUE} No"},
    ),
    "pairwise_ultrafeedback": (
        {"chosen": chat("Hi", "Hello"), "rejected": chat("Hi", "No"), "score_chosen": 8, "score_rejected": 2},
        {"chosen": chat("Hi", "Hello"), "rejected": chat("Hi", "Hey"), "score_chosen": 8, "score_rejected": 8},
        {"prompt": "Hi", "chosen": "Hello", "rejected": "No"},
    ),
    "binary_kto_mix": (
        {"completion": chat("Hi", "Hello"), "label": True},
        {"completion": chat("Hi", "Hello") * 2, "label": True},
        {"prompt": "Hi", "completion": "Hello", "label": True},
    ),
    "rt_polarity": ({"text": "good", "label": 1}, None, {"text": "good", "label": True}),
    "arc_easy": (
        {"question": "Why?", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"},
        None,
        {"question": "Why?", "choices": ["x", "y"], "answer": 1},
    ),
    "sst2": (
        {"sentence": "a very good film ", "label": 1},
        {"sentence": "good ", "label": 1},
        {"sentence": "a very good film", "label": 1},
    ),
    "rte": ({"sentence1": "a", "sentence2": "b", "label": 0}, None, {"premise": "a", "hypothesis": "b", "label": 0}),
    "gsm8k": ({"question": "1 + 1?", "answer": "#### 2"}, None, {"prompt": "1 + 1?"}),
    "math500": ({"problem": "1 + 1?", "answer": "2"}, None, {"prompt": "1 + 1?"}),
    "tinystories": ({"text": "Once.\n"}, {"text": ""}, "Once.\n\n"),
    "wikitext2": ({"text": " A city . \n"}, {"text": ""}, "A city .\n\n"),
}


def publish(source, rows):
    folder = Path(source.repo, source.data_dir or "")
    folder.mkdir(parents=True)
    splits = sorted({split for split, _ in source.splits.values()})
    for split in splits:
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if source.config:
        files = [{"split": split, "path": f"{split}.jsonl"} for split in splits]
        header = yaml.safe_dump({"configs": [{"config_name": source.config, "data_files": files}]})
        (folder / "README.md").write_text(f"---\n{header}---\n")


@pytest.mark.parametrize("name", HUB)
def test_published_rows_become_the_benchmarks_rows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row, unusable, expected = CASES[name]
    publish(HUB[name], [row, unusable] if unusable else [row])
    for split in HUB[name].splits:
        assert read_text(None, name, split) == (expected if isinstance(expected, str) else json.dumps(expected) + "\n")


def test_a_sample_is_shuffled_and_always_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish(HUB["gsm8k"], [{"question": str(number)} for number in range(700)])
    first = read_rows(None, "gsm8k", "validation")
    data_file(None, "gsm8k", "validation").unlink()
    assert read_rows(None, "gsm8k", "validation") == first
    numbers = {int(row["prompt"]) for row in first}
    assert len(numbers) == 500 and max(numbers) >= 500


def test_a_folder_without_the_file_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"holds no sst2_train\.\*"):
        data_file(tmp_path, "sst2", "train")
