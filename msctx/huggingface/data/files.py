"""The records in the user's files, each with its place.

`datasets` is not used for this. It knows no lines, and it gives all records one type, which adds the arguments of
every tool to each call.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

import pyarrow
import pyarrow.parquet

from msctx.diagnostics import MsctxError, plural, some_of
from msctx.job.prepared import is_prepared
from msctx.system.messages import Messenger

_CHUNK_CHARACTERS = 2**20
_ARROW_ROWS = 1024
_LONGEST_JSON_WORD = 16  # such as `false` or a `\u` escape, in the middle of which a chunk may end
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s,]*")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_OTHER_SPLIT = re.compile(r"(?<![a-z])(test|testing|eval|evaluation|val|valid|validation|dev)(?![a-z])", re.IGNORECASE)
_NO_DATA = re.compile(r"\.|__MACOSX|readme|license|(dataset_(info|infos|dict)|state)\.json$", re.IGNORECASE)
_DAMAGED = (EOFError, OSError, UnicodeError, csv.Error, lzma.LZMAError, zipfile.BadZipFile, zlib.error)

Source = Path | zipfile.Path
Numbered = Iterator[tuple[int, Any]]


class Place(NamedTuple):
    file: str
    unit: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


class BadRecord(Exception):
    """A record that cannot become a sample. A reader yields one where it can go on after it."""


class _Unreadable(Exception):
    """The arguments are the line at which the file cannot be read on, and why."""


def _text(stream: IO[bytes]) -> IO[str]:
    """Bytes that are not UTF-8 are kept as surrogates, so that their line can be named."""
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)), errors="surrogateescape")


def _decoded(text: str, line: int) -> str:
    if not text.isascii() and (found := _NOT_UTF8.search(text)):
        raise _Unreadable(line + text.count("\n", 0, found.start()), "this is not UTF-8; save the file as UTF-8")
    return text


def _lines(stream: IO[bytes]) -> Iterator[str]:
    return (_decoded(line, number) for number, line in enumerate(_text(stream), 1))


def _plain_text(stream: IO[bytes]) -> Numbered:
    return ((number, {"text": line.rstrip("\n")}) for number, line in enumerate(_lines(stream), 1) if line.strip())


def _table(stream: IO[bytes]) -> Numbered:
    lines = _lines(stream)
    heading = next(lines, "")
    csv.field_size_limit(2**31 - 1)
    rows = csv.reader(chain([heading], lines), delimiter=max(",;\t", key=heading.count), strict=True)
    line = 1
    try:
        names = [name.strip() for name in next(rows, [])]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise _Unreadable(1, f"two columns are called `{repeated[0]}`; rename one")
        line = rows.line_num + 1
        for cells in rows:
            if any(cell.strip() for cell in cells):
                yield line, _row(names, cells)
            line = rows.line_num + 1
    except csv.Error as error:
        raise _Unreadable(line, f"this is not CSV ({error}); mend its quotation marks") from error


def _row(names: list[str], cells: list[str]) -> dict[str, str] | BadRecord:
    if len(cells) != len(names):
        heading = f"{plural(len(names), 'column')} ({some_of([repr(name[:40]) for name in names])})"
        advice = "the names of the columns must be the first line, and a cell that holds the separator needs quotes"
        return BadRecord(f"it has {plural(len(cells), 'cell')}, but the first line names {heading}; {advice}")
    return {name or f"column {index}": cell for index, (name, cell) in enumerate(zip(names, cells, strict=True), 1)}


class _JsonValues:
    """The items of a list, or values that follow one another, as in JSON Lines. Only a chunk is in memory."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.file = _text(stream)
        self.decode = json.JSONDecoder().raw_decode
        self.text = ""
        self.position = 0
        self.line = 1

    def __iter__(self) -> Numbered:
        is_list = self._next_character(_SPACE) == "["
        if is_list:
            self.position += 1
        while character := self._next_character(_SEPARATOR):
            if is_list and character == "]":
                is_list = False
                self.position += 1
            else:
                yield self.line, self._value(in_list=is_list)
        if is_list:
            raise _Unreadable(self.line, "the list has no `]`, so the file was cut short; copy it again")

    def _value(self, *, in_list: bool) -> Any:
        while True:
            try:
                value, end = self.decode(self.text, self.position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - _LONGEST_JSON_WORD
                if is_cut and self._read_more():
                    continue
                return self._bad_value(error, in_list=in_list)
            self._move_to(end)
            return value

    def _bad_value(self, error: json.JSONDecodeError, *, in_list: bool) -> BadRecord:
        reason = f"this is not JSON ({error.msg.removesuffix(' at')})"
        if in_list:
            raise _Unreadable(self.line + self.text.count("\n", self.position, error.pos), f"{reason}; mend it")
        while "\n" not in self.text[self.position :] and self._read_more():
            pass
        rest_of_line = self.text[self.position :].partition("\n")[0]
        self.position += len(rest_of_line)
        return BadRecord(reason)

    def _next_character(self, skipped: re.Pattern[str]) -> str:
        while True:
            found = skipped.match(self.text, self.position)
            assert found
            self._move_to(found.end())
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        more = self.file.read(max(_CHUNK_CHARACTERS, len(self.text) - self.position))
        self.text = _decoded(self.text[self.position :] + more, self.line)
        self.position = 0
        return bool(more)


def _parquet(stream: IO[bytes]) -> Numbered:
    return _arrow_rows(pyarrow.parquet.ParquetFile(stream).iter_batches(_ARROW_ROWS))


def _arrow(stream: IO[bytes]) -> Numbered:
    return _arrow_rows(pyarrow.ipc.open_stream(stream))


def _arrow_rows(batches: Iterable[Any]) -> Numbered:
    return enumerate((_without_nulls(row) for batch in batches for row in batch.to_pylist()), 1)


def _without_nulls(value: Any) -> Any:
    """In a column of one type, each item has the keys of all the others, as null."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_nulls, value))
    return value


@dataclass(frozen=True)
class _Format:
    read: Callable[[IO[bytes]], Iterable[tuple[int, Any]]]
    unit: str = "line"


_FORMATS = {
    ".json": _Format(_JsonValues),
    ".jsonl": _Format(_JsonValues),
    ".ndjson": _Format(_JsonValues),
    ".csv": _Format(_table),
    ".tsv": _Format(_table),
    ".txt": _Format(_plain_text),
    ".parquet": _Format(_parquet, "row"),
    ".arrow": _Format(_arrow, "row"),
}
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stream: pyarrow.CompressedInputStream(stream, "zstd"),
}


def data_files(paths: Sequence[Path], messenger: Messenger) -> list[Source]:
    """A folder or a zip file stands for the data in it. Raises MsctxError for a path that holds none."""
    files: list[Source] = []
    for path in paths:
        if not path.exists():
            raise MsctxError(f"{path} does not exist; name a file of data, or a folder of such files")
        if path.is_dir():
            files += _in_folder(path, messenger)
        elif path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
            files += _in_folder(zipfile.Path(path), messenger)
        elif _format_of(path):
            files.append(path)
        else:
            raise MsctxError(f"the name {path} does not say its format; {_endings()}")
    return files


def _in_folder(folder: Source, messenger: Messenger) -> list[Source]:
    found = dict(_below(folder, ""))
    names = [
        name for name, file in found.items() if _format_of(file) and not (isinstance(file, Path) and is_prepared(file))
    ]
    if not names:
        raise MsctxError(f"{folder} holds no data; {_endings()}")
    names = [name for name in names if not _OTHER_SPLIT.search(name)] or names
    if others := [name for name in found if name not in names]:
        messenger.warn(f"in {folder}, these are not read, since they are no training data: {some_of(others)}")
    return [found[name] for name in names]


def _below(folder: Source, prefix: str) -> Iterator[tuple[str, Source]]:
    items: list[Source] = list(folder.iterdir())
    for item in sorted(items, key=lambda each: each.name):
        if _NO_DATA.match(item.name):
            continue
        if item.is_dir():
            yield from _below(item, f"{prefix}{item.name}/")
        else:
            yield prefix + item.name, item


def _endings() -> str:
    return f"expected a file that ends in {', '.join(_FORMATS)}, perhaps with {', '.join(_DECOMPRESSORS)}, or a .zip"


def _format_of(file: Source) -> _Format | None:
    name = PurePath(file.name.lower())
    if name.suffix in _DECOMPRESSORS:
        name = PurePath(name.stem)
    return _FORMATS.get(name.suffix)


def records_in(file: Source) -> Iterator[tuple[Place, Any]]:
    """Raises MsctxError where the file cannot be read on."""
    format = _format_of(file)
    assert format
    decompress = _DECOMPRESSORS.get(PurePath(file.name.lower()).suffix)
    name = str(file)
    try:
        with file.open("rb") as stream:
            for number, record in format.read(decompress(stream) if decompress else stream):
                yield Place(name, format.unit, number), record
    except _Unreadable as error:
        line, reason = error.args
        raise MsctxError(f"{Place(name, format.unit, line)}: {reason}") from error
    except (*_DAMAGED, pyarrow.ArrowException, RecursionError) as error:
        raise MsctxError(f"{name} cannot be read ({error}); make or copy it again") from error
