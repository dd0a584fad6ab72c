import subprocess
import sys
from types import SimpleNamespace

import datasets
import pytest
from datasets import Dataset, DatasetDict

from hf_optim.data import load_feedback
from hf_optim.data.errors import MissingSplitError
from tests.data.helpers import write


def rows(prompt):
    return [{"question": prompt, "chosen": "a", "rejected": "b"}]


def prompts(*arguments, **options):
    return [row["prompt"] for row in load_feedback(*arguments, **options)]


def splits(*names):
    return DatasetDict({name: Dataset.from_list(rows(name)) for name in names})


def test_single_file_has_only_train():
    assert prompts(write("test.jsonl", rows("p")), split="train") == ["p"]
    with pytest.raises(MissingSplitError, match=r"no split 'test'.*\['train'\]"):
        load_feedback("test.jsonl", split="test")


def test_folder_of_files():
    for number in (10, 2):
        write(f"set/data/train-{number}.jsonl", rows(f"part {number}"))
    write("set/._train.jsonl", b"\0")
    write("set/pairs_dev.csv", "prompt,chosen,rejected\ndev,a,b\n")
    splits("test")["test"].to_parquet("set/test.parquet")
    assert prompts("set") == ["part 2", "part 10"]
    assert prompts("set", split="test") == ["test"]
    assert prompts("set", split="validation") == prompts("set", split="dev") == ["dev"]
    with pytest.raises(MissingSplitError, match=r"\['test', 'train', 'validation'\]"):
        load_feedback("set", split="other")
    write("set/old_train.jsonl", rows("old"))
    with pytest.raises(ValueError, match="several data sets for one split"):
        load_feedback("set")


def test_saved_datasets():
    splits("train", "test").save_to_disk("both")
    assert prompts("both") == ["train"]
    assert prompts("both", split="test", streaming=True) == prompts("both/test") == ["test"]
    with pytest.raises(MissingSplitError):
        load_feedback("both", split="validation")


def test_text_in_a_csv_on_the_hub_stays_text(monkeypatch, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "train.csv").write_text("prompt,completion,label\nSpy?,007,false\n")
    builder = datasets.load_dataset_builder(str(tmp_path / "repo"), cache_dir=str(tmp_path / "hf"))
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda path, name: builder)
    assert load_feedback("org/set")[0] == {"prompt": "Spy?", "completion": "007", "label": False}


def test_hub(monkeypatch):
    def load_dataset(path, name, streaming):
        assert path == "org/set"
        found = splits("only") if name == "small" else splits("train_prefs", "test_prefs")
        return {key: part.to_iterable_dataset() for key, part in found.items()} if streaming else found

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda path, name: SimpleNamespace(name="parquet"))
    assert prompts("org/set", name="small") == ["only"]
    assert prompts("org/set", split="test_prefs", streaming=True) == ["test_prefs"]
    with pytest.raises(MissingSplitError, match=r"\['test_prefs', 'train_prefs'\]"):
        load_feedback("org/set")


@pytest.mark.parametrize("path", ["data/rows.jsonl", "./folder", "a/b/c"])
def test_missing_path_is_not_sent_to_the_hub(path, monkeypatch):
    monkeypatch.delattr(datasets, "load_dataset")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_feedback(path)


@pytest.mark.parametrize(("option", "message"), [("name", "is local"), ("encoding", "not an encoding")])
def test_option_that_cannot_apply_is_refused(option, message):
    with pytest.raises(ValueError, match=message):
        load_feedback(write("rows.jsonl", rows("p")), **{option: "other"})


def test_split_may_be_the_name_of_a_file():
    for name in ("train_prefs", "train_sft"):
        write(f"set/{name}.jsonl", rows(name))
    assert prompts("set", split="train_prefs") == ["train_prefs"]
    with pytest.raises(ValueError, match=r"several data sets.*as `split`"):
        load_feedback("set")


def test_reading_a_table_needs_no_datasets():
    code = "import sys, hf_optim.data.tables; sys.exit('datasets' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
