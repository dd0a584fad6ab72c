"""What a training run of an earlier release left is read, and goes on."""

import json
from dataclasses import make_dataclass
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import TrainerCallback

from hf_optim import InfiFPOConfig, InfiFPOTrainer, PaZO, load_feedback
from hf_optim.pipelines.stages import read_rows
from hf_optim.reporting import card as card_module
from hf_optim.reporting.card import publish_evaluation
from hf_optim.reporting.record import RunRecord
from hf_optim.reporting.results import Evaluation
from hf_optim.trainers.checkpoints import load_rank_state
from hf_optim.trainers.identity import changed_settings
from tests import tiny
from tests.formats import FIXTURES, runs
from tests.optim import cases

STATES = torch.load(FIXTURES / "optimizer_state_v1" / "states.pt", weights_only=True)


@pytest.fixture(autouse=True)
def no_look_up_of_licences(monkeypatch):
    monkeypatch.setattr(card_module, "_licence", lambda model: "apache-2.0")


def test_a_run_record_fills_a_card(tmp_path):
    record = RunRecord.load(FIXTURES / "run_record_v1")
    card_module.write_card(tmp_path, record, repo_id="someone/fused")
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.datasets) == ("org/pivot", ["org/pairs"])
    assert {result.metric_type: result.metric_value for result in card.data.eval_results}["preference_accuracy"] == 0.75
    source = "| Source | [org/source](https://huggingface.co/org/source) | apache-2.0 |"
    for expected in (source, "| 0.5 | 0.75 |", "| Schedule | linear |", "trl 1.20.0"):
        assert expected in card.text


def test_a_state_that_a_stock_trainer_gathered_from_two_ranks_goes_on():
    model = cases.Bowl(shapes=[*cases.SHAPES, (7, 4), (3, 9), (1, 5)])
    loaded, own = (cases.MAIN["msam"].build(model) for _ in range(2))
    cases.run(model, own, range(4))
    loaded.load_state_dict(torch.load(FIXTURES / "optimizer_state_v1" / "gathered.bin", weights_only=True))
    assert loaded.state_dict()["hf_optim"] == own.state_dict()["hf_optim"]
    assert_close(loaded.state_dict()["state"], own.state_dict()["state"])


def test_a_moving_reference_gets_its_weights_back():
    weights = runs.synced_reference(FIXTURES / "synced_reference_v1")._reference.live_weights
    assert list(weights) == ["model.norm.weight"] and (weights["model.norm.weight"] == 2).all()


def test_an_evaluation_still_belongs_to_its_weights():
    folder = runs.restore("evaluation_v1", "model")
    evaluation = Evaluation.of(folder)
    (result,) = evaluation.results
    assert (result.after, result.before, result.change) == ((0.5, 0.25, 0.75), (0.25, 0.1, 0.5), (0.25, None, None))
    publish_evaluation(folder, evaluation)
    card = (folder / "README.md").read_text()
    assert "50.0% (25.0 to 75.0)" in card and "-75.0% tokens" in card
    assert Evaluation.of(folder) == evaluation


class Steps(TrainerCallback, list):
    def on_step_end(self, args, state, control, **kwargs):
        self.append(state.global_step)


@pytest.mark.parametrize(
    ("build", "checkpoint", "remaining"),
    [
        (runs.pro_trainer, "checkpoint_v1/pro", [3, 4]),
        (runs.kl_limit_trainer, "kl_limit_v1", [3, 4]),
        (runs.challenger_trainer, "mat_agent_v2", [5, 6, 7, 8, 9]),
    ],
    ids=["pro", "kl_limit", "mat_agent"],
)
def test_a_checkpoint_ends_as_an_unbroken_run_does(build, checkpoint, remaining):
    (whole := build()).train()
    resumed, steps = build(), Steps()
    resumed.add_callback(steps)
    resumed.train(runs.restore(checkpoint, "earlier"))
    assert steps == remaining
    assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), atol=1e-4, rtol=0)
    assert getattr(resumed, "decisions", []) == [pytest.approx(d, abs=1e-4) for d in getattr(whole, "decisions", [])]


def test_a_mat_agent_checkpoint_keeps_its_bandits():
    (whole := runs.mat_agent_trainer(method="bandit", output_dir="whole")).train()
    checkpoint = runs.restore("mat_agent_v1", "out/checkpoint-4")
    for start in (checkpoint, "out/checkpoint-8"):  # and so does a checkpoint that follows from it
        (resumed := runs.mat_agent_trainer(save_strategy="steps", save_steps=4)).train(start)
        assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), atol=1e-4, rtol=0)
        assert resumed.decisions == [pytest.approx(decision, abs=1e-4) for decision in whole.decisions]


@pytest.mark.parametrize("folder", ["earlier", "out/checkpoint-2"])
def test_a_constrained_checkpoint_keeps_its_limit_on_the_loss_with_eos(folder):
    """The figures are those of an unbroken run of the release that wrote the fixture."""
    checkpoint = runs.restore("checkpoint_v1/constrained", folder)
    for start in (checkpoint, "out/checkpoint-4"):  # and so does a checkpoint that follows from it
        metrics = runs.constrained_trainer(save_strategy="steps", save_steps=2).train(start).metrics
        assert (metrics["retained_limit"], metrics["retained_loss"]) == pytest.approx((5.625167, 5.539957), abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"label_balancing": "paper"}], ids=["default", "paper"])
def test_a_pro_checkpoint_keeps_its_alpha_and_its_row_order(options):
    """The losses are those of an unbroken run of the release that wrote the fixture."""
    losses = [0.0, -0.022701, 0.016864, 0.091801, -0.005703, -0.029745, 0.040682, -0.081478]
    checkpoint = runs.restore("checkpoint_v1/pro_binary", "out/checkpoint-2")
    for start in (checkpoint, "out/checkpoint-4"):  # and so does a checkpoint that follows from it
        trainer = runs.binary_pro_trainer(save_strategy="steps", save_steps=4, logging_steps=1, **options)
        trainer.train(start)
        assert tiny.logged(trainer, "loss") == pytest.approx(losses, abs=1e-4)
    assert RunRecord.load(Path("out/checkpoint-8")).details["alpha"] == {"binary": 2.5}


def test_a_recipe_finds_its_checkpoint_although_options_have_come_and_gone(hf_optim):
    file = runs.restore("checkpoint_v1/recipe", "out/checkpoint-2") / "hf_optim_run.json"
    record = json.loads(file.read_text())
    del record["args"]["use_cpu"], record["run_key"]["settings"]["use_cpu"]
    record["args"]["retired"] = record["run_key"]["settings"]["retired"] = 1
    file.write_text(json.dumps(record))
    assert "Going on from out/checkpoint-2" in runs.pro_recipe(hf_optim)
    with pytest.raises(SystemExit, match="differs in `beta`"):
        runs.pro_recipe(hf_optim, "--beta", 0.3)


@pytest.mark.filterwarnings("ignore:PaZO goes on with")
def test_a_pazo_checkpoint_goes_on_with_its_own_kind_of_rate(hf_optim):
    runs.pazo_recipe(hf_optim, "--output_dir", "unbroken", "--relative_lr", "false", "--lr_scheduler_type", "constant")
    runs.restore("checkpoint_v1/pazo", "out/checkpoint-2")
    assert "Going on from out/checkpoint-2" in runs.pazo_recipe(hf_optim)
    assert_close(*(load_file(f"{name}/model.safetensors") for name in ("out", "unbroken")), atol=1e-4, rtol=0)


def test_a_stages_settings_ignore_an_option_that_a_later_release_adds():
    later = make_dataclass("Later", [("novelty", int, 1)], bases=(InfiFPOConfig,))
    settings = changed_settings(InfiFPOConfig(**runs.TRAINING))
    assert settings == changed_settings(later(**runs.TRAINING)) != changed_settings(later(**runs.TRAINING, novelty=2))


@pytest.mark.filterwarnings("ignore:PaZO goes on with")
@pytest.mark.parametrize("name", STATES)
def test_an_optimizer_state_continues_its_run(name):
    stored, is_pazo = STATES[name], name.startswith("pazo")
    model = cases.Bowl(torch.float64 if is_pazo else torch.float32, stored["shapes"])
    model.load_state_dict(stored["model"])
    optimizer = (
        PaZO(model, 1e-6) if is_pazo else next(case for case in cases.MAIN.values() if case.name == name).build(model)
    )
    optimizer.load_state_dict(stored["optimizer"])
    if is_pazo:
        optimizer.step(lambda: model(24))
    else:
        cases.run(model, optimizer, [4])
    assert_close(tiny.weights(model), stored["next"])


def test_a_ranks_state_continues_its_run():
    whole, resumed = runs.rank_parts(), runs.rank_parts()
    load_rank_state(FIXTURES / "rank_state_v1" / "rank_0_of_2.pt", *resumed)
    for parts in (whole, whole, whole, resumed, resumed):
        runs.rank_step(*parts)
    assert_close(resumed[0].state_dict(), whole[0].state_dict())


@pytest.mark.parametrize("fixture", ["rank_state_v1", "rank_state_v2"])
def test_a_recipe_goes_on_alone_from_the_checkpoint_of_two_ranks(hf_optim, fixture):
    runs.sharded_recipe(hf_optim, "--output_dir", "unbroken")
    runs.restore(f"{fixture}/checkpoint-2", "out/checkpoint-2")
    assert "Going on from out/checkpoint-2" in runs.sharded_recipe(hf_optim)
    assert_close(*(load_file(f"{name}/model.safetensors") for name in ("out", "unbroken")), atol=1e-4, rtol=0)


def test_a_recipe_refuses_a_checkpoint_with_another_global_batch(hf_optim):
    runs.restore("rank_state_v1/checkpoint-2", "out/checkpoint-2")
    with pytest.raises(SystemExit, match="has 2 rows in a step and this run 4"):
        runs.sharded_recipe(hf_optim, "--gradient_accumulation_steps", 2)


def test_finished_stages_are_not_run_again(hf_optim):
    runs.restore("stages_v1", "out")
    printed = runs.stages(hf_optim)
    assert "Stage sample: done before" in printed and "Stage judge: done before" in printed
    rows = read_rows(Path("out/_stages/judge/train.jsonl"))
    assert [(row["model"], row["answer"], row["reward"]) for row in rows] == [
        (model, answer, 0) for model in ("source", "pivot") for answer in "47"
    ]


def test_every_stage_keeps_the_key_that_finished_folders_hold():
    """Otherwise the same command would take its own folder for another run's. A changed default can cause that."""
    assert runs.stage_settings() == json.loads((FIXTURES / "stages_v1" / "settings.json").read_text())


def test_scored_data_trains_without_its_sources():
    rows, (model, tokenizer) = load_feedback(FIXTURES / "scored_data_v1" / "train.parquet"), runs.language_model()
    for row, side in zip(rows, ("chosen", "rejected", "chosen"), strict=True):
        logp, size = tiny.naive_text_logp(model, tokenizer, row["prompt"], row[side])
        stored = *row[f"fuse_{side}_logps"], *row[f"fuse_mean_{side}_logps"], row[f"ref_{side}_logps"]
        assert stored == pytest.approx((logp.item(), logp.item() / size, logp.item()), abs=1e-4)
    trainer = InfiFPOTrainer("model", args=InfiFPOConfig(**runs.TRAINING | {"max_steps": 1}), train_dataset=rows)
    assert trainer.train().training_loss == pytest.approx(0.6931, abs=1e-3)  # the source is the pivot
    trainer.save_model("saved")
    assert json.loads(Path("saved/hf_optim_run.json").read_text())["details"]["sources"][0]["name"] == "source"


def test_a_folder_still_knows_its_owner():
    runs.restore("owner_v1", "out")
    assert runs.owner().is_same_run
    with pytest.raises(ValueError, match="`seed`"):
        runs.owner(seed=1)
