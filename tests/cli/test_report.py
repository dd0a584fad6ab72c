import json
import sys

import pytest
from matplotlib.figure import Figure


def write_log(folder, steps=3, **extra):
    history = [
        {"step": s, "loss": 1 / s, "logps/chosen": -s, "logps/rejected": -2 * s, **extra} for s in range(1, steps + 1)
    ]
    folder.mkdir(parents=True)
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": [*history, {"step": steps, "eval_loss": 9}]}))
    return folder


@pytest.fixture
def figures(monkeypatch):
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *args, **kwargs: (drawn.append(self), save(self, *args, **kwargs))
    )
    return drawn


def test_several_runs_share_the_panels_that_their_logs_fill(hf_optim, tmp_path, figures):
    finished = write_log(tmp_path / "_a $x^{$", **{"sources/gpt2/win_share": 0.25})
    under_way = write_log(tmp_path / "b" / "checkpoint-1000", steps=1000).parent
    hf_optim("report", finished, under_way, "--output", tmp_path / "both.svg")
    panels = {axes.get_title(): [list(line.get_ydata()) for line in axes.lines] for axes in figures[0].axes}
    assert list(panels) == ["Loss", "Log-probability", "Source win share"]
    assert panels["Loss"][:2] == [[1, 1 / 2, 1 / 3], [9]]
    assert panels["Log-probability"][1][:2] == [-5.5, -15.5] and panels["Source win share"] == [[0.25] * 3]
    assert [text.get_text() for text in figures[0].legends[0].texts][:2] == ["_a $x^{$", "b"]


def test_the_picture_joins_the_card_once_and_edits_survive(hf_optim, tmp_path):
    card = write_log(tmp_path / "run") / "README.md"
    (card.parent / "hf_optim_run.json").write_text("{}")
    card.write_text("My words.\n\n## Settings\n\nMore.\n")
    for _ in range(2):
        hf_optim("report", tmp_path / "run")
    assert card.read_text() == "My words.\n\n![Training curves](report.png)\n\n## Settings\n\nMore.\n"


def test_another_librarys_run_and_a_strangers_picture_are_left_alone(hf_optim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = write_log(tmp_path / "run")
    for file in (run / "README.md", run / "report.png", tmp_path / "photo.jpg"):
        file.write_text("Mine.")
    for flags in ([], [], ["--output", "new.jpg"], ["--output", "new.jpg"]):  # our own pictures are drawn anew
        hf_optim("report", run, *flags)
    with pytest.raises(SystemExit, match="overwrite_output_dir"):
        hf_optim("report", run, "--output", "photo.jpg")
    assert {file.read_bytes() for file in (run / "README.md", run / "report.png", tmp_path / "photo.jpg")} == {b"Mine."}
    hf_optim("report", run, "--overwrite_output_dir")
    assert (tmp_path / "report.png").exists() and "report.png" in (run / "README.md").read_text()


def test_mistakes_are_named(hf_optim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="save_state"):
        hf_optim("report", tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match=r"hf-optim\[plot\]"):
        hf_optim("report", write_log(tmp_path / "run"))
