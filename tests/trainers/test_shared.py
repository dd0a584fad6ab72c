"""What every preference trainer owes its users."""

import copy
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from bitsandbytes.nn import Linear4bit
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback

from tests import tiny

SGD = {"optim": "sgd", "max_grad_norm": 0, "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}


def lora(**options):
    return LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], **options)


def policy(kind, saved):
    """The trainer's arguments for each way of handing over a policy."""
    if kind in ("named", "lora"):
        return {"peft_config": lora(lora_dropout=0.1) if kind == "lora" else None}
    if kind == "prompt_tuning":
        return {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}
    model = (
        tiny.model(attention_dropout=0.5) if kind == "built" else AutoModelForCausalLM.from_pretrained(saved["pivot"])
    )
    if kind == "edited":
        model.lm_head.weight.data *= 1.5
    if kind == "trained_adapter":
        torch.manual_seed(0)
        model = get_peft_model(model, lora(init_lora_weights=False))
    return {"model": model, "processing_class": tiny.tokenizer()}


def reference_logps(metrics, beta):
    return [metrics[f"eval_logps/{side}"] - metrics[f"eval_rewards/{side}"] / beta for side in ("chosen", "rejected")]


@pytest.mark.parametrize("kind", ["named", "loaded", "built", "edited", "lora", "trained_adapter", "prompt_tuning"])
def test_the_reference_is_the_model_as_handed_over_and_never_moves(any_trainer, saved, cache_dir, tmp_path, kind):
    unseen = tiny.pairs(seed=1)
    untrained = any_trainer(cache_dir=str(tmp_path / "other_cache"), **policy(kind, saved)).evaluate(unseen)
    trainer = any_trainer(**policy(kind, saved))
    assert len(list(cache_dir.rglob("*.safetensors"))) == (kind in ("built", "edited"))
    trainer.train()
    first = trainer.state.log_history[0]
    assert [first["rewards/chosen"], first["rewards/rejected"]] == pytest.approx([0, 0], abs=1e-4)

    trained = tiny.weights(trainer.model)
    metrics = trainer.evaluate(unseen)
    assert abs(metrics["eval_rewards/chosen"]) > 1e-4
    assert reference_logps(metrics, trainer.args.beta) == pytest.approx(reference_logps(untrained, trainer.args.beta))
    assert_close(tiny.weights(trainer.model), trained, rtol=0, atol=0)
    assert trainer.ref_model is None and "ref" not in getattr(trainer.model, "peft_config", {})


def test_first_rewards_are_zero_under_autocast(any_trainer):
    trainer = any_trainer(bf16=True, max_steps=1, precompute_ref_batch_size=4, train_dataset=tiny.pairs(4))
    trainer.train()
    assert tiny.logged(trainer, "rewards/chosen")[0] == pytest.approx(0, abs=1e-4)


def test_a_given_reference_is_used(any_trainer):
    reference, rows = tiny.model(seed=7), tiny.pairs(1)
    trainer = any_trainer(ref_model=reference)
    expected = [
        tiny.naive_text_logp(reference, tiny.tokenizer(), rows[0]["prompt"], rows[0][s])[0].item()
        for s in ("chosen", "rejected")
    ]
    assert reference_logps(trainer.evaluate(rows), trainer.args.beta) == pytest.approx(expected, rel=1e-5)


def test_a_lost_initial_policy_is_an_error_not_a_new_reference(any_trainer, saved, cache_dir):
    trainer = any_trainer(**policy("built", saved))
    trainer.train()
    shutil.rmtree(cache_dir / "initial_weights")
    with pytest.raises(ValueError, match="ref_model"):
        trainer.evaluate(tiny.pairs(seed=1))


def test_accumulation_does_not_change_the_update(any_trainer):
    """Fourteen rows end in a window of 4 + 2."""
    results = []
    for batch, accumulation in ((8, 1), (4, 2)):
        options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation, **SGD}
        trainer = any_trainer(train_dataset=tiny.pairs(14), **options)
        trainer.train()
        results.append((tiny.weights(trainer.model), tiny.logged(trainer, "loss"), tiny.logged(trainer, "grad_norm")))
    assert_close(*results, rtol=1e-4, atol=1e-6)


def test_neither_the_cache_nor_precomputing_nor_padding_alters_the_run(any_trainer):
    runs = []
    for options in ({}, {}, {"precompute_ref_log_probs": True}, {"pad_to_multiple_of": 64}):
        trainer = any_trainer(per_device_train_batch_size=3, num_train_epochs=2, learning_rate=1e-3, **options)
        trainer.train()
        runs.append(tiny.logged(trainer, "loss"))
    assert runs[0] == runs[1] == runs[2] == pytest.approx(runs[3], rel=1e-4)


@pytest.mark.parametrize(("rows", "batch"), [(1, 4), (3, 1), (7, 3)])
def test_odd_batches_give_finite_metrics(any_trainer, rows, batch):
    options = {"per_device_train_batch_size": batch, "train_sampling_strategy": "group_by_length"}
    trainer = any_trainer(train_dataset=tiny.pairs(rows), **options)
    trainer.train()
    assert len(tiny.logged(trainer, "loss")) == math.ceil(rows / batch)
    assert all(math.isfinite(value) for entry in trainer.state.log_history for value in entry.values())


@pytest.mark.parametrize("kind", ["named", "built", "lora"])
def test_resuming_is_exact_and_skips_a_half_written_checkpoint(any_trainer, saved, tmp_path, kind):
    options = {"num_train_epochs": 3, "save_strategy": "steps", "save_steps": 1, "disable_dropout": kind == "named"}
    unbroken = any_trainer(**options, **policy(kind, saved))
    unbroken.train()
    for step in (5, 6):
        shutil.rmtree(tmp_path / "out" / f"checkpoint-{step}")
    (tmp_path / "out" / "checkpoint-4" / "trainer_state.json").write_text("{")
    resumed = any_trainer(**options, **policy(kind, saved))
    resumed.train(resume_from_checkpoint=True)
    assert_close(tiny.weights(resumed.model), tiny.weights(unbroken.model), rtol=0, atol=0)
    for name in ("loss", "num_tokens"):
        assert tiny.logged(resumed, name) == tiny.logged(unbroken, name)
    assert resumed.evaluate(tiny.pairs(seed=1))["eval_loss"] == unbroken.evaluate(tiny.pairs(seed=1))["eval_loss"]


def test_a_mixture_of_experts_resumes_with_its_experts(pro, tmp_path):
    """Transformers saves them under other names than they have in memory."""
    options = {"model": tiny.save(tmp_path / "moe", "mixtral", tiny.tokenizer()), "save_strategy": "steps"}
    unbroken, resumed = (pro(save_steps=1, **options) for _ in range(2))
    unbroken.train()
    resumed.train(resume_from_checkpoint=tmp_path / "out" / "checkpoint-1")
    assert_close(tiny.weights(resumed.model), tiny.weights(unbroken.model), rtol=0, atol=0)
    reloaded = type(resumed.model).from_pretrained(tmp_path / "out" / "checkpoint-2")
    assert_close(tiny.weights(reloaded), tiny.weights(unbroken.model), rtol=0, atol=0)


def test_resuming_with_the_checkpoint_as_the_reference_is_refused(any_trainer, tmp_path):
    any_trainer(save_strategy="steps", save_steps=1).train()
    checkpoint = str(tmp_path / "out" / "checkpoint-1")
    with pytest.raises(ValueError, match="initial model"):
        any_trainer(model=checkpoint).train(resume_from_checkpoint=checkpoint)


def test_resuming_is_refused_only_if_the_loss_has_changed(pro):
    pro(save_strategy="steps", save_steps=1, max_steps=1, score_range=(1, 10)).train()
    pro(max_steps=1, score_range=(1, 10)).train(resume_from_checkpoint=True)
    with pytest.raises(ValueError, match="score_range"):
        pro(max_steps=1, score_range=(1, 5)).train(resume_from_checkpoint=True)


def test_qlora_learns_and_scoring_leaves_its_gradients_alone(any_trainer, tmp_path, monkeypatch):
    # Pretend to be a CPU on which the first pass in eval mode repacks the weights.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    folder = tiny.save(tmp_path / "wide", "llama", tiny.tokenizer(), hidden_size=64, head_dim=16)
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"model": folder, "quantization_config": quantization, "num_train_epochs": 3, **SGD}
    gradients = []
    for _ in ("scores the reference", "finds it in the cache"):
        trainer = any_trainer(peft_config=lora(), **options)
        gradients.append(tiny.gradients(trainer.model, tiny.first_batch_loss(trainer)))
    assert any(isinstance(module, Linear4bit) for module in trainer.model.modules())
    assert_close(*gradients, rtol=0, atol=0)
    before = trainer.evaluate(tiny.pairs())["eval_loss"]
    trainer.train()
    assert trainer.evaluate(tiny.pairs())["eval_loss"] < before
    assert math.isfinite(trainer.evaluate(tiny.pairs(seed=1))["eval_loss"])


def test_the_router_loss_is_added(any_trainer):
    def evaluate(coefficient):
        options = {"model": tiny.model("mixtral"), "processing_class": tiny.tokenizer()}
        return any_trainer(router_aux_loss_coef=coefficient, **options).evaluate(tiny.pairs())

    weighted, plain = evaluate(None), evaluate(0.0)
    assert weighted["eval_loss"] == pytest.approx(plain["eval_loss"] + 0.5 * weighted["eval_aux_loss"], rel=1e-5)


def test_long_rows_are_counted_in_one_warning(any_trainer, warned):
    rows = tiny.pairs(1).add_item({"prompt": "the cat " * 30, "chosen": " a", "rejected": " the"})
    rows = rows.add_item({"prompt": "a", "chosen": " the cat" * 30, "rejected": " dog"})
    trainer = any_trainer(train_dataset=rows, max_length=40)
    trainer.train()
    (warning,) = warned("truncated")
    assert "3 rows" in warning and "1 were truncated" in warning and "1 were dropped" in warning and "row 1" in warning
    assert len(trainer.train_dataset) == 2 and math.isfinite(tiny.logged(trainer, "loss")[0])


def test_a_tokenizer_without_bos_or_template_trains(any_trainer, saved):
    trainer = any_trainer(model=saved["gpt2"], train_dataset=tiny.pairs(4, conversational=True), max_steps=5)
    trainer.train()
    assert tiny.logged(trainer, "loss")[-1] < tiny.logged(trainer, "loss")[0]
    trainer.save_model()
    row, tokenizer = trainer.train_dataset[0], AutoTokenizer.from_pretrained(trainer.args.output_dir)
    assert tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] == row["prompt_ids"]


def test_a_transform_is_applied_once(any_trainer):
    rows = tiny.pairs().with_transform(lambda batch: {**batch, "prompt": [f"today {p}" for p in batch["prompt"]]})
    prompt_ids = any_trainer(train_dataset=rows).train_dataset[0]["prompt_ids"]
    assert tiny.tokenizer().decode(prompt_ids) == f"<s>today {tiny.pairs()[0]['prompt']}"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_completion_without_a_verdict_is_left_unused_beside_pairs(pro, hybrid_cot, streamed):
    rows = tiny.pairs().add_column("completion", [" the cat"] * 8)
    for build in (pro, hybrid_cot):
        trainer = build(train_dataset=rows.to_iterable_dataset() if streamed else rows, max_steps=1)
        assert [row["completion_ids"] for row in trainer.train_dataset] == build().train_dataset[:]["completion_ids"]


def test_the_record_holds_the_saved_weights_result_on_the_held_out_rows(any_trainer, tmp_path):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "rewards/margins", "greater_is_better": False, "max_steps": 3}
    trainer = any_trainer(eval_dataset=tiny.pairs(), **options)
    trainer.train()
    trainer.evaluate(tiny.pairs(seed=1))
    trainer.save_model()
    record = json.loads((tmp_path / "out" / "hf_optim_run.json").read_text())
    assert record["steps"] == record["results"]["eval"]["step"] == 1
    assert record["results"]["eval"]["loss"] == trainer.evaluate()["eval_loss"]


def test_predictions_keep_their_order_under_length_grouping(any_trainer):
    trainers = any_trainer(), any_trainer(train_sampling_strategy="group_by_length")
    assert_close(*(trainer.predict(tiny.pairs(20)).predictions for trainer in trainers))


def test_evaluation_keeps_no_logits_and_names_its_metrics(any_trainer):
    held_out = {"a": tiny.pairs(3, seed=1), "b": tiny.pairs(5, seed=2)}
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = any_trainer(eval_dataset=held_out, metric_for_best_model="eval_b_rewards/margins", **options)
    trainer.train()
    assert trainer.state.best_metric == pytest.approx(trainer.evaluate(held_out["b"])["eval_rewards/margins"])
    output = trainer.predict(held_out["b"])
    assert output.predictions.shape == (5, 2)
    assert output.predictions[:, 0].mean() == pytest.approx(output.metrics["test_logps/chosen"])


@pytest.mark.parametrize("tied", [False, True])
def test_the_export_reloads_with_stock_transformers(any_trainer, tmp_path, tied):
    trainer = any_trainer(model=tiny.save(tmp_path / "m", "llama", tiny.tokenizer(), tie_word_embeddings=tied), seed=3)
    trainer.train()
    trainer.save_model()
    reloaded, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), torch.tensor([[1, 2, 3]])
    assert torch.equal(reloaded(ids).logits, trainer.model.eval()(ids).logits)
    assert (reloaded.lm_head.weight is reloaded.model.embed_tokens.weight) == tied
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.TEMPLATE
    record = json.loads(Path(tmp_path, "out", "hf_optim_run.json").read_text())
    assert (record["seed"], record["global_batch_size"], record["args"]["learning_rate"]) == (3, 4, 1e-2)
    assert torch.__version__.startswith(record["versions"]["torch"])  # which may lack a suffix such as +cu130


def test_a_copy_of_the_model_runs_its_own_weights(any_trainer):
    duplicate = copy.deepcopy(any_trainer().model)
    duplicate.lm_head.weight.data.zero_()
    assert not duplicate(torch.tensor([[1, 2]])).logits.any()


def test_optimizers(any_trainer, saved):
    trainer = any_trainer(peft_config=lora(), optimizer_cls_and_kwargs=(torch.optim.RMSprop, {}))
    trainer.train()
    assert isinstance(trainer.optimizer.optimizer, torch.optim.RMSprop)
    model = AutoModelForCausalLM.from_pretrained(saved["pivot"])
    with pytest.raises(ValueError, match="optimizer_cls_and_kwargs"):
        any_trainer(model=model, peft_config=lora(), optimizers=(torch.optim.SGD(model.parameters()), None))


def test_a_loss_that_is_not_finite_stops_the_run(any_trainer):
    class Poison(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.lm_head.weight.data[0] = torch.nan

    with pytest.raises(FloatingPointError, match=r"step 2, on the rows \[4, 5, 6, 7\]"):
        any_trainer(callbacks=[Poison], **SGD).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_dataset": tiny.pairs().remove_columns("rejected")}, "rejected"),
        ({"eval_dataset": tiny.pairs().remove_columns("rejected")}, "eval data"),
        ({"train_dataset": tiny.pairs().select([])}, "no rows|empty"),
        ({"train_dataset": tiny.pairs().add_item({"prompt": "a", "chosen": "b", "rejected": None})}, "[Rr]ow 8"),
        ({"max_length": 2}, "Raise `max_length`"),
        ({"model": "./no/such/pivot"}, "spelling"),
        ({"eval_strategy": "epoch"}, "eval_dataset"),
        ({"data_collator": print}, "data_collator"),
        ({"sync_ref_model": True, "peft_config": lora()}, "sync_ref_model"),
        ({"loss_type": ["robust"], "label_smoothing": 0.5}, "label_smoothing|loss_type"),
        ({"loss_type": ["aot"], "use_weighting": True}, "use_weighting|loss_type"),
        ({"loss_type": ["apo_zero"], "f_divergence_type": "js_divergence"}, "loss_type|f_divergence_type"),
        ({"fsdp": True}, "fsdp"),
        ({"beta": "1e-1"}, "In YAML"),
    ],
)
def test_bad_input_is_refused_before_any_scoring(any_trainer, scored_rows, options, message):
    with pytest.raises(ValueError, match=message):
        any_trainer(**options)
    assert not scored_rows
