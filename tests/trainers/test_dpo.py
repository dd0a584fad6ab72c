"""`hf_optim.DPOTrainer` in the place of TRL's."""

import copy
import inspect
import math

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig
from trl.trainer.dpo_trainer import DataCollatorForPreference

import hf_optim
from hf_optim.losses.dpo import LOSSES
from tests import tiny
from tests.trainers.conftest import builder
from tests.trainers.test_fast_path import SGD, train

ROWS = tiny.ragged_pairs()
ONE_STEP = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 0.1, **SGD}
SYNC = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.6, "num_train_epochs": 2}
OPTIONS = {
    **{name: {"loss_type": [name], "label_smoothing": 0.1} for name in [*LOSSES, "sft"]},
    "udpo without smoothing": {"loss_type": ["udpo"]},
    "rpo": {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 1]},
    "mpo": {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1]},
    "forward_kl": {"f_divergence_type": "forward_kl"},
    "js_divergence": {"f_divergence_type": "js_divergence", "loss_type": ["ipo"]},
    "alpha_divergence": {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.7},
    "ld_alpha": {"ld_alpha": 0.3, "loss_type": ["sigmoid", "sft"]},
    "use_weighting": {"use_weighting": True, "loss_type": ["sigmoid", "sft"]},
    "keep_end": {"truncation_mode": "keep_end", "max_length": 14},
    "sync_ref_model": SYNC,
    "all that cut": {"truncation_mode": "keep_end", "max_length": 24, "ld_alpha": 0.3, **SYNC},
    "torch_compile": {"torch_compile": True, "torch_compile_backend": "eager"},
}


@pytest.fixture
def build(tmp_path):
    """A function from a package to its `DPOTrainer`, with TRL's config and a reference near the policy."""

    def trainer_of(package, **options):
        model, reference = tiny.model(initializer_range=0.1), tiny.model(initializer_range=0.1)
        reference.lm_head.weight.data *= 0.9
        defaults = {"model": model, "ref_model": reference, "train_dataset": ROWS, "processing_class": tiny.tokenizer()}
        trainer_class = getattr(package, "DPOTrainer", package)
        return builder(trainer_class, trl.DPOConfig, tmp_path, **defaults, **ONE_STEP)(**options)

    return trainer_of


def is_packed(shapes):
    return all(rows == 1 for rows, _ in shapes)


def test_every_loss_of_trl_is_there():
    listed = next(field for field in trl.DPOConfig.__dataclass_fields__.values() if field.name == "loss_type")
    assert all(f"'{name}'" in listed.metadata["help"] for name in LOSSES) and len(LOSSES) + 1 == 16
    ours, theirs = (list(inspect.signature(package.DPOTrainer).parameters) for package in (hf_optim, trl))
    assert ours[: len(theirs)] == theirs


@pytest.mark.filterwarnings("ignore:The `'keep_end'`")
@pytest.mark.parametrize("name", OPTIONS)
def test_trls_update_on_the_packed_path(build, name):
    options = OPTIONS[name]
    ours = build(hf_optim, **options)
    found, shapes = train(ours)
    theirs = build(trl, **{key: value for key, value in options.items() if not key.startswith("torch_compile")})
    expected, _ = train(theirs)
    assert is_packed(shapes) and (found - expected).norm() < 1e-3 * expected.norm()
    for metric in ("loss", "rewards/chosen", "logps/rejected"):
        assert tiny.logged(ours, metric) == pytest.approx(tiny.logged(theirs, metric), rel=1e-3, abs=1e-5)


TRANSCRIPT = "\n\nHuman: the cat\n\nAssistant:"


@pytest.mark.parametrize(
    "row",
    [
        {"system": "today", "input": "a bird", "prompt": "the cat", "chosen": " sees a dog", "rejected": " and"},
        {"chosen": TRANSCRIPT + " sees a dog", "rejected": TRANSCRIPT + " red"},
    ],
    ids=["unused columns", "transcripts"],
)
def test_rows_that_trl_accepts_are_read_as_there(build, row):
    (ours,), (theirs,) = (
        build(package, train_dataset=Dataset.from_list([row])).train_dataset for package in (hf_optim, trl)
    )
    assert [ours["prompt_ids"], *ours["completion_ids"]] == [
        theirs[f"{part}_ids"] for part in ("prompt", "chosen", "rejected")
    ]


def test_a_script_may_change_the_trainers_attributes(build):
    updates = []
    for package in (hf_optim, trl):
        trainer = build(package)
        trainer.beta, trainer.loss_types, trainer.loss_weights = 0.5, ["ipo", "hinge"], [1, 2]
        updates.append(train(trainer)[0])
    assert (updates[0] - updates[1]).norm() < 1e-3 * updates[1].norm()


def test_a_callback_cannot_move_a_reference_that_has_scored(build):
    trainer = build(hf_optim)
    assert isinstance(trainer.ref_model, torch.nn.Module)
    trainer.add_callback(trl.SyncRefModelCallback(trainer.ref_model, trainer.accelerator))
    with pytest.raises(ValueError, match="sync_ref_model"):
        trainer.train()


@pytest.mark.parametrize("loss", ["sigmoid", "aot", "sft"])
def test_only_a_loss_of_each_row_is_regrouped(build, loss):
    _, shapes = train(build(hf_optim, loss_type=[loss], per_device_train_batch_size=1, gradient_accumulation_steps=8))
    assert (len(shapes) < 8) == (loss == "sigmoid")


def test_hybrid_cot_takes_the_same_options(build):
    options = {"loss_type": ["apo_zero", "hinge"], "ld_alpha": 0.5, "use_weighting": True, **SYNC}
    (found, _), (expected, _) = train(build(hf_optim.HybridCoTTrainer, **options)), train(build(trl, **options))
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_compiled_blocks_do_not_recompile_for_each_shape(build):
    graphs = []
    torch.compiler.reset()
    trainer = build(hf_optim, per_device_train_batch_size=1, gradient_accumulation_steps=1)
    trainer._engine.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    _, shapes = train(trainer)
    assert len(set(shapes)) > 4 and len(graphs) == 1


def test_a_moving_reference_resumes_exactly(build, saved, tmp_path):
    options = {"model": saved["pivot"], "ref_model": None, **SYNC, "num_train_epochs": 3}
    unbroken, resumed = (build(hf_optim, save_strategy="steps", save_steps=1, **options) for _ in range(2))
    found, _ = train(unbroken)
    resumed.train(resume_from_checkpoint=tmp_path / "out" / "checkpoint-2")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(unbroken.model), rtol=0, atol=0)
    expected, _ = train(build(trl, **options))
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_neftunes_noise_has_trls_scale(build):
    def largest_noise(package):
        trainer, noise = build(package, neftune_noise_alpha=5, pad_to_multiple_of=None), []
        embeddings = trainer.model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda module, args: noise.append(module.weight[args[0]].detach()))

        def note(module, args):
            clean = noise.pop()
            if torch.is_grad_enabled():
                noise.insert(0, (args[0] - clean).abs().max().item())

        trainer.model.model.layers[0].register_forward_pre_hook(note)
        trainer.train()
        return noise

    found = largest_noise(hf_optim)
    assert len(found) == 2 and min(found) > 0 and found == pytest.approx(largest_noise(trl), rel=0.01)


@pytest.mark.filterwarnings("ignore:`return_outputs")
def test_compute_metrics_gets_trls_inputs(build):
    seen = []

    def compute_metrics(prediction):
        seen.append(prediction)
        return {"rows": len(prediction.label_ids)}

    options = {"eval_dataset": ROWS, "compute_metrics": compute_metrics, "include_for_metrics": ["inputs"]}
    found, expected = (
        build(package, per_device_eval_batch_size=4, **options).evaluate() for package in (hf_optim, trl)
    )
    assert found["eval_rows"] == expected["eval_rows"]
    for name in ("predictions", "label_ids", "inputs"):
        np.testing.assert_allclose(getattr(seen[0], name), getattr(seen[1], name), atol=1e-5)


class Doubled(hf_optim.DPOTrainer):
    def _compute_loss(self, model, inputs, return_outputs):
        return 2 * super()._compute_loss(model, inputs, return_outputs)


@pytest.mark.parametrize("obstacle", ["data_collator", "_compute_loss"])
def test_what_cannot_be_packed_takes_trls_path(build, warned, obstacle):
    options = {"data_collator": DataCollatorForPreference(0)} if obstacle == "data_collator" else {}
    trainer = build(hf_optim if options else Doubled, **options)
    (found, shapes), (expected, _) = train(trainer), train(build(trl, **options))
    torch.testing.assert_close(found, expected if options else 2 * expected)
    assert not is_packed(shapes) and len(warned(obstacle)) == 1
    assert math.isfinite(trainer.evaluate(tiny.pairs(seed=1))["eval_rewards/margins"])


def test_images_take_trls_path(build, warned):
    with pytest.raises(ValueError, match="vision"):  # TRL's own verdict on images for a text model
        build(hf_optim, train_dataset=Dataset.from_list([{**row, "images": []} for row in ROWS]))
    assert warned("Because of images")


def qlora(**options):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.05, **options)
    return {"quantization_config": quantization, "peft_config": adapter, "optim": "paged_adamw_32bit"}


def checkpointing(reentrant):
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}


PUBLIC_RECIPES = {
    "zephyr": {
        **{"bf16": True, "beta": 0.01, "lr_scheduler_type": "cosine", "eval_strategy": "steps", "eval_steps": 1},
        **checkpointing(False),
    },
    "zephyr with qlora": qlora(),
    "qlora with embeddings": qlora(modules_to_save=["lm_head", "embed_tokens"]),
    "tulu 3": {"loss_type": ["sigmoid_norm"], "beta": 5},
    "smollm3": {
        **{"loss_type": ["apo_zero"], "beta": 0.05, "max_length": 24576, "lr_scheduler_type": "cosine_with_min_lr"},
        **{"lr_scheduler_kwargs": {"min_lr_rate": 0.1}, **checkpointing(True)},
    },
    "rpo": OPTIONS["rpo"],
    "mpo": OPTIONS["mpo"],
    "robust": {"loss_type": ["robust"], "label_smoothing": 0.1},
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", PUBLIC_RECIPES)
def test_public_recipes_run_by_changing_the_import(name, tmp_path):
    model = tiny.save(tmp_path / "model", "llama", tiny.tokenizer(), hidden_size=64, head_dim=16)
    build = builder(hf_optim.DPOTrainer, trl.DPOConfig, tmp_path, model=model, train_dataset=ROWS, eval_dataset=ROWS)
    trainer = build(learning_rate=1e-3, **copy.deepcopy(PUBLIC_RECIPES[name]))
    _, shapes = train(trainer)
    assert is_packed(shapes) and trainer.evaluate()["eval_rewards/margins"] > 0


def test_a_method_is_one_mixin_and_our_preference_trainer_away_from_trls():
    assert len(hf_optim.InfiFPOTrainer.__mro__) <= 7 and issubclass(hf_optim.InfiFPOTrainer, trl.DPOTrainer)
