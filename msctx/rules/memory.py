"""Device memory."""

from msctx.layout.job import Job
from msctx.rules.rule import Finding, Findings, rule
from msctx.sizing.cluster import cluster_of, memory_limit_mib, names_a_device

_LIMIT = "context.max_device_memory"


@rule("error", bad={"msctx.cluster.device": "910B3", _LIMIT: "70GB"}, good={_LIMIT: "58GB"})
def memory_limit(job: Job) -> Findings:
    """MindSpore stops when `max_device_memory` is more than the card has free.

    A limit that leaves CANN and HCCL almost nothing is a warning. The rule needs `--device`, or
    `msctx.cluster` in the config.
    """
    if not names_a_device(job.config) or (limit := memory_limit_mib(job.config)) is None:
        return
    cluster = cluster_of(job.config)
    if limit > cluster.usable_mib:
        message = f"a {cluster.device} of {cluster.memory_mib / 1024:g} GiB cannot give {job.config[_LIMIT]}"
        fix = {_LIMIT: f"{cluster.usable_mib // 1024:.0f}GB"} if cluster.usable_mib >= 1024 else {}
        advice = "" if fix else "lower it"
        yield Finding(_LIMIT, message, fix, advice, confirmed=limit >= cluster.memory_mib)
