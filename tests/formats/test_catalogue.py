"""The source, the manual and the fixtures name the same formats, and a later version of each is left alone."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hf_optim import SADL, SARA, InfiFPOConfig, InfiFPOTrainer, cooling, load_feedback, tuning
from hf_optim.reporting.record import RunRecord
from hf_optim.reporting.results import Evaluation
from hf_optim.trainers.checkpoints import load_rank_state
from tests.formats import FIXTURES, runs
from tests.processes import ROOT

# The module of hf_optim that holds each format's version.
SOURCES = {
    "scores": "scoring/cache",
    "samples": "synthesis/sampling",
    "rewards": "synthesis/judging",
    "tasks": "reporting/harness",
    "initial_weights": "trainers/preference/reference",
    "converted_data": "data/store",
    "denoised": "tasks/image_prior",
    "owner": "utils/folders",
    "run_record": "reporting/record",
    "evaluation": "reporting/results",
    "checkpoint": "reporting/record",
    "optimizer_state": "optim/state",
    "sadl_exchange": "optim/sadl/exchange",
    "rank_state": "trainers/checkpoints",
    "synced_reference": "trainers/preference/reference_sync",
    "kl_limit": "trainers/constrained/kl_limit",
    "mat_agent": "trainers/mat_agent/switching",
    "stages": "pipelines/stages",
    "scored_data": "trainers/infifpo/source_scores",
    "study": "tuning/storage",
    "freeze_thaw": "tuning/freeze_thaw",
    "max_ucb": "tuning/max_ucb",
    "curve_sampler": "tuning/transformer",
    "curve_fit": "tuning/transformer",
    "cooling_policy": "cooling/policy",
    "cooling_training": "cooling/policy",
    "cooling_trees": "cooling/trees",
    "cooling_comparison": "cli/cooling",
    "example_order": "tasks/example_order",
    "restored_image": "tasks/image_restoration",
    "ranking": "tasks/model_ranking",
}
# A later release's entries lie in another folder, or are compared with the weights before use.
CACHES = {"scores", "samples", "rewards", "tasks", "initial_weights", "converted_data", "denoised"}
NEVER_READ = {"cooling_comparison", "example_order", "ranking", "restored_image"}


def versions_in_the_source():
    constant = re.compile(r'^[\w, ]*_VERSION = (?:"\S+", )?(\d+)$|/ "v(\d+)" /', re.MULTILINE)
    files = [*(ROOT / "hf_optim").rglob("*.py"), *(ROOT / "recipes").glob("*.py")]
    return {
        file.relative_to(ROOT).as_posix().removeprefix("hf_optim/").removesuffix(".py"): int(match[1] or match[2])
        for file in files
        for match in constant.finditer(file.read_text(encoding="utf-8"))
    }


def test_every_version_has_a_row_and_a_fixture_that_a_test_names():
    versions, page = versions_in_the_source(), (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    assert set(versions) == set(SOURCES.values())
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \|", page, re.MULTILINE)
    assert {name: int(version) for name, version in rows} == {name: versions[file] for name, file in SOURCES.items()}
    expected = {f"{name}_v{version + 1}" for name, file in SOURCES.items() for version in range(versions[file])}
    assert {folder.name for folder in FIXTURES.iterdir() if folder.is_dir()} == expected
    tests = "".join(file.read_text() for file in runs.HERE.glob("test_*.py") if file.name != Path(__file__).name)
    assert [name for name in expected if f'"{name}' not in tests] == []


def later_json(name):
    """Raises the version of this file, and returns its content."""
    content = json.loads(Path(name).read_text()) | {"format_version": 99}
    Path(name).write_text(json.dumps(content))
    return content


def later_metadata(name):
    with safe_open(name, "pt") as stored:
        metadata = stored.metadata()
    if "hf_optim" in metadata:
        metadata["hf_optim"] = json.dumps(json.loads(metadata["hf_optim"]) | {"format_version": 99})
    save_file({key: t.clone() for key, t in load_file(name).items()}, name, metadata | {"format_version": "99"})


def later_optimizer_state():
    stored = torch.load("out/states.pt", weights_only=True)["sara"]
    stored["optimizer"]["hf_optim"]["format_version"] = 99
    SARA(torch.nn.Linear(4, 4), 1e-2, rank=1).load_state_dict(stored["optimizer"])


def later_sadl_exchange():
    state = torch.load("out/ranks.pt", weights_only=True)["optimizers"][0]
    state["exchange"]["format_version"] = 99
    SADL(torch.nn.Linear(4, 4), 1e-2).load_state_dict(state)


def later_rank_state():
    torch.save(torch.load("out/rank_0_of_2.pt", weights_only=True) | {"format_version": 99}, "later.pt")
    load_rank_state(Path("later.pt"), *runs.rank_parts())


def later_scored_data():
    rows = load_feedback("out/train.parquet").map(lambda row: {"fuse_stamp": "9" + row["fuse_stamp"]})
    InfiFPOTrainer("model", args=InfiFPOConfig(**runs.TRAINING), train_dataset=rows).train()


def later_curve_fit():
    later_metadata(Path("out/fit.safetensors").rename("fit.safetensors"))
    runs.curve_fit()


# Each opens the fixture, which lies in `out`, after raising its version. Some need the command.
LATER = {
    "owner": lambda _: later_json("out/_owner.json") and runs.owner(),
    "run_record": lambda _: later_json("out/hf_optim_run.json") and RunRecord.load(Path("out")),
    "evaluation": lambda _: later_json("out/hf_optim_evaluation.json") and Evaluation.of(Path("out")),
    "checkpoint": lambda _: later_json("out/pro/hf_optim_run.json") and runs.pro_trainer().train("out/pro"),
    "optimizer_state": lambda _: later_optimizer_state(),
    "sadl_exchange": lambda _: later_sadl_exchange(),
    "rank_state": lambda _: later_rank_state(),
    "synced_reference": lambda _: later_metadata("out/reference.safetensors") or runs.synced_reference("out"),
    "kl_limit": lambda _: (
        later_metadata("out/kl_limit.safetensors") or runs.kl_limit_trainer(output_dir="new").train("out")
    ),
    "mat_agent": lambda _: later_json("out/mat_agent.json") and runs.mat_agent_trainer(output_dir="new").train("out"),
    "stages": lambda command: later_json("out/_stages/sample.json") and runs.stages(command),
    "scored_data": lambda _: later_scored_data(),
    "study": lambda _: later_json("out/study.json") and tuning.Study.load("out"),
    "freeze_thaw": lambda _: tuning.FreezeThaw([[0], [1]], 2, 9).load_state_dict(later_json("out/state.json")),
    "max_ucb": lambda _: tuning.MaxUCB(3).load_state_dict(later_json("out/state.json")),
    "curve_sampler": lambda _: (
        later_json("out/curve_sampler.json") and tuning.TransformerSampler.from_pretrained("out")
    ),
    "curve_fit": lambda _: later_curve_fit(),
    "cooling_policy": lambda _: later_json("out/cooling_policy.json") and cooling.Policy.from_pretrained("out"),
    "cooling_training": lambda _: later_metadata("out/checkpoint.safetensors") or runs.cooling_training(),
    "cooling_trees": lambda _: later_json("out/tree_policy.json") and cooling.TreePolicy.from_pretrained("out"),
}


@pytest.mark.parametrize("name", sorted(SOURCES.keys() - CACHES - NEVER_READ))
def test_a_later_version_is_refused(name, hf_optim):
    runs.restore(f"{name}_v1", "out")
    with pytest.raises((ValueError, SystemExit), match="Upgrade"):
        LATER[name](hf_optim)
