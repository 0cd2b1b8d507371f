"""The machines that a job is sized for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from msctx.config import Config
from msctx.config.kinds import mebibytes
from msctx.diagnostics import SetupError
from msctx.host.npu_smi import Device

# What CANN and HCCL keep outside MindSpore's pool: an idle card shows 2.6 to 3.3 GiB in use.
SYSTEM_MIB = 4096


@dataclass(frozen=True)
class Cluster:
    """Figures for one rank. They come from Huawei's own models of its hardware, not from datasheets."""

    device: str
    tflops: float  # dense bfloat16
    memory_mib: float = 65536
    devices_per_node: int = 8
    node_bandwidth: float = 196  # GB/s, one way
    network_bandwidth: float = 25
    switched: bool = False  # in a full mesh, a small group can use only some of a device's links

    @property
    def usable_mib(self) -> float:
        """Half as much is held back on a 32 GiB card, where MindFormers' own files ask for 30GB."""
        return self.memory_mib - min(SYSTEM_MIB, self.memory_mib / 16)


CLUSTERS = {
    cluster.device: cluster
    for cluster in (
        Cluster("910B1", 373.88),
        Cluster("910B2", 353.9),
        Cluster("910B3", 294.9),
        Cluster("910B4", 245.8, memory_mib=32768),
        Cluster("A3", 353.9, devices_per_node=16, network_bandwidth=196, switched=True),
    )
}
DEFAULT_DEVICE = "910B3"


def cluster_of(config: Config) -> Cluster:
    """The named device, with any figures that `msctx.cluster` gives in place of its own."""
    cluster = CLUSTERS[config["msctx.cluster.device"] or DEFAULT_DEVICE]
    names = ("tflops", "devices_per_node", "node_bandwidth", "network_bandwidth")
    own = {name: config[key] for name in names if (key := f"msctx.cluster.{name}") in config}
    if memory := config["msctx.cluster.memory"]:
        own["memory_mib"] = mebibytes(memory)
    return replace(cluster, **own)


def detected_settings(devices: Sequence[Device]) -> dict[str, Any]:
    """`msctx.cluster` for hosts like the one with these devices."""
    if not devices:
        raise SetupError("--detect found no Ascend device on this host; give --device instead")
    chip = devices[0].name
    name = "A3" if chip == "Ascend910" else next((name for name in CLUSTERS if chip.startswith(name)), None)
    if name is None:
        raise SetupError(f"there are no figures for a {chip}; give your own under `msctx.cluster`")
    figures = {"device": name, "devices_per_node": len(devices), "memory": f"{devices[0].memory_mib}MB"}
    return {f"msctx.cluster.{key}": value for key, value in figures.items()}


def cluster_size(config: Config) -> int | None:
    nodes: int | None = config["msctx.cluster.nodes"]
    return nodes and nodes * cluster_of(config).devices_per_node


def names_a_device(config: Config) -> bool:
    return "msctx.cluster.device" in config or "msctx.cluster.memory" in config


def memory_limit_mib(config: Config) -> float | None:
    """`max_device_memory`; MindSpore takes 1024GB to mean whatever the card has."""
    limit = config["context.max_device_memory"]
    return None if limit == "1024GB" else mebibytes(limit)


def memory_cap_mib(config: Config) -> float:
    """What MindSpore's pool can grow to."""
    limit, card = memory_limit_mib(config), cluster_of(config).usable_mib
    return card if limit is None else min(limit, card) if names_a_device(config) else limit
