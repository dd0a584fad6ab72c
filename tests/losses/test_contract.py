"""What every loss on pairs owes, alone and in the trainers that take it by name."""

from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_optim import InfiFPOConfig, InfiFPOTrainer
from hf_optim.losses.dpo import LOSSES, Pairs
from tests import tiny
from tests.losses.cases import CASES, SMOOTHING, options

over_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def test_every_loss_has_a_case():
    assert sorted(case.name for case in CASES) == sorted(LOSSES)


def losses_and_slopes(case, ratios, beta):
    sides = torch.tensor(ratios, requires_grad=True)
    rows = (Pairs(row[None], torch.zeros(1, 2), torch.ones(1, 2)) for row in sides)
    losses = torch.cat([LOSSES[case.name].formula(row, options(beta)) for row in rows])
    return losses, torch.autograd.grad(losses.sum(), sides)[0].T


@over_cases
@pytest.mark.parametrize("beta", [0.1, 2.5])
def test_it_gives_each_row_its_formulas_value(case, beta):
    ratios = list(product([-7.0, -0.3, 0.0, 0.2, 11.0], repeat=2))
    expected = [case.formula(*pair, beta) for pair in ratios]
    assert losses_and_slopes(case, ratios, beta)[0].tolist() == pytest.approx(expected, rel=1e-5, abs=1e-5)


@over_cases
def test_it_corrects_a_wrong_margin(case):
    chosen, rejected = losses_and_slopes(case, [(-5.0, 5.0)], 0.1)[1]
    assert chosen < rejected


@over_cases
def test_huge_log_ratios_stay_finite(case):
    losses, slopes = losses_and_slopes(case, list(product([-1e4, 1e4], repeat=2)), 2.5)
    assert losses.isfinite().all() and slopes.isfinite().all()


@over_cases
def test_infifpo_takes_it_by_name(case, saved, tmp_path):
    """With the initial model as its only source, InfiFPO's reference is that model too."""
    rows, tokenizer = tiny.pairs(1), tiny.tokenizer()
    settings = tiny.settings(tmp_path, loss_type=[case.name], beta=0.7, label_smoothing=SMOOTHING)
    trainer = InfiFPOTrainer(
        saved["pivot"], args=InfiFPOConfig(**settings), train_dataset=rows, source_models=[saved["pivot"]]
    )
    trainer.model.lm_head.weight.data *= 1.2
    models = trainer.model, AutoModelForCausalLM.from_pretrained(saved["pivot"])

    def ratio(row, side):
        (now, length), (before, _) = (tiny.naive_text_logp(lm, tokenizer, row["prompt"], row[side]) for lm in models)
        return (now - before).item() / (length if case.per_token else 1)

    expected = case.formula(ratio(rows[0], "chosen"), ratio(rows[0], "rejected"), 0.7)
    assert tiny.first_batch_loss(trainer).item() == pytest.approx(expected, rel=1e-4, abs=1e-5)
