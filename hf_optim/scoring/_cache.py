"""The scores of one model on disk.

`<cache>/scores/v1/<model key>/*.log` are append-only journals, one per writer, so ranks and runs need no locks. A line
holds one batch: the CRC-32 of the rest in 8 hex digits, a space, and a JSON object from sequence key to summed
log-probability. A last line without its line break is a write that was killed, or is still under way.
"""

import json
import logging
import struct
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path

import xxhash

from hf_optim._files import atomic_path
from hf_optim.scoring._encoding import Encoded

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def sequence_keys(example: Encoded) -> list[str]:
    """A key per completion. Token ids already reflect the text, tokenizer, template and length limit."""
    prompt = example.prompt_ids
    return [
        xxhash.xxh3_128_hexdigest(struct.pack(f"<{1 + len(prompt) + len(ids)}I", len(prompt), *prompt, *ids))
        for ids in example.completion_ids
    ]


class ScoreCache:
    """What is on disk when it is opened, and what is added through it."""

    def __init__(self, root: Path, model_key: str) -> None:
        self._folder = root / "scores" / f"v{FORMAT_VERSION}" / model_key
        self._journal = self._new_journal()
        self.scores: dict[str, float] = {}
        for journal in sorted(self._folder.glob("[!_]*.log")):
            self._read(journal)

    def add(self, scores: Mapping[str, float]) -> None:
        """Store the scores that are new."""
        new = {key: score for key, score in scores.items() if key not in self.scores}
        if not new:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._journal.open("a", encoding="ascii", newline="\n") as stream:
                stream.write(_line(new))
        except OSError as error:
            raise OSError(
                f"Cannot write to the score cache {self._folder}: {error}. Scores written so far are kept. Free some "
                "space, or choose another folder with `cache_dir` or $HF_OPTIM_CACHE."
            ) from error
        self.scores.update(new)

    def _new_journal(self) -> Path:
        return self._folder / f"{uuid.uuid4().hex}.log"

    def _read(self, journal: Path) -> None:
        try:
            *lines, unfinished = journal.read_bytes().split(b"\n")
        except FileNotFoundError:  # another process has just rebuilt it
            return
        batches = [json.loads(line[9:]) for line in lines if line[:9] == b"%08x " % zlib.crc32(line[9:])]
        for batch in batches:
            for key, score in batch.items():
                # Two writers may differ in the last bits; the maximum does not depend on who is read first.
                self.scores[key] = max(score, self.scores.get(key, score))
        if len(batches) < len(lines) or not _could_start_a_line(unfinished):
            logger.warning(
                "The score cache %s is damaged. It is being rebuilt: %d intact batches are kept, and the rest are "
                "scored again.",
                journal,
                len(batches),
            )
            with atomic_path(self._new_journal()) as scratch:
                scratch.write_bytes("".join(map(_line, batches)).encode())
            journal.unlink(missing_ok=True)


def _line(scores: Mapping[str, float]) -> str:
    body = json.dumps(scores, separators=(",", ":"))
    return f"{zlib.crc32(body.encode()):08x} {body}\n"


def _could_start_a_line(text: bytes) -> bool:
    return not text.translate(None, b'0123456789abcdef {}":,.+-')
