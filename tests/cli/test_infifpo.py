import json
import zipfile

import pytest
import torch
from datasets import load_dataset
from hatchling.builders.wheel import WheelBuilder
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import ModelConfig

from hf_optim import InfiFPOConfig
from hf_optim.data.demo import demo_pairs
from hf_optim.scripts.arguments import FusionArguments, parse_recipe
from tests import tiny
from tests.cli import hub
from tests.processes import ROOT, run

IDS = torch.tensor([[1, 2, 3]])


def losses(folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry[name] for entry in history for name in ("loss", "eval_loss") if name in entry]


def test_flags_override_the_yaml(hf_optim, config, tmp_path):
    printed = hf_optim("infifpo", "--config", config(), "--fusion", "average", "--max_steps=1")
    record = json.loads((tmp_path / "out" / "hf_optim_run.json").read_text())
    assert (record["args"]["fusion"], record["steps"]) == ("average", 1)
    assert [source["name"] for source in record["details"]["sources"]] == ["qwen", "plain"]
    result = record["results"]["eval"]
    assert f"{result['reference_preference_accuracy']:.1%} before, {result['preference_accuracy']:.1%} after" in printed


def test_the_papers_settings():
    file = ROOT / "recipes" / "configs" / "infifpo_phi4.yaml"
    recipe, args, model = parse_recipe(
        ["--config", str(file)], "infifpo", (FusionArguments, InfiFPOConfig, ModelConfig)
    )
    assert (model.model_name_or_path, len(recipe.sources())) == ("microsoft/phi-4", 5)
    assert (args.beta, args.learning_rate, args.max_length, args.get_warmup_steps(100)) == (2.5, 1e-7, 4096, 10)
    assert 8 * args.per_device_train_batch_size * args.gradient_accumulation_steps == 128


def test_the_demo_holds_out_whole_questions():
    train, test = ({row["prompt"][0]["content"] for row in demo_pairs(split)} for split in ("train", "test"))
    assert len(test) > 40 and not train & test


@pytest.mark.parametrize("quantised", [False, True])
def test_lora_exports_merged_weights(hf_optim, config, tmp_path, quantised):
    pivot = tiny.save(tmp_path / "wide", "llama", tiny.tokenizer(), hidden_size=64, head_dim=16)
    file = config(model_name_or_path=pivot, use_peft=True, load_in_4bit=quantised)
    hf_optim("infifpo", "--config", file, "--merge_adapter")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(
        merged(IDS).logits,
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/adapter")(IDS).logits,
        atol=1e-4,
        rtol=1e-4,
    )
    assert not torch.allclose(merged(IDS).logits, AutoModelForCausalLM.from_pretrained(pivot)(IDS).logits, atol=1e-2)
    with pytest.raises(SystemExit, match="holds a full model"):
        hf_optim("infifpo", "--config", file)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rat": 0.1}, "Did you mean `learning_rate`"),
        ({"source_models": [{"model": "x", "nam": "y"}]}, "Did you mean 'name'"),
        ({"source_models": "org/name"}, "must be a list"),
        ({"dataset_name": "missing.jsonl"}, "does not exist"),
        ({"dataset_name": None}, "No data is named"),
        ({"dataset_test_split": "validaton"}, "no split"),
        ({"merge_adapter": True}, "use_peft"),
    ],
)
def test_bad_settings_end_with_a_message(hf_optim, config, scored_rows, changes, message):
    with pytest.raises(SystemExit, match=message):
        hf_optim("infifpo", "--config", config(**changes))
    assert not scored_rows


@pytest.mark.parametrize("streaming", [False, True])
def test_scores_from_another_machine_give_the_same_run(hf_optim, config, scored_rows, tmp_path, warned, streaming):
    common = {
        "max_length": 27,
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "train_sampling_strategy": "sequential",
        "overwrite_output_dir": True,
    }
    hf_optim("infifpo", "--config", config(**common))
    assert warned("first: row"), "some rows should be dropped, and some truncated"
    expected = losses(tmp_path / "out")
    hf_optim(
        "score", "--config", config(**common), "--output_dataset", tmp_path / "scored", "--score_reference", streaming
    )
    assert load_dataset(str(tmp_path / "scored"), cache_dir=tmp_path / "hf")["train"].num_rows == 8

    scored_rows.clear()
    handed_over = {"source_models": None, "dataset_name": str(tmp_path / "scored"), "cache_dir": str(tmp_path / "new")}
    hf_optim("infifpo", "--config", config(**common, **handed_over, dataset_streaming=streaming))
    assert losses(tmp_path / "out") == pytest.approx(expected, rel=1e-4)
    assert {name for name, _ in scored_rows} == (set() if streaming else {"pivot"})
    with pytest.raises(SystemExit, match=r"Row .*max_length"):
        hf_optim("infifpo", "--config", config(**{**common, **handed_over, "max_length": 30}))


def test_one_yaml_serves_scoring_and_training(hf_optim, config, saved, scored_rows, tmp_path):
    tiny.pairs(12).rename_column("prompt", "ask").to_json(tmp_path / "all.jsonl")
    file = config(dataset_name=str(tmp_path / "all.jsonl"), dataset_columns={"prompt": "ask"}, test_split_size=0.25)
    hf_optim("score", "--config", file, "--output_dataset", tmp_path / "scored")
    hf_optim("infifpo", "--config", file)
    expected = losses(tmp_path / "out")
    scored_rows.clear()
    flags = "--config", file, "--dataset_name", tmp_path / "scored", "--cache_dir", tmp_path / "new"
    flags += "--overwrite_output_dir", "--source_models"
    for listed in ([], [saved["qwen"]]):
        hf_optim("infifpo", *flags, *listed)
        assert losses(tmp_path / "out") == pytest.approx(expected, rel=1e-4)
    assert {name for name, _ in scored_rows} == {"pivot"}
    with pytest.raises(SystemExit, match="other weights"):
        hf_optim("infifpo", *flags, tiny.save(tmp_path / "qwen", "llama", tiny.tokenizer()))


def test_a_push_uploads_a_usable_model_and_no_token(config, saved, tmp_path):
    secret = "hf_" + "s3cr3t" * 6
    pivot = tiny.save(tmp_path / "pivot", "llama", tiny.tokenizer())
    source = tiny.save(tmp_path / "source", "qwen3", tiny.tokenizer())
    (tmp_path / "source" / "README.md").write_text("---\nlicense: mit\n---\n")
    file = config(
        model_name_or_path=pivot,
        source_models=[{"model": source, "model_init_kwargs": {"token": secret}}],
        model_init_kwargs={"token": secret},
        save_strategy="epoch",
        hub_strategy="checkpoint",
    )
    with hub.serve() as server:
        flags = "--push_to_hub", "--hub_model_id", "someone/fused", "--hub_token", secret
        launch = "-m", "accelerate.commands.launch", "--num_processes", 1
        run(*launch, "recipes/infifpo.py", "--config", file, *flags, env=server.env)

    assert server.authorizations - {None} == {f"Bearer {secret}"}
    on_disk = [file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert not any(
        secret.encode() in data for data in [*server.bodies, *(data for _, data in server.uploads), *on_disk]
    )
    for path, content in server.uploads:
        (tmp_path / "hub" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "hub" / path).write_bytes(content)
    assert (tmp_path / "hub" / "training_args.bin").exists()
    pushed, local = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("hub", "out"))
    assert torch.equal(pushed(IDS).logits, local(IDS).logits)
    assert AutoTokenizer.from_pretrained(tmp_path / "hub").chat_template == tiny.TEMPLATE
    card = ModelCard.load(tmp_path / "hub" / "README.md")
    assert card.data.base_model is None and "infifpo" in card.data.tags
    assert "preference_accuracy" in {result.metric_type for result in card.data.eval_results}
    assert "| Source | source | mit |" in card.text and "2505.13878" in card.text and str(tmp_path) not in str(card)


def test_the_command_runs_from_a_wheel_outside_the_checkout(config, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path / "dist"), versions=["standard"])
    assert "hf_optim/py.typed" in zipfile.ZipFile(wheel).namelist()
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel)
    elsewhere = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site"), "HF_HUB_OFFLINE": "1"}}
    recipes = run("-c", "from hf_optim.utils.files import shipped; print(shipped('recipes'))", **elsewhere).stdout
    assert recipes.startswith(str(tmp_path / "site"))
    run(tmp_path / "site" / "bin" / "hf-optim", "infifpo", "--config", config(), **elsewhere)
    assert "InfiFPO" in (tmp_path / "out" / "README.md").read_text()
