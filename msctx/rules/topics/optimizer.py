"""Sharding of the optimizer's state."""

from math import gcd

from msctx.dialects import Mcore
from msctx.job import Job
from msctx.rules.rule import Finding, Findings, nearest_divisors, rule
from msctx.rules.topics.examples import DP, SHARD_OPTIMIZER, SHARD_SIZE


def _shards(job: Job) -> bool:
    return job.compiler_shards and bool(job.optimizer.sharded.value)


@rule("error", bad={DP: 8, SHARD_OPTIMIZER: True, SHARD_SIZE: 16}, good={SHARD_SIZE: 8})
def shard_size(job: Job) -> Findings:
    """The parallel optimizer cannot shard a weight over more ranks than the job has.

    If `optimizer_weight_shard_size` does not divide dp x cp, the job compiles but uses another size.
    That is a warning.
    """
    setting = job.optimizer.shard_size
    size = setting.value or -1
    if not _shards(job) or size < 1:
        return
    holders = job.mesh.dp * job.mesh.cp
    fix = {setting: nearest_divisors(gcd(holders, job.world_size), size)[0]}  # the degrees may not fit the world
    if size > job.world_size:
        yield Finding(setting, f"a weight cannot be sharded over {size} ranks in a job of {job.world_size}", fix)
    elif holders % size:
        message = f"{size} does not divide the {holders} ranks that hold each slice of a weight"
        yield Finding(setting, message, fix, confirmed=False)


@rule(
    "error",
    bad={"optimizer.type": "Muon", SHARD_OPTIMIZER: True},
    good={SHARD_SIZE: 8},
    example="latent",
    dialects=(Mcore,),
)
def muon_sharding(job: Job) -> Findings:
    """With Muon, `optimizer_weight_shard_size` must be set, and be at most dp.

    It should also divide the experts of one rank; that is a warning.
    """
    if not _shards(job) or job.optimizer.name.value != "Muon":
        return
    setting = job.optimizer.shard_size
    mesh = job.mesh
    size = setting.value or -1
    experts_here = job.model.expert_count // mesh.ep
    holders = max(mesh.dp * mesh.mp // mesh.ep, 1)
    if not 1 <= size <= mesh.dp or experts_here % min(size, holders):
        message = f"Muon cannot use a shard size of {size} here"
        yield Finding(setting, message, {setting: gcd(mesh.dp, experts_here)}, confirmed=not 1 <= size <= mesh.dp)
