"""Loading and resharding checkpoints. These need real weights to fail, so all are warnings."""

import os
from glob import escape, glob

from msctx.layout.job import Job
from msctx.rules.rule import Finding, Findings, nearest_divisors, rule

_LOAD = "load_checkpoint"
_RESHARD = "auto_trans_ckpt"
_SOURCE_STRATEGY = "src_strategy_path_or_dir"
_PROCESSES = "transform_process_num"


def _path(job: Job, key: str) -> str:
    value = job.config[key]
    return value if isinstance(value, str) and value.isprintable() else ""


@rule("warning", bad={_LOAD: "qwen/model.safetensors"}, good={_LOAD: "qwen", _RESHARD: True})
def checkpoint_layout(job: Job) -> Findings:
    """A safetensors checkpoint must suit the job.

    One file is for one device, `rank_*` folders are for a cluster, and a folder of whole weights needs
    `auto_trans_ckpt` on a cluster. A folder is looked into only where it exists.
    """
    path, parallel = _path(job, _LOAD), job.config["use_parallel"]
    if not job.is_mindformers or not path:
        return
    folder = os.path.dirname(path)
    if path.endswith(".safetensors"):
        if parallel and not os.path.basename(folder).startswith("rank_"):
            yield Finding(_LOAD, "a cluster cannot load a single file", {_LOAD: folder or ".", _RESHARD: True})
    elif glob(f"{escape(path)}/rank_*/*.safetensors"):
        if not parallel:
            yield Finding(_LOAD, "this checkpoint is split by rank", {"use_parallel": True})
    elif glob(f"{escape(path)}/*.safetensors") and parallel and not job.config[_RESHARD]:
        yield Finding(_RESHARD, "whole weights must be resharded for a cluster", {_RESHARD: True})


@rule("warning", bad={_RESHARD: True, _SOURCE_STRATEGY: "./output/strategy"}, good={_SOURCE_STRATEGY: "./kept"})
def checkpoint_wiped(job: Job) -> Findings:
    """Resharding empties three folders of `output_dir` first, so its inputs must lie elsewhere."""
    if not job.is_mindformers or not job.config[_RESHARD]:
        return
    output = job.config["output_dir"]
    wiped = [
        os.path.realpath(f"{output}/{name}") for name in ("strategy", "transformed_checkpoint", "unified_checkpoint")
    ]
    for key in (_LOAD, _SOURCE_STRATEGY):
        path = _path(job, key)
        if path and any(f"{os.path.realpath(path)}/".startswith(f"{folder}/") for folder in wiped):
            advice = f"copy it out of {output}, and name the copy"
            yield Finding(key, f"`auto_trans_ckpt` would delete {path} before reading it", advice=advice)


@rule("warning", bad={_RESHARD: True, _PROCESSES: 3}, good={_PROCESSES: 2})
def transform_processes(job: Job) -> Findings:
    """The ranks that reshard a checkpoint take equal shares of the job's ranks."""
    if job.is_mindformers and job.config[_RESHARD]:
        processes, world = min(job.config[_PROCESSES], job.world_size), job.world_size
        if processes < 1 or world % processes:
            message = f"{processes} processes cannot share out {world} ranks"
            yield Finding(_PROCESSES, message, {_PROCESSES: nearest_divisors(world, processes)[0]})
