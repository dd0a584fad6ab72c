"""Data files: finding a folder's splits, opening a file, and reading JSON."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from hf_optim.data.columns import ColumnNames
from hf_optim.data.errors import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    ROW_TOO_DEEP,
    ROW_TOO_LONG,
    MissingSplitError,
    Place,
    Row,
    RowError,
    brief,
    check_nesting,
    error_at,
)
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

_CHUNK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WINDOWS = ["cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "cp949", "cp950", "gb18030"]
# What other code pages look like when read as Windows-1252: runs of accents, signs inside words, rare spellings.
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{4}|[¡-ÿ]{5}|[a-zA-ZÀ-ÿ][³¹¼¾¿£¥¯ª÷ìŸ‡][a-zÀ-ÿ]|è[aeiouí]|ø[íá]|œ[æcmnw]|[ýþðÝÞÐ\ufffd]"
)

_JSON_CHUNK = 1 << 18
# Files that were joined together have byte-order marks in the middle.
_SPACE = re.compile(r"[\s\ufeff]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_METADATA = ("dataset_info.json", "dataset_infos.json", "config.json")
_SHARD = re.compile(r"[-_.]\d+(-of-\d+.*)?$")


# Compression and encodings


@contextmanager
def open_binary(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        if file.peek(2)[:2] != b"\x1f\x8b":
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield cast(BinaryIO, unpacked)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file ({error}). Download or compress it again.") from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """The text without its byte-order mark, and with its line ends as they are."""
    try:
        with open_binary(path) as file:
            text = io.TextIOWrapper(file, encoding, newline="")
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
    except UnicodeError:
        raise _undecodable(path, encoding, "Correct the line, or pass the file's `encoding`.") from None


def _undecodable(path: Path, encoding: str, remedy: str) -> ValueError:
    line = 1
    with open_binary(path) as file, io.TextIOWrapper(file, encoding, errors="replace") as text:
        try:
            while (chunk := text.read(_CHUNK)) and "\ufffd" not in chunk:
                line += chunk.count("\n")
            line += chunk.partition("\ufffd")[0].count("\n")
        except UnicodeError:  # UTF-16 that lacks its byte-order mark
            pass
    return error_at((f"{path}, line", line), f"the text is not valid {encoding}. {remedy}")


def detect_encoding(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32 where the bytes say so. Only for other files does `charset_normalizer` pick a code page.

    Alone, its guess is not safe on data files, which hold little prose. Version 3.5 misread 15 of our 20 Windows-1252
    samples. Limited to the encodings that we read, it still misread 5 of 24 valid UTF-8 ones, such as "€5 £4 ¥3".
    """
    with open_binary(path) as file:
        head = file.read(4096)
        for mark, encoding in _MARKS:
            if head.startswith(mark):
                return encoding
        if head.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
            raise ValueError(f"{path} is not a text file. Give it the ending of its format, such as .xlsx or .parquet.")
        if head.count(0) > len(head) // 10:
            return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        file.seek(0)
        # The first stretch that is not ASCII decides; a later fault is reported with its line when it is read.
        while (chunk := file.read(_CHUNK)) and chunk.isascii():
            pass
        chunk += file.read(_CHUNK // 16)
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(chunk)
    invalid = len(re.findall("[\udc80-\udcff]", text))
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if not invalid or valid >= invalid:
        return "utf-8"
    encoding = _windows_code_page(path, chunk, has_utf8=valid > 0)
    logger.warning("%s is not UTF-8 and is read as %s. If that is wrong, pass `encoding`.", path, encoding)
    return encoding


def _windows_code_page(path: Path, chunk: bytes, *, has_utf8: bool) -> str:
    from charset_normalizer import from_bytes

    sample = b"\n".join(line for line in chunk.splitlines() if not line.isascii())
    if not has_utf8 and not _NOT_WESTERN.search(sample.decode("cp1252", "replace")):
        return "cp1252"
    matches = list(from_bytes(sample, cp_isolation=_WINDOWS))
    convincing = [match for match in matches if match.chaos < 0.05 and match.coherence > 0.5]
    # Latin code pages differ in too few letters for statistics to tell them apart.
    if len(convincing) == 1 and convincing[0].encoding not in ("cp1250", "cp1254"):
        return convincing[0].encoding
    # In text that is nearly all ASCII, a rare spelling is a foreign name and not a sign of another code page.
    western = chunk.decode("cp1252", "replace")
    if not has_utf8 and "\ufffd" not in western and len(western.encode("ascii", "ignore")) > 0.99 * len(western):
        return "cp1252"
    candidates = ", ".join([*(match.encoding for match in matches[:3]), "cp1252"])
    raise _undecodable(
        path, "utf-8", f"Its encoding is ambiguous: save it as UTF-8, or pass `encoding` (perhaps {candidates})."
    )


# JSON and JSON Lines


def read_json(path: Path, names: ColumnNames, encoding: str) -> Iterator[tuple[Place, Row]]:
    unit = f"{path}, line"
    with open_text(path, encoding) as file:
        scanner = _Scanner(file)
        try:
            for line, value in scanner.values():
                if not isinstance(value, dict):
                    cause = f"the row is {brief(value)}. Write an object, such as " + '{"prompt": ...}.'
                    raise error_at((unit, line), cause)
                rows = _wrapped_rows(value, names)
                if rows is None:
                    yield (unit, line), value
                for index, row in enumerate(rows or ()):
                    yield (f"{unit} {line}, row", index), row
        except RowError as error:
            raise error_at((unit, scanner.line), error) from None


def _wrapped_rows(value: Row, names: ColumnNames) -> list[Row] | None:
    """The rows of an export such as {"version": 1, "data": [...]}, or of `DataFrame.to_json`."""
    first = next(iter(value.values()), None)
    if isinstance(first, dict) and first and all(map(str.isdigit, first)):
        is_frame = all(isinstance(column, dict) and column.keys() == first.keys() for column in value.values())
        return [{name: column[index] for name, column in value.items()} for index in first] if is_frame else None
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(lists) != 1 or "role" in lists[0][0] or "from" in lists[0][0] or names.count_known(value):
        return None
    return lists[0] if all(isinstance(row, dict) for row in lists[0]) else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise RowError(f"an object repeats a key: {brief([key for key, _ in pairs])}. Keep one of each.")
    return row


def _integer(digits: str) -> int:
    if len(digits) > 20 or not -(2**63) <= int(digits) < 2**64:
        raise RowError(f"the number {brief(digits)} does not fit in 64 bits. Put it in quotes.")
    return int(digits)


class _Scanner:
    """Decodes values from a window of the file, so that a long list is never in memory at once."""

    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file, self._text, self._at = file, "", 0
        self._decode = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_int=_integer).raw_decode

    def values(self) -> Iterator[tuple[int, Any]]:
        while character := self._peek():
            if character != "[":
                yield self.line, self._value()
                continue
            self._at += 1
            while self._peek() not in ("]", ""):
                yield self.line, self._value()
                if self._peek() != ",":
                    break
                self._at += 1
            if self._peek() != "]":
                raise RowError("expected a comma or the list's closing ]. Add it, or check that the file is complete.")
            self._at += 1

    def _read_more(self) -> bool:
        more = self._file.read(max(_JSON_CHUNK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
                break
            except RecursionError:
                raise RowError(ROW_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_by_window = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_by_window and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise RowError(ROW_TOO_LONG) from None
                if not (cut_by_window and self._read_more()):
                    near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
                    raise RowError(
                        f"the row that starts here is not valid JSON ({error.msg}) near {near!r}. Correct or remove it."
                    ) from None
        _check(value, self._text[self._at : end])
        self._advance(end)
        return value


def _check(value: Any, text: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        raise RowError(ROW_TOO_LONG)
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    if _SURROGATE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise RowError(f"the text holds {half!a}, half of a character that was cut in two. Remove it.") from None


# Formats, folders and splits


def _unpacked(path: Path) -> Path:
    return Path(path.name.lower().removesuffix(".gz"))


def file_format(path: Path, formats: Mapping[str, str] = FORMATS) -> str | None:
    return formats.get(_unpacked(path).suffix)


def choose_split(source: str, split: str | None, available: Collection[str]) -> str:
    """`split`, or for None "train" or the only split."""
    if split is None and len(available) == 1:
        return next(iter(available))
    wanted = "train" if split is None else str(split)
    if wanted not in available:
        raise MissingSplitError(source, wanted, available)
    return wanted


def _split_of(relative: Path) -> str | None:
    for part in (_unpacked(relative).stem, *relative.parts[:-1]):
        if named := [_SPLITS[word] for word in re.split("[^a-z]+", part.lower()) if word in _SPLITS]:
            return named[-1]
    return None


def _in_number_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.as_posix())]


def split_files(folder: Path, split: str | None, formats: Mapping[str, str] = FORMATS) -> list[Path]:
    files = [
        path.relative_to(folder)
        for path in folder.rglob("*")
        if file_format(path, formats) and path.is_file() and path.name not in _METADATA
    ]
    files = [path for path in files if not any(part.startswith((".", "~$", "__")) for part in path.parts)]
    if not files:
        raise FileNotFoundError(f"{folder} holds no saved dataset and no data file. Add one of {', '.join(formats)}.")
    has_names = any(map(_split_of, files))
    splits: dict[str, list[Path]] = {}
    for path in sorted(files, key=_in_number_order):
        splits.setdefault(_split_of(path) or (_series(path) if has_names else "train"), []).append(path)
    if split is not None and split not in splits and _SPLITS.get(split) in splits:
        split = _SPLITS[split]
    if split and split not in splits:  # a name of the data's own, such as train_prefs
        named = [path for paths in splits.values() for path in paths if split.lower() in (_series(path), *path.parts)]
        if named:
            splits[split] = named
    chosen = splits[choose_split(str(folder), split, splits)]
    if len({(path.parent, _series(path), _unpacked(path).suffix) for path in chosen}) > 1:
        raise ValueError(
            f"{folder} holds several data sets for one split: {[path.as_posix() for path in chosen[:10]]}. Pass one "
            "file, or its name without the ending as `split`, or name them "
            "as numbered parts, such as train-1.jsonl and train-2.jsonl."
        )
    return [folder / path for path in chosen]


def _series(path: Path) -> str:
    """The name that the numbered parts of one data set share."""
    stem = _unpacked(path).stem
    return "" if stem.isdigit() else _SHARD.sub("", stem)
