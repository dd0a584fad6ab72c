"""A trainer that converts the user's config works on a copy of it."""

import copy
from dataclasses import fields

import pytest
from transformers import TrainingArguments
from trl import DPOConfig, KTOConfig, SFTConfig

from hf_optim import ConstrainedTrainer, HybridCoTTrainer, InfiFPOTrainer, MATAgentTrainer, PaZOTrainer, PROTrainer
from tests import tiny
from tests.trainers.test_mat_agent import network, rows

TEXTS = tiny.pairs(4, sides=("completion",))


def build(kind, args, saved):
    if kind is MATAgentTrainer:
        return kind(network(), args, train_dataset=rows(), eval_dataset=rows())
    options = {"train_dataset": TEXTS if kind in (PaZOTrainer, ConstrainedTrainer) else tiny.pairs(4)}
    options |= {"source_models": [saved["gpt2"]]} if kind is InfiFPOTrainer else {}
    options |= {"retained_dataset": TEXTS} if kind is ConstrainedTrainer else {}
    return kind(saved["pivot"], args=args, **options)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (InfiFPOTrainer, DPOConfig),
        (HybridCoTTrainer, DPOConfig),
        (PROTrainer, DPOConfig),
        (PROTrainer, KTOConfig),
        (PaZOTrainer, TrainingArguments),
        (ConstrainedTrainer, SFTConfig),
        (ConstrainedTrainer, TrainingArguments),
        (MATAgentTrainer, TrainingArguments),
    ],
)
def test_editing_the_trainers_config_leaves_the_users_alone(kind, config, saved, tmp_path):
    args = config(**tiny.settings(tmp_path, liger_kernel_config={"inner": {"steps": [1]}}))
    before = {field.name: copy.deepcopy(getattr(args, field.name)) for field in fields(args)}
    own = build(kind, args, saved).args
    own.learning_rate = 0.5
    own.liger_kernel_config["inner"]["steps"].append(2)
    own.include_for_metrics.append("loss")
    own.accelerator_config.even_batches = False
    assert {name: getattr(args, name) for name in before} == before
