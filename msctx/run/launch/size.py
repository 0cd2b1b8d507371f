"""The numbers of ranks and nodes, where only the config or only the scheduler gives them."""

import os
from contextlib import suppress
from dataclasses import replace

from msctx.config import Config
from msctx.dialects import make_job
from msctx.host.process import DEVICES_PER_HOST
from msctx.host.rank_table import RankTable
from msctx.host.topology import discover, visible_devices
from msctx.job import Job
from msctx.run.launch.schedulers import Allocation


def unimplied_size(config: Config, table: RankTable | None, allocation: Allocation, nodes: int | None) -> int | None:
    """A parallel config whose degrees are all 1 takes the ranks that it is given."""
    with suppress(LookupError):
        job = make_job(config)
        if job.world_size > 1:
            return None
        if table or not job.parallelism.enabled.value or not (nodes or allocation.nodes):
            return table.size if table else None
        return (nodes or allocation.nodes or 1) * (allocation.devices_per_node or _devices_here() or 1)
    return None


def with_node_count(allocation: Allocation, job: Job | None, workers: int) -> Allocation:
    """An Indexed Job does not tell its size, but each of its pods has as many devices as this one."""
    if allocation.nodes or allocation.node_rank is None or allocation.is_scheduler_only:
        return allocation
    nodes = (job and job.hardware.nodes.value) or -(-workers // (_devices_here() or DEVICES_PER_HOST))
    warning = "each pod of this Indexed Job runs the whole job by itself; set NNODES to join them"
    return replace(allocation, nodes=nodes, warning=warning if nodes == 1 < workers else None)


def _devices_here() -> int:
    return len(visible_devices(discover().devices, os.environ))
