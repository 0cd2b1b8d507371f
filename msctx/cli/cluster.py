"""The flags that describe a cluster or a task, for `init`, `estimate` and `search`."""

import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from msctx.cli import common
from msctx.cli.target import read_target
from msctx.config import read_config
from msctx.config.loading import cluster_values, with_own_settings
from msctx.dialects.starter import TASKS, Starter
from msctx.host.topology import discover
from msctx.layout.job import Job
from msctx.layout.registry import installed_release
from msctx.rules.engine import raise_reading_errors
from msctx.schema.releases import RELEASES
from msctx.search.start import start
from msctx.sizing.cluster import cluster_size, detected_settings

_ONE_HOST = 8


def task_options(*, required: bool) -> common.Decorator:
    about = "What the job does." if required else "For a model folder: what the job does.  [default: finetune]"
    task = click.option("--task", type=click.Choice(TASKS), required=required, help=about)
    about = "Tokens in a sequence." if required else "For a model folder: tokens in a sequence."
    sequence = click.option("--seq-length", type=common.whole(1, 2**24), metavar="N", help=f"{about}  [default: 4096]")
    return lambda command: task(sequence(command))


def starter_of(
    folder: Path, task: str, seq_length: int | None, data: str | None = None, release: str | None = None
) -> Starter:
    return Starter(folder, task, RELEASES[release or installed_release() or "1.9"], seq_length, data)


def cluster_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Folds the flags into `overrides`, and a number of nodes into `world_size`.

    In place of a model folder, the command gets the config that `init` would write for it.
    """

    @task_options(required=False)
    @common.device_option
    @click.option("--nodes", type=common.whole(1, 2**16), metavar="N", help="Hosts in the job; sets the world size.")
    @click.option(
        "--devices-per-node",
        type=common.whole(1, 1024),
        metavar="N",
        help="Devices in a host.  [default: 8, or 16 for A3]",
    )
    @click.option(
        "--memory-cap",
        metavar="SIZE",
        help="Memory that MindSpore may use, such as 58GB.  [default: max_device_memory]",
    )
    @click.option("--detect", is_flag=True, help="Take the chip, its memory and the number of devices from this host.")
    @wraps(command)
    def with_cluster(
        file: str | None, overrides: dict[str, Any], world_size: int | None, detect: bool, **rest: Any
    ) -> Any:
        flags = {name: rest.pop(name) for name in ("device", "nodes", "devices_per_node")}
        detected = detected_settings(discover().devices) if detect else {}
        overrides = cluster_values(detected) | cluster_values(flags) | overrides
        task, seq_length, script = rest.pop("task"), rest.pop("seq_length"), rest.pop("script", None)
        source: Any = file
        with common.naming_missing_values():
            if file and os.path.isdir(file):
                world_size = world_size or cluster_size(Job(read_config({}, overrides))) or _ONE_HOST
                starter = starter_of(Path(file), task or "finetune", seq_length)
                source = read_config(start(starter, world_size, rest["global_batch"], overrides).tree)
            elif task or seq_length:
                raise click.UsageError("--task and --seq-length are for a model folder; in a config, use --set")
            elif script is not None:
                source = read_target(file, script, {}).config
            job = Job(with_own_settings(read_config(source, overrides), ignore=common.rule_names(rest["ignore"])))
            if memory_cap := rest.pop("memory_cap"):
                overrides = {job.device.max_memory.key: memory_cap} | overrides
            raise_reading_errors(job.with_values(overrides))
            return command(file=source, overrides=overrides, world_size=world_size or cluster_size(job), **rest)

    return with_cluster
