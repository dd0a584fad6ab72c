import copy
import json

import pytest
import torch
from datasets import Dataset
from peft import PromptTuningConfig
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_optim.trainers.constrained import prompts
from hf_optim.trainers.constrained.kl_limit import PenaltyWeights, largest_scale, rows_of_step
from tests import tiny
from tests.processes import launch_two_ranks
from tests.trainers import test_constrained
from tests.trainers.test_constrained import TOKENIZER, lora

PROMPTS, UNSEEN = (tiny.pairs(count, seed=seed, sides=()) for count, seed in ((5, 0), (3, 1)))
LIMIT = 0.02


def build(tmp_path, **options):
    defaults = {"kl_limit": LIMIT, "max_new_tokens": 5, "retained_dataset": PROMPTS, "max_steps": 3}
    return test_constrained.build(tmp_path, **defaults | options)


def naive_kl(initial, model, rows):
    """Each prompt's, from two whole models, one row at a time, in float64."""
    found = []
    for prompt, continuation in zip(rows._prompts, rows.continuations, strict=True):
        ids = torch.tensor([prompt + continuation])
        p, q = (lm(input_ids=ids).logits[0, len(prompt) - 1 : -1].double().softmax(-1) for lm in (initial, model))
        found.append((p.detach() * (p.detach() / q).log()).sum(-1).mean())
    return torch.stack(found)


@pytest.mark.parametrize("architecture", ["qwen2", "gemma_window", "granite"])  # tied, soft-capped and scaled logits
def test_the_divergence_and_its_gradient_are_exact(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "_LOGITS_AT_ONCE", 4 * 304)  # parts that end within a row
    initial = tiny.model(architecture, attention_dropout=0.5).eval()
    trainer = build(tmp_path, model=copy.deepcopy(initial), retained_batch_size=2)
    assert trainer.measure_retained()["retained_kl"] == pytest.approx(0, abs=1e-6)
    model, rows = trainer.model, trainer._limit.rows
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    weights, chosen = torch.tensor([0.5, 2.0, 1.0]).double(), [4, 0, 2]
    expected = naive_kl(initial, model.eval(), rows)[chosen]
    gradients = tiny.gradients(model, expected @ weights)

    model.train()
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    calls = []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(rows.backward(chosen, weights), expected.detach(), atol=1e-5, rtol=0)
    assert_close({name: weight.grad for name, weight in model.named_parameters()}, gradients, atol=1e-4, rtol=1e-3)
    assert len(calls) == 4  # two batches, each computed again for its backward pass


@pytest.mark.parametrize("are_messages", [False, True])
def test_string_prompts_beside_chats_draw_a_warning(are_messages, tmp_path, caplog):
    chats = tiny.pairs(2, conversational=True, sides=("completion",))
    retained = tiny.pairs(2, conversational=are_messages, sides=())
    build(tmp_path, train_dataset=chats, retained_dataset=retained, retained_eval_dataset=retained)
    assert caplog.text.count("get no chat template") == (not are_messages)


def test_each_group_holds_the_limit_and_held_out_prompts_are_reported(tmp_path):
    initial = tiny.model(num_hidden_layers=1)
    groups = {"plain": PROMPTS, "chats": tiny.pairs(2, conversational=True, sides=())}
    data = {"retained_dataset": groups, "retained_eval_dataset": UNSEEN, "eval_dataset": test_constrained.NEW}
    trainer = build(tmp_path, **data)
    before, metrics = trainer.evaluate()["eval_loss"], trainer.train().metrics

    kept, unseen = (naive_kl(initial, trainer.model, rows).detach() for rows in trainer._limit._all_prompts.values())
    expected = {"retained_kl/plain": kept[:5].mean(), "retained_kl/chats": kept[5:].mean()}
    expected |= {"retained_worst": kept.max(), "eval_retained_kl": unseen.mean()}
    assert {name: metrics[name] for name in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, abs=1e-5
    )
    assert 0.99 * LIMIT <= max(kept[:5].mean(), kept[5:].mean()) <= LIMIT
    after = trainer.evaluate()
    assert after["eval_loss"] < before and after["eval_retained_kl"] == metrics["eval_retained_kl"]
    trainer.save_model()
    card = (tmp_path / "out/README.md").read_text()
    assert "The limit is held" in card and "| 3 held-out prompts |" in card


@pytest.mark.slow
def test_the_penalty_teaches_more_than_scaling_a_free_run_down(tmp_path, monkeypatch):
    def loss():
        trainer = build(tmp_path, kl_limit=0.05, max_steps=15, learning_rate=3e-3)
        trainer.train()
        return test_constrained.row_losses(trainer.model, test_constrained.NEW).mean()

    with_penalty = loss()
    monkeypatch.setattr(PenaltyWeights, "weights", torch.zeros(1))
    assert with_penalty < loss() - 0.1


@pytest.mark.parametrize("multiplier", [0.02, 1.0, 10.0])
def test_the_controller_finds_the_multiplier_of_a_quadratic_problem(multiplier):
    """The least −x + λx²/2 is at x = 1/λ, so the limit 1/(2λ²) calls for the weight λ."""
    penalty, limit, x = PenaltyWeights(1), 0.5 / multiplier**2, 0.0
    for step in range(600):
        weight = penalty.weights.item()
        penalty.update(torch.tensor([x * x / 2]).double(), limit, (step + 1) / 600)
        x += 0.1 / multiplier * max(1 - weight * x, -1)  # clipped, as the gradient is
    assert weight == pytest.approx(multiplier, rel=0.15) and 0.8 * limit < x * x / 2 < limit


def test_the_search_for_a_scale():
    assert 0.99 <= 50 * largest_scale(lambda scale: 50 * scale**3) ** 3 <= 1
    assert 0.49 < largest_scale(lambda scale: 0.5 if scale < 0.5 else 2.0) < 0.5
    assert largest_scale(lambda scale: 0.3) == 1 and largest_scale(lambda scale: 1.5 + scale) == 0
    assert 0.99 <= 0.9 * largest_scale(lambda scale: 0.9 * scale**3, may_grow=True) ** 3 <= 1
    assert largest_scale(lambda scale: 0.9 * scale) == largest_scale(lambda scale: 0.5 * scale, may_grow=True) == 1


def test_a_pass_reads_each_prompt_once():
    first, second = (
        [row for step in steps for row in rows_of_step(range(3, 15), step, 4, 0)] for steps in ((0, 1, 2), (3, 4, 5))
    )
    assert sorted(first) == sorted(second) == list(range(3, 15)) and first != second


def test_a_conversation_loses_its_answer_and_a_continuation_ends_at_a_stop_token(tmp_path):
    rows = Dataset.from_list([{"messages": tiny.chat("user", "the cat") + tiny.chat("assistant", "a dog")}])
    trainer = build(tmp_path, retained_dataset=rows)
    trainer.model.generation_config.eos_token_id = list(range(304))
    trainer.measure_retained()
    assert TOKENIZER.decode(trainer._limit.rows._prompts[0]) == test_constrained.ASKED
    assert len(trainer._limit.rows.continuations[0]) == 1


@pytest.mark.parametrize("has_adapter", [pytest.param(False, marks=pytest.mark.slow), True])
def test_it_resumes_bit_for_bit_on_the_same_continuations(has_adapter, saved, tmp_path, monkeypatch):
    def again(model=saved["pivot"]):
        adapter = lora(lora_dropout=0.1) if has_adapter else None
        options = {"save_strategy": "steps", "save_steps": 2, "retained_per_step": 2, "retained_eval_dataset": UNSEEN}
        return build(tmp_path, model=model, peft_config=adapter, gradient_accumulation_steps=2, **options)

    whole, resumed, checkpoint = again(), again(), tmp_path / "out/checkpoint-2"
    whole.train()
    monkeypatch.setattr(prompts, "generate", None)
    for name, weight in resumed.model.named_parameters():
        if "lora_A" in name:  # as if it were drawn with another seed
            weight.data.normal_()
    resumed.train(checkpoint)
    assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)
    assert resumed.retained_metrics == whole.retained_metrics
    if not has_adapter:
        with pytest.raises(ValueError, match="model that the run began with"):
            again(str(checkpoint)).train(checkpoint)
        (checkpoint / "kl_limit.safetensors").unlink()
        with pytest.raises(ValueError, match="missing"):
            again().train(checkpoint)


@pytest.mark.parametrize("has_adapter", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_limit_holds_after_merging_and_rounding(has_adapter, tmp_path):
    name = tiny.save(tmp_path / "model", "llama", TOKENIZER, dtype=torch.bfloat16, num_hidden_layers=1)
    options = {"model_init_kwargs": {"dtype": "float32"}, "kl_limit": 0.002, "export_dtype": "bfloat16"}
    trainer = build(tmp_path, model=name, peft_config=lora() if has_adapter else None, **options)
    trainer.train()
    if has_adapter:
        trainer.merge_adapter()
    else:
        trainer.round_for_export()
    trainer.save_model()
    initial, stored = (AutoModelForCausalLM.from_pretrained(folder) for folder in (name, tmp_path / "out"))
    assert stored.dtype == torch.bfloat16
    found = naive_kl(initial.float(), stored.float(), trainer._limit.rows).mean().item()
    assert 0.0015 < found <= 0.002 and trainer.retained_metrics["retained_kl"] == pytest.approx(found, rel=1e-3)
    assert not list(tmp_path.rglob("kl_limit.*"))


@pytest.mark.slow
def test_the_recipe(hf_optim, saved, tmp_path):
    tiny.pairs(4, sides=("completion",)).to_json(tmp_path / "new.jsonl")
    PROMPTS.rename_column("prompt", "ask").to_json(tmp_path / "kept.jsonl")
    command = ["constrained", "--model_name_or_path", saved["pivot"], "--dataset_name", tmp_path / "new.jsonl"]
    command += ["--output_dir", tmp_path / "out", "--max_steps", 2, "--learning_rate", 0.01, "--use_peft"]
    with pytest.raises(SystemExit, match="`retained_dataset_name`"):
        hf_optim(*command)
    command += ["--retained_dataset_name", tmp_path / "kept.jsonl", "--retained_dataset_columns", "prompt=ask"]
    printed = hf_optim(*command, "--kl_limit", LIMIT, "--max_new_tokens", 4, "--merge_adapter")
    details = json.loads((tmp_path / "out/hf_optim_run.json").read_text())["details"]
    assert (details["retained_rows"], details["held_out_prompts"]) == (4, 1) and 0 < details["retained_kl"] <= LIMIT
    assert f"{details['eval_retained_kl']:.4g} on held-out" in printed


@pytest.mark.slow
def test_a_quantised_model_holds_the_limit_and_is_not_merged(saved, tmp_path):
    pytest.importorskip("bitsandbytes")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": quantization, "bf16": True, "activation_checkpointing": True}
    trainer = build(tmp_path, model=saved["pivot"], peft_config=lora(), **options)
    assert 0.9 * LIMIT < trainer.train().metrics["retained_kl"] <= LIMIT
    with pytest.raises(ValueError, match="quantised"):
        trainer.merge_adapter()


@pytest.mark.slow
def test_two_ranks_match_one_process(tmp_path):
    launch_two_ranks("tests.trainers.constrained_ranks", tmp_path)
    for index, run in enumerate((test_constrained.on_ranks, on_ranks)):
        first, second = (torch.load(tmp_path / f"{rank}.pt")[index] for rank in range(2))
        assert_close(second, first, rtol=0, atol=0)
        assert_close(first, run(tmp_path, 1), rtol=0, atol=1e-4)


def on_ranks(tmp_path, count):
    batch = {"per_device_train_batch_size": 4 // count, "gradient_accumulation_steps": 2, "retained_per_step": 3}
    trainer = build(tmp_path, optim="sgd", learning_rate=0.1, **batch)
    trainer.train()
    return tiny.weights(trainer.model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kl_limit": 0}, "`kl_limit` must be"),
        ({"allowed_increase": 0.1}, "`allowed_increase` belongs"),
        ({"kl_limit": None}, "`max_new_tokens` has no effect"),
        ({"kl_limit": None, "max_new_tokens": 128}, "no answers. Set `kl_limit`"),
        ({"retained_dataset": Dataset.from_dict({"body": ["a"]})}, "no `prompt`"),
        ({"retained_eval_dataset": Dataset.from_dict({"prompt": ["a", ""]})}, "Row 1 of `retained_eval_dataset`"),
        ({"max_length": 7}, "no room for an answer"),
        ({"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}, "prompt learning"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        build(tmp_path, **options)
