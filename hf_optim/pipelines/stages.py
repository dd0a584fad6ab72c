"""The stages of a pipeline. Each is skipped while its settings, its inputs and its output are unchanged."""

import gc
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache
from datasets import Dataset

from hf_optim.data.errors import Row
from hf_optim.data.store import store_rows
from hf_optim.scoring.fingerprint import digest, digest_files
from hf_optim.synthesis.named_judges import FileWatch, edited
from hf_optim.trainers.fit.plan import Plan
from hf_optim.utils.files import LaterFormatError, atomic_path, read_record, write_record
from hf_optim.utils.folders import MODEL_FILES, check_inputs, existing, locked, occupied, remove, together
from hf_optim.utils.ranks import gather_over_ranks

FORMAT_VERSION = 1
# The underscore keeps it out of Hub uploads.
STAGES_FOLDER = "_stages"
# The stage that writes the model into `output_dir`.
TRAIN = "train"
_CHECKPOINTS = "checkpoint-*"
_CONTENT = (".safetensors", ".jsonl", ".parquet")
_SETTINGS = "its settings, models or data"

Inputs = Mapping[str, str | None]


@dataclass
class Stage:
    """`work` fills the stage's folder. Its files are the folder's, or else the `outputs` of `output_dir`.

    Attributes:
        inputs: Gives a digest of each further thing that the result depends on, under the words that a message uses
            for it. None stands for one that cannot be looked at now, such as a server that is off.
        watch: Finds the files that the user's code reads in this stage.
        is_cached: Whether the cache holds its work. If so, a record that lacks `inputs` is checked by running again.
        plan: Adds the stage's models and files to the estimate that comes before the first stage.
    """

    name: str
    work: Callable[[Path], None]
    settings: Any = None
    needs: Sequence[str] = ()
    _: KW_ONLY
    inputs: Callable[[], Inputs] = dict
    watch: FileWatch | None = None
    is_cached: Callable[[], bool] = lambda: False
    outputs: Sequence[str] = ()
    plan: Callable[[Plan], None] | None = None


class Stages:
    """All ranks run every stage. Those with `is_writer` keep its record, `NAME.json`, beside its folder.

    A stage that is out of date runs again, but the model and the checkpoints in `output_dir` are replaced only with
    `overwrite`. Without it, the run is refused as soon as it is known that they would have to be.
    """

    def __init__(
        self, stages: Iterable[Stage], output_dir: Path, is_writer: bool, overwrite: bool, say: Callable[[str], None]
    ) -> None:
        self._stages = {stage.name: stage for stage in stages}
        self._output_dir, self._root = output_dir, output_dir / STAGES_FOLDER
        self._is_writer, self._overwrite, self._say = is_writer, overwrite, say
        self._outputs: dict[str, str | None] = {}

    def run(self, selected: Sequence[str] | None, reads: Sequence[str | None], plan: Plan | None = None) -> list[str]:
        """Returns the names of the stages that did work.

        `reads` names the run's models and data. With an empty `plan`, first check that the stages will fit.
        """
        names = list(self._stages)
        if unknown := [name for name in selected or () if name not in names]:
            raise ValueError(
                f"`stages` names {unknown[0]!r}, but with these settings the stages are {names}. Choose from those."
            )
        stages = [stage for name, stage in self._stages.items() if not selected or name in selected]
        worked = []
        examine = partial(self._examine, stages, reads)
        with locked(self._output_dir, examine, is_writer=self._is_writer, gather=gather_over_ranks):
            for stage in stages:
                self._check_needs(stage, {stage.name for stage in stages})
            if plan is not None:
                for stage in stages:
                    if stage.plan is not None and self._will_run(stage):
                        stage.plan(plan)
                plan.check()
            for stage in stages:
                self._check_needs(stage, set())
                if all(gather_over_ranks(self._output_of(stage) is not None)):
                    self._say(f"Stage {stage.name}: done before")
                    self._complete_record(stage)
                else:
                    self._run(stage)
                    worked.append(stage.name)
        return worked

    def noted_inputs(self, name: str) -> Inputs | None:
        """Those of the stage's record, if it has begun with the settings that it has now."""
        stage = self._stages[name]
        record = self._record(stage)
        return gather_over_ranks(record.get("inputs", {}) if record.get("key") == self._key(stage) else None)[0]

    def _examine(self, stages: list[Stage], reads: Sequence[str | None]) -> None:
        check_inputs(self._output_dir, reads, (*MODEL_FILES, _CHECKPOINTS, STAGES_FOLDER))
        if "key" not in self._record(self._stages[TRAIN]):
            self._protect_model("results that these stages did not make")
        names = list(self._stages)
        for stage in stages:
            # An earlier stage whose files were edited may yet give what it gave, so only its settings count here.
            changes = self._changes(stage) if names.index(stage.name) <= names.index(TRAIN) else []
            if _SETTINGS in changes or (changes and stage.name == TRAIN):
                self._protect_model(f"a run whose stage `{stage.name}` differs in {changes[0]}")

    def _protect_model(self, what: str) -> None:
        if not self._overwrite and (found := existing(self._output_dir, (*MODEL_FILES, _CHECKPOINTS))):
            raise occupied(self._output_dir, what, found)

    def _will_run(self, stage: Stage) -> bool:
        """One that has finished before may yet be skipped, if the stages that it waits for give what they gave then."""
        waits = any(self._output_of(need) is None for need in self._needs(stage))
        return self._output_of(stage) is None and not (waits and "output" in self._record(stage))

    def _needs(self, stage: Stage) -> list[Stage]:
        return [self._stages[name] for name in stage.needs if name in self._stages]

    def _check_needs(self, stage: Stage, coming: set[str]) -> None:
        needs = [need for need in self._needs(stage) if need.name not in coming]
        if lacking := [need.name for need in needs if self._output_of(need) is None]:
            raise ValueError(
                f"The stage {stage.name!r} needs {lacking}, which did not run in {self._output_dir} with these "
                "settings and inputs. Add that to `stages`."
            )

    def _run(self, stage: Stage) -> None:
        folder, earlier, changes = self._root / stage.name, self._record(stage), self._changes(stage)
        record = {"key": self._key(stage), "inputs": stage.inputs()}
        is_resumed = earlier.get("key") == record["key"] and not changes and "output" not in earlier
        with together(gather_over_ranks):
            if stage.name == TRAIN and self._is_writer and not is_resumed:
                self._protect_model("a model that is out of date, as the stages before `train` or its files changed")
        self._say(f"Stage {stage.name}")
        if changes:
            self._say(f"It runs again, as it differs in {', '.join(changes[:3])}")
        if self._is_writer:
            if not is_resumed:
                shutil.rmtree(folder, ignore_errors=True)
                if stage.name == TRAIN:
                    for checkpoint in self._output_dir.glob(_CHECKPOINTS):
                        remove(checkpoint)
            self._write(stage, record)
        gather_over_ranks(None)  # wait until the folder is cleared
        stage.work(folder)
        gc.collect()
        clear_device_cache()
        watched = gather_over_ranks(stage.watch.files if stage.watch else {})
        if self._is_writer:
            base, patterns = (self._output_dir, stage.outputs) if stage.outputs else (folder, ["[!_]*"])
            files = sorted({file for pattern in patterns for file in base.glob(pattern) if file.is_file()})
            sizes = {str(file.relative_to(self._output_dir)): file.stat().st_size for file in files}
            read = {name: value for part in watched for name, value in part.items() if Path(name).is_file()}
            content = _content(files)
            self._write(stage, {**record, "output": content, "content": content, "files": sizes, "read": read})
        gather_over_ranks(None)
        self._outputs.clear()

    def _complete_record(self, stage: Stage) -> None:
        """Add the digests that it lacks, so that a later edit is noticed."""
        record = self._record(stage)
        known = {name: value for name, value in stage.inputs().items() if value is not None}
        completed = {"content": _content(self._files(record)), **record, "inputs": record.get("inputs", {}) | known}
        if self._is_writer and completed != record:
            self._write(stage, completed)

    def _key(self, stage: Stage) -> str:
        return digest([stage.settings, [self._record(need).get("output") for need in self._needs(stage)]])

    def _changes(self, stage: Stage) -> list[str]:
        """What is known to differ from the time when the stage last began."""
        record = self._record(stage)
        if "key" not in record or not all("output" in self._record(need) for need in self._needs(stage)):
            return []
        if record["key"] != self._key(stage):
            return [_SETTINGS]
        then, now = record.get("inputs", {}), stage.inputs()
        changes = [name for name, value in now.items() if None not in (value, then.get(name)) and value != then[name]]
        return changes + edited(record.get("read", {}))

    def _output_of(self, stage: Stage) -> str | None:
        """A digest of what the stage made, if that is still whole and up to date."""
        if stage.name not in self._outputs:
            record = self._record(stage)
            self._outputs[stage.name] = record["output"] if self._is_done(stage, record) else None
        return self._outputs[stage.name]

    def _is_done(self, stage: Stage, record: dict[str, Any]) -> bool:
        if "output" not in record or any(self._output_of(need) is None for need in self._needs(stage)):
            return False
        if "inputs" not in record and stage.is_cached():
            return False
        if stage.watch is not None and not ("read" in record and stage.watch.is_within(record["read"])):
            return False
        for file, size in self._files(record).items():
            if not file.is_file() or (file.suffix in _CONTENT and file.stat().st_size != size):
                return False
        return not self._changes(stage) and record.get("content") in (None, _content(self._files(record)))

    def _files(self, record: dict[str, Any]) -> dict[Path, int]:
        return {self._output_dir / name: size for name, size in record.get("files", {}).items()}

    def _record(self, stage: Stage) -> dict[str, Any]:
        """Empty if it is absent or damaged, so that the stage runs again."""
        try:
            with read_record(self._root / f"{stage.name}.json", FORMAT_VERSION) as record:
                return record
        except LaterFormatError:
            raise
        except (FileNotFoundError, ValueError):
            return {}

    def _write(self, stage: Stage, record: dict[str, Any]) -> None:
        write_record(self._root / f"{stage.name}.json", FORMAT_VERSION, record)


def _content(files: Iterable[Path]) -> str:
    """A digest of the weights and rows among them. Cards and logs differ from run to run, and from host to host."""
    return _digest_once(tuple((file, file.stat().st_ctime_ns) for file in sorted(files) if file.suffix in _CONTENT))


@lru_cache
def _digest_once(stamped: tuple[tuple[Path, int], ...]) -> str:
    """Weights are read once in a process. Their change times are in the key, so a rewritten file is read again."""
    return digest_files(file for file, _ in stamped)


def save_rows(file: Path, rows: Iterable[Row]) -> None:
    with atomic_path(file) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as stream:
        stream.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def read_rows(file: Path) -> Dataset:
    def rows() -> Iterator[Row]:
        with file.open("rb") as stream:
            yield from map(json.loads, stream)

    return store_rows(rows)
