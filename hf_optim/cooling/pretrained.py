"""Saving, loading and pushing a learnt controller."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from hf_optim.utils.files import atomic_path
from hf_optim.utils.folders import OWNER_NAME, existing, locked, occupied

_CARD_NAME, CHECKPOINT_NAME = "README.md", "checkpoint.safetensors"
# Of either kind of controller, since the command would load a policy in place of trees that lie beside it.
CONTROLLER_FILES = (
    "cooling_policy.json",
    "cooling_policy.safetensors",
    "tree_policy.json",
    _CARD_NAME,
    CHECKPOINT_NAME,
)


class Pretrained(ABC):
    def save_pretrained(self, save_directory: str | os.PathLike[str], *, overwrite_output_dir: bool = False) -> None:
        """Write the controller and a card, `README.md`. A folder that holds this very controller keeps its card.

        Args:
            save_directory: The folder, which is created if need be.
            overwrite_output_dir: Replace another controller, training or `README.md` there, which is otherwise refused.
        """
        folder = Path(save_directory)
        with locked(folder, lambda: self._foreign_files(folder, overwrite_output_dir)) as others:
            written = self._write(folder)
            for file in (*others, folder / OWNER_NAME) if others else ():
                if file.name not in written:
                    file.unlink(missing_ok=True)

    def _files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as scratch:
            self._save(Path(scratch), "path/to/this/folder")
            return {file.name: file.read_bytes() for file in Path(scratch).iterdir()}

    def _is_saved_in(self, folder: Path) -> bool:
        """Whether the folder holds this very controller, even with an edited card."""
        own = self._files()
        found = [file for file in existing(folder, CONTROLLER_FILES) if file.name not in (_CARD_NAME, CHECKPOINT_NAME)]
        return bool(found) and all(own.get(file.name) == file.read_bytes() for file in found)

    def _foreign_files(self, folder: Path, overwrite: bool) -> list[Path]:
        found = [] if self._is_saved_in(folder) else existing(folder, CONTROLLER_FILES)
        if found and not overwrite:
            raise occupied(folder, "files that are not this controller's", found)
        return found

    def _write(self, folder: Path) -> list[str]:
        """Returns the names of the controller's files."""
        files, is_saved = self._files(), self._is_saved_in(folder)
        for name in sorted(files, key=lambda name: name == _CARD_NAME):  # a card alone would pass for a stranger's
            if not (is_saved and (folder / name).exists()):
                with atomic_path(folder / name) as scratch:
                    scratch.write_bytes(files[name])
        return list(files)

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, token: str | None = None) -> str:
        """Upload what `save_pretrained` writes.

        Args:
            repo_id: The repository, which is created if need be.
            private: Whether a new repository is private.
            token: By default, that of `hf auth login`.

        Returns:
            The commit's address.
        """
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        with tempfile.TemporaryDirectory() as folder:
            self._save(Path(folder), repo_id)
            commit = api.upload_folder(repo_id=repo_id, folder_path=folder, commit_message="Upload a cooling policy")
        return commit.commit_url

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike[str], *, revision: str | None = None, token: str | None = None
    ) -> Self:
        """Load a saved controller. Neither pickles nor code are read.

        Args:
            name_or_path: A folder, or a Hub id such as owner/name.
            revision: A branch, tag or commit on the Hub.
            token: By default, that of `hf auth login`.
        """
        return cls._load(partial(_find, name_or_path, revision=revision, token=token))

    @abstractmethod
    def _save(self, folder: Path, name: str) -> None:
        """The card loads the controller by `name`."""

    @classmethod
    @abstractmethod
    def _load(cls, find: Callable[[str], Path]) -> Self:
        """`find` gives a stored file by its name."""


def _find(name_or_path: str | os.PathLike[str], name: str, *, revision: str | None, token: str | None) -> Path:
    folder = Path(name_or_path).expanduser()
    looks_remote = isinstance(name_or_path, str) and name_or_path.count("/") == 1 and name_or_path[0] not in "./~"
    missing = FileNotFoundError(
        f"{name_or_path} holds no {name}. Give a folder that `save_pretrained` wrote, or a Hub id such as owner/name."
    )
    if looks_remote and not folder.exists():
        try:
            return Path(hf_hub_download(str(name_or_path), name, revision=revision, token=token))
        except RemoteEntryNotFoundError:
            raise missing from None
    if not (folder / name).is_file():
        raise missing
    return folder / name
