import random

import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from peft import LoraConfig, PrefixTuningConfig
from torch import nn
from transformers import AutoModelForMaskedLM, BitsAndBytesConfig, RobertaConfig, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from hf_optim import PaZO, PaZOConfig, PaZOMixin, PaZOTrainer, PROConfig, PROTrainer
from hf_optim.trainers.pazo.smoothing import smoothed
from tests import tiny
from tests.optim.cases import assert_equal
from tests.optim.test_guidance import classifier
from tests.processes import launch_two_ranks

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
MEZO_RATE = {"learning_rate": 1e-4, "relative_lr": False}


class ForwardOnlySFTTrainer(PaZOMixin, SFTTrainer):
    pass


class ForwardOnlyPROTrainer(PaZOMixin, PROTrainer):
    pass


@pytest.fixture(autouse=True)
def no_backward(monkeypatch):
    monkeypatch.setattr(torch.autograd, "backward", lambda *args, **kwargs: pytest.fail("a backward pass ran"))


def choice_rows(count=16, choices=(" cat", " dog"), ending=""):
    """The label is told by the prompt's last word."""
    rng = random.Random(0)
    labels = [index % 2 for index in range(count)]
    prompts = [f"{tiny.sentence(rng, 1, 4)} {('red', 'small')[label]}{ending}" for label in labels]
    return Dataset.from_dict({"prompt": prompts, "choices": [list(choices)] * count, "label": labels})


def completion_rows(count=16):
    return tiny.pairs(count, sides=("completion",))


def token_rows(count=16):
    ids = torch.randint(300, (count, 8), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(torch.arange(8) > torch.arange(count)[:, None] % 7 + 1, -100)  # unequal lengths
    return Dataset.from_dict({"input_ids": ids.tolist(), "labels": labels.tolist()})


def masked_model():
    tokenizer = tiny.tokenizer(340, adds_eos=True)
    tokenizer.add_special_tokens({"mask_token": "[MASK]"})
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    config = RobertaConfig(vocab_size=350, initializer_range=0.2, pad_token_id=tokenizer.pad_token_id, **sizes)
    torch.manual_seed(0)
    return AutoModelForMaskedLM.from_config(config), tokenizer


def build(tmp_path, rows, model=None, settings=(), **kwargs):
    args = PaZOConfig(**tiny.settings(tmp_path, **{"learning_rate": None, "logging_steps": 50, **dict(settings)}))
    kwargs.setdefault("processing_class", None if isinstance(model, str) else tiny.tokenizer())
    return PaZOTrainer(model or tiny.model(), args, train_dataset=rows, eval_dataset=rows, **kwargs)


@pytest.mark.parametrize("choices", [(" cat", " dog"), (" cat", " small house today", " dog and")])
def test_a_choice_scores_the_mean_log_probability_of_its_tokens(choices, tmp_path):
    rows, model, tokenizer = choice_rows(6, choices), tiny.model("granite", 350), tiny.tokenizer(340)
    ids = [[tokenizer(text, add_special_tokens=False).input_ids for text in row["choices"]] for row in rows]
    prompts = tokenizer(list(rows["prompt"])).input_ids
    scores = [[tiny.naive_logp(model, p, c).item() / len(c) for c in row] for p, row in zip(prompts, ids, strict=True)]
    expected, labels = torch.tensor(scores).log_softmax(1), torch.tensor(list(rows["label"]))
    assert (max(map(len, ids[0])) == 1) == (len(choices) == 2)
    options = {"processing_class": tokenizer, "compute_metrics": lambda p: {"rows": len(p.label_ids)}}
    result = build(tmp_path, rows, model, **options).predict(rows)
    torch.testing.assert_close(torch.tensor(result.predictions), expected, atol=1e-4, rtol=0)
    assert result.metrics["test_loss"] == pytest.approx(nn.functional.nll_loss(expected, labels).item(), abs=1e-4)
    assert result.metrics["test_accuracy"] == pytest.approx((expected.argmax(1) == labels).float().mean().item())
    assert result.metrics["test_rows"] == 6


def test_a_masked_model_scores_the_choices_logits_at_the_mask(tmp_path):
    (model, tokenizer), rows = masked_model(), choice_rows(5, ending="<mask> today")
    words, expected = [tokenizer(word).input_ids[1] for word in rows[0]["choices"]], []
    for prompt in rows["prompt"]:
        ids = torch.tensor([tokenizer(prompt.replace("<mask>", "[MASK]")).input_ids])
        expected.append(model.eval()(ids).logits[ids == tokenizer.mask_token_id][0, words].log_softmax(0))
    predictions = build(tmp_path, rows, model, processing_class=tokenizer).predict(rows).predictions
    torch.testing.assert_close(torch.tensor(predictions), torch.stack(expected), atol=1e-4, rtol=0)


def test_a_completions_loss_is_the_mean_over_its_tokens(tmp_path):
    rows, model = completion_rows(4), tiny.model()
    logps, lengths = zip(*(tiny.naive_text_logp(model, tiny.tokenizer(), **row) for row in rows), strict=True)
    assert build(tmp_path, rows, model).evaluate()["eval_loss"] == pytest.approx(-sum(logps).item() / sum(lengths))


def test_rows_may_differ_in_their_choices_and_name_their_label(tmp_path):
    rows = [
        {"prompt": tiny.chat("user", "a cat"), "choices": ["dog", "bird", "red house"], "label": "red house"},
        {"prompt": tiny.chat("user", "a dog"), "choices": ["cat", "bird"], "label": "cat"},
    ]
    result = build(tmp_path, rows).predict(rows)
    assert result.label_ids.tolist() == [2, 0] and result.predictions[1, 2] == -100
    assert torch.tensor(result.predictions).exp().sum(1).tolist() == pytest.approx([1, 1])


def test_predict_needs_no_labels_and_takes_formatted_rows(tmp_path):
    rows = choice_rows(4)
    trainer = build(tmp_path, rows.with_format("torch"))
    result = trainer.predict(rows.remove_columns("label"))
    assert (result.predictions == trainer.predict(rows).predictions).all() and "test_loss" not in result.metrics


def test_long_prompts_lose_what_is_farthest_from_the_answer(tmp_path, warned):
    model, tokenizer = masked_model()
    rows = [{"prompt": "a" + " red" * 20 + " cat<mask> bird", "choices": [" cat", " dog"], "label": 0}]
    collate = build(tmp_path, rows, model, {"max_length": 6}, processing_class=tokenizer).data_collator
    assert tokenizer.decode(collate(rows)["input_ids"][0]) == "<s> red cat[MASK] bird</s>"
    rows[0]["prompt"] = "a" + " red" * 20 + " bird"
    collate = build(
        tmp_path, rows, tiny.model(vocab_size=350), {"max_length": 4}, processing_class=tokenizer
    ).data_collator
    assert tokenizer.decode(collate(rows)["tokens"].input_ids[0]) == " red red bird"
    assert warned("1 train rows are cut to 6 tokens") and warned("1 train rows are cut to 4 tokens")


@pytest.mark.parametrize(
    "mode",
    [
        "full",
        "bf16",
        "lora",
        "prefix",
        "4-bit",
        "masked",
        pytest.param("masked lora", marks=pytest.mark.slow),
        "accuracy",
    ],
)
def test_the_defaults_learn_and_frozen_weights_stay(mode, saved, tmp_path, warned):
    is_random = mode in ("prefix", "masked lora")  # where no layer that could be guided is trained
    rows, settings = choice_rows(), {"max_steps": 150 if is_random else 20, "per_device_train_batch_size": 16}
    lora = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    kwargs = {
        "lora": {"peft_config": lora},
        "prefix": {"peft_config": PrefixTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM")},
        "4-bit": {"peft_config": lora, "quantization_config": BitsAndBytesConfig(load_in_4bit=True)},
        "masked lora": {"peft_config": LoraConfig(r=4)},
    }.get(mode, {})
    settings |= {"bf16": {"model_init_kwargs": {"dtype": "bfloat16"}}, "accuracy": {"objective": "accuracy"}}.get(
        mode, {}
    )
    model = saved["pivot"]
    if mode == "accuracy":  # the untrained model mostly prefers the other order
        rows = choice_rows(choices=(" dog", " cat"))
    if "masked" in mode:
        (model, kwargs["processing_class"]), rows = masked_model(), choice_rows(ending="<mask>")
    trainer = build(tmp_path, rows, model, settings, **kwargs)
    frozen = {
        name: weight.data.clone() for name, weight in trainer.model.named_parameters() if not weight.requires_grad
    }
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    if mode == "accuracy":
        assert after["eval_accuracy"] > before["eval_accuracy"] + 0.1
    else:
        assert after["eval_loss"] < before["eval_loss"] - 0.1
    assert_equal({name: trainer.model.get_parameter(name).data for name in frozen}, frozen)
    assert all(weight.grad is None for weight in trainer.model.parameters())
    assert bool(warned("only random directions")) == is_random != trainer._pazo()._is_guided


def accuracy_in_numpy(outputs, labels, num_items_in_batch=None):
    return float((outputs.logits.cpu().numpy().argmax(1) != labels.cpu().numpy()).mean())


@pytest.mark.parametrize("loss_func", [None, accuracy_in_numpy])
def test_a_new_head_learns_from_its_loss_or_from_a_metric(loss_func, tmp_path):
    ids = torch.randint(10, (24, 3), generator=torch.Generator().manual_seed(0))
    rows = Dataset.from_dict({"input_ids": ids.tolist(), "label": (ids[:, 0] % 3).tolist()})
    settings = {"max_steps": 25, "per_device_train_batch_size": 24}
    (trainer := build(tmp_path, rows, classifier(), settings, compute_loss_func=loss_func)).train()
    result = trainer.predict(rows)
    assert (result.predictions.argmax(1) == result.label_ids).mean() > 0.7  # of three classes


def regression_rows(scale, offset):
    ids = torch.randint(10, (24, 3), generator=torch.Generator().manual_seed(0))
    return Dataset.from_dict({"input_ids": ids.tolist(), "label": (scale * (ids[:, 0] % 3 - 1.0) + offset).tolist()})


@pytest.mark.parametrize(("scale", "offset"), [(100, 500), (0.01, 0)])
def test_a_regression_learns_targets_of_any_scale(scale, offset, tmp_path):
    rows, settings = regression_rows(scale, offset), {"max_steps": 40, "per_device_train_batch_size": 24}
    (trainer := build(tmp_path / "new", rows, classifier(num_labels=1), settings)).train()
    assert trainer.evaluate(rows)["eval_loss"] < 0.3 * torch.tensor(rows["label"][:]).var()

    trained = tiny.weights(trainer.model)
    build(tmp_path / "again", rows, trainer.model, {"max_steps": 1, "learning_rate": 0.0}).train()
    assert_equal(tiny.weights(trainer.model), trained)  # a head that has learnt is not rescaled


def test_each_output_starts_at_its_own_scale_and_a_constant_one_is_known_at_once(tmp_path):
    rows = regression_rows(1, 0).map(lambda row: {"label": [100 * row["label"], 7 + row["label"], 500.0]})
    model = classifier()
    model.config.problem_type = "regression"
    (trainer := build(tmp_path, rows, model, {"max_steps": 1, "learning_rate": 0.0})).train()
    outputs, targets = map(torch.tensor, trainer.predict(rows)[:2])
    torch.testing.assert_close(outputs.mean(0), targets.mean(0))
    torch.testing.assert_close(outputs.std(0)[:2], 0.1 * targets.std(0)[:2])


def test_a_regression_resumes_at_its_scale(tmp_path):
    settings, ends = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}, []
    for checkpoint in (None, tmp_path / "out" / "checkpoint-2"):
        trainer = build(tmp_path, regression_rows(100, 500), classifier(num_labels=1), settings)
        trainer.train(checkpoint)
        ends.append(tiny.weights(trainer.model))
    assert_equal(*ends)


def test_an_error_count_gets_the_gradient_of_its_mean_under_noise():
    scores = torch.tensor([[0.0, 1.0, -torch.inf], [0.5, 0.0, -torch.inf]], requires_grad=True)
    for seed in range(50):
        errors = smoothed(lambda scores: (scores.argmax(1) != 0).sum(), scores, seed)
        (gradient,) = torch.autograd.grad(errors, scores)
        scores.grad = gradient / 50 + (0 if scores.grad is None else scores.grad)
    # A row is wrong with the probability Φ(margin / √2).
    slopes = torch.distributions.Normal(0, 2**0.5).log_prob(torch.tensor([1.0, -0.5])).exp()
    torch.testing.assert_close(scores.grad[:, :2], torch.stack([-slopes, slopes], 1), atol=0.04, rtol=0)
    assert errors.item() == 1


def test_options_of_random_directions_are_pointed_out_when_steps_are_guided(tmp_path, warned):
    build(tmp_path, token_rows(), settings={"directions": 2, "max_steps": 1}).train()
    assert warned("`directions` applies to random directions")
    args = SFTConfig(**tiny.settings(tmp_path, max_steps=1))
    options = {"processing_class": tiny.tokenizer(), "pazo_kwargs": {"probe_size": 0.1}}
    ForwardOnlySFTTrainer(tiny.model(), args, train_dataset=token_rows(), **options).train()
    assert warned("`probe_size` applies to random directions")


@pytest.mark.parametrize(("targets", "is_slow"), [(None, True), ("all-linear", False)])
def test_an_adapter_that_is_not_guided_is_pointed_out_beside_a_guided_head(targets, is_slow, tmp_path, warned):
    rows = token_rows(4).remove_columns("labels").add_column("label", [0, 1, 2, 1])
    build(tmp_path, rows, classifier(), peft_config=LoraConfig(task_type="SEQ_CLS", target_modules=targets)).train()
    assert bool(warned("only random directions")) == is_slow


@pytest.mark.parametrize("rows", [choice_rows, completion_rows, token_rows])
def test_accumulation_gives_the_large_batchs_update(rows, tmp_path):
    ends = []
    for size in (6, 2):  # the last step is short
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 6 // size}
        trainer = build(tmp_path, rows(), settings={**settings, **MEZO_RATE, "probe_size": 0.01})
        trainer.train()
        ends.append(tiny.weights(trainer.model))
    torch.testing.assert_close(*ends, atol=1e-6, rtol=0)
    assert not ends[0]["model.embed_tokens.weight"].allclose(tiny.model().model.embed_tokens.weight, atol=1e-5)


def guided_trainers(folder, **settings):
    yield "text", build(folder, completion_rows(), settings=settings)
    rows = token_rows().remove_columns("labels").add_column("label", [0, 1, 2, 1] * 4)
    yield "new head", build(folder, rows, classifier(), settings)
    yield "regression", build(folder, regression_rows(3, 5).take(16), classifier(num_labels=1), settings)


def test_accumulation_gives_the_large_batchs_guided_steps(tmp_path):
    parts = guided_trainers(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    for (_, whole), (_, accumulated) in zip(guided_trainers(tmp_path), parts, strict=True):
        whole.train()
        accumulated.train()
        torch.testing.assert_close(tiny.weights(accumulated.model), tiny.weights(whole.model), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_two_ranks_match_one_process_and_random_directions_exchange_only_scalars(tmp_path):
    launch_two_ranks("tests.trainers.pazo_ranks", tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_equal(second, first)
    # The largest is a step's loss, pickled, which the ranks compare when they log.
    assert first["largest message"] <= 64 and not first["is wrapped"]
    for rows in (choice_rows, completion_rows, token_rows):
        trainer = build(tmp_path, rows(), settings={**MEZO_RATE, "probe_size": 0.01})
        trainer.train()
        torch.testing.assert_close(first[rows.__name__], tiny.weights(trainer.model), atol=1e-6, rtol=0)
    for name, trainer in guided_trainers(tmp_path):
        trainer.train()
        for way in ("replicated", "sharded"):
            torch.testing.assert_close(first[name, way], tiny.weights(trainer.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("preconditioner", ["guided", "tensor"])
def test_it_resumes_bit_for_bit(preconditioner, saved, tmp_path):
    settings, ends = {"max_steps": 26, "save_strategy": "steps", "save_steps": 23, "preconditioner": preconditioner}, []
    for checkpoint in (None, tmp_path / "out" / "checkpoint-23"):
        trainer = build(tmp_path, choice_rows(), saved["pivot"], settings)
        trainer.train(checkpoint)
        ends.append(tiny.weights(trainer.model))
    assert_equal(*ends)


def test_dropout_is_off_in_probes(tmp_path):
    ends = []
    for rate in (0.0, 0.5):
        trainer = build(tmp_path, token_rows(), tiny.model("gpt2", resid_pdrop=rate, attn_pdrop=rate))
        trainer.train()
        ends.append(tiny.weights(trainer.model))
    assert_equal(*ends)


class Regression(nn.Linear):
    def forward(self, x, labels=None):
        return {"logits": super().forward(x)[:, 0]}


def test_any_model_learns_any_objective_and_saves(tmp_path):
    def misses(outputs, labels, num_items_in_batch=None):
        return (outputs["logits"] - labels).abs().mul(100).round().mean().item() / 100  # its gradient is zero

    x = torch.randn(32, 3, generator=torch.Generator().manual_seed(0))
    rows = [{"x": point, "labels": point.sum()} for point in x]
    args = TrainingArguments(
        **tiny.settings(tmp_path, max_steps=200, learning_rate=0.1, per_device_train_batch_size=32)
    )
    options = {
        "compute_loss_func": misses,
        "optimizer_cls_and_kwargs": (PaZO.factory, {"probe_size": 0.1, "relative_lr": False}),
    }
    trainer = PaZOTrainer(args=args, model_init=lambda: Regression(3, 1), train_dataset=rows, **options)
    trainer.train()
    assert trainer.evaluate(rows)["eval_loss"] < 0.2
    trainer.save_model()
    torch.testing.assert_close(trainer.model.weight.detach(), torch.ones(1, 3), atol=0.1, rtol=0)
    assert ModelCard.load(tmp_path / "out" / "README.md").data.pipeline_tag is None


def test_the_mixin_on_sft_takes_pazo_trainers_steps_and_counts_tokens_once(tmp_path):
    settings = tiny.settings(tmp_path, learning_rate=1e-4, gradient_accumulation_steps=2, lr_scheduler_type="constant")
    options = {"train_dataset": token_rows(), "processing_class": tiny.tokenizer()}
    pazo = {"probe_size": 0.01, "preconditioner": "tensor", "relative_lr": False}
    mixed = ForwardOnlySFTTrainer(tiny.model(), SFTConfig(**settings), pazo_kwargs=pazo, **options)
    plain = PaZOTrainer(tiny.model(), PaZOConfig(**settings, **pazo), **options)
    for trainer in (mixed, plain):
        trainer.train()
    torch.testing.assert_close(tiny.weights(mixed.model), tiny.weights(plain.model), atol=2e-6, rtol=0)
    assert tiny.logged(mixed, "num_tokens")[:2] == [64, 128]
    assert not tiny.logged(mixed, "grad_norm") and all(tiny.logged(mixed, "slope_rms"))


@pytest.mark.parametrize("kind", ["full", "lora", "stream"])
def test_the_mixin_aligns_with_pro(kind, saved, tmp_path, warned):
    pairs, settings = tiny.pairs(4), tiny.settings(tmp_path, max_steps=10, logging_steps=5)
    del settings["learning_rate"]
    trainer = ForwardOnlyPROTrainer(
        saved["pivot"],
        args=PROConfig(**settings),
        train_dataset=pairs.to_iterable_dataset() if kind == "stream" else pairs,
        eval_dataset=pairs,
        peft_config=LoraConfig(r=4, target_modules="all-linear") if kind == "lora" else None,
    )
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    assert after["eval_loss"] < before["eval_loss"] - 0.03 and after["eval_rewards/margins"] > 0.05
    assert warned("PaZO takes a relative rate")
    assert (
        tiny.logged(trainer, "num_tokens")[0]
        == 5 * trainer.data_collator(list(trainer.eval_dataset))["tokens"].num_tokens
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"label": 2}, "`label` must be one of the choices"),
        ({"label": -1}, "`label` is missing"),
        ({"label": None}, "`label` is missing"),
        ({"choices": [" cat"]}, "at least two texts"),
        ({"choices": [" cat", " cat"]}, "the same tokens"),
    ],
)
def test_a_bad_row_is_refused_by_its_number(row, message, tmp_path):
    rows = choice_rows(4).to_list()
    rows[3] |= row
    with pytest.raises(ValueError, match=f"Row 3 of the train data: .*{message}"):
        build(tmp_path, rows)


@pytest.mark.parametrize(
    ("rows", "message"),
    [(choice_rows(), "with one <mask>"), (choice_rows(2, (" a cat", " dog"), "<mask>"), "one token")],
)
def test_a_masked_model_needs_a_mask_and_single_tokens(rows, message, tmp_path):
    model, tokenizer = masked_model()
    with pytest.raises(ValueError, match=message):
        build(tmp_path, rows, model, processing_class=tokenizer)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fp16": True}, "Load the model in float16"),
        ({"max_grad_norm": 0.5}, "no gradient to clip"),
        ({"optim": "sgd"}, "the optimizer is PaZO"),
        ({"preconditioner": "best"}, "`preconditioner` must be one of"),
        ({"objective": "accuracy"}, "needs rows with choices"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        build(tmp_path, completion_rows(), settings=settings)


@pytest.mark.parametrize("column", ["text", "messages"])
def test_whole_texts_have_the_loss_of_trls_sft_even_when_cut(column, saved, tmp_path):
    pairs = tiny.pairs(6, conversational=column == "messages")
    rows = Dataset.from_list([{column: row["prompt"] + row["chosen"]} for row in pairs])
    settings = tiny.settings(tmp_path, max_length=14 if column == "text" else 38)
    ours, theirs = (
        kind(saved["pivot"], SFTConfig(**settings), train_dataset=rows, eval_dataset=rows).evaluate()["eval_loss"]
        for kind in (PaZOTrainer, SFTTrainer)
    )
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize("option", [{"packing": True}, {"assistant_only_loss": True}, {"completion_only_loss": False}])
def test_what_only_trls_sft_can_do_is_refused(option, saved, tmp_path):
    with pytest.raises(ValueError, match=f"{next(iter(option))}.*PaZOMixin"):
        PaZOTrainer(saved["pivot"], SFTConfig(**tiny.settings(tmp_path, **option)), train_dataset=completion_rows())


def test_the_mixin_resumes_on_one_of_our_trainers(saved, tmp_path):
    ends = []
    for checkpoint in (None, tmp_path / "out" / "checkpoint-1"):
        args = PROConfig(**tiny.settings(tmp_path, save_strategy="steps", save_steps=1))
        trainer = ForwardOnlyPROTrainer(saved["pivot"], args=args, train_dataset=tiny.pairs())
        trainer.train(checkpoint)
        ends.append(tiny.weights(trainer.model))
    assert_equal(*ends)


def test_the_wrong_pairing_of_trainer_and_optimizer_is_refused(tmp_path):
    model = tiny.model()
    with pytest.raises(ValueError, match="AdamW needs gradients"):
        build(tmp_path, token_rows(), model, optimizers=(torch.optim.AdamW(model.parameters()), None))
    with pytest.raises(ValueError, match="before `peft_config`"):
        build(tmp_path, token_rows(), model, optimizers=(PaZO(model, 1e-6), None), peft_config=LoraConfig())
    with pytest.raises(ValueError, match="use `PaZOTrainer`"):
        Trainer(
            model, TrainingArguments(**tiny.settings(tmp_path)), optimizers=(PaZO(model, 1e-6), None)
        ).optimizer.step()


def test_the_default_rate_typed_out_is_the_default(tmp_path):
    ends = []
    for settings in ({}, {"learning_rate": 0.005}):
        (trainer := build(tmp_path, token_rows(), settings=settings)).train()
        ends.append(tiny.weights(trainer.model))
    assert_equal(*ends)


def test_the_rate_is_relative_in_any_config_and_a_tiny_one_is_pointed_out(tmp_path, warned):
    args = TrainingArguments(**tiny.settings(tmp_path, learning_rate=1e-6, max_steps=1))
    (trainer := PaZOTrainer(tiny.model(), args, train_dataset=token_rows())).train()
    assert trainer.optimizer.defaults.items() >= {"lr": 1e-6, "relative_lr": True}.items()
    assert warned("`relative_lr=False`")


def test_pazos_options_cannot_contradict_the_config(tmp_path):
    args = SFTConfig(**tiny.settings(tmp_path, learning_rate=1e-3))
    options = {"train_dataset": token_rows(), "processing_class": tiny.tokenizer()}
    with pytest.raises(ValueError, match="`learning_rate`"):
        ForwardOnlySFTTrainer(tiny.model(), args, pazo_kwargs={"lr": 1e-2}, **options)


def test_a_named_model_is_exported_in_its_checkpoints_dtype(tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path / "half")
    tiny.tokenizer().save_pretrained(tmp_path / "half")
    args = PaZOConfig(**tiny.settings(tmp_path, learning_rate=1e-2, max_steps=2))
    trainer = PaZOTrainer(tmp_path / "half", args, train_dataset=tiny.pairs(sides=("completion",)))
    trainer.train()
    trainer.save_model()
    exported = type(trainer.model).from_pretrained(args.output_dir)
    assert (trainer.model.dtype, exported.dtype) == (torch.float32, torch.bfloat16)
