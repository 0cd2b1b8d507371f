"""Sorts a job's logs into its starts. Hosts' clocks may differ by hours, so only one host's times are compared."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from msctx.run.logs.folders import LogFile, LogSet
from msctx.run.logs.progress import last_step
from msctx.run.logs.reader import Log, time_of

_END_BYTES = 2**16
_RESTART = re.compile(r"restart_(\d+)")
_SIDE_BY_SIDE = 0.5  # the share of their time in which two folders with the same ranks must both be written


@dataclass(frozen=True)
class StartLogs:
    found: LogSet
    rank: int  # whose log gives the steps
    lead: LogFile | None


@dataclass(frozen=True)
class _HostLogs:
    """What one host wrote in one start."""

    place: Path
    ranks: frozenset[int]
    rank: int
    lead: LogFile
    worth: int  # of the lead's last step: 2 with a loss, 1 with a loss of 0, as on a stage that has none
    began: float | None
    ended: float | None

    def is_beside(self, other: "_HostLogs") -> bool:
        """Plain msrun may number each host's logs from 0."""
        if _restart_number(self.place) != _restart_number(other.place):
            return False
        if not (self.began and self.ended and other.began and other.ended):
            return False
        common = min(self.ended, other.ended) - max(self.began, other.began)
        return common > _SIDE_BY_SIDE * min(self.ended - self.began, other.ended - other.began)


def starts_in(found: LogSet) -> list[StartLogs]:
    """The earliest first."""
    outputs = [(rank, file) for rank, file in found.outputs if not file.is_a_copy] or found.outputs
    if len({file.path for _, file in outputs if not file.is_named_by_rank}) > 1:
        own_starts = {_stem(file) for _, file in outputs if not file.is_named_by_rank and _worth(file)}
    else:
        own_starts = set()

    def place_of(file: LogFile) -> Path:
        folder = file.path.parent.parent if file.is_a_copy else file.path.parent
        return _stem(file) if _stem(file) in own_starts else folder

    places = defaultdict(list)
    for rank, file in outputs:
        places[place_of(file)].append((rank or 0, file))
    hosts = [_host_logs(place, files) for place, files in places.items()]
    with_files_of_their_own = {each.parent for each in own_starts}
    groups = _side_by_side([each for each in hosts if each.place not in with_files_of_their_own])
    if len(groups) <= 1:
        return [_start(found, groups[0])] if groups else [StartLogs(found, 0, None)]
    starts = []
    for group in groups:
        kept = {each.place for each in group}
        if group is groups[-1]:
            kept |= with_files_of_their_own
        starts.append(_start(found.within(lambda file, kept=kept: place_of(file) in kept), group))  # type: ignore[misc]
    return starts


def _stem(file: LogFile) -> Path:
    """A scheduler writes a start's output and its errors into two files, such as slurm-7.out and slurm-7.err."""
    return file.path.parent / f"{file.path.name.partition('.')[0]}.*"


def _start(found: LogSet, group: list[_HostLogs]) -> StartLogs:
    best = max(group, key=lambda each: (each.worth, each.rank))
    return StartLogs(found, best.rank, best.lead)


def _host_logs(place: Path, files: list[tuple[int, LogFile]]) -> _HostLogs:
    """The files are from the last rank down."""
    worth, (rank, lead) = 0, files[0]
    for candidate in files:
        if (its_worth := _worth(candidate[1])) > worth:
            worth, (rank, lead) = its_worth, candidate
        if worth == 2:
            break
    with Log(lead.text) as log:
        began = next(filter(None, map(time_of, log.lines(0, _END_BYTES))), None)
        ended = next(filter(None, map(time_of, reversed(log.last_lines(_END_BYTES)))), None)
    return _HostLogs(place, frozenset(rank for rank, _ in files), rank, lead, worth, began, ended)


def _worth(file: LogFile) -> int:
    with Log(file.text) as log:
        step = last_step(log)
    return 0 if step is None or step.loss is None else 1 + (step.loss != 0)


def _side_by_side(folders: list[_HostLogs]) -> list[list[_HostLogs]]:
    """Folders that share a rank are one host's, and follow one another. The hosts' last starts are the same one."""
    hosts: list[list[_HostLogs]] = []
    for each in folders:
        earlier = (host for host in hosts if any(each.ranks & other.ranks for other in host))
        host = next((host for host in earlier if not any(map(each.is_beside, host))), None)
        if host is None:
            hosts.append([each])
        else:
            host.append(each)
    groups: list[list[_HostLogs]] = [[] for _ in range(max(map(len, hosts), default=0))]
    for host in hosts:
        for group, each in zip(reversed(groups), reversed(_in_order(host)), strict=False):
            group.append(each)
    return groups


def _in_order(folders: list[_HostLogs]) -> list[_HostLogs]:
    """A launch's restarts follow it. The launches go by their times, or else stay as they were named."""
    launches = defaultdict(list)
    for each in sorted(folders, key=lambda each: _restart_number(each.place)):
        launches[each.place.parent if _restart_number(each.place) else each.place].append(each)
    named = [each.place.parent if _restart_number(each.place) else each.place for each in folders]
    ordered = [launches[place] for place in dict.fromkeys(named)]
    times = [next((each.began for each in launch if each.began), None) for launch in ordered]
    if all(times):
        ordered = [launch for _, launch in sorted(zip(times, ordered, strict=True), key=lambda pair: pair[0] or 0)]
    return [each for launch in ordered for each in launch]


def _restart_number(place: Path) -> int:
    restart = _RESTART.fullmatch(place.name)
    return int(restart[1]) if restart else 0
