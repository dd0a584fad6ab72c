import json
import re

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset, Features, Image, Json, List
from huggingface_hub import ModelCard
from PIL.Image import fromarray
from sklearn.metrics import average_precision_score
from transformers import AutoModelForImageClassification, ViTImageProcessorPil

from hf_optim.tasks.multilabel import demo_tags, read_labels
from tests.trainers.test_mat_agent import no_collection, vision  # noqa: F401


@pytest.fixture
def recipe(hf_optim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: hf_optim("mat_agent", "--output_dir", "out", "--num_train_epochs", 2, *flags)


@pytest.fixture
def no_picture(monkeypatch):
    monkeypatch.setattr("hf_optim.trainers.recorder.has_curves", lambda history: False)


def stored(name):
    with open(f"out/{name}.json") as file:  # noqa: PTH123
        return json.load(file)


def table(size=30):
    return "a,b,is_up,is_left\n" + "".join(f"{row},{row % 7},{row % 2},{row % 3 == 0}\n" for row in range(size))


def test_the_demo_learns_and_its_card_shows_how_to_use_the_model(recipe, tmp_path, monkeypatch):
    printed = recipe()
    card, test = ModelCard.load("out/README.md"), demo_tags(600, seed=2)
    namespace = {"features": torch.tensor(test[:]["features"])}
    names = list(stored("config")["id2label"].values())
    monkeypatch.chdir("out")
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], namespace)
    labels = np.array([[name in tags for name in names] for tags in test["labels"]])
    measured = average_precision_score(labels, namespace["logits"])
    assert f"Test rows: mAP {measured:.1%}" in printed and measured > 1.5 * labels.mean()
    assert "600 rows (test)" in card.text and "report.png" in card.text and (tmp_path / "out" / "report.png").exists()


def test_a_table_trains_on_its_own_splits_and_the_command_resumes(recipe, tmp_path, no_picture):
    (tmp_path / "data").mkdir()
    for split, size in (("train", 30), ("validation", 9), ("test", 12)):
        (tmp_path / "data" / f"{split}.csv").write_text(table(size))
    flags = "--dataset_name", "data", "--label_columns", "is_*", "--losses", "asl", "--reward_weights", '{"map": 2}'
    flags += "--per_device_train_batch_size", 64, "--save_strategy", "epoch"
    recipe(*flags, "--feature_columns", "a", "b")
    record = stored("hf_optim_run")
    assert [record["train_rows"], *(record["results"][name]["rows"] for name in ("eval", "test"))] == [30, 9, 12]
    assert stored("config")["feature_columns"] == ["a", "b"]
    assert record["details"]["choices"]["loss"] == {"asl": record["steps"]}  # an epoch is one step
    assert "is done" in recipe(*flags)


@pytest.mark.parametrize(
    ("header", "features"),
    [("x1,x2", ["x1", "x2"]), ("id,features", ["features"]), ("id,x1", None), ("x1,verdict", None)],
)
def test_only_columns_that_say_what_they_are_become_features(recipe, tmp_path, header, features, no_picture):
    (tmp_path / "rows.csv").write_text(table().replace("a,b", header, 1))
    flags = "--dataset_name", "rows.csv", "--label_columns", "is_*", "--num_train_epochs", 1
    if features is None:
        with pytest.raises(SystemExit, match="`feature_columns`"):
            recipe(*flags)
    else:
        recipe(*flags)
        assert stored("config")["feature_columns"] == features


@pytest.mark.parametrize("form", ["folder", "paths", "parquet"])
def test_images_train_a_vision_model_that_loads_with_its_label_names(recipe, tmp_path, form, no_picture):
    vision("vit").save_pretrained("vit")
    ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained("vit")
    (tmp_path / "photos").mkdir()
    rows = [{"file_name": f"{i}.png", "labels": [["cat", "dog"], ["cat"], ["dog"]][i % 3]} for i in range(12)]
    for index, row in enumerate(rows):
        fromarray(np.full((10, 12), 20 * index, np.uint8)).save(tmp_path / "photos" / row["file_name"])
    data = Dataset.from_list(rows)
    if form == "folder":
        data.to_json("photos/metadata.jsonl")
        flags = ["photos"]
    elif form == "paths":
        data.to_json("photos/rows.jsonl")
        flags = ["photos/rows.jsonl", "--image_column", "file_name"]
        flags += ["--use_peft", "--lora_target_modules", "all-linear", "--merge_adapter"]
    else:
        cells = [{"bytes": (tmp_path / "photos" / row["file_name"]).read_bytes(), "path": None} for row in rows]
        data.add_column("image", cells).cast_column("image", Image()).to_parquet("rows.parquet")
        flags = ["rows.parquet"]
    recipe("--model_name_or_path", "vit", "--validation_split_size", 0.5, "--dataset_name", *flags)
    assert AutoModelForImageClassification.from_pretrained("out").config.id2label == {0: "cat", 1: "dog"}
    assert ModelCard.load("out/README.md").data.pipeline_tag == "image-classification"
    assert stored("preprocessor_config")["size"]["height"] == 8


@pytest.mark.parametrize(
    ("cells", "kind", "names"),
    [
        ([["b", "a"], [], ["c"]], None, ["a", "b", "c"]),
        ([[1, 0], [], [5]], None, ["0", "1", "5"]),
        ([["b", 7], [], ["c"]], Features(labels=List(Json())), ["7", "b", "c"]),
        ([[1, 1, 0], [0, 0, 0], [0, 0, 1]], None, ["label_0", "label_1", "label_2"]),
        ([[0, 1], [], [2]], Features(labels=List(ClassLabel(names=["x", "y", "z"]))), ["x", "y", "z"]),
    ],
)
def test_lists_of_labels_mean_the_same_in_every_form(cells, kind, names):
    found, flags = read_labels({"train": Dataset.from_dict({"labels": cells}, kind)}, ["labels"])
    assert found == names and flags["train"].tolist() == [[1, 1, 0], [0, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("last_row", "flags", "message"),
    [
        ("1,,0,1", [], "Row 30 .* in 'b'"),
        ("1,red,0,1", [], "Row 30 .* 'red' in 'b'"),
        ("1,1,0,3", [], "Row 30 .* 3 in 'is_left'"),
        ("", ["--label_columns", "Class*"], "`label_columns` has 'Class"),
        ("", ["--label_columns", "is_up"], "Give a list"),
        ("", ["--use_peft"], "`use_peft` is for images"),
        ("", ["--validation_split_size", 30], "leaves one side empty"),
    ],
)
def test_a_bad_table_is_refused_with_its_row(recipe, tmp_path, last_row, flags, message):
    (tmp_path / "rows.csv").write_text(table() + last_row)
    with pytest.raises(SystemExit, match=message):
        recipe("--dataset_name", "rows.csv", "--label_columns", "is_*", "--feature_columns", "a", "b", *flags)
