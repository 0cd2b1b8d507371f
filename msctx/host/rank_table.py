"""HCCL's rank tables, versions 1.0, 1.2 and 2.0, and ModelArts' own."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, groupby
from pathlib import Path
from typing import Any

from msctx.config.document import read_file
from msctx.diagnostics import ConfigError, SetupError

TABLE_VARIABLES = ("MINDSPORE_HCCL_CONFIG_PATH", "RANK_TABLE_FILE")  # MindSpore prefers the first

_MAX_BYTES = 2**26


@dataclass(frozen=True)
class Server:
    address: str
    devices: dict[int, int]  # rank -> device id


@dataclass(frozen=True)
class RankTable:
    servers: tuple[Server, ...]  # in the order of their ranks
    path: Path  # of the file, also where its folder was named
    is_hccls: bool = True  # ModelArts' form is not one that HCCL reads
    variable: str | None = None  # that named it, where no flag did

    def __str__(self) -> str:
        return _described(self.path, self.variable)

    @property
    def size(self) -> int:
        return sum(len(server.devices) for server in self.servers)

    def server_of(self, rank: int) -> Server:
        for server in self.servers:
            if rank in server.devices:
                return server
        raise SetupError(f"RANK_ID is {rank}, but the {self} has {self.size} ranks")

    def size_contradiction(self, environ: Mapping[str, str]) -> str | None:
        stated = environ.get("RANK_SIZE", "").strip()
        if stated in ("", str(self.size)):
            return None
        return f"RANK_SIZE is {stated}, but the {self} has {self.size} ranks; correct or unset one of them"


class IncompleteTable(SetupError):
    """The scheduler is still writing it."""


class AbsentTable(SetupError):
    """An image may name a table that only some of its jobs get."""


def table_variable(environ: Mapping[str, str]) -> str | None:
    return next((name for name in TABLE_VARIABLES if environ.get(name)), None)


def inherited_table(environ: Mapping[str, str]) -> RankTable | None:
    variable = table_variable(environ)
    return read_rank_table(environ[variable], variable) if variable else None


def read_rank_table(path: str | Path, variable: str | None = None) -> RankTable:
    def refusal(cause: str, kind: type[SetupError] = SetupError) -> SetupError:
        return kind(f"{_described(file, variable)}: {cause}")

    file = Path(path, "jobstart_hccl.json") if os.path.isdir(path) else Path(path)
    if not os.path.exists(file):
        raise refusal("there is no such file", AbsentTable)
    try:
        table = json.loads(read_file(file, _MAX_BYTES).text)
        if (status := table.get("status", "completed")) != "completed":
            raise refusal(f"its status is {status!r}; wait until it is 'completed'", IncompleteTable)
        if table.keys().isdisjoint(("server_list", "rank_list", "group_list")):
            kind = "a prefill/decode table" if "prefill_device_list" in table else "not a rank table"
            raise refusal(f"this is {kind}; HCCL needs one with a `server_list`")
        servers = _servers(table)
        wrong_address = next(_wrong_addresses(table.get("server_list", ())), None)
        stated_count = _whole({"server_count": len(servers), **table}, "server_count")
    except ConfigError as error:
        raise refusal(error.diagnostics[0].message) from error
    except KeyError as error:
        raise refusal(f"an entry lacks {error}") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise refusal(f"it is malformed ({error})") from error
    if stated_count != len(servers):
        raise refusal(f"`server_count` is {stated_count}, but it lists {len(servers)} servers")
    servers.sort(key=lambda server: sorted(server[1]))
    if contradiction := next(_contradictions(servers), wrong_address):
        raise refusal(contradiction)
    listed = tuple(Server(address, dict(sorted(devices))) for address, devices in servers)
    return RankTable(listed, file, "group_list" not in table, variable)


def _described(path: Path, variable: str | None) -> str:
    return f"rank table {path}" + (f" (from {variable})" if variable else "")


def _contradictions(servers: list[tuple[str, list[tuple[int, int]]]]) -> Iterator[str]:
    ranks = [rank for _, devices in servers for rank, _ in sorted(devices)]
    if not ranks or ranks != list(range(len(ranks))) or not all(devices for _, devices in servers):
        yield "its ranks must count from 0, once each, server after server"
    for address, devices in servers:
        device, uses = Counter(device for _, device in devices).most_common(1)[0]
        if uses > 1:
            yield f"server {address} gives device {device} to {uses} ranks"


def _wrong_addresses(servers: Any) -> Iterator[str]:
    """Devices reach other servers through their own network ports."""
    for name, uses in Counter(each["server_id"] for each in servers if "server_id" in each).items():
        if uses > 1:
            yield f"{uses} servers have the `server_id` {name}"
    addresses = Counter(device["device_ip"] for each in servers for device in each["device"] if "device_ip" in device)
    if len(servers) > 1 and "" in addresses:
        yield f"{addresses['']} devices have an empty `device_ip`, which they need to reach another server"
    for address, uses in addresses.items():
        if address and uses > 1:
            yield f"{uses} devices have the `device_ip` {address}"


def _servers(table: Any) -> list[tuple[str, list[tuple[int, int]]]]:
    def pairs(entries: Any) -> list[tuple[int, int]]:
        return [(_whole(entry, "rank_id"), _whole(entry, "device_id")) for entry in entries]

    if "server_list" in table:
        servers = table["server_list"]
        return [(_address(each), pairs(each["device"])) for each in servers]
    if "group_list" in table:
        pods = [pod for group in table["group_list"] for pod in group["instance_list"]]
        ranks_given = count()
        pods.sort(key=lambda pod: [int(each) for each in re.findall(r"\d+$", str(pod.get("pod_name", "")))])
        return [(_address(pod), [(next(ranks_given), _whole(d, "device_id")) for d in pod["devices"]]) for pod in pods]
    # Version 2.0 names no servers: a new one begins where the device ids start again.
    ranks = sorted(pairs(table["rank_list"]))
    runs = groupby(ranks, key=lambda pair: pair[0] - pair[1])
    return [(f"server {index}", list(run)) for index, (_, run) in enumerate(runs)]


def _address(server: Any) -> str:
    return str(server.get("container_ip") or server.get("host_ip") or server["server_id"])


def _whole(entry: Any, name: str) -> int:
    if not str(entry[name]).strip().isdecimal():
        raise ValueError(f"`{name}` is {entry[name]!r}, not a whole number from 0")
    return int(entry[name])
