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


class Pretrained(ABC):
    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write the controller and a card, `README.md`, into `save_directory`, over those of an earlier one."""
        self._save(Path(save_directory), "path/to/this/folder")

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
