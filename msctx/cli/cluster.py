"""The flags that describe a cluster, for `estimate` and `search`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from msctx.cli import common
from msctx.cli.target import read_target
from msctx.config import UnknownValue, read_config
from msctx.config.loading import cluster_values, with_own_settings
from msctx.diagnostics import MsctxError
from msctx.host.topology import discover
from msctx.layout.job import Job
from msctx.rules.engine import raise_reading_errors
from msctx.sizing.cluster import cluster_size, detected_settings


def cluster_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Folds the flags into `overrides`, and a number of nodes into `world_size`."""

    @common.device_option
    @click.option("--nodes", type=click.IntRange(1, 2**16), metavar="N", help="Hosts; gives the world size.")
    @click.option("--devices-per-node", type=click.IntRange(1, 1024), metavar="N", help="[default: the chip's usual]")
    @click.option("--memory-cap", metavar="SIZE", help="Such as 58GB.  [default: max_device_memory]")
    @click.option("--detect", is_flag=True, help="Take the chip, its memory and its number from this host.")
    @wraps(command)
    def with_cluster(
        file: str | None, overrides: dict[str, Any], world_size: int | None, detect: bool, **rest: Any
    ) -> Any:
        flags = {name: rest.pop(name) for name in ("device", "nodes", "devices_per_node")}
        detected = detected_settings(discover().devices) if detect else {}
        overrides = cluster_values(detected) | cluster_values(flags) | overrides
        source = read_target(file, rest.pop("script"), {}).config if "script" in rest else file
        job = Job(with_own_settings(read_config(source, overrides), ignore=common.rule_names(rest["ignore"])))
        if memory_cap := rest.pop("memory_cap"):
            overrides = {job.device.max_memory.key: memory_cap} | overrides
        raise_reading_errors(job.with_values(overrides))
        world_size = world_size or cluster_size(job)
        try:
            return command(file=source, overrides=overrides, world_size=world_size, **rest)
        except UnknownValue as missing:
            raise MsctxError(
                f"no estimate: `{missing}` has no usable value; set it, or `pretrained_model_dir`"
            ) from missing

    return with_cluster
