"""A host's sockets, nodes, cores and devices: from this machine, or from a snapshot of another."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from msctx.diagnostics import SetupError
from msctx.host.cpulist import format_list, parse_list, parse_mask
from msctx.host.npu_smi import Npu, parse_info, parse_topo, run_npu_smi
from msctx.system.files import replacing

Core = tuple[int, ...]  # the CPUs that share it

VISIBLE_VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"

_CPUS = "sys/devices/system/cpu"
_NODES = "sys/devices/system/node"
_STATUS = "proc/self/status"
_NPU_SMI = {"npu-smi/info.txt": (), "npu-smi/topo.txt": ("-t", "topo")}


@dataclass(frozen=True)
class NumaNode:
    id: int
    socket: int | None  # None for a node without CPUs
    cores: tuple[Core, ...]  # those that a rank may use
    distances: Mapping[int, int] = field(default_factory=dict)
    has_memory: bool = True

    def distance(self, other: "NumaNode") -> int:
        return self.distances.get(other.id, 10 if other.id == self.id else 20)


@dataclass(frozen=True)
class Host:
    nodes: tuple[NumaNode, ...]
    devices: tuple[Npu, ...] = ()
    reserved: tuple[int, ...] = ()  # CPUs left to the CANN work queue
    notes: tuple[str, ...] = ()


class Sysroot:
    """The files that describe a host. It remembers what was read, which is what a snapshot holds."""

    def __init__(self, root: Path | None = None) -> None:
        self.is_live = root is None
        self.root = root or Path("/")
        self.texts: dict[str, str] = {}

    def read(self, name: str) -> str:
        if name not in self.texts:
            self.texts[name] = self._fetch(name)
        return self.texts[name].strip("\0\n ")

    def glob(self, pattern: str) -> list[str]:
        return sorted(str(path.relative_to(self.root)) for path in self.root.glob(pattern))

    def save(self, folder: Path) -> None:
        """Write what was read, less npu-smi's table of processes, which can name people and hosts."""
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise SetupError(f"{folder} exists already; name a new folder for the snapshot")
        with replacing(folder) as draft:
            for name, text in self.texts.items():
                if text:
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).write_text(re.split(r"(?m)^.*Process id", text)[0], encoding="utf-8")

    def _fetch(self, name: str) -> str:
        if self.is_live and name in _NPU_SMI:
            return run_npu_smi(*_NPU_SMI[name])
        try:
            text = (self.root / name).read_text(encoding="utf-8", errors="replace")
        except OSError:
            text = ""
        if name != _STATUS:
            return text
        kept = "".join(re.findall(r"(?m)^(?:Cpus|Mems)_allowed_list:.*\n?", text))
        # Some sandboxes leave the line out; the system call always answers.
        return f"Cpus_allowed_list:\t{format_list(os.sched_getaffinity(0))}\n{kept}" if self.is_live else kept


def discover(files: Sysroot | None = None) -> Host:
    files = files or Sysroot()
    try:
        return _discover(files)
    except ValueError as error:
        raise SetupError(f"cannot read the host described under {files.root}: {error}") from error


def visible_devices(devices: tuple[Npu, ...], environ: Mapping[str, str]) -> tuple[Npu, ...]:
    """The devices in the order that local ranks take them. CANN reads the list up to the first id that is too large."""
    text = environ.get(VISIBLE_VARIABLE)
    if text is None or not devices:
        return devices
    parts = (part.strip() for part in text.split(","))
    ids = {int(part) for part in takewhile(lambda part: part.isdecimal() and int(part) < len(devices), parts)}
    if not ids:
        advice = f"list ids from 0 to {len(devices) - 1}, or unset it"
        raise SetupError(f"{VISIBLE_VARIABLE} is {text!r}, which leaves no device; {advice}")
    return tuple(devices[index] for index in sorted(ids))


def _discover(files: Sysroot) -> Host:
    def allowed(name: str) -> set[int]:
        match = re.search(rf"{name}_allowed_list:[ \t]*(\S+)", files.read(_STATUS))
        return set(parse_list(match[1])) if match else set()

    listed = {int(name.split("/")[-2][3:]) for name in files.glob(f"{_CPUS}/cpu[0-9]*/topology")}
    online = set(parse_list(files.read(f"{_CPUS}/online"))) or listed or allowed("Cpus")
    usable = online & (allowed("Cpus") or online)
    if not usable:
        raise SetupError(f"{files.root} describes no usable CPU: it needs {_CPUS}/online")
    core_of = {cpu: tuple(parse_list(_topology(files, cpu, "thread_siblings_list"))) or (cpu,) for cpu in online}
    reserved = _work_queue_cpus(files, online)
    usable = {cpu for cpu in usable if reserved.isdisjoint(core_of[cpu])} or usable

    ids = sorted(int(name.rpartition("node")[2]) for name in files.glob(f"{_NODES}/node[0-9]*"))
    cpus_of = {node: online.intersection(parse_list(files.read(f"{_NODES}/node{node}/cpulist"))) for node in ids}
    if not any(cpus & usable for cpus in cpus_of.values()):
        cpus_of = {0: online}
    with_memory = set(parse_list(files.read(f"{_NODES}/has_memory"))) or set(cpus_of)
    nodes = []
    for node, cpus in cpus_of.items():
        package = {cpu: int(_topology(files, cpu, "physical_package_id") or 0) for cpu in sorted(cpus)}
        cores = {tuple(sorted(cpus & usable & {cpu, *core_of[cpu]})) for cpu in cpus & usable}
        distances = map(int, files.read(f"{_NODES}/node{node}/distance").split())
        nodes.append(
            NumaNode(
                node,
                socket=next(iter(package.values()), None),
                cores=tuple(sorted(cores, key=lambda core: (package[core[0]], core))),
                distances=dict(zip(ids, distances, strict=False)),
                has_memory=node in with_memory & (allowed("Mems") or with_memory),
            )
        )
    devices, notes = _devices(files, cpus_of)
    return Host(tuple(nodes), devices, tuple(sorted(reserved - usable)), notes)


def _topology(files: Sysroot, cpu: int, name: str) -> str:
    return files.read(f"{_CPUS}/cpu{cpu}/topology/{name}")


def _work_queue_cpus(files: Sysroot, online: set[int]) -> set[int]:
    """A queue that may run anywhere reserves nothing."""
    names = files.glob("sys/devices/virtual/workqueue/dev*_sq_send_wq/cpumask")
    masks = [set(parse_mask(files.read(name))) for name in names]
    return {cpu for mask in masks if not mask >= online for cpu in mask & online}


def _devices(files: Sysroot, cpus_of: dict[int, set[int]]) -> tuple[tuple[Npu, ...], tuple[str, ...]]:
    def node_from_sysfs(device: Npu) -> int | None:
        node = int(files.read(f"sys/bus/pci/devices/{device.bus}/numa_node") or -1)
        if len(cpus_of) == 1:
            return next(iter(cpus_of))
        return node if node in cpus_of else None

    def node_from_topo(device: Npu) -> int | None:
        near = parse_topo(files.read("npu-smi/topo.txt"))
        cpus = list(near.values())[device.id] if len(near) == len(devices) else near.get(device.card, [])
        overlap = Counter(node for node, own in cpus_of.items() for cpu in cpus if cpu in own)
        return overlap.most_common(1)[0][0] if 0 < len(overlap) < len(cpus_of) else None

    devices: list[Npu] = []
    try:
        devices = [replace(d, node=node_from_sysfs(d)) for d in parse_info(files.read("npu-smi/info.txt"))]
        return tuple(replace(d, node=node_from_topo(d)) if d.node is None else d for d in devices), ()
    except SetupError as error:
        return tuple(devices), (str(error),)
