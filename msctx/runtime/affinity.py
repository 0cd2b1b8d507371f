"""Binds this process to its CPUs. `msctx.host.placement` works out which those are."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil

from msctx.diagnostics import SetupError
from msctx.host.cpu_choice import CpuChoice, read_choice
from msctx.host.cpulist import format_list, parse_list
from msctx.host.placement import memory_nodes, place
from msctx.host.process import BOUND_VARIABLE, DEVICES_PER_HOST, Launcher, detect_process
from msctx.host.topology import Host, discover, visible_devices
from msctx.runtime import kernel
from msctx.system.log import logger

_first_host: Host | None = None  # once bound, the process no longer sees the CPUs that it started with


@dataclass(frozen=True)
class Binding:
    """What the kernel reports after binding. An error is None where that half took effect."""

    cpus: tuple[int, ...]
    nodes: tuple[int, ...]
    cpu_error: str | None = None
    memory_error: str | None = None
    by: str = "msctx"

    @property
    def cpus_bound(self) -> bool:
        return self.cpu_error is None

    @property
    def memory_bound(self) -> bool:
        return self.memory_error is None

    def __str__(self) -> str:
        cpus = f"not bound ({self.cpu_error})" if self.cpu_error else f"{format_list(self.cpus)}, by {self.by}"
        memory = f"not bound ({self.memory_error})" if self.memory_error else f"node {format_list(self.nodes)}"
        return f"CPUs {cpus}; memory {memory}"

    def settled(self) -> "Binding":
        """Bring back threads that a library has moved since."""
        if self.cpu_error or self.by != "msctx":
            return self
        cpus, error = _bind_cpus(self.cpus)
        return replace(self, cpus=cpus, cpu_error=error)


def cpu_affinity(rank_id: int, rank_size: int, *, required: bool = False) -> Binding:
    """Bind this process as rank `rank_id` of `rank_size`, without the rest of `build_context`.

    The rank within the host comes from the launcher; without one, hosts are taken to be full and equal.
    Binding that the system denies is a warning, or a SetupError if `required`.
    """
    if not 0 <= rank_id < rank_size:
        raise ValueError(f"rank_id is {rank_id}; expected 0 to {rank_size - 1}")
    process = detect_process(os.environ, communicates=False)
    if process.is_scheduler:
        return Binding((), (), "this is the scheduler", "this is the scheduler")
    if process.launcher is not Launcher.NONE and process.world_size == rank_size:
        return bind_rank(process.local_rank, process.local_size, required=required)
    local_size = min(rank_size, len(visible_devices(_host().devices, os.environ)) or DEVICES_PER_HOST)
    return bind_rank(rank_id % local_size, local_size, required=required)


def bind_rank(local_rank: int, local_size: int, *, required: bool = False, choice: Any = None) -> Binding:
    if not hasattr(os, "sched_setaffinity"):
        binding = Binding((), (), f"{sys.platform} cannot", f"{sys.platform} cannot")
    else:
        binding = _bind(local_rank, local_size, choice)
    denied = binding.cpu_error or (binding.memory_error and binding.by == "msctx")
    if denied and required:
        raise SetupError(f"local rank {local_rank}: {binding}; allow it, or set `msctx.bind_cpus: on` to go on")
    (logger.warning if denied else logger.info)("local rank %d: %s", local_rank, binding)
    return binding


def _bind(local_rank: int, local_size: int, choice: Any) -> Binding:
    host = _host()
    visible = visible_devices(host.devices, os.environ)
    device = visible[local_rank].id if local_rank < len(visible) else local_rank
    chosen = read_choice(choice, host, local_rank, device)
    if launcher := _bound_by():
        cpus = tuple(sorted(os.sched_getaffinity(0)))
        _tell_mindspore(chosen, cpus)
        nodes: tuple[int, ...] = ()
        with suppress(OSError):
            nodes = kernel.preferred_nodes()
        return Binding(cpus, nodes, None, None if nodes else f"{launcher} set no policy", by=launcher)
    if chosen.cpus:
        wanted = chosen.cpus
        nodes = chosen.nodes or memory_nodes(host, chosen.cpus)
    else:
        placement = place(host, min(local_size, len(visible)) if local_rank < len(visible) else local_size, visible)
        for level, remarks in ((logger.info, placement.notes), (logger.warning, placement.warnings)):
            for remark in remarks:
                level("%s", remark)
        wanted = placement.assignments[local_rank].cpus
        nodes = chosen.nodes or placement.assignments[local_rank].nodes
    cpus, cpu_error = _bind_cpus(wanted)
    nodes, memory_error = _bind_memory(nodes)
    _tell_mindspore(CpuChoice() if cpu_error else chosen, cpus)
    _set_dataset_numa(host, cpus, local_rank)
    return Binding(cpus, nodes, cpu_error, memory_error)


def _host() -> Host:
    global _first_host
    _first_host = _first_host or discover()
    return _first_host


def _bind_cpus(wanted: tuple[int, ...]) -> tuple[tuple[int, ...], str | None]:
    try:
        os.sched_setaffinity(0, wanted)
        kernel.confine_threads(set(wanted))
        error = None
    except OSError as denial:
        error = f"CPUs {format_list(wanted)}: {denial.strerror}"
    actual = set().union(*kernel.thread_masks().values())
    if error is None and actual != set(wanted):
        error = f"asked for {format_list(wanted)}, but the kernel reports {format_list(actual)}"
    return tuple(sorted(actual)), error


def _bind_memory(nodes: tuple[int, ...]) -> tuple[tuple[int, ...], str | None]:
    if not nodes:
        return (), "these CPUs are on no known node"
    try:
        kernel.prefer_nodes(nodes)
        return kernel.preferred_nodes(), None
    except OSError as denial:
        return (), denial.strerror


def _bound_by() -> str | None:
    """The launcher that has given this rank CPUs of its own. msrun may decline, though it was asked to."""
    if not {"MSRUN_BIND_FILE", "MSRUN_CPU_LIST"}.isdisjoint(os.environ):
        return "msrun"
    mine = {cpu for node in _host().nodes for core in node.cores for cpu in core} | set(_host().reserved)
    if BOUND_VARIABLE in os.environ:
        return "msrun" if set(parse_list(os.environ[BOUND_VARIABLE])) > mine else None
    with suppress(psutil.Error, OSError):  # the other ways of binding leave no variable
        parent = psutil.Process(os.getppid())
        is_confined = os.sched_getaffinity(parent.pid) > mine
        if is_confined and "OMPI_COMM_WORLD_SIZE" in os.environ:
            return "mpirun"
        if is_confined and any(word.startswith(("--bind_core", "--bind_numa")) for word in parent.cmdline()):
            return "msrun"
    return None


def _tell_mindspore(chosen: CpuChoice, cpus: tuple[int, ...]) -> None:
    """MindSpore allows one call. Without wishes for its threads, spend it on keeping them where they are."""
    if (mindspore := sys.modules.get("mindspore")) is None:
        return
    if mindspore._c_expression.RuntimeConf.get_instance().is_thread_bind_core_configured():
        if chosen.bind_file or chosen.modules:
            logger.warning("mindspore.runtime.set_cpu_affinity was called before: its threads stay as they are")
    elif chosen.bind_file:
        mindspore.runtime.set_cpu_affinity(True, bind_file=chosen.bind_file)
    elif chosen.modules:
        mindspore.runtime.set_cpu_affinity(True, [f"{cpu}-{cpu}" for cpu in cpus], dict(chosen.modules))
    else:
        mindspore.runtime.set_cpu_affinity(False)


def _set_dataset_numa(host: Host, cpus: tuple[int, ...], local_rank: int) -> None:
    """The option moves the dataset's threads to all CPUs of node `rank % nodes`, wherever the device is."""
    if (mindspore := sys.modules.get("mindspore")) is None:
        return
    rank = int(os.environ.get("RANK_ID") or local_rank)
    its_node = rank % (max(node.id for node in host.nodes) + 1)
    its_cpus = {cpu for node in host.nodes if node.id == its_node for core in node.cores for cpu in core}
    agrees = len(host.nodes) > 1 and not host.reserved and its_cpus == set(cpus)
    mindspore.dataset.config.set_numa_enable(agrees)
