"""The flags that say where a job runs, for `launch` and `measure`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from msctx.cli import common

_OPTIONS = (
    click.option("--nodes", type=common.whole(1), metavar="N", help="Hosts in the job."),
    click.option("--node-rank", "--node_rank", type=common.whole(0), metavar="N", help="This host's number, from 0."),
    click.option("--master-addr", "--master_addr", metavar="HOST", help="Address of node 0."),
    click.option("--master-port", "--master_port", type=common.whole(1, 65535), metavar="PORT", help="Port on node 0."),
    click.option(
        "--rank-table",
        "--rank_table_file",
        metavar="FILE",
        help="HCCL's rank table.  [default: RANK_TABLE_FILE's, if it suits the job]",
    ),
    click.option(
        "--log-dir",
        "--log_dir",
        type=click.Path(path_type=Path),
        help="Folder for the logs.  [default: under OUTPUT_DIR/launch]",
    ),
    click.option(
        "--timeout",
        "--cluster_time_out",
        type=common.whole(1),
        default=600,
        show_default=True,
        metavar="SECONDS",
        help="How long to wait for every rank to join.",
    ),
    click.option("--skip-host-checks", is_flag=True, help="Start even if the checks of this host fail."),
)


def host_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
