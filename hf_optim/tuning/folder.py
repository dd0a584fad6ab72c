"""A study's folder, which any number of workers share.

Workers are equal, and each runs the whole search loop. They take turns under one file lock to read the study, choose
a job or record one, and train outside it. Each also holds a lock of its own for as long as it lives. The system frees
that when the process dies, so the others learn of a kill at their next turn, with no heartbeat to wait for.
"""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from hf_optim.reporting.record import RECORD_NAME
from hf_optim.tuning.resuming import Spaces, covers, described, differences, recordable_settings, upgraded
from hf_optim.tuning.space import Space, plain, recordable_params
from hf_optim.tuning.storage import JOURNAL_NAME, STUDY_NAME, Job, Storage, check_url
from hf_optim.tuning.study import Observation, Study
from hf_optim.utils.files import atomic_path
from hf_optim.utils.folders import OccupiedFolderError, existing, locked, occupied, remove
from hf_optim.utils.options import SWITCH
from hf_optim.utils.secrets import safe_text

_MIGRATED_NAME = "study_v1.json"
# In the order in which they are deleted. While `study.json` stays, half a study is not taken for a stranger's files.
_OUTPUTS = ("study.png", "best", "tied", "_best-*", "best.yaml", "best_config.yaml", "trials", _MIGRATED_NAME)
RESULTS = (*_OUTPUTS, STUDY_NAME, JOURNAL_NAME)


class StudyFolder:
    """One worker's view of a study. It refuses a folder that holds something else. Use it in a `with` block."""

    def __init__(self, path: Path, url: str | None = None, overwrite: bool = False) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise ValueError("A trial runs in one process. Start the study without a launcher, and give it `workers`.")
        SWITCH.check("overwrite_output_dir", overwrite)
        check_url(url)
        self.path, self.url, self._overwrite = path, url, overwrite
        self._worker, self._exit = uuid.uuid4().hex[:12], ExitStack()
        self._turn = FileLock(path / "_study.lock")
        self._examine()  # before a lock file is left among a stranger's
        path.mkdir(parents=True, exist_ok=True)
        with self.turn(), locked(path):
            self.stored = self._load()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.close()

    @property
    def is_new(self) -> bool:
        """A study that is under way is not held to checks that came after it began."""
        return self._overwrite or self.stored is None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keep the other workers waiting."""
        with ExitStack() as stack:
            with suppress(NotImplementedError):  # a file system without locks, of which `locked` has warned
                stack.enter_context(self._turn)
            yield

    def first_spaces(self, spaces: Spaces) -> dict[Any, Any]:
        """The descriptions of the spaces as they were when the study began."""
        if self.stored is not None and self._may_resume_in(spaces, self.stored):
            return described(self.stored.settings, "first_space")
        return {arm: space.describe() for arm, space in spaces.items()}

    def open(self, fresh: Study, spaces: Spaces) -> Study:
        """Join the stored study if it is the same as `fresh`, but for wider ranges. Else begin `fresh`."""
        first, self._spaces = self.first_spaces(spaces), spaces
        files = {f"{arm}.{name}": d for arm, space in spaces.items() for name, d in space.file_digests().items()}
        fresh.settings = plain(fresh.settings) | {
            "files": {name.removeprefix("None."): value for name, value in files.items()},
            "first_space": first.get(None, first),
        }
        with self.turn(), locked(self.path, self._examine):
            stored = self._load()  # again, as another worker may have begun it since
            found = [] if stored is None else differences(stored, fresh, self._may_resume_in(spaces, stored))
            if found and not self._overwrite:
                is_space = any(name.startswith("`space.") for name in found)
                rule = " (to resume it, keep its parameters and choices, and narrow no range)" if is_space else ""
                raise occupied(self.path, f"a study that differs in {', '.join(found[:5])}{rule}", self._results())
            if stored is None or found:
                self._check_alone("replaced")
                for path in self._results():
                    remove(path)
                self._create(study := fresh)
            else:
                study = self._resume(stored, fresh)
            with suppress(NotImplementedError):
                self._exit.callback(self._lock_of(self._worker).unlink, missing_ok=True)
                self._exit.enter_context(FileLock(self._lock_of(self._worker)))
        return replace(study, observations=list(map(self._whole, study.observations)), stop_reason=None)

    # These need a turn.

    def refresh(self, study: Study) -> list[Job]:
        """Add what the other workers have observed to `study`, and return the jobs that they are running."""
        unseen = self._storage.read()["observations"][len(study.observations) :]
        study.observations += [self._whole(Observation(**seen)) for seen in unseen]
        jobs = []
        for trial_id, worker, job in self._storage.running():
            if worker == self._worker or _is_held(self._lock_of(worker)):
                jobs.append(job)
            else:
                self._storage.abandon(trial_id)
        return jobs

    def begin(self, job: Job, earlier: Sequence[Observation]) -> None:
        shown = list(self._spaces[job.arm].shown(job.point))
        if job.arm is not None:
            # Optuna wants one distribution for each name, and arms may share names.
            shown = [(f"{job.arm}.{name}", value, distribution) for name, value, distribution in shown]
            shown += Space({"arm": list(self._spaces)}).shown({"arm": list(self._spaces).index(job.arm)})
        curve = {seen.segment: seen.value for seen in earlier if seen.trial == job.trial and seen.value is not None}
        self._trial_id = self._storage.begin(job, self._worker, shown, curve)

    def end(self, seen: Observation, order: int) -> None:
        safe = replace(seen, params=recordable_params(seen.params), error=seen.error and safe_text(seen.error))
        self._storage.end(self._trial_id, order, asdict(safe))

    def stop(self, reason: str | None) -> None:
        self._storage.write("stop_reason", reason)

    def _examine(self) -> None:
        # A journal alone is what a kill leaves of a study that was just being created.
        found = existing(self.path, (*_OUTPUTS, "sampler", "config.json", "adapter_config.json", RECORD_NAME))
        if found and not self._overwrite and not (self.path / STUDY_NAME).exists():
            raise occupied(self.path, "something else than a study", found)

    def _load(self) -> Study | None:
        return upgraded(Study.load(self.path, storage=self.url)) if (self.path / STUDY_NAME).exists() else None

    def _results(self) -> list[Path]:
        return [path for pattern in RESULTS for path in existing(self.path, [pattern])]

    def _may_resume_in(self, spaces: Spaces, stored: Study) -> bool:
        """With `overwrite`, a wider space begins another study."""
        return covers(spaces, stored) and not (self._overwrite and _is_wider(spaces, stored))

    def _resume(self, stored: Study, fresh: Study) -> Study:
        if (storage := Storage.open(self.path, self.url)) is None:
            with atomic_path(self.path / _MIGRATED_NAME) as scratch:
                shutil.copyfile(self.path / STUDY_NAME, scratch)
            stored.settings |= {"migrated": True}
            self._create(stored)
        else:
            self._storage = storage
        if _is_wider(self._spaces, stored):
            self._check_alone("widened")
            settings = stored.settings
            if stored.pool:
                stored.pool += self._spaces[None].pool_beyond(
                    settings["space"], settings["pool_size"], settings["seed"]
                )
            stored.settings = settings | {key: fresh.settings[key] for key in ("space", "first_space")}
            self._define(stored)
        self.stop(None)
        return stored

    def _create(self, study: Study) -> None:
        """The folder names the study last, so a migration that is killed begins again."""
        settings = study.settings
        self._storage = Storage.create(self.path, self.url, settings["metric"], settings["greater_is_better"])
        self._define(study)
        for order, seen in enumerate(study.observations):
            self.begin(Job(*(getattr(seen, key) for key in Job._fields)), study.observations[:order])
            self.end(seen, order)
        self._storage.link(self.path)

    def _define(self, study: Study) -> None:
        settings = recordable_settings(study.settings)
        self._storage.write("definition", {"settings": settings, "baseline": study.baseline, "pool": study.pool})

    def _whole(self, seen: Observation) -> Observation:
        """The storage may withhold a part of a choice, which the caller should get whole."""
        return replace(seen, params=plain(self._spaces[seen.arm].params(seen.point)))

    def _lock_of(self, worker: str) -> Path:
        return self.path / f"_worker-{worker}.lock"

    def _check_alone(self, what: str) -> None:
        if any(map(_is_held, self.path.glob("_worker-*.lock"))):
            raise OccupiedFolderError(
                f"Other workers are running the study in {self.path}, so it cannot be {what}. Stop them first, or "
                "choose another `output_dir`."
            )


def _is_wider(spaces: Spaces, stored: Study) -> bool:
    """For spaces that cover the study's."""
    earlier = described(stored.settings)
    return any(recordable_params(earlier[arm]) != recordable_params(space.describe()) for arm, space in spaces.items())


def _is_held(file: Path) -> bool:
    """Whether its worker lives. A dead one's file is deleted."""
    try:
        with suppress(NotImplementedError), FileLock(file, timeout=0):
            pass
    except Timeout:
        return True
    file.unlink(missing_ok=True)
    return False
