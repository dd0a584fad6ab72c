"""Stages of a long recipe. Each is skipped while its settings, its inputs and its files are as they were."""

import gc
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache
from datasets import Dataset

from hf_optim._files import atomic_path
from hf_optim._formats import LaterFormatError, read_record, write_record
from hf_optim.data._errors import Row
from hf_optim.data._store import store_rows
from hf_optim.scoring._fingerprint import digest, digest_files
from hf_optim.scoring._ranks import gather_over_ranks
from hf_optim.trainers.fit.plan import Plan

FORMAT_VERSION = 1
# The underscore keeps it out of Hub uploads.
STAGES_FOLDER = "_stages"
_CONTENT = (".safetensors", ".jsonl", ".parquet")


@dataclass
class Stage:
    """`work` fills the stage's folder. Its files are the folder's, or else the `outputs` of `output_dir`.

    `plan` adds the stage's models and files to the estimate that comes before the first stage.
    """

    name: str
    work: Callable[[Path], None]
    settings: Any = None
    needs: Sequence[str] = ()
    outputs: Sequence[str] = field(default=(), kw_only=True)
    plan: Callable[[Plan], None] | None = field(default=None, kw_only=True)


class Stages:
    """All ranks run every stage. Those that are `writer`s keep its record, `NAME.json`, beside its folder."""

    def __init__(self, stages: Iterable[Stage], output_dir: Path, is_writer: bool, say: Callable[[str], None]) -> None:
        self._stages = {stage.name: stage for stage in stages}
        self._output_dir, self._root = output_dir, output_dir / STAGES_FOLDER
        self._is_writer, self._say = is_writer, say

    def run(self, selected: Sequence[str] | None, plan: Plan | None = None) -> None:
        """With an empty `plan`, first check that the stages still to run will fit."""
        names = list(self._stages)
        if unknown := [name for name in selected or () if name not in names]:
            raise ValueError(f"`stages` names {unknown[0]!r}, but with these settings the stages are {names}.")
        stages = [stage for name, stage in self._stages.items() if not selected or name in selected]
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
            else:
                self._say(f"Stage {stage.name}")
                self._run(stage)

    def _will_run(self, stage: Stage) -> bool:
        """One that has finished before may yet be skipped, if the stages that it waits for give what they gave then."""
        waits = any(self._output_of(self._stages[name]) is None for name in stage.needs if name in self._stages)
        return self._output_of(stage) is None and not (waits and "output" in self._record(stage))

    def _check_needs(self, stage: Stage, coming: set[str]) -> None:
        needs = [self._stages[name] for name in stage.needs if name in self._stages and name not in coming]
        if lacking := [need.name for need in needs if self._output_of(need) is None]:
            raise ValueError(
                f"The stage {stage.name!r} needs {lacking}, which did not run with these settings in "
                f"{self._output_dir}. Add that to `stages`."
            )

    def _run(self, stage: Stage) -> None:
        folder, key = self._root / stage.name, self._key(stage)
        is_resumed = self._record(stage).get("key") == key
        gather_over_ranks(None)
        if self._is_writer:
            if not is_resumed:
                shutil.rmtree(folder, ignore_errors=True)
            self._write(stage, {"key": key})
        gather_over_ranks(None)
        stage.work(folder)
        gc.collect()
        clear_device_cache()
        gather_over_ranks(None)
        if self._is_writer:
            base, patterns = (self._output_dir, stage.outputs) if stage.outputs else (folder, ["[!_]*"])
            files = sorted({file for pattern in patterns for file in base.glob(pattern) if file.is_file()})
            sizes = {str(file.relative_to(self._output_dir)): file.stat().st_size for file in files}
            # Cards and logs differ from run to run, and from host to host.
            content = digest_files(file for file in files if stage.outputs or file.suffix in _CONTENT)
            self._write(stage, {"key": key, "output": content, "files": sizes})
        gather_over_ranks(None)

    def _key(self, stage: Stage) -> str:
        return digest([stage.settings, [self._output_of(self._stages[n]) for n in stage.needs if n in self._stages]])

    def _output_of(self, stage: Stage) -> str | None:
        """A digest of what the stage made, if that is still whole and up to date."""
        record = self._record(stage)
        files = {self._output_dir / name: size for name, size in record.get("files", {}).items()}
        is_whole = all(
            file.is_file() and (file.suffix not in _CONTENT or file.stat().st_size == size)
            for file, size in files.items()
        )
        return record.get("output") if is_whole and record.get("key") == self._key(stage) else None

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


def save_rows(file: Path, rows: Iterable[Row]) -> None:
    with atomic_path(file) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as stream:
        stream.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def read_rows(file: Path) -> Dataset:
    def rows() -> Iterator[Row]:
        with file.open("rb") as stream:
            yield from map(json.loads, stream)

    return store_rows(rows)
