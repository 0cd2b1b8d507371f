"""The record of a run: which job a folder belongs to, and each of its starts. The manual has its format."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from msctx.diagnostics import SetupError
from msctx.run.folder import JobFolder
from msctx.run.identity import JobIdentity
from msctx.system.files import Pathlike, write_json

VERSION = 1

_HISTORY = "history.json"  # the record's forerunner, which knew only the starts that had `--resume`


@dataclass(frozen=True)
class Ending:
    time: float
    status: int
    summary: str
    is_complete: bool = False  # the trainer has said that it took its last step


@dataclass(frozen=True)
class Start:
    """One attempt of a launch; or, without `logs`, a run in this folder that the record did not see."""

    step: int | None = 0  # from which it began
    parent: int | None = None  # the index of the start whose save it loaded
    time: float | None = None
    logs: str | None = None
    trains: bool = True  # False: a prediction, an evaluation, or a script that is no MindFormers job
    layout: dict[str, Any] | None = None
    named_save: str | None = None  # the one that its config named
    changes: list[str] = field(default_factory=list)  # of the settings, since the start before
    saves: list[str] = field(default_factory=list)  # the names of those that it wrote
    strategy: str | None = None  # the name of the copy, once a later start would have replaced the files
    ending: Ending | None = None

    @property
    def is_open(self) -> bool:
        """Whether it still runs, or its launch was killed. Then it may have saves that are not listed."""
        return self.trains and self.logs is not None and self.ending is None


@dataclass(frozen=True)
class Record:
    job: JobIdentity | None = None
    starts: list[Start] = field(default_factory=list)

    @property
    def last_training(self) -> int | None:
        """The index of the last start that trained."""
        return max((index for index, start in enumerate(self.starts) if start.trains), default=None)

    def with_start(self, index: int, **changes: Any) -> "Record":
        starts = list(self.starts)
        starts[index] = replace(starts[index], **changes)
        return replace(self, starts=starts)


def read_record(folder: JobFolder) -> Record:
    history = folder.resume / _HISTORY
    path = folder.record if folder.record.exists() else history
    try:
        stored = json.loads(path.read_bytes())
        record = _from_history(stored, path) if path == history else _from_record(stored, path)
        _refuse_contradictions(record)
    except (FileNotFoundError, NotADirectoryError):
        return Record()
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise SetupError(f"{path} cannot be read ({error}); move it away to go by the saves alone") from error
    return record


def write_record(folder: JobFolder, record: Record, config_files: Sequence[Pathlike]) -> None:
    """The record holds the job's settings, so it is as private as the config."""
    write_json(folder.record, {"version": VERSION, **asdict(record)}, copy_of=config_files if record.job else ())
    (folder.resume / _HISTORY).unlink(missing_ok=True)


def _from_record(stored: dict[str, Any], path: Path) -> Record:
    _refuse_later_version(stored.pop("version"), path)
    record: Record = _typed(Record, stored, "the record")
    return record


def _from_history(stored: dict[str, Any], path: Path) -> Record:
    """Each start of a history went on from the one before it."""
    _refuse_later_version(stored["format"], path)
    starts = []
    for index, entry in enumerate(stored["starts"]):
        start = _typed(Start, entry, "a start")
        if start.step is None:
            raise ValueError("a start has no step")
        starts.append(replace(start, parent=index - 1 if index and start.step else None))
    return Record(starts=starts)


def _refuse_later_version(version: object, path: Path) -> None:
    if version != VERSION:
        raise SetupError(f"{path} has version {version!r}, and this msctx reads version {VERSION}; upgrade msctx")


def _refuse_contradictions(record: Record) -> None:
    for index, start in enumerate(record.starts):
        if start.parent is not None and start.parent not in range(index):
            raise ValueError(f"start {index} goes on from start {start.parent}")
        if start.layout is not None and _typed(int, start.layout.get("ranks"), "`ranks`") < 1:
            raise ValueError("a layout has no ranks")
    settings = record.job.settings if record.job else {}
    for name, pair in settings.items():
        if len(pair) != 2:
            raise ValueError(f"`{name}` is no pair")


def _typed(kind: Any, value: Any, name: str) -> Any:
    """JSON as one of the record's types. Raises TypeError, which names the field, for a value of another type."""
    if isinstance(kind, UnionType):  # each is one type, or None
        return None if value is None else _typed(get_args(kind)[0], value, name)
    outer = get_origin(kind) or kind
    if outer is list and isinstance(value, list):
        return [_typed(get_args(kind)[0], item, name) for item in value]
    if kind in (Record, Start, Ending, JobIdentity) and isinstance(value, dict):
        hints = get_type_hints(kind)
        return kind(**{key: _typed(hints[key], item, f"`{key}`") for key, item in value.items() if key in hints})
    if not isinstance(value, (int, float) if outer is float else outer):
        raise TypeError(f"{name} is {value!r:.40}")
    return value
