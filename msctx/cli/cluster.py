"""The flags that describe a cluster, for `estimate` and `search`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from msctx.cli import common
from msctx.config import UnknownValue, load_config
from msctx.diagnostics import MsctxError
from msctx.host.topology import discover
from msctx.sizing.cluster import cluster_size, detected_settings

_FLAGS = {
    "device": "msctx.cluster.device",
    "nodes": "msctx.cluster.nodes",
    "devices_per_node": "msctx.cluster.devices_per_node",
    "memory_cap": "context.max_device_memory",
}


def cluster_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Folds the flags into `overrides`, and a number of nodes into `world_size`."""

    @common.device_option
    @click.option("--nodes", type=click.IntRange(1, 2**16), metavar="N", help="Hosts; gives the world size.")
    @click.option("--devices-per-node", type=click.IntRange(1, 1024), metavar="N", help="[default: the chip's usual]")
    @click.option("--memory-cap", metavar="SIZE", help="Such as 58GB.  [default: max_device_memory]")
    @click.option("--detect", is_flag=True, help="Take the chip, its memory and its number from this host.")
    @wraps(command)
    def with_cluster(file: str, overrides: dict[str, Any], world_size: int | None, detect: bool, **rest: Any) -> Any:
        flags = {key: value for name, key in _FLAGS.items() if (value := rest.pop(name)) is not None}
        overrides = (detected_settings(discover().devices) if detect else {}) | flags | overrides
        world_size = world_size or cluster_size(load_config(file, overrides))
        try:
            return command(file=file, overrides=overrides, world_size=world_size, **rest)
        except UnknownValue as missing:
            raise MsctxError(
                f"no estimate: `{missing}` has no usable value; set it, or `pretrained_model_dir`"
            ) from missing

    return with_cluster
