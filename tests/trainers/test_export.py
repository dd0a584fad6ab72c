"""The dtype of what trainers and recipes save, and the weights on which "after" is measured."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from hf_optim import PROConfig, PROTrainer
from hf_optim.scoring.checkpoints import Sample, rounding_sums, share_kept
from hf_optim.scoring.sources import Source
from tests import tiny
from tests.trainers.conftest import builder

LARGE, TINY = 1e-2, 1e-7
RECORD = "hf_optim_run.json"


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    """A bf16 checkpoint with tied embeddings."""
    return tiny.save(tmp_path_factory.mktemp("models") / "half", "qwen2", tiny.tokenizer(), dtype=torch.bfloat16)


@pytest.fixture
def build(half, tmp_path):
    return builder(PROTrainer, PROConfig, tmp_path, model=half, train_dataset=tiny.pairs())


def stated(folder):
    """The one dtype that the files, the config, the record and the card agree on."""
    found = {str(t.dtype).removeprefix("torch.") for t in load_file(next(folder.glob("*.safetensors"))).values()}
    found |= {json.loads(file.read_text())["dtype"] for file in (*folder.glob("config.json"), folder / RECORD)}
    (dtype,) = found
    assert f"| Weights | {dtype}" in (folder / "README.md").read_text()
    return dtype


def exported(trainer, folder):
    trainer.args.overwrite_output_dir = True
    trainer.train()
    trainer.save_model()
    return stated(folder / "out")


@pytest.mark.parametrize("size", [1e-6, 1e-4, 1e-3, 1e-2])
def test_samples_tell_the_share_that_whole_tensors_keep(size):
    torch.manual_seed(0)
    before = [(scale * torch.randn(shape)).bfloat16().float() for scale, shape in ((0.1, (512, 1024)), (1, (9000,)))]
    after = [tensor + size * torch.randn_like(tensor) for tensor in before]
    start, end = (torch.cat([tensor.flatten() for tensor in side]) for side in (before, after))
    exact = (end.bfloat16() - start) @ (end - start) / (end - start).square().sum()
    pairs = zip(map(Sample.of, before), map(Sample.of, after), strict=True)
    assert share_kept(rounding_sums(pairs, torch.bfloat16)) == pytest.approx(exact.item(), abs=0.04)


def test_a_bf16_checkpoint_comes_back_in_bf16_while_the_model_and_checkpoints_stay(build, tmp_path):
    trainer = build(save_strategy="epoch", eval_dataset=tiny.pairs(2))
    trainer.train()
    trainer.evaluate()
    live = tiny.weights(trainer.model)
    trainer.save_model()
    assert (stated(tmp_path / "out"), stated(tmp_path / "out" / "checkpoint-2")) == ("bfloat16", "float32")
    assert_close(tiny.weights(trainer.model), live, rtol=0, atol=0)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(tiny.weights(loaded), {name: weight.bfloat16() for name, weight in live.items()}, rtol=0, atol=0)
    assert "lm_head.weight" not in load_file(tmp_path / "out" / "model.safetensors")
    assert "before the weights were rounded to bfloat16" in (tmp_path / "out" / "README.md").read_text()


def test_float32_is_kept_where_rounding_would_erase_the_training(build, tmp_path, warned):
    assert exported(build(learning_rate=TINY), tmp_path) == "float32"
    assert len(warned("export_dtype")) == 1
    assert "load these weights in float32" in (tmp_path / "out" / "README.md").read_text()


def test_a_named_dtype_wins(build, saved, tmp_path, warned):
    assert exported(build(export_dtype="float32"), tmp_path) == "float32"
    assert exported(build(model=saved["pivot"], export_dtype="float16"), tmp_path) == "float16" and not warned("keeps")
    assert exported(build(export_dtype="bfloat16", learning_rate=TINY), tmp_path) == "bfloat16" and warned("keeps")
    with pytest.raises(ValueError, match="export_dtype"):
        build(export_dtype="bf16")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loaded_model_comes_back_in_its_own_dtype(build, half, tmp_path, dtype):
    assert exported(build(model=AutoModelForCausalLM.from_pretrained(half, dtype=dtype)), tmp_path) == dtype


@pytest.mark.parametrize("named", [None, "bfloat16"])
def test_an_adapter_is_saved_as_it_was_trained_unless_a_dtype_is_named(build, tmp_path, named):
    trainer = build(peft_config=LoraConfig(target_modules=["q_proj"]), export_dtype=named)
    assert exported(trainer, tmp_path) == (named or "float32")


def test_what_a_checkpoint_stores_in_float32_stays_so(build, tmp_path):
    model = tiny.model().bfloat16()
    model.model.norm.float()
    model.save_pretrained(tmp_path / "mixed")
    trainer = build(model=str(tmp_path / "mixed"), processing_class=tiny.tokenizer())
    trainer.train()
    trainer.save_model()
    stored = load_file(tmp_path / "out" / "model.safetensors")
    assert [name for name, tensor in stored.items() if tensor.dtype == torch.float32] == ["model.norm.weight"]


@pytest.fixture
def recipe(hf_optim, half, tmp_path):
    """Runs the sft recipe. Returns the held-out loss in its record, and in its summary."""
    tiny.pairs(8, sides=("completion",)).to_json(tmp_path / "rows.jsonl")

    def run(*flags, model=half, folder="out"):
        data = ["--dataset_name", tmp_path / "rows.jsonl", "--eval_dataset_name", tmp_path / "rows.jsonl"]
        quiet = ["--max_steps", 2, "--save_strategy", "no", "--eval_on_start", "--output_dir", tmp_path / folder]
        printed = hf_optim("sft", "--model_name_or_path", model, *data, *quiet, *flags)
        loss = json.loads((tmp_path / folder / RECORD).read_text())["results"]["eval"]["loss"]
        assert f"{loss:.4f} after" in printed
        return loss

    return run


MERGING = ("--use_peft", "--lora_target_modules", "all-linear", "--merge_adapter")


@pytest.mark.parametrize("flags", [(), MERGING], ids=["full", "merged"])
def test_a_recipe_measures_the_weights_that_it_exports(recipe, tmp_path, flags):
    loss = recipe("--learning_rate", LARGE, *flags)
    assert stated(tmp_path / "out") == "bfloat16"
    assert "The trainer measured" not in (tmp_path / "out" / "README.md").read_text()
    assert loss == pytest.approx(recipe("--learning_rate", 0, model=tmp_path / "out", folder="again"), abs=2e-6)


@pytest.mark.parametrize(
    ("flags", "rate", "dtype"),
    [
        ((), TINY, "float32"),
        (("--dtype", "bfloat16"), TINY, "float32"),
        (("--dtype", "bfloat16"), LARGE, "bfloat16"),
        (("--load_in_4bit",), TINY, "float32"),
        (("--load_in_4bit",), LARGE, "bfloat16"),
    ],
)
def test_a_merge_holds_the_adapter(recipe, half, tmp_path, monkeypatch, flags, rate, dtype):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # that path needs wider layers
    recipe("--learning_rate", rate, *MERGING, *flags)
    assert stated(tmp_path / "out") == dtype
    base = AutoModelForCausalLM.from_pretrained(half, dtype=torch.float32)
    start = tiny.weights(base)
    exact = PeftModel.from_pretrained(base, tmp_path / "out" / "adapter").merge_and_unload().state_dict()
    merged = load_file(tmp_path / "out" / "model.safetensors")
    ours, theirs = (torch.cat([(side[name] - start[name]).flatten() for name in start]) for side in (merged, exact))
    assert (ours @ theirs / (theirs @ theirs)).item() == pytest.approx(1, abs=0.03)


def test_evaluate_loads_models_of_two_dtypes_in_float32(hf_optim, half, tmp_path, monkeypatch):
    AutoModelForCausalLM.from_pretrained(half, dtype=torch.float32).save_pretrained(tmp_path / "wide")
    tiny.tokenizer().save_pretrained(tmp_path / "wide")
    tiny.pairs(2).to_json(tmp_path / "rows.jsonl")
    dtypes, open_source = [], Source.open

    def recording(source, *args, **kwargs):
        with source.loaded(torch.device("cpu")) as model:
            dtypes.append(next(model.parameters()).dtype)
        return open_source(source, *args, **kwargs)

    monkeypatch.setattr(Source, "open", recording)
    hf_optim("evaluate", tmp_path / "wide", "--before", half, "--preferences", tmp_path / "rows.jsonl", "--no_card")
    hf_optim("evaluate", half, "--before", half, "--preferences", tmp_path / "rows.jsonl", "--no_card")
    assert dtypes == [torch.float32, torch.float32, torch.bfloat16]
