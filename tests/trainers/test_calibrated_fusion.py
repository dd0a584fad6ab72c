"""The default fusion, the survey that it rests on, and rows that have no labels."""

import itertools
import json
import math
import shutil

import pytest
import torch
from datasets import Dataset, concatenate_datasets
from transformers import AutoModelForCausalLM

from hf_optim import DPOConfig, DPOTrainer, InfiFPOConfig, SourceModel, survey_sources
from hf_optim.cli import sources as command
from hf_optim.scoring import Scorer
from hf_optim.trainers.infifpo.unlabeled import MixingSampler
from tests import tiny
from tests.trainers.conftest import builder
from tests.trainers.test_infifpo import move

SIDES = ("chosen", "rejected")


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def scores_of(model, tokenizer, rows):
    groups = [row.get("completions") or [row[side] for side in SIDES] for row in rows]
    scores = Scorer(model, tokenizer).score(list(rows["prompt"]), groups)
    return [values.double().split(list(map(len, groups))) for values in (scores.logps, scores.num_tokens)]


@pytest.fixture(scope="module")
def expert(tmp_path_factory):
    """A source with strong opinions, under the pivot's tokenizer."""
    folder = tmp_path_factory.mktemp("models") / "expert"
    return tiny.save(folder, "llama", tiny.tokenizer(), seed=7, initializer_range=0.3)


@pytest.fixture(scope="module")
def pairs(expert):
    """Labelled by what the expert thinks of each answer, apart from its length."""
    rows = tiny.pairs(48)
    logps, lengths = map(torch.stack, scores_of(load(expert), tiny.tokenizer(), rows))
    merits = logps - lengths * logps.sum() / lengths.sum()
    swapped = (merits[:, 0] < merits[:, 1]).tolist()
    return rows.map(
        lambda row, i: {"chosen": row["rejected"], "rejected": row["chosen"]} if swapped[i] else {}, with_indices=True
    )


@pytest.fixture
def answers():
    return tiny.ratings(*([1.0] * (2 + index % 3) for index in range(24)), seed=3).remove_columns("scores")


def trained(trainer):
    trainer.train()
    return tiny.weights(trainer.model)


def test_a_useless_source_changes_nothing_and_none_gives_dpo(infifpo, saved, expert, pairs, tmp_path, warned):
    def run(name, sources):
        folder = str(tmp_path / name)
        return trained(infifpo(train_dataset=pairs, source_models=sources, max_steps=2, output_dir=folder))

    options = {
        "model": saved["pivot"],
        "train_dataset": pairs,
        "max_steps": 2,
        "loss_type": "sigmoid_norm",
        "beta": 2.5,
    }
    dpo, fused = trained(builder(DPOTrainer, DPOConfig, tmp_path)(**options)), run("a", [expert])
    torch.testing.assert_close(run("b", [saved["gpt2"], expert]), fused)
    torch.testing.assert_close(run("c", [saved["gpt2"]]), dpo)
    torch.testing.assert_close(run("d", []), dpo)
    assert any(not torch.allclose(fused[name], dpo[name]) for name in dpo)
    assert len(warned("'gpt2'")) == 2 and len(warned("this run is DPO")) == 2


def test_the_papers_rule_warns_of_a_useless_source(infifpo, saved, pairs, warned):
    infifpo(train_dataset=pairs, source_models=[saved["gpt2"]], fusion="max_margin")
    assert warned("not seen to help: 'gpt2'")


@pytest.mark.parametrize("clip", [True, False])
def test_labels_that_sure_sources_doubt_count_for_less_but_are_never_reversed(infifpo, clip):
    """One label in five is flipped. At the initial weights a pair's loss is log(1 + exp(its margin))."""

    def scores(row, index):
        margin = (-1 if index % 5 == 0 else 1) * 100 / (1 + index // 5)
        logps = {"chosen": [-200 + margin], "rejected": [-200.0]}
        return {f"fuse_{kind}{side}_logps": logps[side] for kind in ("", "mean_") for side in SIDES}

    rows = tiny.pairs(100).map(scores, with_indices=True)
    trainer = infifpo(train_dataset=rows, source_models=None, clip_probabilities=clip)
    doubted, backed = (trainer.evaluate(rows.select([index]))["eval_loss"] for index in (0, 1))
    assert backed == pytest.approx(math.log1p(math.e) / 0.8, rel=0.08)
    assert doubted == pytest.approx(math.log(2) / 4) if clip else 0 < doubted < math.log(2) / 4


@pytest.mark.parametrize(("loss", "beta"), [("sigmoid_norm", 2.5), ("sigmoid", 0.1)])
def test_the_loss_of_both_kinds_of_row(infifpo, saved, expert, pairs, answers, loss, beta):
    options = {"loss_type": loss, "beta": beta, "per_device_train_batch_size": 72}
    trainer = infifpo(train_dataset=pairs, unlabeled_dataset=answers, source_models=[expert], **options)
    move(trainer.model)
    fit, tokenizer, expected = trainer.survey._calibration, tiny.tokenizer(), []
    for rows in (pairs, answers):
        (now, lengths), (initial, _), (source, _) = (
            scores_of(model, tokenizer, rows) for model in (trainer.model, load(saved["pivot"]), load(expert))
        )
        for row in range(len(rows)):
            ratios = beta * (now[row] - initial[row]) / (lengths[row] if loss == "sigmoid_norm" else 1)
            controls = torch.stack([initial[row], lengths[row]], 1)
            own = fit.source_weights[0] * (source[row] - controls @ fit.explained[:, 0])
            if rows is pairs:
                expected.append(math.log1p(math.exp(min(max(own[0] - own[1], 0), 1) - ratios[0] + ratios[1])))
                continue
            rewards, losses = own + controls @ fit.control_weights, []
            for a, b in itertools.combinations(range(len(ratios)), 2):
                p, q = (rewards[a] - rewards[b]).sigmoid(), (ratios[a] - ratios[b]).sigmoid()
                losses.append(-p * q.log() - (1 - p) * (1 - q).log())
            expected.append(sum(losses).item() / len(losses))
    assert tiny.first_batch_loss(trainer).item() == pytest.approx(sum(expected) / 72, rel=1e-3)


def test_a_short_run_learns_from_both_kinds_resumes_and_says_so_in_its_card(
    infifpo, saved, expert, pairs, answers, tmp_path, scored_rows
):
    options = {"train_dataset": pairs, "unlabeled_dataset": answers, "source_models": [expert, saved["gpt2"]]}
    options |= {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "loss_type": ["sigmoid_norm", "sft"]}
    options |= {"processing_class": tiny.tokenizer(template=None)}
    trainer = infifpo(**options)
    weights = trained(trainer)
    assert {"unlabeled/loss", "rewards/margins"} <= trainer.state.log_history[0].keys()
    assert sum(count for name, count in scored_rows if name == "gpt2") == len(pairs)  # it would label nothing
    trainer.save_model()
    card = (tmp_path / "out" / "README.md").read_text()
    assert "| expert |" in card and "| useful |" in card and "24 of the training rows had no labels" in card
    again = infifpo(**options)
    again.train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-1"))
    torch.testing.assert_close(tiny.weights(again.model), weights)


@pytest.mark.parametrize(("labelled", "total"), [(3, 1000), (997, 1000), (40, 100), (1, 2)])
def test_every_row_comes_once_and_both_kinds_come_early(labelled, total):
    sampler = MixingSampler(labelled, total, seed=0)
    order = list(sampler)
    assert sorted(order) == list(range(total)) and {index < labelled for index in order[:2]} == {True, False}
    sampler.set_epoch(1)
    assert total == 2 or list(sampler) != order


def test_unlabelled_rows_are_not_scored_without_a_useful_source(infifpo, saved, pairs, answers, scored_rows):
    with pytest.raises(ValueError, match="at least 20 labelled pairs, and there are 8"):
        infifpo(unlabeled_dataset=answers)
    assert not scored_rows
    with pytest.raises(ValueError, match=r"(?s)No source predicts.*gpt2"):
        infifpo(train_dataset=pairs, unlabeled_dataset=answers, source_models=[saved["gpt2"]])
    assert sum(count for name, count in scored_rows if name == "gpt2") == len(pairs)


def test_bad_unlabelled_input_is_refused_before_any_scoring(infifpo, pairs, answers, scored_rows):
    single = Dataset.from_list([answers[0], {"prompt": "a cat", "completions": [" sat"]}])
    for options, message in [
        ({"unlabeled_dataset": single}, "Row 1 of the unlabeled data.*needs two"),
        ({"unlabeled_dataset": answers.remove_columns("completions")}, "completions"),
        ({"unlabeled_dataset": answers.to_iterable_dataset()}, "not a stream"),
        ({"fusion": "average"}, "fusion"),
        ({"loss_type": "aot", "beta": 0.1}, "aot"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            infifpo(**{"train_dataset": pairs, "unlabeled_dataset": answers, **options})
    assert not scored_rows


def test_the_survey_counts_what_each_source_corrects(saved, tmp_path):
    rows = tiny.pairs(40)
    logps, lengths = map(torch.stack, scores_of(load(saved["pivot"]), tiny.tokenizer(), rows))
    is_wrong = (logps / lengths).diff()[:, 0] >= 0
    errors, early_errors = int(is_wrong.sum()), int(is_wrong[:30].sum())

    def scores(row, index):
        """One source is always right, one on the first 30 rows, and one never."""
        chosen = [-1.0, -1.0 if index < 30 else -3.0, -3.0]
        return {
            "fuse_chosen_logps": chosen,
            "fuse_rejected_logps": [-2.0] * 3,
            "fuse_sources": ["all", "$most$", "none"],
        }

    args = InfiFPOConfig(**tiny.settings(tmp_path, loss_type="sigmoid", beta=0.1))
    rows = rows.map(scores, with_indices=True)
    rows = rows.map(lambda row: {f"fuse_mean_{side}_logps": row[f"fuse_{side}_logps"] for side in SIDES})
    survey = survey_sources(saved["pivot"], None, rows, args=args)
    best, most, worst = survey.sources
    assert survey.pivot_accuracy.value == pytest.approx(1 - errors / 40)
    assert [source.accuracy.value for source in survey.sources] == [1, 0.75, 0]
    assert most.accuracy[1:] == pytest.approx((0.5981, 0.8581), abs=1e-4)  # Wilson's, for 30 of 40
    assert (best.corrects, most.corrects, worst.corrects, worst.spoils) == (errors, early_errors, 0, 40 - errors)
    assert (best.overlap, most.overlap) == (pytest.approx(early_errors / errors), 1)
    assert (best.verdict, worst.verdict, survey.combined_accuracy.value) == ("useful", "worse than chance", 1)


def test_the_command_prints_and_draws_and_the_trainer_reuses_its_scores(
    infifpo, saved, expert, pairs, tmp_path, capsys, scored_rows
):
    pairs.to_json(tmp_path / "pairs.jsonl")
    flags = ["--model_name_or_path", saved["pivot"], "--source_models", expert, "--use_cpu", "--bf16", "false"]
    flags += ["--dataset_name", str(tmp_path / "pairs.jsonl"), "--plot", str(tmp_path / "survey.png")]
    (tmp_path / "survey.png").write_text("mine")
    with pytest.raises(ValueError, match="another picture"):
        command.main(flags)
    command.main([*flags, "--overwrite_output_dir"])
    assert (tmp_path / "survey.png").read_bytes().startswith(b"\x89PNG")
    scored_rows.clear()
    trainer = infifpo(train_dataset=pairs, source_models=[expert])
    assert str(trainer.survey) in capsys.readouterr().out and "expert" not in dict(scored_rows)


@pytest.mark.parametrize("fusion", ["calibrated", "max_margin", "average", "confidence"])
def test_a_source_abstains_on_rows_that_its_template_cannot_render(infifpo, saved, warned, fusion):
    refusal = "{% if 'secret' in messages[0].content %}{{ raise_exception('no secrets') }}{% endif %}"
    fussy = SourceModel(saved["gpt2"], processing_class=tiny.tokenizer(280, template=refusal + tiny.TEMPLATE))
    rows = tiny.pairs(4, conversational=True)
    rows = rows.map(lambda row, i: {"prompt": tiny.chat("user", "a secret")} if i > 1 else {}, with_indices=True)
    both = infifpo(train_dataset=rows, source_models=[saved["qwen"], fussy], fusion=fusion)
    assert warned("'gpt2' abstains on 2 of 4 rows of the train data. The first is row 2")
    assert [source.abstains for source in both.survey.sources] == [0, 2]
    other = infifpo(train_dataset=rows, source_models=[saved["qwen"]], fusion=fusion)
    assert both.evaluate(rows.skip(2))["eval_loss"] == pytest.approx(other.evaluate(rows.skip(2))["eval_loss"])


@pytest.mark.parametrize("is_a_recipes", [False, True])
def test_a_run_from_before_the_default_changed_keeps_the_papers_rule(infifpo, tmp_path, is_a_recipes):
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    weights = trained(infifpo(fusion="max_margin", **options))
    checkpoint = tmp_path / "out" / "checkpoint-1"
    with pytest.raises(ValueError, match="differs in `fusion`"):
        infifpo(**options).train(str(checkpoint))
    record = json.loads((checkpoint / "hf_optim_run.json").read_text())
    del record["run_key"]["settings"]["fusion"]
    record["run_key"] = record["run_key"] if is_a_recipes else None
    shutil.move(checkpoint, tmp_path / "earlier")
    shutil.rmtree(tmp_path / "out")
    (tmp_path / "earlier" / "hf_optim_run.json").write_text(json.dumps(record))
    for start in ("earlier", "out/checkpoint-2"):
        resumed = infifpo(**options)
        resumed.train(str(tmp_path / start))
        torch.testing.assert_close(tiny.weights(resumed.model), weights)


def test_repeated_pairs_are_no_further_evidence(infifpo, expert, pairs):
    once, often = (
        infifpo(train_dataset=rows, source_models=[expert]).survey.sources[0]
        for rows in (pairs, concatenate_datasets([pairs] * 3))
    )
    assert often.evidence == pytest.approx(once.evidence, rel=1e-3)


def test_held_out_prompts_are_not_learnt_from(infifpo, expert, pairs, answers, warned):
    held_out = tiny.pairs(2).map(lambda row, i: {"prompt": answers[i]["prompt"]}, with_indices=True)
    trainer = infifpo(train_dataset=pairs, eval_dataset=held_out, unlabeled_dataset=answers, source_models=[expert])
    assert len(trainer.train_dataset) == len(pairs) + len(answers) - 2 and warned("2 of 24 rows")
