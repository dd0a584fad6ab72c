"""Workers, stepped by hand, and what they leave in Optuna's storage. A trial's metric is its `x`."""

import sqlite3
import traceback
from contextlib import ExitStack
from functools import partial

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite

from hf_optim.tuning import Arm, Study
from hf_optim.tuning.arms import ArmSearch
from hf_optim.tuning.folder import StudyFolder
from hf_optim.tuning.recorder import recording


class Worker:
    def __init__(self, path, url=None, trials=4, high=1.0, overwrite=False):
        arms = {"a": Arm(None, {"x": {"low": 0.0, "high": high}}), "b": Arm(None, {"x": [2, 3], "k": [["q", "v"]]})}
        self.search, self.life = ArmSearch(arms, trials, 0.5, 0, 0), ExitStack()
        folder = self.life.enter_context(StudyFolder(path, url, overwrite))
        settings = {"metric": "x", "greater_is_better": True, **self.search.settings}
        self.study = folder.open(Study(settings), self.search.spaces)
        self.recorder = self.life.enter_context(recording(self.study, folder, trials, "trials", False))
        self.jobs = self.recorder.jobs(partial(self.search._choose, self.study))

    def run(self, job):
        params = self.search.spaces[job.arm].params(job.point)

        def save(path):
            path.mkdir()
            (path / "x").write_text(str(params["x"]))

        self.recorder.run(job, params, "", lambda: (params["x"], save), float)

    def finish(self):
        with self.life:
            for job in self.jobs:
                self.run(job)
        return self.study


@pytest.mark.parametrize("in_database", [False, True])
def test_a_worker_that_dies_loses_only_its_own_job(tmp_path, in_database):
    url = f"sqlite:///{tmp_path}/s.db" if in_database else None
    one, other = Worker(tmp_path, url), Worker(tmp_path, url)
    slow, quick = next(one.jobs), next(other.jobs)
    other.run(quick)
    lost = next(other.jobs)
    one.run(slow)
    last = next(one.jobs)
    other.life.close()
    one.run(last)
    study = one.finish()
    assert [job.trial for job in (slow, quick, lost, last)] == [0, 1, 2, 3]
    assert [seen.trial for seen in study.observations] == [1, 0, 3, 2]
    assert Study.load(tmp_path, storage=url).observations == study.observations
    assert (tmp_path / "best" / "x").read_text() == "3" and not list(tmp_path.glob("_[bw]*"))

    backend = url or JournalStorage(JournalFileBackend(str(tmp_path / "study.journal")))
    plain = optuna.load_study(study_name=None, storage=backend)
    assert plain.best_params == {"arm": "b", "b.x": 3, "b.k": '["q", "v"]'}
    assert sorted(trial.state.name for trial in plain.trials) == ["COMPLETE"] * 4 + ["FAIL"]


def test_an_idle_worker_waits_and_takes_over(tmp_path, monkeypatch):
    one, other = Worker(tmp_path, trials=2), Worker(tmp_path, trials=2)
    next(other.jobs)
    monkeypatch.setattr("time.sleep", lambda seconds: other.life.close())
    assert [seen.trial for seen in one.finish().observations] == [1, 0]


@pytest.mark.parametrize(("overwrite", "message"), [(False, "cannot be widened"), (True, "cannot be replaced")])
def test_a_study_does_not_change_under_a_worker(tmp_path, overwrite, message):
    worker = Worker(tmp_path)
    with pytest.raises(ValueError, match=message):
        Worker(tmp_path, high=2.0, overwrite=overwrite)
    assert len(worker.finish().observations) == 4
    with (later := Worker(tmp_path, high=2.0, overwrite=overwrite)).life:
        assert len(later.study.observations) == (0 if overwrite else 4)


def test_half_a_line_at_the_journals_end_is_dropped(tmp_path):
    first = Worker(tmp_path, trials=2).finish().observations
    with (tmp_path / "study.journal").open("a") as journal:
        journal.write('{"op_code":4,"wor')
    assert Study.load(tmp_path).observations == first
    assert Worker(tmp_path).finish().observations[:2] == first and Study.load(tmp_path).spent == 4


class Guarded(SQLiteDialect_pysqlite):
    """A database with a password, which its errors repeat."""

    supports_statement_cache = True

    def create_connect_args(self, url):
        if (password := url.password or url.query["password"]) != "s3cr3t":
            raise sqlite3.OperationalError(f"wrong password {password}")
        return [url.database], {}


registry.register("guarded", __name__, "Guarded")


@pytest.mark.parametrize("form", ["guarded://me:{}@/s.db", "guarded:///s.db?password={}"])
def test_a_password_is_neither_stored_nor_shown(tmp_path, monkeypatch, capsys, caplog, form):
    monkeypatch.chdir(tmp_path)
    assert Worker(tmp_path / "s", form.format("s3cr3t")).finish().spent == 4
    assert not any(b"s3cr3t" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    shown = "".join(capsys.readouterr()) + caplog.text
    for url in (None, form.format("s3cr3t%21"), form.format("a@b@s3cr3t"), "no" + form.format("s3cr3t"), "me:s3cr3t"):
        with pytest.raises(ValueError, match="`storage`") as refusal:
            Study.load(tmp_path / "s", storage=url)
        shown += "".join(traceback.format_exception(refusal.value))
    assert "s3cr3t" not in shown and "wrong password" in shown


def test_the_wrong_storage_is_refused_even_with_overwrite(tmp_path):
    Worker(tmp_path / "file").finish()
    Worker(tmp_path / "base", f"sqlite:///{tmp_path}/s.db").finish()
    for name, message in (("file", "Leave out `storage`"), ("base", "database lacks")):
        with pytest.raises(ValueError, match=message):
            Worker(tmp_path / name, f"sqlite:///{tmp_path}/other.db", overwrite=True)
