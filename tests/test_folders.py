"""Who may write an output folder, and what overwriting deletes."""

import signal
import subprocess
import sys

import pytest

from hf_optim.utils.folders import MODEL_FILES, claim
from tests.processes import ROOT

RESULTS = ["*.json.gz", "parts"]


def write(folder, data, *names, command="count", **options):
    with claim(folder, command, {"data": data}, results=RESULTS, **options) as claimed:
        for name in names:
            (folder / name).write_text(data)
    return claimed


def visible(folder):
    return {path.name: path.read_text() for path in folder.glob("[!_]*") if path.is_file()}


def test_only_the_same_run_goes_on(tmp_path):
    assert not write(tmp_path, "a", "one.json.gz").is_same_run
    assert write(tmp_path, "a").is_same_run
    with pytest.raises(ValueError, match=r"`data`.*one\.json\.gz.*overwrite_output_dir"):
        write(tmp_path, "b", "one.json.gz")
    with pytest.raises(ValueError, match="`count`"):
        write(tmp_path, "a", command="sum")
    assert visible(tmp_path) == {"one.json.gz": "a"}


def test_a_run_that_left_nothing_holds_no_folder(tmp_path):
    write(tmp_path, "a")
    assert not write(tmp_path, "b", "one.json.gz").is_same_run


def test_unknown_results_are_refused_untouched_unless_recognised(tmp_path):
    (tmp_path / "one.json.gz").write_text("theirs")
    with pytest.raises(ValueError, match="overwrite_output_dir"):
        write(tmp_path, "a")
    assert [path.name for path in tmp_path.iterdir()] == ["one.json.gz"]
    assert write(tmp_path, "a", recognise=lambda folder: True).is_same_run


def test_overwriting_deletes_only_the_other_runs_results_and_only_at_the_end(tmp_path):
    (tmp_path / "train.log").write_text("mine")
    write(tmp_path, "a", "one.json.gz", "two.json.gz")
    with pytest.raises(FileNotFoundError):
        write(tmp_path, "b", "no/such.json.gz", overwrite=True)
    assert visible(tmp_path) == {"train.log": "mine", "one.json.gz": "a", "two.json.gz": "a"}
    assert not write(tmp_path, "b", "three.json.gz").is_same_run
    assert visible(tmp_path) == {"train.log": "mine", "three.json.gz": "b"}


@pytest.mark.parametrize("model", [".", "base", "link"])
def test_an_input_model_is_never_in_the_output(tmp_path, model):
    (tmp_path / "out" / "base").mkdir(parents=True)
    (tmp_path / "out" / "base" / "config.json").write_text("{}")
    (tmp_path / "out" / "link").symlink_to("base")
    options = {"results": MODEL_FILES, "inputs": [tmp_path / "out" / model], "overwrite": True}
    with pytest.raises(ValueError, match="reads"), claim(tmp_path / "out", "train", {}, **options):
        pass


def test_data_may_lie_beside_the_results_but_not_among_them(tmp_path):
    for name in ("rows.csv", "rows.json.gz"):
        (tmp_path / name).write_text("rows")
    with pytest.raises(ValueError, match="reads"):
        write(tmp_path, "a", inputs=[tmp_path / "rows.json.gz"], overwrite=True)
    write(tmp_path, "a", inputs=[tmp_path / "rows.csv", "org/data", None], overwrite=True)


def test_the_lock_stops_other_processes_until_its_holder_is_killed(tmp_path):
    code = "import sys; from hf_optim.utils.folders import locked\nwith locked(sys.argv[1]): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], cwd=ROOT, **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(ValueError, match="Another process"):
            write(tmp_path, "a", overwrite=True)
        holder.send_signal(signal.SIGKILL)
    with claim(tmp_path, "count", {"data": "a"}, results=RESULTS):
        write(tmp_path, "a", "one.json.gz")
