"""Device memory."""

from contextlib import suppress

from msctx.host.hccl import buffer_mib
from msctx.job import Job
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import MAX_MEMORY
from msctx.sizing.cluster import cluster_of, communication_groups, memory_limit_mib, names_a_device
from msctx.sizing.errors import NotUnderstood
from msctx.sizing.estimate import estimate


@rule("error", bad={"msctx.cluster.device": "910B3", MAX_MEMORY: "63GB"}, good={MAX_MEMORY: "58GB"})
def memory_limit(job: Job) -> Findings:
    """MindSpore stops when `max_device_memory` is more than the card has free.

    A limit that leaves CANN and HCCL almost nothing is a warning. One above the chip's nominal 64 GB means no
    limit to MindSpore. The rule needs `--device`, or `msctx.cluster` in the config.
    """
    if not names_a_device(job) or (limit := memory_limit_mib(job)) is None:
        return
    cluster = cluster_of(job)
    setting = job.device.max_memory
    if limit > cluster.usable_mib:
        message = f"a {cluster.device} of {cluster.memory_mib / 1024:g} GiB cannot give {setting.value}"
        fix = {setting: f"{cluster.usable_mib // 1024:.0f}GB"} if cluster.usable_mib >= 1024 else {}
        yield Finding(setting, message, fix, "" if fix else "lower it", confirmed=limit > cluster.free_mib)


@rule(
    "warning",
    bad={"msctx.cluster.device": "910B3", MAX_MEMORY: "59GB"},
    good={MAX_MEMORY: "56GB"},
    environ={"HCCL_BUFFSIZE": "2048"},
)
def hccl_buffers(job: Job) -> Findings:
    """Each communication group takes twice HCCL_BUFFSIZE, outside `max_device_memory`. The rule needs `--device`."""
    if not names_a_device(job) or (limit := memory_limit_mib(job)) is None or job.world_size == 1:
        return
    groups = communication_groups(job)
    needed = groups * buffer_mib(job.environ)
    free = cluster_of(job).free_mib
    if limit <= cluster_of(job).usable_mib and needed > free - limit:
        message = (
            f"{groups} groups take {needed / 1024:.1f} GiB for HCCL, and only {(free - limit) / 1024:.1f} GiB is left"
        )
        most = int(free - needed) // 1024
        fix = {job.device.max_memory: f"{most}GB"} if most > 0 else {}
        advice = "lower HCCL_BUFFSIZE"
        if most > 0:
            advice += f", or the limit to {most}GB"
        yield Finding(job.device.max_memory, message, fix, advice)


@rule("warning", bad={"runner_config.batch_size": 4096}, good={"runner_config.batch_size": 1})
def will_not_fit(job: Job) -> Findings:
    """Even the lowest estimate of a stage's memory exceeds the limit."""
    with suppress(NotUnderstood):
        result = estimate(job)
        if result.verdict == "too large":
            message = f"a rank needs about {result.needed_mib / 1024:.0f} GiB, and may use {result.cap_mib / 1024:.3g}"
            advice = "`msctx estimate` shows why, and `msctx search` finds what fits"
            yield Finding(job.device.max_memory, message, advice=advice)
