import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from hf_optim import SourceModel
from hf_optim.scoring import checkpoints
from hf_optim.scoring.rendering import Example
from hf_optim.scoring.sources import resolve_sources
from tests import tiny

CPU = torch.device("cpu")


def score(spec, cache_dir):
    (source,) = resolve_sources([spec])
    encoded = source.encoder.encode(Example("the cat", [" sees a small dog"]))
    return source.scoring_pass(cache_dir, CPU, None)([encoded], 1, source.name)[0].item()


def naive(model):
    return tiny.naive_text_logp(model, tiny.tokenizer(), "the cat", " sees a small dog")[0].item()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("fast_bfloat16", [False, True])
def test_a_source_stays_in_its_checkpoints_dtype(tmp_path, cache_dir, monkeypatch, fast_bfloat16, tied):
    monkeypatch.setattr(checkpoints, "has_fast_bfloat16", lambda device: fast_bfloat16)
    folder = tiny.save(tmp_path / "m", "llama", tiny.tokenizer(), dtype=torch.bfloat16, tie_word_embeddings=tied)
    assert {weight.dtype for weight in checkpoints.Checkpoint(folder).load(CPU).parameters()} == {torch.bfloat16}
    expected = naive(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    assert score(folder, cache_dir) == pytest.approx(expected, rel=2e-2 if fast_bfloat16 else 1e-6)


@pytest.mark.parametrize("option", ["load_in_4bit", "load_in_8bit"])
def test_quantised_sources_have_scores_of_their_own(tmp_path, cache_dir, option):
    folder = tiny.save(tmp_path / "m", "llama", tiny.tokenizer(), hidden_size=64, head_dim=16, initializer_range=0.05)
    exact, rough = score(folder, cache_dir), score({"model": folder, "model_init_kwargs": {option: True}}, cache_dir)
    assert rough != exact and rough == pytest.approx(exact, rel=0.05)


def test_an_adapter_folder(saved, tmp_path, cache_dir):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(saved["pivot"]), config)
    model.save_pretrained(tmp_path / "adapter")
    assert score(tmp_path / "adapter", cache_dir) == pytest.approx(naive(model), rel=1e-5)


def test_a_loaded_source_is_left_as_it_was(cache_dir):
    model = tiny.model(attention_dropout=0.5).train()
    found = score(SourceModel(model, processing_class=tiny.tokenizer()), cache_dir)
    assert model.training and all(weight.requires_grad for weight in model.parameters())
    assert found == pytest.approx(naive(model.eval()), rel=1e-5)


def test_names_are_distinct(saved):
    names = [
        source.name for source in resolve_sources([saved["qwen"], saved["qwen"], {"model": saved["gpt2"], "name": "x"}])
    ]
    assert names == ["qwen", "qwen_2", "x"]


@pytest.mark.parametrize(
    ("auto_class", "model_type"), [(AutoModelForMaskedLM, "bert"), (AutoModelForSequenceClassification, "gpt2")]
)
def test_other_kinds_of_model_are_refused(tmp_path, auto_class, model_type):
    config = AutoConfig.for_model(model_type, vocab_size=304, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    model = auto_class.from_config(config)
    model.save_pretrained(tmp_path / "m")
    for source in (tmp_path / "m", SourceModel(model, processing_class=tiny.tokenizer())):
        with pytest.raises(ValueError, match="not a causal language model"):
            resolve_sources([source])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("./no/such/folder", "Check the spelling"),
        ({"modle": "x"}, "Did you mean 'model'"),
        ({"name": "x"}, "needs a `model`"),
    ],
)
def test_mistakes_are_named(source, message):
    with pytest.raises(ValueError, match=message):
        resolve_sources([source])


@pytest.mark.parametrize(("lost", "message"), [("*.safetensors", "holds no weights"), ("tokenizer*", "tokenizer")])
def test_incomplete_folders_are_refused(saved, tmp_path, lost, message):
    shutil.copytree(saved["gpt2"], tmp_path / "m", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(ValueError, match=message):
        resolve_sources([tmp_path / "m"])


def test_damaged_weights_and_misspelt_options_are_found_without_loading(saved, tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'load_in_4bit'"):
        resolve_sources([{"model": saved["gpt2"], "model_init_kwargs": {"load_in_4bits": True}}])
    file = Path(shutil.copytree(saved["gpt2"], tmp_path / "m"), "model.safetensors")
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(ValueError, match="damaged"):
        resolve_sources([tmp_path / "m"])
    file.rename(file.with_name("pytorch_model.bin"))
    with pytest.raises(ValueError, match="use_safetensors"):
        resolve_sources([tmp_path / "m"])


def test_an_option_that_switches_something_off_is_part_of_the_key(tmp_path, cache_dir):
    folder = tiny.save(tmp_path / "m", "granite", tiny.tokenizer(), tie_word_embeddings=True, mlp_bias=False)
    plain, changed = folder, {"model": folder, "model_init_kwargs": {"residual_multiplier": 0.0}}
    assert score(plain, cache_dir) != score(changed, cache_dir)


def test_a_missing_head_is_refused_not_made_up(saved, tmp_path, cache_dir):
    file = Path(shutil.copytree(saved["pivot"], tmp_path / "m"), "model.safetensors")
    save_file({name: value.clone() for name, value in load_file(file).items() if "lm_head" not in name}, file)
    with pytest.raises(ValueError, match="lm_head"):
        score(tmp_path / "m", cache_dir)
