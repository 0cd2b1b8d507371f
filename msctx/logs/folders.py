"""Finds a job's logs, and whose each one is: ours, plain msrun's, MindFormers' and CANN's."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from msctx.diagnostics import SetupError
from msctx.files import write_json
from msctx.logs.failure import failure_of
from msctx.logs.signatures import SIGNATURES
from msctx.logs.verdict import Cause, Witness, first_cause, role_of

_HEAD_BYTES, _TAIL_BYTES = 2**15, 2**20
_ENDINGS = (".log", ".out", ".err", ".txt", ".jsonl", ".json")
_RANK_IN_NAME = re.compile(
    r"(?:^|[_-])(?:worker|rank)[_-]?(\d+)\b|^(?!msrun_|slurm|plog|device)[a-z]\w*?_(\d{1,5})\.log$"
)
_RANK_IN_TEXT = re.compile(rb"This node \S+ rank id: (\d+)")
_PID = re.compile(rb"\] [A-Z_]+\((\d+)[,:]")
_EXIT = re.compile(rb"Worker process (\d+) exit with exception\. Error code: (-?\d+)")
_REGISTERED = re.compile(rb"The new node: (\d+)\(role: MS_WORKER\).*expected node number: (\d+)")


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause | None
    roles: dict[int, str]


@dataclass
class _Found:
    logs: dict[int, list[Path]] = field(default_factory=dict)  # by rank; a worker's own log comes first
    schedulers: list[Path] = field(default_factory=list)
    plogs: list[tuple[int, Path]] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)  # such as msrun's own output
    events: list[Path] = field(default_factory=list)
    endings: list[Path] = field(default_factory=list)
    ranks_by_pid: dict[int, int] = field(default_factory=dict)


def diagnose(paths: Iterable[Path]) -> Diagnosis:
    found = _sorted_out(file for path in paths for file in _files(path))
    if not (found.logs or found.schedulers or found.others or found.plogs):
        raise SetupError("there is no log there; name the folder that holds worker_0.log, or the files themselves")
    witnesses = _witnesses(found)
    missing = _missing(found)
    cause = first_cause(witnesses, missing)
    if cause and not (cause.failure and cause.failure.signature.role == "first"):
        earlier = [_with_earlier_cause(each, found) for each in witnesses]
        if earlier != witnesses:
            witnesses, cause = earlier, replace(first_cause(earlier, missing) or cause, is_certain=False)
        else:
            cause = _recorded_cause(found) or cause
    cause = cause or _recorded_cause(found)
    roles = {each.rank: role_of(each, cause) for each in witnesses if each.rank is not None}
    return Diagnosis(cause, dict(sorted((roles | dict.fromkeys(missing if cause else (), "missing")).items())))


def restart_folder(first: Path, restarts: int) -> Path:
    return first / f"restart_{restarts}"


def record_cause(path: Path, cause: Cause) -> None:
    """What only a live launch can see, such as a hang."""
    with suppress(SetupError):
        if path.parent.is_dir():
            write_json(path, {"format": 1, "code": cause.code, "message": cause.message, "rank": cause.rank})


def _recorded_cause(found: _Found) -> Cause | None:
    causes = []
    for path in found.endings:
        with suppress(OSError, ValueError, LookupError, TypeError):
            entry = json.loads(path.read_bytes())
            rank = None if entry["rank"] is None else int(entry["rank"])
            log, suspects = found.logs.get(rank or 0, [None])[0], () if rank is None else (rank,)
            causes.append(Cause(SIGNATURES[entry["code"]].code, str(entry["message"]), rank, log, suspects=suspects))
    return min(causes, key=lambda cause: cause.rank is None, default=None)


def _files(path: Path) -> Iterator[Path]:
    if not path.exists():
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
            name for name in subfolders if name != "stacks" and not (is_taken and re.match(r"\d{8}-", name))
        )
        yield from (
            file for name in sorted(names) if name.endswith(_ENDINGS) and (file := Path(folder, name)).is_file()
        )


def _sorted_out(files: Iterable[Path]) -> _Found:
    found = _Found()
    kinds = {"events_": found.events, "ending_": found.endings, "scheduler": found.schedulers}
    for path in files:
        named = _RANK_IN_NAME.search(path.name) or re.fullmatch(r"rank_(\d+)", path.parent.name)
        if kind := next((start for start in kinds if path.name.startswith(start)), None):
            kinds[kind].append(path)
        elif plog := re.match(r"(?:plog|device)-(\d+)_", path.name):
            found.plogs.append((int(plog[1]), path))
        elif named and path.suffix != ".json":
            _add_rank(found, path, int(next(filter(None, named.groups()))))
        elif path.suffix not in (".json", ".jsonl"):
            found.others.append(path)
    return found


def _add_rank(found: _Found, path: Path, rank: int) -> None:
    """On several hosts without `--node_rank`, the number in a log's name is not its rank."""
    head = _read(path, 0, _HEAD_BYTES)
    if (place := head.find(b"This node ")) >= 0 and (stated := _RANK_IN_TEXT.match(head, place)):
        rank = int(stated[1])
    logs = found.logs.setdefault(rank, [])
    logs.insert(len(logs) if path.parent.name.startswith("rank_") else 0, path)
    if pid := _PID.search(head):
        found.ranks_by_pid[int(pid[1])] = rank


def _witnesses(found: _Found) -> list[Witness]:
    for pid, path in found.plogs:  # many jobs share CANN's folder
        if pid in found.ranks_by_pid:
            found.logs[found.ranks_by_pid[pid]].append(path)
    statuses = _statuses(found)
    witnesses = [_witness(rank, logs, *statuses.get(rank, (None, None))) for rank, logs in found.logs.items()]
    witnesses += [Witness(None, path, failure_of(path)) for path in found.schedulers]
    unnamed = [] if found.logs else [*found.others, *(path for _, path in found.plogs)]
    return witnesses + [Witness(None, path, failure_of(path)) for path in unnamed]


def _witness(rank: int, logs: list[Path], status: int | None, ended: float | None) -> Witness:
    """CANN's log often has the cause of which a worker's has only the wrapper."""
    witnesses = [Witness(rank, path, failure_of(path), status, ended) for path in logs]

    def telling(witness: Witness) -> int:
        signature = witness.failure and witness.failure.signature
        return ("first", "echo", "wrapper").index(signature.role) if signature else 3

    is_well = witnesses[0].failure is None and status is None and logs[0].name.startswith("worker_")
    best = min(witnesses, key=telling)
    return witnesses[0] if is_well and telling(best) == 2 else best


def _with_earlier_cause(witness: Witness, found: _Found) -> Witness:
    for path in found.logs.get(witness.rank, ()) if witness.rank is not None and witness.status != 0 else ():
        if failure := failure_of(path, even_if_survived=True):
            return replace(witness, log=path, failure=failure)
    return witness


def _statuses(found: _Found) -> dict[int, tuple[int, float | None]]:
    """Of msrun's reports only the earliest counts: it kills the other ranks itself."""
    statuses: dict[int, tuple[int, float | None]] = {}
    for path in found.others:
        if (ending := _EXIT.search(_read(path, -_TAIL_BYTES, _TAIL_BYTES))) and int(ending[1]) in found.ranks_by_pid:
            statuses[found.ranks_by_pid[int(ending[1])]] = int(ending[2]), None
    for line in (line for path in found.events for line in _read(path, -_TAIL_BYTES, _TAIL_BYTES).splitlines()):
        with suppress(ValueError, LookupError, TypeError):
            event = json.loads(line)
            if type(event["status"]) is int:
                statuses.setdefault(int(event["rank"]), (event["status"], float(event["time"])))
            elif event["status"] == "started":  # again, where MindSpore restarts a rank
                statuses.pop(int(event["rank"]), None)
    return statuses


def _missing(found: _Found) -> set[int]:
    """The scheduler knows who never joined. Failing that, a gap in the ranks is a log that was not given."""
    pairs = [match for path in found.schedulers for match in _REGISTERED.findall(_read(path, 0, 8 * _TAIL_BYTES))]
    expected = min(max([int(count) for _, count in pairs] + [max(found.logs, default=-1) + 1]), 2**20)
    without_log = set(range(expected)) - set(found.logs)
    return without_log - {int(node) for node, _ in pairs} or without_log


def _read(path: Path, start: int, size: int) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        file.seek(start if start >= 0 else max(file.seek(0, 2) + start, 0))
        return file.read(size)
    return b""
