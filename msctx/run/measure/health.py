"""From what each rank has measured to one line for each collective, and to the ranks that differ from their peers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from msctx.host.cpulist import format_list
from msctx.sizing.calibration import WITHIN

Rank = Mapping[str, Any]

# Of its peers' median. Equal chips differ by a few percent; processes that share CPUs differ by more.
_SLOW_CHIP = 0.85
_SLOW_CPU = 0.6
_SLOW_LINK = 0.5
_LITTLE_MEMORY = 0.9


def collectives_of(ranks: Sequence[Rank]) -> list[dict[str, Any]]:
    """The median over the groups, which all ran at once. `ranks` is the first group."""
    lines = []
    for (place, name), groups in _groups(ranks).items():
        line = {
            "name": name,
            "place": place,
            "ranks": groups[0]["ranks"],
            "correct": all(each["correct"] for each in groups),
        }
        lines.append(
            line | {key: median(each[key] for each in groups) for key in ("gigabytes_per_second", "latency_seconds")}
        )
    return lines


def findings_of(ranks: Sequence[Rank]) -> list[dict[str, Any]]:
    found = [*_slow_ranks(ranks), *_bad_links(ranks), *_others(ranks)]
    return [{"code": code, "rank": each[0], "ranks": each, "message": message} for code, each, message in found]


def _groups(ranks: Sequence[Rank]) -> dict[tuple[str, str], list[dict[str, Any]]]:
    """A group is as fast as its slowest member saw it, and right only if it is so for all."""
    members = defaultdict(list)
    for rank in ranks:
        for each in rank["collectives"]:
            members[each["place"], each["name"], each["ranks"][0]].append(each)
    groups = defaultdict(list)
    for (place, name, _), seen in members.items():
        slowest = min(seen, key=lambda each: each["gigabytes_per_second"])
        groups[place, name].append(slowest | {"correct": all(each["correct"] for each in seen)})
    return groups


def _below_peers(values: Sequence[float], share: float) -> Iterator[tuple[int, float]]:
    """Yields each low value's index, and its share of the upper median: of two values, the better counts."""
    usual = sorted(values)[len(values) // 2]
    return ((index, value / usual) for index, value in enumerate(values) if value < share * usual)


def _slow_ranks(ranks: Sequence[Rank]) -> Iterator[tuple[str, list[int], str]]:
    slow = dict(
        _below_peers([each["tflops"] for each in ranks], _SLOW_CPU if ranks[0]["chip"] == "CPU" else _SLOW_CHIP)
    )
    for node in sorted({ranks[rank]["node"] for rank in slow}):
        its_ranks = [each["rank"] for each in ranks if each["node"] == node]
        if len(its_ranks) > 1 and slow.keys() >= set(its_ranks):
            yield "slow-host", its_ranks, f"every rank of {_host(ranks[its_ranks[0]])} multiplies slowly"
            continue
        for rank in filter(slow.__contains__, its_ranks):
            yield (
                "slow-rank",
                [rank],
                f"rank {rank} on {_host(ranks[rank])} multiplies at {slow[rank]:.0%} of its peers' rate",
            )


def _bad_links(ranks: Sequence[Rank]) -> Iterator[tuple[str, list[int], str]]:
    for (place, name), groups in _groups(ranks).items():
        for group in groups:
            if not group["correct"]:
                message = f"{name} among rank {format_list(group['ranks'])} gave wrong numbers"
                yield "wrong-result", group["ranks"], message
        if name != "all-reduce":
            continue
        rates = [each["gigabytes_per_second"] for each in groups]
        for index, share in _below_peers(rates, _SLOW_LINK):
            members = groups[index]["ranks"]
            where = f"within {_host(ranks[members[0]])}" if place == WITHIN else f"among rank {format_list(members)}"
            yield "slow-link", members, f"all-reduce {where} has {share:.0%} of the other groups' bandwidth"


def _others(ranks: Sequence[Rank]) -> Iterator[tuple[str, list[int], str]]:
    if ranks[0]["chip"] == "CPU":
        return
    for rank, share in _below_peers([each["free_mib"] for each in ranks], _LITTLE_MEMORY):
        yield (
            "little-memory",
            [rank],
            f"rank {rank} has {share:.0%} of its peers' free memory; another process may hold it",
        )
    if loose := [each for each in ranks if not each["is_bound"]]:
        numbers = [each["rank"] for each in loose]
        yield (
            "not-bound",
            numbers,
            f"rank {format_list(numbers)} may run on other CPUs than its own: {loose[0]['binding']}",
        )


def _host(rank: Rank) -> str:
    return f"node {rank['node']} ({rank['host']})"
