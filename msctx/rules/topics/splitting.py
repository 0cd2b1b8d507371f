"""Facts about dealing a model out to ranks that hold for both trainers. The topics' rules apply them."""

from collections.abc import Callable
from typing import Any

from msctx.job import Job
from msctx.job.mesh import divisors
from msctx.job.sections import Setting
from msctx.job.stages import Chunks, balanced_chunks
from msctx.rules.rule import Finding


def uneven_split(count: int, what: str, ranks: int, kind: str = "tensor-parallel") -> str | None:
    """Says why the ranks cannot take equal shares, or returns None if they can."""
    if count % ranks:
        return f"{count} {what} do not split over {ranks} {kind} ranks"
    return None


def uneven_sequence(job: Job, *, is_split_by_mp: bool) -> str | None:
    mp = job.mesh.mp if is_split_by_mp else 1
    parts = job.mesh.cp * mp
    if parts > 1 and job.model.sequence.value % parts:
        return f"a sequence of {job.model.sequence.value} tokens does not split over {parts} ranks"
    return None


def too_few_layers(job: Job, *, empty_chunks: int) -> Finding | None:
    """`empty_chunks` is how many chunks the trainer lets go without a layer."""
    if job.layers + empty_chunks >= job.mesh.pp * job.interleave:
        return None
    return Finding(job.parallelism.pp, f"{job.layers} layers cannot fill {_chunks(job)}", _fewer_stages(job))


def misplaced_layers(job: Job, placement: Setting[Any], written: Callable[[Chunks], object]) -> Finding | None:
    """`placement` is the setting that gives each stage its layers, and `written` makes a value for it."""
    try:
        job.chunks()
    except ValueError as reason:
        how = "evenly" if placement.value in (0, None, "auto") else f"with this `{placement.name}`"
        balanced = balanced_chunks(job.layers, job.mesh.pp, job.interleave)
        return Finding(
            placement if placement.given else job.parallelism.pp,
            f"{job.layers} layers do not fill {_chunks(job)} {how}",
            {placement: written(balanced)},
            label=str(reason),
        )
    return None


def _chunks(job: Job) -> str:
    stages = f"{job.mesh.pp} pipeline stages"
    return f"{stages} of {job.interleave} chunks" if job.interleave > 1 else stages


def _fewer_stages(job: Job) -> dict[Setting[Any], int]:
    """Returns a pipeline that the layers can fill, on as many ranks as before."""
    mesh = job.mesh
    parallelism = job.parallelism
    stages = max(divisor for divisor in divisors(mesh.pp) if divisor <= job.layers)
    fix: dict[Setting[Any], int] = {}
    if stages != mesh.pp:
        fix[parallelism.pp] = stages
        if parallelism.mindspore_stages.given:
            fix[parallelism.mindspore_stages] = stages
        if job.parallelism.dp_is != "derived":
            fix[parallelism.dp] = mesh.dp * mesh.pp // stages
    if stages * job.pipeline.chunks.value > job.layers:
        fix[job.pipeline.chunks] = job.layers // stages
    return fix
