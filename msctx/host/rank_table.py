"""HCCL's rank tables, versions 1.0, 1.2 and 2.0."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from msctx.config.document import read_text
from msctx.diagnostics import ConfigError, SetupError

_MAX_BYTES = 2**26


@dataclass(frozen=True)
class Server:
    address: str
    devices: dict[int, int]  # rank -> device id


@dataclass(frozen=True)
class RankTable:
    servers: tuple[Server, ...]  # in the order of their ranks

    @property
    def size(self) -> int:
        return sum(len(server.devices) for server in self.servers)

    def server_of(self, rank: int) -> Server:
        for server in self.servers:
            if rank in server.devices:
                return server
        raise SetupError(f"RANK_ID is {rank}, but the rank table has {self.size} ranks")


def read_rank_table(path: str | Path) -> RankTable:
    def refusal(cause: str) -> SetupError:
        return SetupError(f"rank table {path}: {cause}")

    try:
        table = json.loads(read_text(Path(path), _MAX_BYTES))
        if "server_list" not in table and "rank_list" not in table:
            kind = "a prefill/decode table" if "prefill_device_list" in table else "not a rank table"
            raise refusal(f"this is {kind}; HCCL needs one with a `server_list`")
        status, servers = table.get("status", "completed"), _servers(table)
        stated_count = _whole({"server_count": len(servers), **table}, "server_count")
    except ConfigError as error:
        raise refusal(error.diagnostics[0].message) from error
    except KeyError as error:
        raise refusal(f"an entry lacks {error}") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise refusal(f"it is malformed ({error})") from error
    if status != "completed":
        raise refusal(f"its status is {status!r}; wait until it is 'completed'")
    if stated_count != len(servers):
        raise refusal(f"`server_count` is {stated_count}, but it lists {len(servers)} servers")
    servers.sort(key=lambda server: sorted(server[1]))
    if contradiction := next(_contradictions(servers), None):
        raise refusal(contradiction)
    return RankTable(tuple(Server(address, dict(sorted(devices))) for address, devices in servers))


def _contradictions(servers: list[tuple[str, list[tuple[int, int]]]]) -> Iterator[str]:
    ranks = [rank for _, devices in servers for rank, _ in sorted(devices)]
    if not ranks or ranks != list(range(len(ranks))) or not all(devices for _, devices in servers):
        yield "its ranks must count from 0, once each, server after server"
    for address, devices in servers:
        device, uses = Counter(device for _, device in devices).most_common(1)[0]
        if uses > 1:
            yield f"server {address} gives device {device} to {uses} ranks"


def _servers(table: Any) -> list[tuple[str, list[tuple[int, int]]]]:
    def pairs(entries: Any) -> list[tuple[int, int]]:
        return [(_whole(entry, "rank_id"), _whole(entry, "device_id")) for entry in entries]

    if "server_list" in table:
        servers = table["server_list"]
        return [(str(each.get("host_ip") or each["server_id"]), pairs(each["device"])) for each in servers]
    # Version 2.0 names no servers: a new one begins where the device ids start again.
    ranks = sorted(pairs(table["rank_list"]))
    runs = groupby(ranks, key=lambda pair: pair[0] - pair[1])
    return [(f"server {index}", list(run)) for index, (_, run) in enumerate(runs)]


def _whole(entry: Any, name: str) -> int:
    if not str(entry[name]).strip().isdecimal():
        raise ValueError(f"`{name}` is {entry[name]!r}, not a whole number from 0")
    return int(entry[name])
