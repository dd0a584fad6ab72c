import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_optim.synthesis import merge_checkpoints, merge_models
from tests import tiny


def relatives(architecture="llama", dtype=torch.float32):
    long = tiny.model(architecture).to(dtype)
    short = copy.deepcopy(long)
    for weight in short.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return long, short


def assert_blend(merged, long, short, weight=0.8):
    assert merged.state_dict().keys() == long.keys()
    for name, tensor in merged.state_dict().items():
        expected = weight * long[name].double() + (1 - weight) * short[name].double()
        torch.testing.assert_close(tensor, expected.to(long[name].dtype))


def test_the_worked_example_and_the_two_ends():
    long, short = relatives()
    for model, values, count in ((long, [1, -2, 0.5], 3), (short, [0, 3, 0.5], 8)):
        model.model.norm.weight.data[:3] = torch.tensor(values)
        model.register_buffer("count", torch.tensor(count))
    before = copy.deepcopy([long.state_dict(), short.state_dict()])
    merged = merge_models(long, short)
    assert merged.model.norm.weight[:3].tolist() == pytest.approx([0.8, -1, 0.5]) and merged.count.item() == 3
    torch.testing.assert_close(tiny.weights(merge_models(long, short, weight=1)), tiny.weights(long), rtol=0, atol=0)
    torch.testing.assert_close(tiny.weights(merge_models(long, short, weight=0)), tiny.weights(short), rtol=0, atol=0)
    torch.testing.assert_close([long.state_dict(), short.state_dict()], before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("qwen2", torch.bfloat16), ("llama", torch.float32), ("mixtral", torch.float32)]
)
def test_models_folders_and_differently_cut_shards_agree(tmp_path, architecture, dtype):
    long, short = relatives(architecture, dtype)
    long.save_pretrained(tmp_path / "long", max_shard_size="20KB")
    short.save_pretrained(tmp_path / "short", max_shard_size="45KB")
    tiny.tokenizer().save_pretrained(tmp_path / "long")
    folder = merge_checkpoints(tmp_path / "long", tmp_path / "short", tmp_path / "merged")
    assert len(list(folder.glob("*.safetensors"))) > 1 and AutoTokenizer.from_pretrained(folder).chat_template
    routes = (
        (long, short),
        (tmp_path / "long", tmp_path / "short"),
        (long, tmp_path / "short"),
        (tmp_path / "long", short),
    )
    for merged in (AutoModelForCausalLM.from_pretrained(folder), *(merge_models(*route) for route in routes)):
        assert_blend(merged, long.state_dict(), short.state_dict())
        assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == (architecture == "qwen2")
    with pytest.raises(ValueError, match="not empty"):
        merge_checkpoints(tmp_path / "long", tmp_path / "short", folder)


def test_an_old_checkpoint_merges_with_a_new_one(tmp_path):
    """GPT-2's has no prefix, and stores its mask. The other stores its tied head."""
    long, short = relatives("gpt2")
    long.save_pretrained(tmp_path / "long")
    short.save_pretrained(tmp_path / "short")
    old = {k.removeprefix("transformer."): v for k, v in load_file(tmp_path / "long" / "model.safetensors").items()}
    save_file(
        {k: v.clone() for k, v in old.items()} | {"h.0.attn.bias": torch.ones(2)},
        tmp_path / "long" / "model.safetensors",
    )
    save_file({k: v.clone() for k, v in short.state_dict().items()}, tmp_path / "short" / "model.safetensors")
    merged = AutoModelForCausalLM.from_pretrained(
        merge_checkpoints(tmp_path / "long", tmp_path / "short", tmp_path / "m")
    )
    assert_blend(merged, long.state_dict(), short.state_dict())


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("qwen2", {"target_modules": "all-linear", "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    ],
)
def test_an_adapter_as_the_short_model(tmp_path, architecture, options):
    tiny.model(architecture).save_pretrained(tmp_path / "long")
    long = AutoModelForCausalLM.from_pretrained(tmp_path / "long")
    original = copy.deepcopy(long.state_dict())
    short = get_peft_model(long, LoraConfig(task_type="CAUSAL_LM", **options))
    for weight in short.parameters():
        weight.data += 0.02 * torch.randn_like(weight) * weight.requires_grad
    short.save_pretrained(tmp_path / "short")
    expected = copy.deepcopy(short).merge_and_unload().state_dict()
    folder = merge_checkpoints(tmp_path / "long", tmp_path / "short", tmp_path / "merged")
    for merged in (
        merge_models(long, short),
        merge_models(tmp_path / "long", short),
        merge_models(tmp_path / "long", tmp_path / "short"),
        AutoModelForCausalLM.from_pretrained(folder),
    ):
        assert_blend(merged, original, expected)
        assert all(weight.requires_grad for weight in merged.parameters())
    torch.testing.assert_close(short.merge_and_unload().state_dict(), expected)


@pytest.mark.parametrize(
    ("short", "message"),
    [
        (lambda: tiny.model(vocab_size=310), r"embed_tokens.weight: \[304, 32\] in the long model, \[310, 32\]"),
        (lambda: tiny.model(num_hidden_layers=1), r"layers.1.*absent in the short"),
        (lambda: tiny.model(tie_word_embeddings=True), "lm_head.weight.*tied in the short"),
        (lambda: tiny.model("granite"), "llama and granite"),
        (
            lambda: get_peft_model(tiny.model(), LoraConfig(target_modules=["q_proj"], use_dora=True)),
            "merge_and_unload",
        ),
    ],
)
def test_incompatible_models_are_refused(short, message):
    with pytest.raises(ValueError, match=message):
        merge_models(tiny.model(), short())


def test_other_vocabularies_are_refused_and_strangers_get_a_warning(saved, tmp_path, warned):
    shuffled = tiny.save(tmp_path / "shuffled", "llama", tiny.tokenizer(shuffle_seed=1))
    with pytest.raises(ValueError, match="tokens differently"):
        merge_checkpoints(saved["pivot"], shuffled, tmp_path / "merged")
    assert not (tmp_path / "merged").exists() and not warned("ancestor")
    merge_models(tiny.model(), tiny.model(seed=1))
    assert warned("no common ancestor")
    with pytest.raises(ValueError, match="weight"):
        merge_models(*relatives(), weight=1.5)


@pytest.mark.parametrize(("named", "dtype"), [(None, torch.float32), ("float16", torch.float16)])
def test_a_merge_that_bf16_would_round_away_is_in_float32_unless_a_dtype_is_named(tmp_path, warned, named, dtype):
    long, short = relatives("qwen2", torch.bfloat16)
    for ours, theirs in zip(long.parameters(), short.parameters(), strict=True):
        theirs.data = torch.nextafter(ours.data, torch.full_like(ours, 9))  # a fifth of this step rounds to nothing
    long.save_pretrained(tmp_path / "long", max_shard_size="20KB")
    short.save_pretrained(tmp_path / "short")
    folder = merge_checkpoints(tmp_path / "long", tmp_path / "short", tmp_path / "merged", dtype=named)
    for merged in (AutoModelForCausalLM.from_pretrained(folder), merge_models(long, short, dtype=named)):
        assert merged.config.dtype == dtype
        assert_blend(merged, copy.deepcopy(long).to(dtype).state_dict(), short.state_dict())
    assert len(warned("keeps only 0%")) == (0 if named else 2)


def test_a_merge_replaces_another_model_only_when_asked_and_never_its_inputs(saved, tmp_path):
    folder = tmp_path / "merged"
    get_peft_model(tiny.model(), LoraConfig(target_modules=["q_proj"])).save_pretrained(folder)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"adapter_config\.json.*overwrite_output_dir"):
        merge_checkpoints(saved["pivot"], saved["pivot"], folder)
    merge_checkpoints(saved["pivot"], saved["pivot"], folder, overwrite_output_dir=True)
    assert (folder / "notes.txt").exists() and not list(folder.glob("adapter*"))
    with pytest.raises(ValueError, match="which this run reads"):
        merge_checkpoints(folder, saved["pivot"], folder, overwrite_output_dir=True)
    expected = AutoModelForCausalLM.from_pretrained(saved["pivot"]).state_dict()
    assert_blend(AutoModelForCausalLM.from_pretrained(folder), expected, expected)
