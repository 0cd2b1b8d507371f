"""Loading and resharding checkpoints. These need real weights to fail, so all are warnings."""

import os
from glob import escape, glob
from typing import Any

from msctx.dialects import GRAPH_TRAINER
from msctx.layout.job import Job
from msctx.rules.rule import Finding, Findings, nearest_divisors, rule
from msctx.sections import Setting


def _path(setting: Setting[Any]) -> str:
    return setting.value if isinstance(setting.value, str) and setting.value.isprintable() else ""


@rule(
    "warning",
    bad={"load_checkpoint": "weights/model.safetensors"},
    good={"load_checkpoint": "weights", "auto_trans_ckpt": True},
    dialects=GRAPH_TRAINER,
)
def checkpoint_layout(job: Job) -> Findings:
    """A safetensors checkpoint must match the number of devices.

    One file is for one device, `rank_*` folders are for a cluster, and a folder of whole weights needs
    `auto_trans_ckpt` on a cluster. A folder is looked into only where it exists.
    """
    load, reshard, parallel = job.checkpoints.load, job.checkpoints.reshard, job.parallelism.enabled
    if not (path := _path(load)):
        return
    folder = os.path.dirname(path)
    if path.endswith(".safetensors"):
        if parallel.value and not os.path.basename(folder).startswith("rank_"):
            yield Finding(load, "a cluster cannot load a single file", {load: folder or ".", reshard: True})
    elif glob(f"{escape(path)}/rank_*/*.safetensors"):
        if not parallel.value:
            yield Finding(load, "this checkpoint is split by rank", {parallel: True})
    elif glob(f"{escape(path)}/*.safetensors") and parallel.value and not reshard.value:
        yield Finding(reshard, "whole weights must be resharded for a cluster", {reshard: True})


@rule(
    "warning",
    bad={"auto_trans_ckpt": True, "src_strategy_path_or_dir": "./output/strategy"},
    good={"src_strategy_path_or_dir": "./kept"},
    dialects=GRAPH_TRAINER,
)
def checkpoint_wiped(job: Job) -> Findings:
    """Resharding empties three folders of `output_dir` first, so its inputs must lie elsewhere."""
    if not job.checkpoints.reshard.value:
        return
    output = job.task.output_dir.value
    names = ("strategy", "transformed_checkpoint", "unified_checkpoint")
    wiped = tuple(os.path.realpath(f"{output}/{name}") + "/" for name in names)
    for setting in (job.checkpoints.load, job.checkpoints.source_strategy):
        path = _path(setting)
        if path and f"{os.path.realpath(path)}/".startswith(wiped):
            advice = f"copy it out of {output}, and name the copy"
            yield Finding(setting, f"`auto_trans_ckpt` would delete {path} before reading it", advice=advice)


@rule(
    "warning",
    bad={"auto_trans_ckpt": True, "transform_process_num": 3},
    good={"transform_process_num": 2},
    dialects=GRAPH_TRAINER,
)
def transform_processes(job: Job) -> Findings:
    """`transform_process_num` must divide the number of ranks."""
    if not job.checkpoints.reshard.value:
        return
    setting, world = job.checkpoints.reshard_processes, job.world_size
    processes = min(setting.value, world)
    if processes < 1 or world % processes:
        message = f"{world} ranks do not divide among {processes} processes"
        yield Finding(setting, message, {setting: nearest_divisors(world, processes)[0]}, safe=True)
