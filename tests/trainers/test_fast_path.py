"""Today's architectures beside TRL, and the regrouping of an accumulation window."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from trl import DPOConfig, DPOTrainer

import hf_optim
from hf_optim.trainers.preference.regrouping import deal, fewest_groups, token_budget
from tests import tiny
from tests.trainers.conftest import builder

FAMILIES = [
    *("gemma_window", "gemma3", "gemma3_vision", "gemma4", "mistral_window", "olmo3", "phi4_mini", "gpt_oss"),
    *("llama4", "mixtral", "qwen3_5", "qwen3_5_vision", "lfm2_hybrid"),
]
SGD = {"optim": "sgd", "max_grad_norm": 0, "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}


def train(trainer):
    """The change of the weights, and the shape of each training pass's tokens."""
    before, shapes = tiny.weights(trainer.model), []

    def note(module, args):
        if torch.is_grad_enabled():
            shapes.append(args[0].shape)

    trainer.model.get_input_embeddings().register_forward_pre_hook(note)
    trainer.train()
    return torch.cat(
        [(weight - before[name]).flatten() for name, weight in tiny.weights(trainer.model).items()]
    ), shapes


@pytest.mark.parametrize("architecture", FAMILIES)
def test_trls_update_from_the_necessary_tokens(architecture, tmp_path, warned):
    model, rows = tiny.model(architecture, initializer_range=0.1), tiny.ragged_pairs()
    options = {"train_dataset": rows, "processing_class": tiny.tokenizer(), "precompute_ref_log_probs": True, **SGD}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.1}
    ours = builder(hf_optim.DPOTrainer, hf_optim.DPOConfig, tmp_path)(model=copy.deepcopy(model), **options)
    found, shapes = train(ours)
    model.base_model_prefix = "model"  # or TRL does not find Llama 4's decoder
    expected, _ = train(builder(DPOTrainer, DPOConfig, tmp_path)(model=model, **options))
    assert (found - expected).norm() < 1e-3 * expected.norm()
    necessary = sum(len(row["prompt_ids"]) + sum(map(len, row["completion_ids"])) for row in ours.train_dataset)
    assert all(rows == 1 for rows, _ in shapes) and sum(width for _, width in shapes) <= necessary
    assert not warned("padded")


def test_a_window_is_regrouped_with_the_same_gradient_and_no_longer_batch(any_trainer):
    def run(batch_size):
        sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 8 // batch_size}
        trainer = any_trainer(train_dataset=tiny.ragged_pairs(16), **sizes, **SGD)
        return trainer, *train(trainer)

    (trainer, found, shapes), (whole, expected, _) = run(1), run(8)
    assert (found - expected).norm() < 1e-3 * expected.norm()
    assert len(shapes) <= 8 and max(width for _, width in shapes) <= max(trainer.train_dataset["length"])
    for name in ("loss", "rewards/margins", "num_tokens", "epoch"):
        assert tiny.logged(trainer, name) == pytest.approx(tiny.logged(whole, name), rel=1e-3, abs=5e-5)


@pytest.mark.parametrize(
    ("architecture", "changes", "options", "passes"),
    [
        ("mixtral", {}, {}, 8),
        ("mixtral", {}, {"router_aux_loss_coef": 0.0}, 4),
        ("phi4_mini", {"original_max_position_embeddings": 30}, {}, 8),
        ("bloom_alibi", {}, {}, 8),
    ],
    ids=["router loss", "no router loss", "longrope", "padded"],
)
def test_what_depends_on_the_batch_keeps_the_users_batches(pro, architecture, changes, options, passes):
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, **options}
    model = tiny.model(architecture, **changes)
    _, shapes = train(pro(model=model, processing_class=tiny.tokenizer(), train_dataset=tiny.ragged_pairs(), **options))
    assert len(shapes) == 8 if passes == 8 else len(shapes) <= passes


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(1, 6))
def test_no_group_is_longer_than_the_users_longest_batch(lengths, batch_size):
    batches = [sum(lengths[start : start + batch_size]) for start in range(0, len(lengths), batch_size)]
    budget = token_budget(lengths, batch_size)
    assert budget <= max(batches)
    if (count := fewest_groups(lengths, budget, len(batches))) < len(batches):
        groups = deal(lengths, count)
        assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
        assert all(0 < sum(lengths[index] for index in group) <= budget for group in groups)
