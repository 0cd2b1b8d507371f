"""Loading and resharding checkpoints."""

import os
from glob import escape, glob

from msctx.dialects import GRAPH_TRAINER
from msctx.host.process import is_on_modelarts
from msctx.job import Job
from msctx.job.sections import Setting
from msctx.rules.rule import Finding, Findings, nearest_divisors, rule
from msctx.rules.topics.examples import FROZEN, LORA, MODEL, RESHARDS


def _path(setting: Setting[str]) -> str:
    return setting.if_known() or ""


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
    load = job.checkpoints.load
    reshard = job.checkpoints.reshard
    parallel = job.parallelism.enabled
    if not (path := _path(load)) or not reshard.key:  # the newer format reshards by itself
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
    "error",
    bad={**RESHARDS, "resume_training": True, "load_checkpoint": "./output/checkpoint"},
    good={"auto_trans_ckpt": False},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def checkpoint_wiped(job: Job) -> Findings:
    """`auto_trans_ckpt` empties `strategy` and its own folder in `output_dir` first, so its inputs must lie elsewhere.

    Unless `src_strategy_path_or_dir` names another, the strategy of a checkpoint is the one beside its folder. So a job
    that resumes from its own output deletes the strategy that it needs.
    """
    checkpoints = job.checkpoints
    output = job.task.output_dir.value
    if not checkpoints.reshard.value:
        return
    for setting in (checkpoints.load, checkpoints.source_strategy):
        if _path(setting) and is_wiped(job, _path(setting)):
            advice = f"copy it out of {output}, and name the copy"
            yield Finding(setting, f"`auto_trans_ckpt` would delete {_path(setting)} before reading it", advice=advice)
            return
    looks_beside = checkpoints.format.if_known() == "safetensors" and not _path(checkpoints.source_strategy)
    if looks_beside and (strategy := strategy_beside(job)) and is_wiped(job, strategy):
        advice = (
            "to keep the layout, set `auto_trans_ckpt: false`; to change it, copy that folder out of "
            f"{output}, and name the copy in `{checkpoints.source_strategy.key}`"
        )
        message = f"`auto_trans_ckpt` would delete {strategy}, which describes this checkpoint, before reading it"
        yield Finding(checkpoints.reshard, message, {checkpoints.reshard: False}, advice)


def is_wiped(job: Job, path: str) -> bool:
    own = "unified_checkpoint" if job.checkpoints.format.if_known() == "safetensors" else "transformed_checkpoint"
    wiped = tuple(os.path.realpath(f"{job.task.output_dir.value}/{name}") + "/" for name in ("strategy", own))
    return f"{os.path.realpath(path)}/".startswith(wiped)


def strategy_beside(job: Job) -> str | None:
    """Says where MindFormers looks for the strategy of a checkpoint in `rank_*` folders; else returns None."""
    load = os.path.normpath(_path(job.checkpoints.load))
    if not _path(job.checkpoints.load) or not job.checkpoints.in_rank_folders:
        return None
    if os.path.basename(os.path.dirname(load)).startswith("rank_"):
        load = os.path.dirname(os.path.dirname(load))
    elif not glob(f"{escape(load)}/rank_*") and (glob(f"{escape(load)}/*") or not job.checkpoints.resumes):
        return None
    return os.path.join(os.path.dirname(load), "strategy")


@rule(
    "error",
    bad={**RESHARDS, "load_checkpoint": "weights", f"{MODEL}.pet_config": LORA | FROZEN},
    good={"parallel.strategy_ckpt_config.only_trainable_params": False},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def frozen_weights_not_loaded(job: Job) -> Findings:
    """Resharding loads only the weights that the job's strategy file lists, and by default that has no frozen ones.

    So a LoRA job runs, and trains its adapters on a base that has stayed random.
    """
    checkpoints = job.checkpoints
    tuning = job.model.tuning
    reshards = checkpoints.reshard.value and checkpoints.in_rank_folders and job.weights and job.compiler_shards
    if (
        reshards
        and tuning.section.if_known()
        and job.task.trains
        and checkpoints.lists_only_trainable.value is not False
    ):
        message = "the frozen weights will not be loaded, since the strategy file lists only trainable ones"
        is_seen = checkpoints.format.if_known() == "safetensors"
        yield Finding(tuning.section, message, {checkpoints.lists_only_trainable: False}, confirmed=is_seen)


@rule(
    "error",
    bad={"auto_trans_ckpt": True},
    good={"auto_trans_ckpt": False},
    dialects=GRAPH_TRAINER,
    after_setup=True,
    environ={"MA_JOB_DIR": "/home/ma-user/modelarts/user-job-dir"},
)
def remote_save_url(job: Job) -> Findings:
    """On ModelArts, `auto_trans_ckpt` passes its files between the hosts through the OBS folder in `remote_save_url`.

    A resume on another layout turns `auto_trans_ckpt` on, so it needs that folder too.
    """
    checkpoints = job.checkpoints
    is_named = checkpoints.remote_url.if_known() or job.environ.get("REMOTE_SAVE_URL")
    if is_on_modelarts(job.environ) and checkpoints.reshard.value and not is_named:
        message = f"on ModelArts, `{checkpoints.reshard.key}` needs `{checkpoints.remote_url.key}`"
        yield Finding(checkpoints.reshard, message, advice="set it to an OBS folder, such as obs://bucket/output")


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
    setting = job.checkpoints.reshard_processes
    world = job.world_size
    processes = min(setting.value, world)
    if processes < 1 or world % processes:
        message = f"{world} ranks do not divide among {processes} processes"
        yield Finding(setting, message, {setting: nearest_divisors(world, processes)[0]})
