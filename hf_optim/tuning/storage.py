"""A study in Optuna's storage, and `study.json`, which says where that is.

Each run of a worker, which is a segment or a whole MaxUCB trial, is one Optuna trial. Optuna cannot reopen a finished
trial, so a paused one could not show its value. Its intermediate values are its configuration's curve so far.
"""

import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from hf_optim.tuning.space import Point, import_optuna, quiet_optuna
from hf_optim.utils.files import read_record, write_record

STUDY_NAME, JOURNAL_NAME = "study.json", "study.journal"
_FORMAT_VERSION = 2
_REMEDY = "Restore it, or choose another `output_dir`."


class Job(NamedTuple):
    """What a worker runs in one go. The fields are those of `Observation`; `cost` is the expected one."""

    trial: int
    arm: str | None
    point: Point
    segment: int
    cost: float


class Storage:
    """One study in a journal file or a database. Whoever writes must hold the lock of the study's folder."""

    def __init__(self, backend: Any, name: str, url: str | None) -> None:
        self._backend, self._name, self._url = backend, name, url
        self._id = backend.get_study_id_from_name(name)

    @classmethod
    def create(cls, folder: Path, url: str | None, metric: str, greater_is_better: bool) -> Self:
        """An empty study, which the folder does not know of until `link` is called."""
        directions = import_optuna().study.StudyDirection
        backend, name = _connect(folder, url), f"{folder.resolve().name}-{metric}-{uuid.uuid4().hex[:8]}"
        with quiet_optuna():
            backend.create_new_study([directions.MAXIMIZE if greater_is_better else directions.MINIMIZE], name)
        return cls(backend, name, url)

    @classmethod
    def open(cls, folder: Path, url: str | None) -> Self | None:
        """The study that `study.json` names; None if that is of version 1, and holds the study itself."""
        with read_record(folder / STUDY_NAME, _FORMAT_VERSION, _REMEDY) as content:
            if "observations" in content:
                return None
            name, database = content["name"], content["database"]
        if database is not None and url is None:
            raise ValueError(f"The study of {folder} is kept in a {database} database. Give its URL as `storage`.")
        if database is None and url is not None:
            raise ValueError(
                f"The study of {folder} is kept in its {JOURNAL_NAME}. Leave out `storage`, or choose another "
                "`output_dir`."
            )
        if database is None and not (folder / JOURNAL_NAME).is_file():
            raise FileNotFoundError(f"{folder} has lost its {JOURNAL_NAME}. {_REMEDY}")
        try:
            return cls(_connect(folder, url), name, url)
        except KeyError:
            remedy = "Check `storage`, or choose another `output_dir`." if database else _REMEDY
            place = "The database" if database else folder / JOURNAL_NAME
            raise ValueError(f"{place} lacks `{name}`, the study of {folder}. {remedy}") from None

    def link(self, folder: Path) -> None:
        """Of a URL only the kind of database is written down, since any other part may hold a secret."""
        database = self._url and re.split(r"[+:]", self._url)[0]
        write_record(folder / STUDY_NAME, _FORMAT_VERSION, {"name": self._name, "database": database})

    def write(self, key: str, value: Any) -> None:
        """`definition` holds the settings, the baseline and the pool, so that they change together."""
        self._backend.set_study_user_attr(self._id, key, value)

    def read(self) -> dict[str, Any]:
        """The fields of a `Study`, in JSON's types."""
        attributes = self._backend.get_study_user_attrs(self._id)
        states = import_optuna().trial.TrialState
        ended = [trial.user_attrs for trial in self._trials(states.COMPLETE, states.FAIL)]
        observations = [
            {key: attrs[key] for key in Job._fields} | attrs["result"]["observed"]
            for attrs in sorted((a for a in ended if a.get("result")), key=lambda attrs: attrs["result"]["order"])
        ]
        return {**attributes["definition"], "stop_reason": attributes.get("stop_reason"), "observations": observations}

    def running(self) -> Iterator[tuple[int, str, Job]]:
        """The id, the worker and the job of each trial that has begun and not ended."""
        for trial in self._trials(import_optuna().trial.TrialState.RUNNING):
            trial_id = self._backend.get_trial_id_from_study_id_trial_number(self._id, trial.number)
            yield trial_id, trial.user_attrs["worker"], Job(*(trial.user_attrs[key] for key in Job._fields))

    def begin(self, job: Job, worker: str, shown: Iterable[tuple[str, Any, Any]], curve: Mapping[int, float]) -> int:
        """Returns the trial's id. `shown` has each parameter's name, value and distribution."""
        trials, shown = import_optuna().trial, list(shown)
        template = trials.create_trial(
            state=trials.TrialState.RUNNING,
            params={name: value for name, value, _ in shown},
            distributions={name: distribution for name, _, distribution in shown},
            user_attrs={**job._asdict(), "worker": worker},
            intermediate_values=dict(curve),
        )
        return self._backend.create_new_trial(self._id, template)

    def end(self, trial_id: int, order: int, observed: Mapping[str, Any]) -> None:
        """`observed` has the fields of an `Observation`. It counts only once the last line here has run."""
        states, value = import_optuna().trial.TrialState, observed["value"]
        self._backend.set_trial_user_attr(trial_id, "result", {"order": order, "observed": observed})
        if value is None:
            self._backend.set_trial_state_values(trial_id, states.FAIL)
        else:
            self._backend.set_trial_intermediate_value(trial_id, observed["segment"], value)
            self._backend.set_trial_state_values(trial_id, states.COMPLETE, [value])

    def abandon(self, trial_id: int) -> None:
        """Its worker has died. Without a result, it costs nothing and says nothing of its configuration."""
        self._backend.set_trial_user_attr(trial_id, "result", None)
        self._backend.set_trial_state_values(trial_id, import_optuna().trial.TrialState.FAIL)

    def _trials(self, *states: Any) -> list[Any]:
        """Without any that another program has added."""
        trials = self._backend.get_all_trials(self._id, deepcopy=False, states=states)
        return [trial for trial in trials if "worker" in trial.user_attrs]


def read_study(folder: Path, url: str | None) -> dict[str, Any]:
    """The fields of the folder's `Study`, whichever version stored it. Nothing is written."""
    check_url(url)
    if not (folder / STUDY_NAME).is_file():
        raise FileNotFoundError(f"{folder} holds no {STUDY_NAME}. Give the `output_dir` of a study.")
    while (storage := Storage.open(folder, url)) is None:
        with read_record(folder / STUDY_NAME, _FORMAT_VERSION, _REMEDY) as content:
            if "observations" in content:  # else a worker has just migrated it
                return {key: content[key] for key in ("settings", "baseline", "pool", "stop_reason", "observations")}
    return storage.read()


def is_in_database(folder: Path) -> bool:
    if not (folder / STUDY_NAME).is_file():
        return False
    with read_record(folder / STUDY_NAME, _FORMAT_VERSION, _REMEDY) as content:
        return content.get("database") is not None


def check_url(url: Any) -> None:
    """No message repeats the URL."""
    if url is not None and not (isinstance(url, str) and re.match(r"[\w+]+://", url)):
        raise ValueError(
            "`storage` must be a database's URL, such as sqlite:///studies.db or postgresql://user@host/studies. "
            "Leave it out for a journal file in `output_dir`."
        )
    # SQLAlchemy would take the rest of the password for the host, which its errors show.
    if url is not None and url.count("@") > 1:
        raise ValueError("The URL in `storage` has several `@`. Write one in a name or a password as `%40`.")


def _connect(folder: Path, url: str | None) -> Any:
    storages = import_optuna().storages
    if url is None:
        file = folder.absolute() / JOURNAL_NAME
        try:
            return storages.JournalStorage(storages.journal.JournalFileBackend(str(file), _TailRepair(file)))
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{file} is damaged ({error!r}). {_REMEDY}") from error
    with _without_password(url):
        # A server may close a connection that was idle for a whole segment.
        return storages.RDBStorage(url, engine_kwargs={"pool_pre_ping": True})


@contextmanager
def _without_password(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        message = f"{type(cause).__name__}: {cause}".replace(url, "...")
        secrets = re.findall(r"://[^:@]*:(.+)@", url) + re.findall(r"[?&;][^=]*=([^&;]+)", url)
        for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
            message = message.replace(secret, "...")
        raise ValueError(
            f"The database in `storage` cannot be opened. Check its URL, and that its driver is installed. {message}"
        ) from None


class _TailRepair:
    """Stands in for the journal's own lock, which a killed worker would hold for 30 seconds. Writers hold the folder's.

    A kill or a full disk may leave half a line, which Optuna could no longer skip once another follows it.
    """

    def __init__(self, file: Path) -> None:
        self._file = file

    def acquire(self) -> bool:
        with self._file.open("rb+") as journal:
            journal.seek(max(self._file.stat().st_size - 1, 0))
            if journal.read(1) not in (b"", b"\n"):
                journal.seek(0)
                journal.truncate(journal.read().rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        pass
