"""Which rank failed first, and which only echo it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf

from msctx.host.cpulist import format_list
from msctx.run.logs.failure import Failure
from msctx.run.logs.signatures import SIGNATURES
from msctx.run.logs.texts import Text
from msctx.system.processes import describe_status

_LATE_SECONDS = 120  # HCCL's shortest time-out; hosts' clocks differ by much less


@dataclass(frozen=True)
class RankStatus:
    """What is known of one process. The scheduler's rank is None, and so is that of a log which names none."""

    rank: int | None
    log: Text | None = None
    failure: Failure | None = None
    status: int | None = None
    ended: float | None = None

    @property
    def evidence(self) -> Failure | None:
        """Where the log says nothing, the exit status does."""
        if self.status is None:
            return self.failure
        if self.status == 0 or self.failure:
            return self.failure if self.status else None
        return Failure(SIGNATURES["killed" if self.status < 0 else "exit-status"], f"it {describe_status(self.status)}")

    @property
    def time(self) -> float:
        return self.ended or (self.failure and self.failure.time) or inf


@dataclass(frozen=True)
class Cause:
    code: str
    message: str
    rank: int | None = None  # None where all share it, or where it is not known
    log: Text | None = None
    failure: Failure | None = None
    is_certain: bool = True
    suspects: tuple[int, ...] = ()

    @property
    def help(self) -> str:
        return SIGNATURES[self.code].help


def first_cause(rank_statuses: Sequence[RankStatus], missing: Collection[int] = ()) -> Cause | None:
    """A first cause anywhere beats every echo. Among several the earliest wins."""
    by_role: dict[str, list[RankStatus]] = {role: [] for role in ("first", "wrapper", "echo", "")}
    for rank_status in sorted(rank_statuses, key=lambda each: each.time):
        by_role[rank_status.evidence.signature.role if rank_status.evidence else ""].append(rank_status)
    silent = [each for each in by_role[""] if each.rank is not None]
    if by_role["first"] or (by_role["wrapper"] and not (by_role["echo"] and (silent or missing))):
        return _own_cause(
            by_role["first"] or by_role["wrapper"], [each for each in rank_statuses if each.rank is not None]
        )
    if not by_role["echo"]:
        return None
    if missing:
        message = f"rank {format_list(missing)} never joined, or left no log here"
        return Cause("missing-ranks", message, min(missing), suspects=tuple(sorted(missing)))
    return _among_the_silent(silent, by_role["echo"]) if silent else _among_the_waiting(by_role["echo"])


def role_of(rank_status: RankStatus, cause: Cause | None) -> str:
    if rank_status.evidence:
        return "echo" if rank_status.evidence.signature.role == "echo" else "first"
    return "ok" if cause is None or (rank_status.status == 0 and rank_status.rank not in cause.suspects) else "silent"


def _own_cause(failed: list[RankStatus], ranks: list[RankStatus]) -> Cause:
    first = failed[0]
    assert first.evidence
    alike = [each for each in failed if each.rank is not None and _kind(each) == _kind(first)]
    is_shared = len(alike) == len(ranks) > 1
    who = "the job" if first.rank is None else f"rank {first.rank}"
    if is_shared:
        who = "every rank"
    rivals = [each for each in failed if _kind(each) != _kind(first) and not each.time - first.time > 1]
    is_certain = first.evidence.signature.role == "first" and not (rivals and first.ended is None)
    message = f"{who} failed: {first.evidence.line}"
    return Cause(
        first.evidence.signature.code, message, None if is_shared else first.rank, first.log, first.evidence, is_certain
    )


def _kind(rank_status: RankStatus) -> str:
    assert rank_status.evidence
    signature = rank_status.evidence.signature
    return signature.code if signature.phrases else without_numbers(rank_status.evidence.line)


def without_numbers(line: str) -> str:
    """One error has other numbers and addresses on each rank, and in each run."""
    return re.sub(r"0x[\da-f]+|\d+", "", line)


def _among_the_silent(silent: list[RankStatus], waiting: list[RankStatus]) -> Cause:
    waiters = format_list(each.rank for each in waiting if each.rank is not None)
    assert waiting[0].evidence
    if not waiters:
        message = "only the scheduler noticed a failure, and it often names the wrong rank; give msrun's own output too"
        return Cause("silent-ranks", message, None, waiting[0].log, waiting[0].evidence, is_certain=False)
    finished = [each for each in silent if each.status == 0]
    suspects = sorted(finished or silent, key=lambda each: each.rank or 0)
    ranks = tuple(each.rank or 0 for each in suspects)
    did = "had finished its script" if finished else "reported nothing"
    message = (
        f"rank {waiters} only timed out waiting ({waiting[0].evidence.line[:120]}); rank {format_list(ranks)} {did}"
    )
    code = "left-early" if finished else "silent-ranks"
    return Cause(code, message, ranks[0], suspects[0].log, is_certain=len(ranks) == 1, suspects=ranks)


def _among_the_waiting(waiting: list[RankStatus]) -> Cause:
    ranks = [each for each in waiting if each.rank is not None] or waiting
    earliest = ranks[0]
    latest = ranks[-1]
    assert earliest.evidence
    code = earliest.evidence.signature.code
    if len(ranks) > 1 and _LATE_SECONDS < latest.time - ranks[-2].time < inf:
        delay = latest.time - ranks[-2].time
        message = f"every rank timed out, but rank {latest.rank} did so {delay:.0f} s after the rest, so it was late"
        return Cause(code, message, latest.rank, latest.log, latest.evidence, is_certain=False)
    message = f"every rank waited; suspect the network, or a host whose logs are not here: {earliest.evidence.line}"
    return Cause(code, message, None, earliest.log, earliest.evidence, is_certain=False)
