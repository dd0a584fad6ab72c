import copy
import inspect
from contextlib import suppress

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainingArguments
from trl import SFTConfig, SFTTrainer

from hf_optim import MSAM, ConstrainedConfig, ConstrainedTrainer
from hf_optim.solvers import sip
from tests import tiny

TOKENIZER = tiny.tokenizer()
_ARGUMENTS = inspect.signature(ConstrainedTrainer).parameters.keys() - {"args"}
_FAST = {"activation_checkpointing": False, "pad_to_multiple_of": None}


def token_rows(count, low, high, seed=0):
    """Rows of several lengths, from one part of the vocabulary."""
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(low, high, (5 + index % 3,), generator=generator).tolist() for index in range(count)]
    return Dataset.from_dict({"input_ids": rows, "labels": rows})


NEW, RETAINED = token_rows(8, 0, 10), token_rows(5, 100, 110)


def build(tmp_path, classes=(ConstrainedTrainer, ConstrainedConfig), **options):
    options = {"train_dataset": NEW, "processing_class": TOKENIZER, "max_steps": 8, **_FAST, **options}
    arguments = {name: options.pop(name) for name in _ARGUMENTS & options.keys()}
    if classes[0] is ConstrainedTrainer:
        arguments.setdefault("retained_dataset", RETAINED)
    model = arguments.pop("model", None) or tiny.model(num_hidden_layers=1)
    return classes[0](model, classes[1](**tiny.settings(tmp_path, **options)), **arguments)


def trained(tmp_path, *classes, **options):
    trainer = build(tmp_path, *classes, **options)
    trainer.train()
    return trainer


def row_losses(model, rows=RETAINED):
    return torch.stack([-tiny.naive_logp(model, ids[:1], ids[1:]) / (len(ids) - 1) for ids in rows["input_ids"]])


def lora(**options):
    return LoraConfig(r=4, target_modules="all-linear", **options)


@pytest.mark.parametrize("has_adapter", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_holds_a_limit_that_plain_fine_tuning_breaks(has_adapter, tmp_path, warned):
    start = tiny.model(num_hidden_layers=1)
    optimizer = torch.optim.Adam(start.parameters(), lr=0.01)
    for _ in range(15):  # so that there is something to forget
        optimizer.zero_grad()
        row_losses(start).mean().backward()
        optimizer.step()
    limit = sip.robust_loss(row_losses(start), 0.1).item()

    def options():
        return {
            "model": copy.deepcopy(start),
            "peft_config": lora(lora_alpha=32) if has_adapter else None,
            "max_steps": 10,
        }

    plain, ours = trained(tmp_path, (SFTTrainer, SFTConfig), **options()), build(tmp_path, **options())
    metrics = ours.train().metrics

    assert sip.robust_loss(row_losses(plain.model), 0.1) > 1.1 * limit
    losses = row_losses(ours.model).detach()
    expected = {"loss": sip.robust_loss(losses, 0.1), "limit": limit, "worst": losses.max(), "mean": losses.mean()}
    for name, value in expected.items():
        assert metrics[f"retained_{name}"] == pytest.approx(float(value), abs=1e-4)
    assert ours.state.log_history[-1]["retained_loss"] == metrics["retained_loss"]  # in the printed summary
    assert max(tiny.logged(ours, "retained_loss")) <= 1.01 * limit and not warned()
    before, with_limit, without = (row_losses(model, NEW).mean() for model in (start, ours.model, plain.model))
    assert before - with_limit > 0.7 * (before - without)


@pytest.mark.slow
def test_far_from_the_limit_it_is_the_parent_bit_for_bit(tmp_path):
    options = {"max_steps": 3, "gradient_accumulation_steps": 2, "activation_checkpointing": True}
    plain = trained(tmp_path, (SFTTrainer, SFTConfig), peft_config=lora(lora_dropout=0.2), **options)
    ours = trained(tmp_path, loss_limit=100.0, peft_config=lora(lora_dropout=0.2), **options)
    assert_close(tiny.weights(ours.model), tiny.weights(plain.model), rtol=0, atol=0)
    assert tiny.logged(ours, "mean_token_accuracy") == tiny.logged(plain, "mean_token_accuracy")


@pytest.mark.parametrize("increase", [-0.05, 0.001])
def test_with_sgd_it_takes_the_solvers_steps(increase, tmp_path):
    plain = {"optim": "sgd", "max_grad_norm": 0, "lr_scheduler_type": "constant", "max_corrections": 0}
    rows = NEW.select([0, 3])
    options = {"train_dataset": rows, "max_steps": 4, "learning_rate": 0.2, "retained_batch_size": 2}
    trainer = build(tmp_path, allowed_increase=increase, **plain, **options)
    with suppress(ValueError):  # without corrections it may end over the limit
        trainer.train()
    model = tiny.model(num_hidden_layers=1)
    limit = (1 + increase) * sip.robust_loss(row_losses(model), 0.1).item()

    def at(x):
        def call(**inputs):
            return torch.func.functional_call(model, x, kwargs=inputs)

        call.device = model.device
        return call

    result = sip.minimize(
        lambda x: row_losses(at(x), rows).mean(),
        lambda x: sip.robust_loss(row_losses(at(x)), 0.1) - limit,
        tiny.weights(model),
        step_size=0.2,
        barrier="two_sided",
        share=0.5,
        speed=model.num_parameters() ** 0.5,
        max_steps=4,
    )
    assert result.history["multiplier"][:-1].any()
    assert_close(tiny.weights(trainer.model), result.last_x, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_corrections_hold_the_limit_where_steps_are_too_long_for_the_barrier(tmp_path):
    options = {"learning_rate": 0.05, "max_steps": 4, "lr_scheduler_type": "constant"}
    bare, corrected = build(tmp_path, max_corrections=0, **options), trained(tmp_path, max_corrections=10, **options)
    with pytest.raises(ValueError, match="`max_corrections`"):
        bare.train()
    allowed = 0.01 * tiny.logged(bare, "retained_limit")[0]
    assert max(tiny.logged(corrected, "retained_violation")) <= allowed < max(tiny.logged(bare, "retained_violation"))
    assert any(tiny.logged(corrected, "corrections"))


def test_a_model_that_does_not_hold_the_limit_is_not_delivered(tmp_path):
    trainer = build(tmp_path, loss_limit=0.01, max_steps=1, save_strategy="steps")
    for deliver in (trainer.train, trainer.save_model):
        with pytest.raises(ValueError, match="limit is not held"):
            deliver()
    assert not (tmp_path / "out/model.safetensors").exists()
    assert "**The limit is not held:**" in (tmp_path / "out/checkpoint-1/README.md").read_text()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_the_saved_weights_hold_the_limit_itself(dtype, tmp_path):
    name = tiny.save(tmp_path / "model", "llama", TOKENIZER, dtype=dtype, num_hidden_layers=1)
    options = {"model": name, "model_init_kwargs": {"dtype": "float32"}, "limit_tolerance": 0.05, "max_steps": 3}
    trained(tmp_path, allowed_increase=-0.1, **options).save_model()
    before, after = (AutoModelForCausalLM.from_pretrained(folder).float() for folder in (name, tmp_path / "out"))
    assert sip.robust_loss(row_losses(after), 0.1) <= 0.9 * sip.robust_loss(row_losses(before), 0.1)


@pytest.mark.slow
def test_rounding_must_not_break_the_limit(tmp_path):
    name = tiny.save(tmp_path / "model", "llama", TOKENIZER, dtype=torch.bfloat16, num_hidden_layers=1)
    trainer = trained(tmp_path, model=name, model_init_kwargs={"dtype": "float32"}, loss_limit=100.0, max_steps=2)
    exact, rounded = (row_losses(m).detach() for m in (trainer.model, copy.deepcopy(trainer.model).bfloat16().float()))
    trainer.save_model(tmp_path / "half")
    # One row is retained whose loss the rounding raises, under a limit between its two losses.
    row = int((rounded - exact).argmax())
    limit, rows = float(exact[row] + rounded[row]) / 2, RETAINED.select([row])
    options = {"loss_limit": limit, "retained_dataset": rows, "learning_rate": 0.0, "max_steps": 1}
    tight = build(tmp_path / "tight", model=name, model_init_kwargs={"dtype": "float32"}, **options)
    tight.model.load_state_dict(trainer.model.state_dict())
    tight.train()
    tight.save_model(tmp_path / "whole")
    dtypes = [AutoModelForCausalLM.from_pretrained(tmp_path / folder).dtype for folder in ("half", "whole")]
    assert dtypes == [torch.bfloat16, torch.float32]


@pytest.mark.slow
def test_easy_rows_are_not_forgotten_beneath_a_hard_one(tmp_path):
    model, easy = tiny.model(num_hidden_layers=1), RETAINED.select(range(4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(15):
        optimizer.zero_grad()
        row_losses(model, easy).mean().backward()
        optimizer.step()
    start = row_losses(model).mean().item()
    trainer = trained(tmp_path, model=model, allowed_increase=0.02)
    assert row_losses(trainer.model).mean() <= 1.0201 * start


def text_loss(model, before, text):
    """The mean loss on `text` alone."""
    start, whole = (TOKENIZER(part, add_special_tokens=False).input_ids for part in (before, before + text))
    return -tiny.naive_logp(model, start, whole[len(start) :]).item() / (len(whole) - len(start))


ASKED = "<s><turn>user\nthe cat</s>\n<turn>assistant\n"


@pytest.mark.parametrize(
    ("row", "before"),
    [
        ({"text": "a red dog"}, "<s>"),
        ({"prompt": tiny.chat("user", "the cat"), "completion": tiny.chat("assistant", "a red dog")}, ASKED),
        ({"messages": tiny.chat("user", "a red dog")}, "<s><turn>user\n"),
    ],
)
def test_the_limit_is_on_the_text_and_not_on_eos_or_the_template(row, before, tmp_path):
    trainer = build(tmp_path, retained_dataset=Dataset.from_list([row]))
    expected = text_loss(trainer.model, before, "a red dog")
    assert trainer.measure_retained()["retained_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_learning_to_stop_buys_no_room_for_forgetting(tmp_path):
    new, kept = (Dataset.from_dict({"text": [text] * 4}) for text in ("the bird", "a red dog"))
    trainer = build(tmp_path, train_dataset=new, retained_dataset=kept, allowed_increase=0.02, learning_rate=0.03)
    start = text_loss(trainer.model, "<s>", "a red dog")
    trainer.train()
    assert text_loss(trainer.model, "<s>", "a red dog") <= 1.02 * start


@pytest.mark.slow
def test_it_resumes_bit_for_bit_with_the_first_limit(saved, tmp_path):
    def again(**changes):
        options = {"save_strategy": "steps", "save_steps": 3, "max_steps": 5, "learning_rate": 0.05, **changes}
        return build(tmp_path, model=saved["pivot"], peft_config=lora(lora_dropout=0.1), **options)

    whole, resumed, checkpoint = again(), again(), tmp_path / "out/checkpoint-3"
    whole.train()
    resumed.train(checkpoint)
    assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)
    assert resumed.measure_retained() == whole.measure_retained()
    assert "The limit is held" in (tmp_path / "out/checkpoint-5/README.md").read_text()

    for name, value in {
        "retained_dataset": RETAINED.select(range(4)),
        "regularization": 1.0,
        "loss_limit": 50.0,
    }.items():
        with pytest.raises(ValueError, match=name):
            again(**{name: value}).train(checkpoint)
    (checkpoint / "hf_optim_run.json").unlink()
    with pytest.raises(ValueError, match="not a ConstrainedTrainer's"):
        resumed.train(checkpoint)


@pytest.mark.slow
def test_the_report_is_of_the_best_model_when_that_is_loaded(tmp_path):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 2}
    trainer = build(tmp_path, eval_dataset=NEW, load_best_model_at_end=True, greater_is_better=True, **options)
    metrics = trainer.train().metrics
    first, last = tiny.logged(trainer, "retained_loss")
    assert metrics["retained_loss"] == first != last


def mean_answer_loss(model, rows):
    return sum(text_loss(model, "<s>" + row["prompt"], row["completion"]) for row in rows) / len(rows)


def test_retained_prompts_are_not_scored_whatever_the_train_rows_are(tmp_path):
    rows = tiny.pairs(3, sides=("completion",))
    data = {"retained_dataset": rows, "retained_eval_dataset": rows.select([1])}
    trainer = build(tmp_path, train_dataset=Dataset.from_dict({"text": ["a cat"]}), **data)
    metrics, expected = trainer.measure_retained(), [mean_answer_loss(trainer.model, part) for part in data.values()]
    assert [metrics["retained_mean"], metrics["eval_retained_loss"]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_groups_of_text_rows_beside_packed_training_rows(tmp_path):
    groups = {"answers": tiny.pairs(3, sides=("completion",)), "others": tiny.pairs(2, seed=1, sides=("completion",))}
    rows = tiny.pairs(8, seed=2, sides=("completion",))
    trainer = build(tmp_path, train_dataset=rows, retained_dataset=groups, packing=True, max_length=64, max_steps=2)
    trainer.train()
    means = torch.tensor([mean_answer_loss(trainer.model, group) for group in groups.values()])
    assert trainer.measure_retained()["retained_loss"] == pytest.approx(sip.robust_loss(means, 0.1).item(), abs=1e-4)
    trainer.save_model()
    assert "5 retained rows in 2 groups" in (tmp_path / "out/README.md").read_text()


@pytest.mark.slow
def test_a_quantised_model_keeps_its_adapter_in_float32(saved, tmp_path):
    pytest.importorskip("bitsandbytes")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"peft_config": lora(), "quantization_config": quantization, "bf16": True, "max_steps": 2}
    trainer = trained(tmp_path, model=saved["pivot"], **options)
    assert {weight.dtype for weight in tiny.weights(trainer.model).values()} == {torch.float32}
    assert trainer.measure_retained()["retained_violation"] < 0.01 * tiny.logged(trainer, "retained_limit")[0]


def on_ranks(tmp_path, count):
    """For the test of two ranks in test_kl_limit.py."""
    options = {"optim": "sgd", "learning_rate": 0.3, "max_steps": 3, "allowed_increase": -0.05}
    trainer = trained(tmp_path, per_device_train_batch_size=8 // count, **options)
    assert trainer.args.world_size == count
    return tiny.weights(trainer.model)


@pytest.mark.slow
def test_it_keeps_the_parents_constructor_and_takes_its_configs(tmp_path):
    ours, parents = (list(inspect.signature(kind).parameters.values()) for kind in (ConstrainedTrainer, SFTTrainer))
    assert [item.name for item in ours if item.kind is not item.KEYWORD_ONLY] == [item.name for item in parents]
    for kind in (SFTConfig, TrainingArguments):
        data = {"train_dataset": NEW, "retained_dataset": RETAINED, "processing_class": TOKENIZER}
        trainer = ConstrainedTrainer(tiny.model(), kind(**tiny.settings(tmp_path, max_steps=1)), **data)
        initial = trainer.measure_retained()["retained_loss"]
        assert trainer.train().metrics["retained_limit"] == initial and trainer.args.learning_rate == 1e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_limit": 0}, "`loss_limit` must be"),
        ({"loss_limit": 1.0, "allowed_increase": 0.1}, "Both `loss_limit` and `allowed_increase`"),
        ({"allowed_increase": -1}, "`allowed_increase` must be"),
        ({"regularization": 0}, "`regularization` must be"),
        ({"barrier_share": 2}, "`barrier_share` must be"),
        ({"fp16": True}, "fp16"),
        ({"fsdp": True}, "`fsdp` is not supported"),
        ({"optim": "lomo"}, "`optim='lomo'` is not supported"),
        ({"optimizer": "sadl"}, "`optimizer='sadl'` is not supported"),
        ({"optimizer_cls_and_kwargs": (MSAM.factory, {})}, "MSAM is not supported"),
        ({"optimizer": "sara", "optimizer_kwargs": {"per_layer": True}, "max_grad_norm": 0}, "`per_layer` is not"),
        ({"retained_dataset": Dataset.from_dict({"text": ["a", None]})}, "Row 1 .* has no `text`"),
        ({"retained_dataset": RETAINED.select([])}, "`retained_dataset` has no rows"),
        ({"retained_dataset": {"a": RETAINED.to_iterable_dataset()}}, r"`retained_dataset\['a'\]` must be"),
        ({"retained_dataset": Dataset.from_dict({"body": ["a"]})}, r"columns \['body'\]"),
        ({"retained_dataset": Dataset.from_dict({"input_ids": [[1, 2], [3]]})}, "Row 1 .* no token to score"),
        ({"max_length": 6}, "Row 2 .* has 7 tokens"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        trained(tmp_path, **options)


def test_half_precision_weights_and_a_broken_model_are_refused(tmp_path):
    with pytest.raises(ValueError, match="round to nothing"):
        build(tmp_path, model=tiny.model().bfloat16())
    trainer = build(tmp_path)
    trainer.model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="retained row 0"):
        trainer.train()
