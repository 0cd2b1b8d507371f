"""Device memory."""

from contextlib import suppress

from msctx.layout.job import Job
from msctx.rules.rule import Finding, Findings, rule
from msctx.sizing.cluster import cluster_of, memory_limit_mib, names_a_device
from msctx.sizing.estimate import estimate
from msctx.sizing.shape import NotUnderstood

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


@rule("warning", bad={"runner_config.batch_size": 4096}, good={"runner_config.batch_size": 1})
def will_not_fit(job: Job) -> Findings:
    """By `msctx estimate`, a stage needs more memory than it may have, even with every doubt settled in its favour."""
    with suppress(NotUnderstood):
        result = estimate(job)
        if result.verdict == "too large":
            message = f"a rank needs about {result.needed_mib / 1024:.0f} GiB, and may use {result.cap_mib / 1024:g}"
            yield Finding(_LIMIT, message, advice="`msctx estimate` shows why, and `msctx search` finds what fits")
