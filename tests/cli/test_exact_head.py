import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression, Ridge
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from hf_optim.solvers.reduction import head_loss, solve_head
from hf_optim.tasks.exact_head import read_targets
from hf_optim.trainers.exact_head import ExactHeadTrainer
from tests import tiny

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
rng = random.Random(0)
TEXTS = [tiny.sentence(rng, 1, 6) for _ in range(24)]
LABELS = [("no", "yes", "maybe")[row % 3] for row in range(24)]
LENGTHS = [len(text) / 4 + 0.1 for text in TEXTS]


def save_encoder(folder, name):
    """As a masked language model, so it lacks a pooler too."""
    tokenizer = tiny.tokenizer(template=None)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(1)  # RoBERTa counts positions from it
    torch.manual_seed(0)
    options = {"vocab_size": 304, "initializer_range": 0.3, "pad_token_id": 1, "max_position_embeddings": 32}
    AutoModelForMaskedLM.from_config(AutoConfig.for_model(name, **SIZES, **options)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    for name in ("bert", "roberta"):
        save_encoder(root / name, name)
    return root


@pytest.fixture
def recipe(hf_optim, encoders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.collect", lambda: 0)  # which would take most of the time
    monkeypatch.setattr("hf_optim.trainers.recorder.has_curves", lambda history: False)
    Dataset.from_dict({"text": TEXTS, "label": LABELS, "length": LENGTHS, "other": TEXTS[::-1]}).to_csv("rows.csv")
    fixed = "--dataset_name rows.csv --output_dir out --learning_rate 0.01 --per_device_train_batch_size 8"
    fixed += " --per_device_eval_batch_size 5 --eval_dataset_name rows.csv --save_strategy no"
    return lambda *flags, model="bert": hf_optim(
        "exact_head", "--model_name_or_path", encoders / model, *fixed.split(), *flags
    )


def reloaded(*texts):
    """The saved model, its logits, and the input of its last layer."""
    model, seen = AutoModelForSequenceClassification.from_pretrained("out"), []
    head = getattr(model.classifier, "out_proj", model.classifier)
    head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        batch = AutoTokenizer.from_pretrained("out")(*texts, padding=True, truncation=True, return_tensors="pt")
        return model, model(**batch).logits.numpy(), seen[0].double().numpy()


@pytest.mark.parametrize(("model", "flags"), [("bert", ""), ("roberta", ""), ("bert", "--use_peft")])
def test_the_saved_classifier_loads_with_its_exact_head(recipe, model, flags, encoders):
    printed = recipe("--num_train_epochs", 2, "--eval_on_start", *flags.split(), model=model)
    saved, logits, features = reloaded(TEXTS)
    peer = LogisticRegression(C=1 / (24 * 1e-3), solver="newton-cg", tol=1e-10).fit(features, LABELS)
    assert list(saved.config.id2label.values()) == peer.classes_.tolist()
    np.testing.assert_allclose(logits, peer.decision_function(features), atol=1e-3)
    assert f"with the head alone, {peer.score(features, LABELS):.1%} after" in printed
    with open("out/trainer_state.json") as file:  # noqa: PTH123
        losses = [entry["eval_loss"] for entry in json.load(file)["log_history"] if "eval_loss" in entry]
    assert losses[-1] < 0.9 * losses[0]
    name = f"{model}.encoder.layer.0.attention.self.query.weight"
    assert not torch.equal(saved.state_dict()[name], load_file(encoders / model / "model.safetensors")[name])


def test_an_adapter_needs_no_layer_names_where_peft_has_no_default(recipe, encoders):
    folder, special = encoders / "modernbert", {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = AutoConfig.for_model("modernbert", **SIZES, **special, vocab_size=304)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(encoders / "bert").save_pretrained(folder)
    recipe("--use_peft", "--max_steps", 1, model="modernbert")
    before, after = load_file(folder / "model.safetensors"), load_file("out/model.safetensors")
    assert not torch.equal(before["model.layers.0.attn.Wqkv.weight"], after["model.layers.0.attn.Wqkv.weight"])


def test_an_encoder_that_would_be_partly_random_is_refused(recipe):
    with pytest.raises(SystemExit, match="`model_init_kwargs`"):
        recipe("--model_init_kwargs", '{"num_hidden_layers": 2}')


def test_a_regression_on_pairs_that_are_cut(recipe, warned, tmp_path, capsys):
    printed = recipe(
        "--label_columns", "length", "--text_columns", "text", "other", "--max_length", 9, "--max_steps", 2
    )
    _, outputs, features = reloaded(TEXTS, TEXTS[::-1])
    expected = Ridge(24 * 1e-3).fit(features, LENGTHS).predict(features)
    np.testing.assert_allclose(outputs[:, 0], expected, atol=1e-3)
    error = float(re.search(r"mean squared error: (\S+) after", printed)[1])
    assert error == pytest.approx(np.square(expected - LENGTHS).mean(), rel=2e-3)
    assert warned("train rows are cut to `max_length`, 9 tokens")
    card = (tmp_path / "out" / "README.md").read_text()
    assert float(re.search(r"mean squared error on 24 rows \(eval\) is (\S+)\.\n", card)[1]) == pytest.approx(error)
    example = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    exec(example.replace("path/to/this/model", "out"))
    assert "'label': 'length'" in capsys.readouterr().out


def test_a_step_on_all_rows_follows_the_gradient_of_the_reduced_objective(recipe, monkeypatch):
    expected, train = {}, ExactHeadTrainer.train

    def differentiate_through_the_solve(self, **options):
        encoder = self.model.bert
        features = encoder(**self._batch(list(range(24)))).pooler_output
        loss = head_loss(features, solve_head(features, self._targets), self._targets)
        weight = encoder.encoder.layer[0].output.dense.weight
        expected["weight"] = (weight - 0.01 * torch.autograd.grad(loss, weight)[0]).detach()
        return train(self, **options)

    monkeypatch.setattr(ExactHeadTrainer, "train", differentiate_through_the_solve)
    recipe("--optim", "sgd", "--max_grad_norm", 0, "--max_steps", 1, "--gradient_accumulation_steps", 3)
    saved = load_file("out/model.safetensors")["bert.encoder.layer.0.output.dense.weight"]
    assert_close(saved, expected["weight"], atol=2e-7, rtol=0)


@pytest.mark.parametrize(("flags", "steps"), [((), [0, 3, 5]), (("--solve_steps", 2), [0, 2, 4, 5])])
def test_the_head_is_solved_on_schedule(recipe, monkeypatch, flags, steps):
    solved, features = [], ExactHeadTrainer._features
    monkeypatch.setattr(
        ExactHeadTrainer, "_features", lambda self: solved.append(self.state.global_step) or features(self)
    )
    recipe("--max_steps", 5, *flags)
    assert solved == steps


@pytest.mark.parametrize("flags", [(), ("--use_peft",)])
def test_the_same_command_resumes_to_the_same_model(recipe, flags):
    flags = "--max_steps", 4, "--save_strategy", "steps", "--save_steps", 2, *flags
    recipe(*flags)
    whole = {name: value.clone() for name, value in load_file("out/model.safetensors").items()}
    shutil.rmtree("out/checkpoint-4")
    Path("out/model.safetensors").unlink()
    assert "Going on from out/checkpoint-2" in recipe(*flags)
    assert_close(load_file("out/model.safetensors"), whole, atol=1e-4, rtol=0)


def targets(cells, task=None, held_out=None):
    splits = {"train": cells, "eval": held_out or cells}
    return read_targets({name: Dataset.from_dict({"y": own}) for name, own in splits.items()}, ["y"], task)


@pytest.mark.parametrize(
    ("cells", "task", "names", "values"),
    [
        (["10", "9", "10"], None, ["9", "10"], [1, 0, 1]),
        ([True, False], None, ["False", "True"], [1, 0]),
        ([1.0, -1.0], None, ["-1", "1"], [1, 0]),
        (["0.5", "2"], None, ["y"], [[0.5], [2]]),
        ([1, 5], "regression", ["y"], [[1], [5]]),
        ([0.5, 1.5], "classification", ["0.5", "1.5"], [0, 1]),
    ],
)
def test_the_labels_decide_the_task(cells, task, names, values):
    _, found, labels = targets(cells, task)
    assert (found, labels["train"]) == (names, values)


def test_coded_labels_keep_their_names_and_order():
    rows = Dataset.from_dict({"y": [2, 0]}).cast_column("y", ClassLabel(names=["z", "unused", "a"]))
    assert read_targets({"train": rows}, ["y"], None) == (False, ["z", "a"], {"train": [1, 0]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a", None],), "Row 1 of the train rows has None"),
        ((["0.5", "1.5", "n/a"],), "Row 2 of the train rows has 'n/a'"),
        ((["a", "b"], None, ["a", "c"]), "Row 1 of the eval rows has 'c'.*No training row"),
        ((["a", "a"],), "All training rows have the label 'a'"),
        ((list(range(30)),), "30 whole numbers. Set `task`"),
        (([f"id{row}" for row in range(30)],), "Each of the 30 training rows has its own label"),
    ],
)
def test_bad_labels_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        targets(*arguments)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--label_columns", "text"), "Which of the columns"),
        (("--max_length", 99), "`max_length` must be from 2 to 32"),
        (("--label_smoothing_factor", 0.1), "the very loss"),
        (("--ridge", 0), "`ridge` must be a positive number"),
        (("--prediction_loss_only",), "prediction_loss_only"),
        (("--label_names", "team"), "`label_columns` names the labels"),
    ],
)
def test_bad_flags_are_named(recipe, flags, message):
    with pytest.raises(SystemExit, match=message):
        recipe(*flags)


def test_a_decoder_is_refused(recipe, saved):
    with pytest.raises(SystemExit, match="Name an encoder"):
        recipe(model=saved["pivot"])


def test_another_run_does_not_replace_the_classifier(recipe):
    recipe("--max_steps", 1)
    with pytest.raises(SystemExit, match="overwrite_output_dir"):
        recipe("--max_steps", 1, "--text_columns", "other")
