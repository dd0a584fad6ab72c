import json
from functools import partial

import pytest
from huggingface_hub import constants
from matplotlib.figure import Figure

from hf_optim import cooling
from tests.cli import hub


@pytest.fixture
def run(hf_optim, tmp_path):
    rows = [f"{15 * step};{400 + 10 * step},5;10" for step in range(20)]
    (tmp_path / "day.csv").write_text("\n".join(["time_s;cdu1_kw;wet_bulb_c", *rows]))
    return partial(hf_optim, "cooling", "--workload", tmp_path / "day.csv", "--output_dir", tmp_path / "out")


def test_it_trains_distils_compares_draws_and_explains(run, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(cooling, "train_policy", partial(cooling.train_policy, num_envs=4), raising=False)
    monkeypatch.setattr(cooling, "distill", partial(cooling.distill, rounds=1, steps=400), raising=False)
    monkeypatch.setattr("hf_optim.cooling.chat.Chat.__call__", lambda *said: "All is well.")
    printed = run("--steps", 128, "--max_depth", 2, "--explain", 0.05, "--chat_model", saved["qwen"])
    out = tmp_path / "out"
    figures = json.loads((out / "comparison.json").read_text())["controllers"]
    assert (
        list(figures) == ["Guideline 36", "Proportional valves", "Full cooling", "PPO, shared", "Tree"]
        and "Tree, at hour" in printed
    )
    assert (out / "day.png").read_bytes().startswith(b"\x89PNG") and (out / "rules.txt").read_text()
    day = cooling.simulate(
        cooling.TreePolicy.from_pretrained(out / "tree"), cooling.read_workload(tmp_path / "day.csv")
    )
    assert day.power == figures["Tree"]["power"]
    run("--policy", out / "shared", out / "tree")
    again = json.loads((out / "comparison.json").read_text())["controllers"]
    assert list(again.values()) == list(figures.values()) and (out / "rules.txt").exists()
    assert not [file for file in out.glob("*/*.*") if str(tmp_path).encode() in file.read_bytes()]


def test_no_other_run_deletes_or_replaces_the_tree(run, tmp_path, monkeypatch):
    small = {"workload": cooling.generate_workload(1)}
    monkeypatch.setattr(cooling, "train_policy", partial(cooling.train_policy, num_envs=4, **small), raising=False)
    monkeypatch.setattr(cooling, "distill", partial(cooling.distill, rounds=1, steps=40, **small), raising=False)
    monkeypatch.setattr(cooling, "plot_days", lambda days: Figure(figsize=(1, 1)), raising=False)
    out, first = tmp_path / "out", ("--steps", 128, "--max_depth", 2)
    run(*first)
    (out / "tree" / "README.md").write_text("edited")
    tree = (out / "tree" / "tree_policy.json").read_bytes()
    for flags in (["--train"], [*first, "--seed", 1], ["--policy", out / "shared", "--max_depth", 1]):
        with pytest.raises(SystemExit, match="overwrite_output_dir"):
            run(*flags)
    run("--policy", out / "shared", "--max_depth", 0)
    run(*first)
    for file in out.rglob("_owner.json"):  # as an earlier release left the folder
        file.unlink()
    run(*first)
    assert (out / "tree" / "tree_policy.json").read_bytes() == tree and (out / "tree/README.md").read_text() == "edited"
    run(*first, "--temperature_limit", 49, "--overwrite_output_dir")
    assert cooling.TreePolicy.from_pretrained(out / "tree").fidelity.temperature_limit == 49
    run("--train", "--overwrite_output_dir")
    assert sorted(path.name for path in out.glob("[!_]*")) == ["comparison.json", "day.png", "shared"]


def test_a_model_that_cannot_chat_is_refused_before_training(run, saved, tmp_path):
    with pytest.raises(SystemExit, match="no chat template"):
        run("--explain", 0, "--chat_model", saved["gpt2"])
    assert not (tmp_path / "out").exists()


def test_it_pushes_the_first_policy(run, tmp_path, monkeypatch):
    cooling.Policy("shared", cooling.Layout()).save_pretrained(tmp_path / "policy")
    monkeypatch.setattr("hf_optim.cli.cooling._report", lambda *args: None)
    with hub.serve() as server:
        for name, value in (("ENDPOINT", server.url), ("HF_HUB_OFFLINE", False), ("HF_HUB_DISABLE_XET", True)):
            monkeypatch.setattr(constants, name, value)
        printed = run("--policy", tmp_path / "policy", "--max_depth", 0, "--push_to_hub", "--hub_model_id", "cooler")
    assert "to someone/cooler" in printed and "cooling_policy.safetensors" in dict(server.uploads)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--explain", 3], "hour from 0"),
        (["--train", "--steps", 5], "needs a policy to train"),
        (["--workload_kwargs", '{"unit": 1}'], "some of the keys"),
        (["--workload_kwargs", '{"units": "kW"}'], "does not fit"),
        (["--hub_model_id", "a/b"], "needs `--push_to_hub`"),
        (["--policy", "./nowhere"], "holds no cooling_policy.json"),
        (["--towers", 0], "towers"),
        (["--temperature_limit", "nan"], "must be a number"),
    ],
)
def test_bad_flags_are_refused_before_training(run, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        run(*flags)
    assert not (tmp_path / "out").exists()
