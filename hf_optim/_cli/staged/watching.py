"""Which files a user's function depends on: the modules that it imports, and the data that it reads."""

import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from hf_optim.scoring._fingerprint import digest_files, is_library_file

_IGNORED = ("/proc", "/sys", "/dev")
_active: list["FileWatch"] = []


class FileWatch:
    """Notes each file that Python opens within `watching`, with a digest of what it held then."""

    def __init__(self) -> None:
        self._opened: dict[str, str] = {}
        self._at_start: set[str] = set()
        self._imported: dict[str, str] = {}
        self._new: set[str] = set()
        self._written: set[str] = set()

    @property
    def files(self) -> dict[str, str]:
        """A file that the function writes, such as its log, is not among its inputs."""
        return {name: value for name, value in (self._imported | self._opened).items() if name not in self._written}

    @contextmanager
    def watching(self) -> Iterator[None]:
        _listen()
        _active.append(self)
        try:
            yield
        finally:
            _active.remove(self)
        new, self._new = self._new - self._opened.keys(), set()
        self._opened |= {name: digest_files([Path(name)]) for name in new if _counts(Path(name))}

    def is_within(self, files: Mapping[str, str]) -> bool:
        """Whether an earlier watch saw the code that was loaded now. The same import may find another folder's."""
        return self._at_start <= set(files.values())

    def finish_loading(self) -> None:
        self._at_start = {value for name, value in self.files.items() if not is_library_file(Path(name))}
        # A module that the script imported earlier is not opened again, but the function may use it too.
        modules = [module for name, module in list(sys.modules.items()) if name not in ("__main__", "__mp_main__")]
        names = {getattr(module, "__dict__", {}).get("__file__") for module in modules}
        files = [Path(name).absolute() for name in names if isinstance(name, str)]
        own = [file for file in files if not is_library_file(file) and file.is_file()]
        self._imported = {str(file): digest_files([file]) for file in own}

    def note(self, name: Any, is_written: bool = False) -> None:
        if isinstance(name, str | bytes | os.PathLike):  # and not a descriptor
            name = os.fsdecode(name)
            if not is_written:
                with suppress(ValueError):
                    name = source_from_cache(name)
            (self._written if is_written else self._new).add(str(Path(name).absolute()))


def edited(files: Mapping[str, str]) -> list[str]:
    """Those of a watch's `files` that now hold something else."""
    return [name for name, value in files.items() if not Path(name).is_file() or digest_files([Path(name)]) != value]


def _counts(file: Path) -> bool:
    is_pythons = file.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in file.parts
    with suppress(OSError):  # an argument of a command may be no name at all
        return not is_pythons and not any(map(file.is_relative_to, _IGNORED)) and file.is_file()
    return False


@cache
def _listen() -> None:
    """Python cannot remove an audit hook, so there is one, which is idle outside `watching`."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        for watch in _active:
            if event == "open":
                watch.note(arguments[0], is_written=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
            elif event == "subprocess.Popen" and isinstance(arguments[1], list | tuple):
                for argument in arguments[1][1:]:  # such as a script that checks the answer
                    watch.note(argument)

    sys.addaudithook(hook)
