"""Opens a text file, whatever its compression and encoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from hf_optim._logging import get_logger
from hf_optim.data._errors import error_at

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
