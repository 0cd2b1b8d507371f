"""CPUs that the user chose, in any of MindFormers' three forms."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msctx.config.document import read_file
from msctx.diagnostics import SetupError
from msctx.host.cpulist import parse_list
from msctx.host.topology import Host


@dataclass(frozen=True)
class CpuChoice:
    cpus: tuple[int, ...] = ()  # none: msctx places the rank
    nodes: tuple[int, ...] = ()
    modules: Mapping[str, list[int]] | None = None  # for MindSpore's own threads, as indices into `cpus`
    bind_file: str | None = None


def read_choice(choice: Any, host: Host, local_rank: int, device: int) -> CpuChoice:
    """`affinity_config` goes by local rank; `affinity_cpu_list` and a bind file go by device."""
    if isinstance(choice, str):
        try:
            return _from_bind_file(choice, host, device)
        except (ValueError, AttributeError, TypeError) as error:
            raise SetupError(f"{choice} is not a bind file ({error}); `msctx topo --bind-file` writes one") from error
    entry = _entry(choice or {}, local_rank)
    if isinstance(entry, Mapping):
        return CpuChoice(_numbers(entry.get("affinity_cpu_list")), modules=entry.get("module_to_cpu_dict"))
    return CpuChoice(_numbers(_entry(choice or {}, device)))


def _from_bind_file(path: str, host: Host, device: int) -> CpuChoice:
    file = json.loads(read_file(Path(path)).text)
    modes = file.get("bind_config")
    entry = _entry(file.get("bind_cpu", {}), device)
    if modes is None:
        raise ValueError("it has no `bind_config`")
    nodes = _numbers(_entry(file.get("bind_memory", {}), device)) if modes.get("bind_memory_mode") == "numa" else ()
    if modes.get("bind_cpu_mode") == "cpu":
        return CpuChoice(_numbers(list((entry or {}).values())), nodes, bind_file=path)
    homes = _numbers(entry) if modes.get("bind_cpu_mode") == "numa" else ()
    cpus = (cpu for node in host.nodes if node.id in homes for core in node.cores for cpu in core)
    return CpuChoice(tuple(sorted(cpus)), nodes)


def _entry(by_device: Mapping[str, Any], number: int) -> Any:
    return next((entry for name, entry in by_device.items() if re.fullmatch(f"device_?{number}", name)), None)


def _numbers(lists: Any) -> tuple[int, ...]:
    if lists is None:
        lists = []
    parts = lists if isinstance(lists, list) else [lists]
    return tuple(parse_list(",".join(map(str, parts))))
