"""Reads a file of one segment to a line."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

MAX_LINE_CHARACTERS = 800_000
# A small gzip file can unpack to more than memory holds.
MAX_UNPACKED_BYTES = 512 << 20
_GZIP = b"\x1f\x8b"
# How gzip, zip, xz, zstd and bzip2 files begin.
_COMPRESSED = (_GZIP, b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh91AY&SY")
_GIVE_ENCODING = "give its encoding, as in --encoding=utf-16 or --encoding=cp1252"


def read_bytes(path: str) -> bytes:
    """Of a file, or of standard input for "-". If it is gzip, of what it holds."""
    data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    return _unpacked(data, display_name(path)) if data.startswith(_GZIP) else data


def _unpacked(data: bytes, name: str) -> bytes:
    try:
        with gzip.open(io.BytesIO(data)) as file:
            file.seek(MAX_UNPACKED_BYTES)  # which keeps nothing in memory
            if file.read(1):
                limit = f"{MAX_UNPACKED_BYTES >> 20} MiB"
                raise ValueError(f"{name} unpacks to more than the limit of {limit}; unpack it")
            file.seek(0)
            return file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{name} is no whole gzip file: {error}") from None


def suffix_of(path: str) -> str:
    """The ending that names its format: .csv for both T.CSV and t.csv.gz."""
    return Path(path.lower().removesuffix(".gz")).suffix


def read_text(path: str, encoding: str = "utf-8", advice: str = _GIVE_ENCODING) -> str:
    return as_text(read_bytes(path), display_name(path), encoding, advice)


def as_text(data: bytes, name: str, encoding: str, advice: str = _GIVE_ENCODING) -> str:
    """A file's text, with no byte-order mark."""
    if data.startswith(_COMPRESSED):
        raise ValueError(f"{name} is compressed, or an archive; unpack it, or pipe it to -")
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"--encoding={encoding} is not a text encoding") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}, is not {encoding}; {advice}") from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL characters, so it is not {encoding} text; {advice}")
    return text.lstrip("\ufeff")


def read_lines(path: str, encoding: str = "utf-8", advice: str = _GIVE_ENCODING) -> list[str]:
    """The lines of a file. Only LF ends one, as for sacrebleu."""
    text = read_text(path, encoding, advice)
    if "\n" not in text and "\r" in text.rstrip("\r"):
        raise ValueError(f"{display_name(path)} has only CR line ends; save it with LF or CRLF")
    # Joining files leaves byte-order marks at the start of later lines too.
    lines = [line.lstrip("\ufeff").rstrip("\r") for line in text.split("\n")]
    return lines if lines[-1] else lines[:-1]


def each_line(path: str, encoding: str) -> Iterator[str]:
    """The lines of a JSON Lines file that may be too large to hold."""
    if path == "-":
        yield from read_lines(path, encoding)
        return
    try:
        with Path(path).expanduser().open("rb") as file:
            is_packed = file.peek().startswith(_GZIP)
            unpacked = io.BytesIO(_unpacked(file.read(), path)) if is_packed else file
            with io.TextIOWrapper(unpacked, encoding) as lines:
                for line in lines:
                    if "\0" in line:
                        raise UnicodeError
                    yield line.lstrip("\ufeff")
    except (UnicodeError, LookupError):
        read_text(path, encoding)  # which names the cause
        raise


def read_segments(path: str, encoding: str = "utf-8", jsonl: bool = False) -> list[str]:
    """A file's segments. With `jsonl`, or a name that ends in .jsonl, each line is JSON.

    A plain line loses its trailing blanks, which no one sees and some tokenizers count.
    """
    segments = [line.rstrip(" \t") for line in read_lines(path, encoding)]
    for number, segment in enumerate(segments, 1):
        where = f"{display_name(path)}, line {number},"
        if (jsonl or suffix_of(path) == ".jsonl") and segment.strip():
            segments[number - 1] = segment = _text_of(segment, where)
        check_segment(segment, where)
    return segments


def check_segment(segment: object, where: str) -> str:
    if not isinstance(segment, str):
        raise ValueError(f"{where} is a {type(segment).__name__}, not a string")
    if len(segment) > MAX_LINE_CHARACTERS:
        raise ValueError(
            f"{where} has {len(segment):,} characters; the limit is {MAX_LINE_CHARACTERS:,}"
        )
    try:
        segment.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{where} holds half of a surrogate pair, which is not text") from None
    return segment


def read_parallel(
    paths: list[str], encoding: str = "utf-8", jsonl: bool = False
) -> list[list[str]]:
    """The segments of files that go together line by line. `jsonl` applies to the first."""
    if paths.count("-") > 1:
        raise ValueError("only one file can come from standard input")
    files = [read_segments(path, encoding, jsonl and i == 0) for i, path in enumerate(paths)]
    for path, segments in zip(paths, files, strict=True):
        if len(segments) != len(files[0]):
            shorter, longer = sorted((files[0], segments), key=len)
            only_blanks = not "".join(longer[len(shorter) :]).strip()
            raise ValueError(
                f"{display_name(paths[0])} has {len(files[0])} lines, "
                f"but {display_name(path)} has {len(segments)}"
                + ("; the longer ends in blank lines, which count too" if only_blanks else "")
            )
    return files


def display_name(path: str) -> str:
    return "standard input" if path == "-" else path


def _text_of(line: str, where: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON: {error}") from None
    if isinstance(value, dict):
        value = value.get("text", value.get("prompt"))
    if not isinstance(value, str):
        raise ValueError(f'{where} must be a JSON string, or an object with "text" or "prompt"')
    return value
