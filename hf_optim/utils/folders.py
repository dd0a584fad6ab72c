"""An output folder has one owner: the rule that every trainer and every command follows before it starts work."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hf_optim.utils.files import read_record, write_record
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

FORMAT_VERSION = 1
# The underscore keeps both out of Hub uploads.
OWNER_NAME, LOCK_NAME = "_owner.json", "_owner.lock"
# What a saved model consists of. `from_pretrained` would combine any of these with the files of another model.
MODEL_FILES = (
    *("README.md", "config.json", "generation_config.json", "model*.safetensors*", "pytorch_model*.bin*"),
    *("adapter_config.json", "adapter_model.*", "adapter", "training_args.bin", "trainer_state.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
    *("additional_chat_templates", "preprocessor_config.json", "processor_config.json"),
    *("hf_optim_run.json", "hf_optim_evaluation.json"),
)

Name = str | os.PathLike[str]
Gather = Callable[[Any], list[Any]]
# Each locked folder with its process, as a forked child inherits this set but is another writer.
_locked: set[tuple[int, Path]] = set()


class OccupiedFolderError(ValueError):
    """Writing there would destroy something, or mix it with the new result."""


@dataclass
class Claim:
    """What `claim` found. Ranks that do not write see an empty folder."""

    path: Path
    is_same_run: bool = False  # the folder holds results of this very run, which may go on from them
    leftovers: dict[str, int] = field(default_factory=dict)  # another run's results, with their modification times

    def clear(self, patterns: Sequence[str] = ("*",)) -> None:
        """Delete the overwritten run's results that match, unless this run has written them anew."""
        for name, stamp in list(self.leftovers.items()):
            if any(Path(name).match(pattern) for pattern in patterns):
                if _stamp(self.path / name) == stamp:
                    remove(self.path / name)
                del self.leftovers[name]


def alone(value: Any) -> list[Any]:
    """The `gather` of a single process."""
    return [value]


@contextmanager
def claim(
    output_dir: Name,
    command: str,
    identity: Mapping[str, Any],
    *,
    results: Sequence[str],
    inputs: Iterable[Name | None] = (),
    overwrite: bool = False,
    recognise: Callable[[Path], bool] = lambda folder: False,
    is_writer: bool = True,
    gather: Gather = alone,
) -> Iterator[Claim]:
    """Own `output_dir` for the length of the block, or raise `OccupiedFolderError` and leave it as it is.

        with claim(folder, "rank_models", {"data": digest, "seed": 0}, results=["ranking.json"], overwrite=flag):
            ...

    The folder is free if it holds none of the `results`. If it holds some, they must be this run's, as `_owner.json`
    tells. With `overwrite`, another run's results stay until the block ends without an error, so that a failure
    destroys nothing; those that were not written anew are deleted then. Call `Claim.clear` first for any that the
    run would read, such as checkpoints. The same run goes on whatever `overwrite` says.

    Args:
        output_dir: The folder. It is created if need be.
        command: The kind of run, as the error of a later run should name it.
        identity: What makes two runs the same, by the options' names. Values are JSON's types, or have a stable `str`.
            Only their digests are stored. A name that only one of two runs has is no difference.
        results: Glob patterns, relative to the folder, of every file or folder that the run writes or that would be
            taken for a part of its result, such as `MODEL_FILES`. Nothing else is looked at, or ever deleted.
        inputs: The models and data that the run reads; see `check_inputs`. Hub names and None are skipped.
        overwrite: The user's `overwrite_output_dir`.
        recognise: Whether results without `_owner.json` are this run's, judged by the records among them.
        is_writer: With several processes, all call this, and those that write files pass True.
        gather: With several processes, `gather_over_ranks`, so that all raise together.
    """
    folder = Path(output_dir)
    digests = {name: _digest(value) for name, value in identity.items()}

    def examine() -> Claim:
        check_inputs(folder, inputs, results)
        found = existing(folder, results)
        if not found:
            return Claim(folder)
        owner, stamps = _owner(folder), {str(path.relative_to(folder)): _stamp(path) for path in found}
        if owner is None:
            obstacle = None if recognise(folder) else "results that are not known to be this run's"
        elif owner["command"] != command:
            obstacle = f"a run of `{owner['command']}`"
        else:
            changed = [f"`{name}`" for name, value in digests.items() if owner["identity"].get(name, value) != value]
            obstacle = f"a run that differs in {', '.join(changed)}" if changed else None
        if obstacle is None:
            leftovers = owner["leftovers"] if owner else {}  # of a run that this one began to overwrite
            return Claim(folder, any(leftovers.get(name) != stamp for name, stamp in stamps.items()), leftovers)
        if not overwrite:
            raise occupied(folder, obstacle, found)
        return Claim(folder, False, stamps)

    def note() -> None:
        content = {"command": command, "identity": digests, "leftovers": claimed.leftovers}
        write_record(folder / OWNER_NAME, FORMAT_VERSION, content)

    inputs = list(inputs)
    with locked(folder, examine, is_writer=is_writer, gather=gather) as found:
        claimed = found or Claim(folder)
        with together(gather):
            if is_writer:
                note()
        yield claimed
        if claimed.leftovers:
            claimed.clear()
            note()


@contextmanager
def locked(
    output_dir: Name, examine: Callable[[], Any] = lambda: None, *, is_writer: bool = True, gather: Gather = alone
) -> Iterator[Any]:
    """Keep other processes from writing `output_dir`. For a run that judges the folder by records of its own.

    The lock ends with the block or the process, and never holds up its own process. On ranks that write, this yields
    the result of `examine`, which may raise to refuse the folder.
    """
    folder, token = Path(output_dir), uuid.uuid4().hex
    is_first = gather(token)[0] == token
    with ExitStack() as stack:
        with together(gather):
            if is_writer and is_first and not is_locked_here(folder):
                stack.enter_context(_lock(folder))
            found = examine() if is_writer else None
        yield found


def is_locked_here(output_dir: Name) -> bool:
    """Whether this process holds the folder's lock."""
    return (os.getpid(), Path(output_dir).resolve()) in _locked


@contextmanager
def as_if_locked(output_dir: Name) -> Iterator[None]:
    """For one of several processes that share a folder, and have judged it: `is_locked_here` holds in the block."""
    added = {(os.getpid(), Path(output_dir).resolve())} - _locked
    _locked.update(added)
    try:
        yield
    finally:
        _locked.difference_update(added)


@contextmanager
def together(gather: Gather) -> Iterator[None]:
    """Raise one rank's refusal or disk error on all of them. Otherwise the others would wait, or go on without it."""
    try:
        yield
    except (ValueError, OSError) as error:
        gather(error)
        raise
    for fault in gather(None):
        if fault is not None:
            raise fault


def check_inputs(output_dir: Name, inputs: Iterable[Name | None], results: Sequence[str]) -> None:
    """Refuse a folder that is an input, holds an input model, or has an input among its `results`."""
    folder = Path(output_dir).resolve()
    endangered = {path.resolve() for path in existing(folder, results)}
    for name in inputs:
        if not name or not Path(name).exists():
            continue
        path = Path(name).resolve()
        is_model = any((path / config).is_file() for config in ("config.json", "adapter_config.json"))
        if path == folder or (is_model and folder in path.parents) or endangered & {path, *path.parents}:
            raise OccupiedFolderError(
                f"`output_dir` ({output_dir}) {'is' if path == folder else 'holds'} {name}, which this run reads. "
                "Choose another `output_dir`: not even `overwrite_output_dir` replaces a run's own input."
            )


def existing(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The files, and the folders that are not empty, that match."""
    matches = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(path for path in matches if not path.is_dir() or any(path.iterdir()))


def occupied(folder: Path, what: str, found: Sequence[Path]) -> OccupiedFolderError:
    """The refusal. `what` completes "The folder holds ..."."""
    names = [str(path.relative_to(folder)) for path in found]
    listing = ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
    return OccupiedFolderError(
        f"{folder} holds {what}: {listing}. Choose another `output_dir`, or set `overwrite_output_dir` to replace that."
    )


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock, key = FileLock(folder / LOCK_NAME), (os.getpid(), folder.resolve())
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise OccupiedFolderError(
            f"Another process is writing {folder}. Wait for it to end, or choose another `output_dir`."
        ) from None
    except NotImplementedError:
        logger.warning("The file system of %s has no locks, so a second run there would go unnoticed.", folder)
    _locked.add(key)
    try:
        yield
    finally:
        _locked.discard(key)
        with suppress(OSError):  # first, so that it is never another process's lock that is deleted
            (folder / LOCK_NAME).unlink()
        lock.release()


def _owner(folder: Path) -> dict[str, Any] | None:
    if not (folder / OWNER_NAME).exists():
        return None
    with read_record(folder / OWNER_NAME, FORMAT_VERSION) as content:
        return {name: content[name] for name in ("command", "identity", "leftovers")}


def _digest(value: Any) -> str:
    def plain(item: Any) -> Any:
        return sorted(item) if isinstance(item, set | frozenset) else str(item)

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=plain).encode()).hexdigest()[:32]


def _stamp(path: Path) -> int:
    """When the file, or anything in the folder, was last written."""
    return max((entry.lstat().st_mtime_ns for entry in (path, *path.rglob("*")) if os.path.lexists(entry)), default=0)
