"""Ranks the layouts of a prediction, by the time of one token."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from msctx.authoring.search.ranking import Candidate, Ranking, refusal_of
from msctx.authoring.search.space import Space, lower_limit
from msctx.job import Job
from msctx.job.layout import Layout
from msctx.job.mesh import Mesh, divisors
from msctx.job.sections import Changes
from msctx.sizing.estimate import estimate


def rank_predictions(space: Space, world_size: int, top: int) -> Ranking:
    meshes = list(_meshes(space, world_size))
    candidates = []
    refusal = None
    for mesh in meshes:
        settings = _settings(space.job, mesh)
        job = replace(space.job, ranks=world_size).with_values(settings)
        if error := refusal_of(job):
            refusal = refusal or error
        else:
            candidates.append(Candidate(Layout(mesh), settings, job, estimate(job)))
    candidates.sort(key=lambda each: each.estimate.time.total)
    fitting = [each for each in candidates if each.estimate.verdict == "fits"]
    faster = takewhile(lambda each: each.estimate.verdict != "fits", candidates)
    tight = tuple(each for each in faster if each.estimate.verdict == "tight")[:top]
    if fitting:
        return Ranking(len(meshes), fitting[:top], tight=tight)
    nearest = min(candidates, key=lambda each: each.estimate.most_mib, default=None)
    return Ranking(len(meshes), [], nearest, None if nearest else refusal, tight)


def smallest_serving_cluster(space: Space, more_than: int) -> Candidate | None:
    sizes = (2**power for power in range(11) if 2**power > more_than)
    return next((each for size in sizes for each in rank_predictions(space, size, 1).candidates), None)


def _meshes(space: Space, world_size: int) -> Iterator[Mesh]:
    """Experts are either split like the other layers, or dealt out whole over all ranks."""
    shape = space.shape
    parallelism = space.job.parallelism
    for mp in space.choices(parallelism.mp, divisors(world_size)):
        if world_size % mp or shape.heads % mp or shape.ffn % mp or shape.vocab % mp:
            continue
        dp = world_size // mp
        if dp > 1 and not shape.mcore:  # its dynamic shapes do not compile with data parallelism
            continue
        can_deal = shape.experts is not None and dp > 1 and shape.experts.count % world_size == 0
        for ep in space.choices(parallelism.ep, [world_size] if can_deal else [1]):
            if dp in space.choices(parallelism.dp, [dp]) and (ep > 1 or dp == 1 or not shape.experts):
                yield Mesh(dp=dp, mp=mp, ep=ep)


def _settings(job: Job, mesh: Mesh) -> dict[str, object]:
    degrees = job.parallelism.degrees.items()
    changes: Changes = {
        setting: mesh.degree(axis)
        for axis, setting in degrees
        if axis in ("dp", "mp") or setting.value != mesh.degree(axis)
    }
    changes[job.parallelism.enabled] = mesh.size > 1
    if not job.model.code.splits_vocabulary:
        changes[job.parallelism.whole_embedding] = False
    return job.edits(changes | lower_limit(job, mesh))
