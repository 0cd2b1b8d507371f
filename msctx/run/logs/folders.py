"""Finds a job's logs, and whose each one is: ours, plain msrun's, MindFormers' and CANN's."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from msctx.diagnostics import SetupError
from msctx.run.launch.rank_wrapper import STARTED
from msctx.run.logs.reader import Log
from msctx.run.logs.texts import Scratch, Text
from msctx.run.logs.unpacking import OPENERS, by_source, plain
from msctx.run.status_events import status_events

_HEAD_BYTES = 2**15
_TAIL_BYTES = 2**20
_ENDINGS = (".log", ".out", ".err", ".txt")
_STREAMS = ("stdout", "stderr", "log")
_WITHOUT_LOGS = ("stacks", "checkpoint", "earlier")
_EVENTS = re.compile(r"events_.*\.jsonl|ending_.*\.json")
_OUR_OWN = re.compile(r"config(_\d+)?\.yaml|restarts_\d+\.lock|\.")
_ROTATED = re.compile(r"(?P<name>.*\.(?:log|out|err|txt))[.-](?:(?P<number>\d{1,4})|(?P<date>20\d\d-?\d\d[\d_.-]+))")
_RANK_IN_NAME = re.compile(r"(?:^|[_-])(?:worker|rank)[_-]?(\d+)\b")
_NUMBERED = re.compile(r"(?!msrun_|slurm|plog|device)([a-z]\w*?)_(0|[1-9]\d{0,4})\.log")
_RANK_IN_TEXT = re.compile(rb"This node \S+ rank id: (\d+)")
_PID = re.compile(rb"\] [A-Z_]+\((\d+)[,:]|\[PID: (\d+)\]")
_EXIT = re.compile(rb"Worker process (\d+) exit with exception\. Error code: (-?\d+)")
_REGISTERED = re.compile(rb"The new node: (\d+)\(role: MS_WORKER\).*expected node number: (\d+)")


@dataclass(frozen=True)
class LogFile:
    path: Path  # as the user has it
    text: Text  # to read: the same file, or this process's lines of it
    whole: Text  # the same, with the lines of all processes
    source: int | str | None = None  # the tag of its lines there
    is_named_by_rank: bool = False

    @property
    def is_a_copy(self) -> bool:
        """MindFormers' logger writes its own lines into `rank_N` too."""
        return self.path.parent.name.startswith("rank_")


@dataclass
class LogSet:
    """The files of a job, or of one of its starts."""

    logs: dict[int, list[LogFile]] = field(default_factory=dict)  # by rank; a worker's own log comes first
    schedulers: list[LogFile] = field(default_factory=list)
    plogs: list[tuple[int, LogFile]] = field(default_factory=list)
    others: list[LogFile] = field(default_factory=list)  # such as msrun's own output
    events: list[LogFile] = field(default_factory=list)
    endings: list[LogFile] = field(default_factory=list)
    ranks_by_pid: dict[int, int] = field(default_factory=dict)

    @property
    def outputs(self) -> list[tuple[int | None, LogFile]]:
        """What the script printed, from the last rank down: in a pipeline, only the last stage has the loss."""
        ranked = [(rank, each) for rank in sorted(self.logs, reverse=True) for each in self.logs[rank]]
        return [*ranked] or [(None, each) for each in self.others]

    def within(self, is_kept: Callable[[LogFile], bool]) -> "LogSet":
        def kept(files: list[LogFile]) -> list[LogFile]:
            return list(filter(is_kept, files))

        logs = {rank: kept(files) for rank, files in self.logs.items()}
        rest = {name: kept(getattr(self, name)) for name in ("schedulers", "others", "events", "endings")}
        return replace(self, logs={rank: files for rank, files in logs.items() if files}, **rest)  # type: ignore[arg-type]

    def statuses(self) -> dict[int, tuple[int, float | None]]:
        """Each status has its time. Of msrun's reports only the earliest counts: it kills the other ranks itself."""
        statuses: dict[int, tuple[int, float | None]] = {}
        for each in self.others:
            if (ending := _EXIT.search(_tail(each))) and int(ending[1]) in self.ranks_by_pid:
                statuses[self.ranks_by_pid[int(ending[1])]] = int(ending[2]), None
        for path in self.events:
            for event in status_events(_tail(path).decode(errors="replace")):
                if event.rank is None:
                    continue
                if isinstance(event.status, int):
                    statuses.setdefault(event.rank, (event.status, event.time))
                elif event.status == STARTED:  # again, where MindSpore restarts a rank
                    statuses.pop(event.rank, None)
        return statuses

    def missing(self) -> set[int]:
        """The scheduler knows who never joined. Failing that, a gap in the ranks is a log that was not given."""
        pairs = [match for each in self.schedulers for match in _REGISTERED.findall(_head(each, 8 * _TAIL_BYTES))]
        expected = min(max([int(count) for _, count in pairs] + [max(self.logs, default=-1) + 1]), 2**20)
        without_log = set(range(expected)) - set(self.logs)
        return without_log - {int(node) for node, _ in pairs} or without_log


@contextmanager
def logs_in(paths: Iterable[Path]) -> Iterator[LogSet]:
    with closing(Scratch()) as scratch:
        found = _sorted_out(log_files(paths), scratch)
        if not (found.outputs or found.schedulers or found.plogs):
            raise SetupError("there is no log there; name the folder that holds worker_0.log, or the files themselves")
        yield found


def log_files(paths: Iterable[Path]) -> list[Path]:
    """The files that are read. A file that is named is read whatever its name."""
    files = (file for path in paths for file in _files(path) if file == path or _is_a_log(file))
    return list(dict.fromkeys(files))


def files_not_read(paths: Sequence[Path]) -> list[Path]:
    """The other files in the folders of the logs, apart from those that `launch` leaves there."""
    read = set(log_files(paths))
    folders = {file.parent for file in read}
    files = (file for path in paths if path.is_dir() for file in _files(path))
    return [file for file in files if file.parent in folders and file not in read and not _OUR_OWN.match(file.name)]


def _is_a_log(file: Path) -> bool:
    name = _name(file)
    return name.endswith(_ENDINGS) or name in _STREAMS or bool(_EVENTS.fullmatch(name))


def restart_folder(first: Path, restarts: int) -> Path:
    return first / f"restart_{restarts}"


def _files(path: Path) -> Iterator[Path]:
    if not os.path.exists(path):
        raise SetupError(f"there is no {path}")
    if path.is_file():
        yield path
    runs = sorted(each for each in path.glob("2*") if re.match(r"\d{8}-\d{6}", each.name) and each.is_dir())
    if len(runs) > 1 and len({re.sub(r"^[\d-]+", "", each.name) for each in runs}) < len(runs):
        raise SetupError(f"{path} holds the logs of several jobs; name one, such as {runs[-1]}")
    for folder, subfolders, names in os.walk(path):
        # A later job that found this folder taken has a folder of its own inside it.
        is_taken = any(name.startswith("worker_") for name in names)
        subfolders[:] = sorted(
            name for name in subfolders if name not in _WITHOUT_LOGS and not (is_taken and re.match(r"\d{8}-", name))
        )
        yield from filter(Path.is_file, (Path(folder, name) for name in sorted(names)))


def _name(path: Path) -> str:
    """Without the endings of compression and of rotation."""
    return _rotation(path)[0]


def _rotation(path: Path) -> tuple[str, tuple[int, int | str]]:
    """Returns the log's name, and this part's place in it. Numbers count back in time, and dates forward."""
    name = path.stem if path.suffix in OPENERS else path.name
    rotated = _ROTATED.fullmatch(name)
    if not rotated:
        return name, (2, 0)
    return rotated["name"], (0, -int(rotated["number"])) if rotated["number"] else (1, rotated["date"])


def _sorted_out(all_files: list[Path], scratch: Scratch) -> LogSet:
    parts = defaultdict(list)
    for path in sorted(all_files, key=lambda each: _rotation(each)[1]):
        parts[path.parent, _name(path)].append(path)
    latest = {each[-1]: each for each in parts.values()}
    files = [path for path in all_files if path in latest]
    found = LogSet()
    kinds = {"events_": found.events, "ending_": found.endings, "scheduler": found.schedulers}
    numbered = _numbered_ranks(files)
    for path in files:
        name = _name(path)
        kind = next((start for start in kinds if name.startswith(start)), None)
        text = plain(latest[path], scratch)
        file = LogFile(path, text, text)
        named = _RANK_IN_NAME.search(name) or re.fullmatch(r"rank_(\d+)", path.parent.name)
        if kind:
            kinds[kind].append(file)
        elif plog := re.match(r"(?:plog|device)-(\d+)_", name):
            found.plogs.append((int(plog[1]), file))
        elif named or path in numbered:
            _add_rank(found, replace(file, is_named_by_rank=True), int(named[1]) if named else numbered[path])
        else:
            _add_unnamed(found, file, scratch)
    return found


def _numbered_ranks(files: list[Path]) -> dict[Path, int]:
    """The number in `train_3.log` is a rank if it is one of a row. Alone, as in `run_1231.log`, it may be a date."""
    names = {path: (match[1], int(match[2])) for path in files if (match := _NUMBERED.fullmatch(_name(path)))}
    known = set(names.values())

    def is_in_a_row(stem: str, number: int) -> bool:
        host = {(stem, number - number % 8 + device) for device in range(8)}
        return host <= known or (number < 16 and (stem, 0) in known)

    return {path: number for path, (stem, number) in names.items() if is_in_a_row(stem, number)}


def _add_unnamed(found: LogSet, file: LogFile, scratch: Scratch) -> None:
    for source, part in by_source(file.text, scratch).items():
        its_lines = LogFile(file.path, part, file.whole, source)
        if isinstance(source, int):
            _add_rank(found, its_lines, source)
        else:
            found.others.append(its_lines)


def _add_rank(found: LogSet, file: LogFile, rank: int) -> None:
    """On several hosts without `--node_rank`, the number in a log's name is not its rank."""
    head = _head(file, _HEAD_BYTES)
    if (place := head.find(b"This node ")) >= 0 and (stated := _RANK_IN_TEXT.match(head, place)):
        rank = int(stated[1])
    logs = found.logs.setdefault(rank, [])
    logs.insert(len(logs) if file.is_a_copy else 0, file)
    if (b"(" in head or b"[PID" in head) and (pid := _PID.search(head)):
        found.ranks_by_pid[int(pid[1] or pid[2])] = rank


def _head(file: LogFile, size: int) -> bytes:
    with Log(file.text) as log:
        return log.read(0, size)


def _tail(file: LogFile) -> bytes:
    with Log(file.text) as log:
        return log.read(log.size() - _TAIL_BYTES, -1)
