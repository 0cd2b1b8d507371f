"""The machines that a job is sized for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from msctx.config.schema.kinds import mebibytes
from msctx.diagnostics import SetupError
from msctx.host.hccl import buffer_mib
from msctx.host.npu_smi import A2_NOMINAL_MIB, Npu, chip_number
from msctx.job import Job
from msctx.job.mesh import AXES, Mesh
from msctx.sizing.errors import NotUnderstood
from msctx.sizing.rates import RATES, Rates


@dataclass(frozen=True)
class Cluster:
    """Specifications for one rank. They come from Huawei's own models of its hardware, not from datasheets."""

    device: str
    tflops: float  # dense bfloat16
    memory_mib: float = 65536
    devices_per_node: int = 8
    node_bandwidth: float = 196  # GB/s, one way
    network_bandwidth: float = 25
    switched: bool = False  # in a full mesh, a small group can use only some of a device's links
    rates: Rates = RATES
    is_specified: bool = True  # otherwise its figures are only the scale for the factors that measurements give
    # From measurements. Each multiplies one part of the estimate.
    compute_factor: float = 1
    node_factor: float = 1
    network_factor: float = 1
    overhead_factor: float = 1
    memory_factor: float = 1

    @property
    def free_mib(self) -> float:
        """An idle card has 60.97 GiB of 64 free, and 29.4 of 32."""
        return max(self.memory_mib - (3104 if self.memory_mib > 49152 else 2654), self.memory_mib / 2)

    def memory_with_free(self, free_mib: float) -> float:
        """The size of an idle card that has so much free."""
        return free_mib + (3104 if free_mib + 3104 > 49152 else 2654)

    @property
    def usable_mib(self) -> float:
        """The most that MindSpore's pool should take, since HCCL's buffers lie outside it."""
        return self.free_mib - self.memory_mib / 64


CLUSTERS = {
    cluster.device: cluster
    for cluster in (
        Cluster("910B1", 373.88),
        Cluster("910B2", 353.9),
        Cluster("910B3", 294.9),
        Cluster("910B4", 245.8, memory_mib=32768),
        Cluster("A3", 353.9, devices_per_node=16, network_bandwidth=196, switched=True),
        Cluster("950", 353.9, network_bandwidth=196, switched=True, is_specified=False),
    )
}
DEFAULT_DEVICE = "910B3"
# Of one die, by the number in the chip's name. They follow from the cores and the clock in CANN's chip files.
_A3_TFLOPS = {"939": 363.7, "938": 353.9, "937": 294.9, "936": 245.8}
_NO_LIMIT_MIB = 1024 * 1024  # MindSpore's default


def cluster_of(job: Job) -> Cluster:
    """The named device, with any specifications that the config gives in place of its own."""
    hardware = job.hardware
    settings = (
        hardware.tflops,
        hardware.devices_per_node,
        hardware.node_bandwidth,
        hardware.network_bandwidth,
        *hardware.factors,
    )
    own: dict[str, Any] = {setting.name: setting.value for setting in settings if setting.given}
    if hardware.memory.value:
        own["memory_mib"] = mebibytes(hardware.memory.value)
    return replace(CLUSTERS[hardware.device.value or DEFAULT_DEVICE], **own)


def detected_settings(devices: Sequence[Npu]) -> dict[str, Any]:
    """`msctx.cluster` for hosts like the one with these devices."""
    if not devices:
        raise SetupError("--detect found no Ascend device on this host; give --device instead")
    chip = devices[0].name
    if (name := device_name(chip)) is None:
        raise SetupError(f"there are no specifications for a {chip}; give your own under `msctx.cluster`")
    tflops = _A3_TFLOPS.get(chip_number(devices[0])[:3]) if name == "A3" else None
    return {"device": name, "devices_per_node": len(devices), "memory": f"{devices[0].memory_mib}MB", "tflops": tflops}


def device_name(chip: str) -> str | None:
    """Translates npu-smi's name for a chip, or CANN's."""
    chip = chip.removeprefix("Ascend")
    return "A3" if chip == "910" or chip.startswith("910_93") else next(filter(chip.startswith, CLUSTERS), None)


def cluster_size(job: Job) -> int | None:
    nodes = job.hardware.nodes.value
    return nodes and nodes * cluster_of(job).devices_per_node


def names_a_device(job: Job) -> bool:
    """Whether the size of the card is known."""
    return job.hardware.memory.given or (job.hardware.device.given and cluster_of(job).is_specified)


def _require_figures(job: Job) -> None:
    hardware = job.hardware
    cluster = cluster_of(job)
    has_rate = hardware.tflops.given or any(each.given for each in hardware.factors if each.name == "compute_factor")
    if not cluster.is_specified and not (has_rate and hardware.memory.given):
        advice = "give --measured a file from `msctx measure`, or set `tflops` and `memory` under `msctx.cluster`"
        raise NotUnderstood(f"msctx has no figures for the Ascend {cluster.device}; {advice}")


def memory_limit_mib(job: Job, nominal_mib: float | None = None) -> float | None:
    """`max_device_memory`. MindSpore takes one above the chip's nominal size to mean no limit.

    Where no chip is named, a large limit stands for a large card.
    """
    if nominal_mib is None:
        nominal_mib = max(cluster_of(job).memory_mib, A2_NOMINAL_MIB) if names_a_device(job) else _NO_LIMIT_MIB - 1
    limit = mebibytes(job.device.max_memory.value)
    return limit if limit <= nominal_mib else None


def communication_groups(job: Job, mesh: Mesh | None = None) -> int:
    """The world, and one group for each axis that is neither a single rank nor the world."""
    mesh = mesh or job.mesh
    return 0 if mesh.size == 1 else 1 + sum(1 < mesh.degree(axis) < mesh.size for axis in AXES)


def memory_cap_mib(job: Job, mesh: Mesh | None = None) -> float:
    """What MindSpore's pool can grow to, beside HCCL's buffers. `mesh` is a layout other than the job's."""
    _require_figures(job)
    limit = memory_limit_mib(job)
    cluster = cluster_of(job)
    card = min(cluster.usable_mib, cluster.free_mib - communication_groups(job, mesh) * buffer_mib(job.environ))
    if limit is None:
        return min(cluster.free_mib * 15 / 16, card)  # MindSpore's default
    return min(limit, card) if names_a_device(job) or limit <= cluster.free_mib else limit
