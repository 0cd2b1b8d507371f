"""The degrees against the number of ranks."""

from itertools import count
from math import gcd

from msctx.config import Mode, ParallelMode
from msctx.layout.job import Job
from msctx.layout.mesh import Mesh
from msctx.rules.keys import CP, DP, MP, PP
from msctx.rules.rule import Finding, Findings, round_up, rule


@rule("error", bad={MP: "auto"}, good={MP: 1})
def auto_degree(job: Job) -> Findings:
    """`auto` is for inference: a training job's layout must not change with the devices that it finds."""
    automatic = [key for key in (MP, CP) if job.config[key] == "auto"]
    for key in automatic if job.trains_explicitly else automatic[1:]:
        message = "a degree cannot be `auto` in training" if job.trains else "only one degree can be `auto`"
        yield Finding(key, message, {key: 1}, "give a number")


@rule("error", bad={DP: 2, MP: 2}, good={DP: 4}, ranks=8)
def world_size(job: Job) -> Findings:
    """The data, tensor, context and pipeline degrees must multiply to the number of ranks.

    MindFormers never adjusts `data_parallel`. For a network of your own, msctx gives the data axis the
    remaining ranks, so a `data_parallel` that disagrees is an error, or in data-parallel mode a warning.
    In auto mode the stages must only divide the ranks.
    """
    if not job.config["use_parallel"] or job.config.is_pynative_file:
        return
    degrees, world, mode = job.degrees, job.world_size, job.parallel_mode
    others = degrees.size // degrees.dp
    if mode is ParallelMode.AUTO_PARALLEL:
        fits = world % degrees.pp == 0 and (degrees.size <= world or not job.is_mindformers)
    elif job.is_mindformers and mode is ParallelMode.STAND_ALONE:
        fits = degrees.size // degrees.cp == world
    elif job.is_mindformers:
        fits = degrees.size == world or not job.compiler_shards
    else:
        dp_is_meant = degrees.dp > 1 or (DP in job.config and others > 1)
        fits = degrees.size == world if dp_is_meant else world % others == 0
    if fits:
        return
    mp = gcd(degrees.mp, world)
    pp = gcd(degrees.pp, world // mp)
    cp = 1 if job.is_mindformers and not job.compiler_shards else gcd(degrees.cp, world // (mp * pp))
    wanted = {MP: (degrees.mp, mp), PP: (degrees.pp, pp), CP: (degrees.cp, cp)}
    wanted[DP] = (degrees.dp, world // (mp * pp * cp))
    fix = {key: new for key, (old, new) in wanted.items() if new != old}
    if PP in fix and "parallel.pipeline_stages" in job.config:
        fix["parallel.pipeline_stages"] = pp
    layout = Mesh(degrees.dp, degrees.mp, degrees.cp, degrees.pp)
    message = f"{layout} needs {degrees.size} ranks, but the job has {world}"
    key = next((key for key in (*fix, *wanted) if key in job.config), DP)
    copies = mode in (ParallelMode.DATA_PARALLEL, ParallelMode.HYBRID_PARALLEL) and world % others == 0
    yield Finding(key, message, fix, confirmed=not copies)


@rule("error", bad={DP: 6}, good={DP: 8})
def device_count(job: Job) -> Findings:
    """MindSpore's compiler shards over 1, 2, 4 or a multiple of 8 devices."""
    compiles = job.compiler_shards and job.config["context.mode"] is Mode.GRAPH_MODE
    if not compiles or job.config["context.device_target"] == "CPU" or is_device_count(job.world_size):
        return
    message = f"MindSpore cannot shard over {job.world_size} devices"
    label = "it takes 1, 2, 4 or a multiple of 8"
    if job.ranks is None:
        others = job.degrees.size // job.degrees.dp
        dp = next(dp for dp in count(job.degrees.dp) if is_device_count(dp * others))
        yield Finding(DP, message, {DP: dp}, label=label)
    else:
        yield Finding(DP, message, advice=f"run on {round_up(job.world_size, 8)} devices", label=label)


def is_device_count(devices: int) -> bool:
    return devices in (1, 2, 4) or devices % 8 == 0


@rule("warning", bad={"use_parallel": False}, good={"use_parallel": True}, ranks=8)
def ranks_run_alone(job: Job) -> Findings:
    """Without `use_parallel`, each of the launched processes runs the whole job by itself."""
    if job.world_size > 1 and not job.config["use_parallel"]:
        message = f"the {job.world_size} ranks would not communicate"
        yield Finding("use_parallel", message, {"use_parallel": True})


@rule("warning", bad={"context.device_target": "CPU"}, good={"parallel.parallel_mode": "DATA_PARALLEL"})
def sharding_on_cpu(job: Job) -> Findings:
    """On the CPU, MindSpore takes the settings of semi-auto and auto mode, but cannot compile in them."""
    on_cpu = job.config["context.device_target"] == "CPU"
    if on_cpu and job.compiler_shards and job.config["context.mode"] is Mode.GRAPH_MODE:
        key = "parallel.parallel_mode"
        message = f"MindSpore cannot compile in {job.parallel_mode.value} mode on the CPU"
        yield Finding(key, message, {key: "DATA_PARALLEL"})
