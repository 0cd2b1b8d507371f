"""The degrees against the number of ranks."""

import re
from collections.abc import Mapping
from itertools import count
from math import gcd
from typing import Any

from msctx.config import Mode, ParallelMode
from msctx.config.schema.kinds import MAX_RANKS, MODES_THAT_COPY_THE_MODEL
from msctx.diagnostics import plural
from msctx.dialects import GRAPH_TRAINER, Custom, Mcore
from msctx.job import Job
from msctx.job.mesh import Mesh, is_device_count
from msctx.job.sections import Setting
from msctx.rules.rule import Finding, Findings, round_up, rule
from msctx.rules.topics.examples import DP, MP, PARALLEL_MODE
from msctx.sizing.cluster import cluster_size


@rule("error", bad={MP: "auto"}, good={MP: 1})
def auto_degree(job: Job) -> Findings:
    """`auto` is for inference: a training job's layout must not change with the devices that it finds."""
    automatic = [setting for setting in (job.parallelism.mp, job.parallelism.cp) if setting.value == "auto"]
    refused = automatic if job.task.trains_explicitly else automatic[1:]
    for setting in refused:
        message = "a degree cannot be `auto` in training" if job.task.trains else "only one degree can be `auto`"
        yield Finding(setting, message, {setting: 1}, "give a number")


@rule("error", bad={DP: 65536, "parallel_config.context_parallel": 32}, good={DP: 1})
def too_many_ranks(job: Job) -> Findings:
    """msctx takes jobs of up to 1,048,576 ranks."""
    if job.world_size > MAX_RANKS:
        largest = max(job.parallelism.degrees, key=job.degrees.degree)
        message = f"the degrees need {job.world_size:,} ranks, and the limit is {MAX_RANKS:,}"
        yield Finding(job.parallelism.degrees[largest], message, advice="lower the degrees")


@rule("error", bad={DP: 2, MP: 2}, good={DP: 4}, dialects=(*GRAPH_TRAINER, Custom), ranks=8)
def world_size(job: Job) -> Findings:
    """The data, tensor, context and pipeline degrees must multiply to the number of ranks.

    MindFormers never adjusts `data_parallel`. For a network of your own, msctx gives the data axis the
    remaining ranks, so a `data_parallel` that disagrees is an error, or in data-parallel mode a warning.
    In auto mode the stages must only divide the ranks.
    """
    if not job.parallelism.enabled.value or _fits(job, job.world_size):
        return
    degrees = job.degrees
    parallelism = job.parallelism
    fix = fitted_degrees(job)
    layout = Mesh(degrees.dp, degrees.mp, degrees.cp, degrees.pp)
    message = f"{layout} needs {degrees.size} ranks, but the job has {job.world_size}"
    places = (*fix, parallelism.mp, parallelism.pp, parallelism.cp)
    place = next((setting for setting in places if setting.given), parallelism.dp)
    runs_anyway = _copies_model(job) and job.world_size % (degrees.size // degrees.dp) == 0
    yield Finding(place, message, fix, confirmed=not runs_anyway)


def _copies_model(job: Job) -> bool:
    return job.parallel_mode in MODES_THAT_COPY_THE_MODEL


def _fits(job: Job, ranks: int) -> bool:
    degrees = job.degrees
    mode = job.parallel_mode
    if mode is ParallelMode.AUTO_PARALLEL:
        return ranks % degrees.pp == 0 and (degrees.size <= ranks or not job.is_mindformers)
    if job.is_mindformers and mode is ParallelMode.STAND_ALONE:
        return degrees.size // degrees.cp == ranks
    if job.is_mindformers:
        return degrees.size == ranks or not job.compiler_shards
    others = degrees.size // degrees.dp
    dp_is_meant = degrees.dp > 1 or (job.parallelism.dp.given and others > 1)
    return degrees.size == ranks if dp_is_meant else ranks % others == 0


def fitted_degrees(job: Job) -> dict[Setting[Any], int]:
    """The degrees that must change to suit the ranks, keeping as much of each as divides them."""
    degrees = job.degrees
    world = job.world_size
    parallelism = job.parallelism
    mp = gcd(degrees.mp, world)
    pp = gcd(degrees.pp, world // mp)
    cp = 1 if job.is_mindformers and not job.compiler_shards else gcd(degrees.cp, world // (mp * pp))
    dp = degrees.dp if job.parallelism.dp_is == "derived" else world // (mp * pp * cp)
    wanted = {"mp": mp, "pp": pp, "cp": cp, "dp": dp}
    fix: dict[Setting[Any], int] = {
        parallelism.degrees[axis]: degree for axis, degree in wanted.items() if degree != degrees.degree(axis)
    }
    if pp != degrees.pp and parallelism.mindspore_stages.given:
        fix[parallelism.mindspore_stages] = pp
    return fix


@rule("error", bad={"msctx.cluster.nodes": 4}, good={"msctx.cluster.nodes": 1}, after_setup=True)
def cluster_nodes(job: Job) -> Findings:
    """`msctx.cluster.nodes` gives `estimate` its number of ranks, so the degrees must suit that many hosts."""
    size = cluster_size(job)
    nodes = job.hardware.nodes
    if size and job.ranks is None and job.parallelism.enabled.value and not _fits(job, size):
        message = f"{nodes.value} hosts have {size} devices, but the degrees need {job.degrees.size}"
        advice = "change one of them, or set `devices_per_node`; `msctx search --write` finds degrees for the cluster"
        yield Finding(nodes, message, advice=advice)


@rule("error", bad={DP: 6}, good={DP: 8})
def device_count(job: Job) -> Findings:
    """MindSpore's compiler shards over 1, 2, 4 or a multiple of 8 devices."""
    compiles = job.compiler_shards and job.device.mode.value is Mode.GRAPH_MODE
    if not compiles or job.device.target.value == "CPU" or is_device_count(job.world_size):
        return
    setting = job.parallelism.dp
    message = f"MindSpore cannot shard over {job.world_size} devices"
    label = "it takes 1, 2, 4 or a multiple of 8"
    if job.ranks is None:
        others = job.degrees.size // job.degrees.dp
        dp = next(dp for dp in count(job.degrees.dp) if is_device_count(dp * others))
        yield Finding(setting, message, {setting: dp}, label=label)
    else:
        yield Finding(setting, message, advice=f"run on {round_up(job.world_size, 8)} devices", label=label)


@rule("warning", bad={"use_parallel": False}, good={"use_parallel": True}, ranks=8)
def ranks_run_alone(job: Job) -> Findings:
    """Without `use_parallel`, each of the launched processes runs the whole job by itself."""
    enabled = job.parallelism.enabled
    if job.world_size > 1 and not enabled.value:
        yield Finding(enabled, f"the {job.world_size} ranks would not communicate", {enabled: True})


@rule(
    "error",
    bad={PARALLEL_MODE: "DATA_PARALLEL", DP: 8, MP: 1},
    good={PARALLEL_MODE: "SEMI_AUTO_PARALLEL"},
    dialects=(Mcore,),
)
def mcore_parallel_mode(job: Job) -> Findings:
    """An mcore model cannot train on several ranks in data-parallel or hybrid mode.

    In these modes the trainer resets the degrees to 1. From MindFormers 1.7 on, the model then finds that they do
    not multiply to the number of ranks.
    """
    builds_graph = job.task.trains and job.device.mode.value is Mode.GRAPH_MODE
    if builds_graph and _copies_model(job) and job.world_size > 1 and job.registry.release.since("1.7"):
        message = f"an mcore model cannot be built on {job.world_size} ranks in {job.parallel_mode.value} mode"
        yield Finding(job.parallelism.mode, message, {job.parallelism.mode: "SEMI_AUTO_PARALLEL"})


@rule("warning", bad={"context.device_target": "CPU"}, good={PARALLEL_MODE: "DATA_PARALLEL"}, example="legacy")
def sharding_on_cpu(job: Job) -> Findings:
    """On the CPU, MindSpore takes the settings of semi-auto and auto mode, but cannot compile in them."""
    if job.device.target.value == "CPU" and job.compiler_shards and job.device.mode.value is Mode.GRAPH_MODE:
        message = f"MindSpore cannot compile in {job.parallel_mode.value} mode on the CPU"
        yield Finding(job.parallelism.mode, message, {job.parallelism.mode: "DATA_PARALLEL"})


@rule(
    "error",
    bad={"context.affinity_config": {"device_8": {"affinity_cpu_list": ["0-7"]}}},
    good={"context.affinity_config": {"device_7": {"affinity_cpu_list": ["0-7"]}}},
    after_setup=True,
)
def affinity_keys(job: Job) -> Findings:
    """The keys of `affinity_config` count a host's ranks from 0, whichever devices they have.

    One past the job's ranks binds nothing, and MindFormers' own `build_context` raises.
    """
    setting = job.device.affinity
    if not isinstance(setting.value, Mapping) or (job.ranks is None and not job.task.is_whole):
        return
    numbers = [int(found[0]) for name in setting.value if (found := re.search(r"\d+$", str(name)))]
    if numbers and max(numbers) >= job.world_size:
        message = f"`{setting.name}` names device {max(numbers)}, but the job has {plural(job.world_size, 'rank')}"
        advice = f"number them from device_0 to device_{job.world_size - 1}, in the order of the ranks"
        yield Finding(setting, message, advice=advice, confirmed=job.is_mindformers)
