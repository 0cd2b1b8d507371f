"""The flags that describe a cluster or a task, for `init`, `estimate` and `search`."""

from collections.abc import Callable
from typing import Any

import click

from msctx.authoring.starter import TASKS
from msctx.cli import common

measured_option = click.option(
    "--measured", multiple=True, metavar="FILE", help="From `measure` or `report --save`; repeatable."
)


def task_options(*, required: bool) -> common.Decorator:
    about = "What the job does." if required else "For a model folder: what the job does.  [default: finetune]"
    task = click.option("--task", type=click.Choice(TASKS), required=required, help=about)
    about = "Tokens in a sequence." if required else "For a model folder: tokens in a sequence."
    sequence = click.option("--seq-length", type=common.whole(1, 2**24), metavar="N", help=f"{about}  [default: 4096]")
    return lambda command: task(sequence(command))


def cluster_options(command: Callable[..., Any]) -> Callable[..., Any]:
    nodes = "Hosts in the job; sets the world size."
    devices = "Devices in a host.  [default: 8, or 16 for A3]"
    cap = "Memory that MindSpore may use, such as 58GB.  [default: max_device_memory]"
    options = (
        task_options(required=False),
        common.device_option,
        measured_option,
        click.option("--nodes", type=common.whole(1, 2**16), metavar="N", help=nodes),
        click.option("--devices-per-node", type=common.whole(1, 1024), metavar="N", help=devices),
        click.option("--memory-cap", metavar="SIZE", help=cap),
        click.option(
            "--detect", is_flag=True, help="Take the chip, its memory and the number of devices from this host."
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command
