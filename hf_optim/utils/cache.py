"""The cache: where it lies, and the journals that hold its results.

A folder holds append-only `*.log` files, one per writer, so ranks and runs need no locks. A line holds one batch: the
CRC-32 of the rest in 8 hex digits, a space, and a JSON object from key to value. A last line without its line break is
a write that was killed, or is still under way.

This is not SQLite, which diskcache uses too. Its locks are unreliable on the network file systems that hosts share, and
damage costs it more: with the last tenth of a file of 1,000 entries cut off, it read none, and a journal reads 900.
"""

import json
import logging
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from huggingface_hub.constants import HF_HOME

from hf_optim.utils.files import atomic_path

logger = logging.getLogger(__name__)

Value = TypeVar("Value", float, str, list[Any])
_FILES = "[!_]*.log"
_START_OF_A_LINE = re.compile(rb"[0-9a-f]{0,8}|[0-9a-f]{8} (\{[ -~]*)?")


def cache_root(cache_dir: str | os.PathLike[str] | None = None, *, outside: str | None = None) -> Path:
    """`cache_dir` if given, else `$HF_OPTIM_CACHE`, else `hf_optim` in the Hugging Face home."""
    root = Path(cache_dir or os.environ.get("HF_OPTIM_CACHE") or Path(HF_HOME, "hf_optim")).expanduser().resolve()
    if outside is not None and root.is_relative_to(Path(outside).resolve()):
        raise ValueError(f"The cache {root} lies in `output_dir`, all of which a push uploads. Move one of the two.")
    return root


class Journal(Generic[Value]):
    """What is on disk when it is opened, and what is added through it. Values must be comparable.

    A `variant` is a digest of further things that the values depend on, and names a subfolder. Entries that were
    stored without one serve the first variant that asks for them, until a second one puts that in doubt.
    """

    def __init__(self, folder: Path, variant: str = "") -> None:
        self._folder = folder / variant
        self._folders = [self._folder]
        if variant and any(folder.glob(_FILES)):
            with suppress(OSError):  # a cache that is read-only can still be read
                self._folder.mkdir(exist_ok=True)
            if all(path == self._folder for path in folder.iterdir() if path.is_dir()):
                self._folders.append(folder)
        self._file = self._new_file()
        self.entries: dict[str, Value] = {}
        self.refresh()

    def refresh(self) -> None:
        """Read what other writers have added."""
        for file in self._files():
            self._read(file)

    def drop(self, keys: Iterable[str]) -> None:
        """Delete these entries, and keep the others."""
        files, dropped = self._files(), set(keys)
        self.refresh()
        kept = {key: value for key, value in self.entries.items() if key not in dropped}
        self._file, self.entries = self._new_file(), {}
        self.add(kept)
        for file in files:
            file.unlink(missing_ok=True)

    def add(self, entries: Mapping[str, Value]) -> None:
        """Store the entries that are new."""
        new = {key: value for key, value in entries.items() if key not in self.entries}
        if not new:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="ascii", newline="\n") as stream:
                stream.write(_line(new))
        except OSError as error:
            self._file = self._new_file()  # the old one may end in half a line
            raise OSError(
                f"Cannot write to the cache {self._folder}: {error}. What was written so far is kept. Free some "
                "space, or choose another folder with `cache_dir` or $HF_OPTIM_CACHE."
            ) from error
        self.entries.update(new)

    def _files(self) -> list[Path]:
        return sorted(file for folder in self._folders for file in folder.glob(_FILES))

    def _new_file(self) -> Path:
        return self._folder / f"{uuid.uuid4().hex}.log"

    def _read(self, file: Path) -> None:
        batches, is_damaged = [], False
        with suppress(FileNotFoundError), file.open("rb") as stream:  # another process may just have rebuilt it
            for line in stream:
                if not line.endswith(b"\n"):
                    is_damaged |= not _START_OF_A_LINE.fullmatch(line)
                elif line[:9] == b"%08x " % zlib.crc32(line[9:-1]):
                    batches.append(json.loads(line[9:]))
                else:
                    is_damaged = True
        for batch in batches:
            for key, value in batch.items():
                # Two writers may differ; the maximum does not depend on who is read first.
                self.entries[key] = max(value, self.entries.get(key, value))
        if is_damaged:
            logger.warning(
                "The cache file %s is damaged. It is being rebuilt: %d intact batches are kept, and the rest are "
                "computed again.",
                *(file, len(batches)),
            )
            with suppress(OSError):  # a cache that is read-only can still be read
                with atomic_path(self._new_file()) as scratch:
                    scratch.write_bytes("".join(map(_line, batches)).encode())
                file.unlink(missing_ok=True)


def _line(entries: Mapping[str, object]) -> str:
    body = json.dumps(entries, separators=(",", ":"))
    return f"{zlib.crc32(body.encode()):08x} {body}\n"
