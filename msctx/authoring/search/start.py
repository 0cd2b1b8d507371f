"""From a model's folder to a config with the best layout that fits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from msctx.authoring.migration import new_pynative_file
from msctx.authoring.search.ranking import Candidate, Ranking, rank, smallest_cluster
from msctx.authoring.search.serving import rank_predictions, smallest_serving_cluster
from msctx.authoring.search.space import Space
from msctx.authoring.starter import Starter
from msctx.config import read_config
from msctx.config.tree import Tree, nested
from msctx.dialects import make_job
from msctx.job import Job
from msctx.rules.engine import raise_reading_errors
from msctx.sizing.cluster import cluster_of
from msctx.sizing.estimate import estimate
from msctx.sizing.shape import shape_of

_MOST_CACHED_SEQUENCES = 32


@dataclass(frozen=True)
class LaidOutStarter:
    """`tree` has the best layout; where none fits, the nearest miss, if there is one."""

    tree: Tree
    space: Space
    ranking: Ranking


def best_layouts(space: Space, world_size: int, top: int) -> Ranking:
    """Where nothing else fits, the optimizer's state is swapped to the host."""
    if not space.job.task.trains:
        return rank_predictions(space, world_size, top)
    ranking = rank(space, world_size, top)
    swap = space.job.optimizer.swap
    if not ranking.nearest_miss or swap.given or not swap.key or space.shape.training.kinds != {"AdamW"}:
        return ranking
    job = space.job.changed({swap: True})
    swapped = rank(replace(space, job=job, shape=shape_of(job)), world_size, top)
    if not swapped.candidates:
        return ranking
    candidates = [replace(each, settings=each.settings | {swap.key: True}) for each in swapped.candidates]
    fastest = min(each.estimate.time.total for each in candidates)
    tight = tuple(each for each in ranking.tight if each.estimate.time.total < fastest)
    return replace(swapped, candidates=candidates, tight=tight)


def fewest_devices(space: Space, more_than: int, progress: Callable[[str], None]) -> Candidate | None:
    if space.job.task.trains:
        return smallest_cluster(space, more_than, progress)
    return smallest_serving_cluster(space, more_than)


def start(starter: Starter, world_size: int, global_batch: int | None, settings: Mapping[str, Any]) -> LaidOutStarter:
    """`settings` go on top of the starter's config, such as the cluster's."""
    global_batch = global_batch or starter.usual_batch(world_size)
    tree = nested(settings, onto=starter.tree(global_batch))
    job = make_job(read_config(tree), mindformers=starter.release.name)
    raise_reading_errors(job)
    if starter.writes_pynative:
        tree = new_pynative_file(job, global_batch)
        job = job.with_config(read_config(tree))
    if job.task.predicts:  # at first the cache holds one sequence
        one_sequence = -(-job.model.sequence.value // job.model.cache_block_size.value)
        job = job.with_values({job.model.cache_blocks.key: one_sequence})
    # Replicas each need a prompt of their own, so a prediction has them only beyond one host, or where it must.
    one_copy = {job.parallelism.dp.key: 1} if world_size <= cluster_of(job).devices_per_node else {}
    for held in (_simple_choices(job) if job.task.trains else one_copy, {}):
        space = Space.of(job.with_values(held), global_batch, [*held, *settings])
        ranking = best_layouts(space, world_size, 1)
        if ranking.candidates:
            break
    if chosen := next(iter(ranking.candidates), ranking.nearest_miss):
        layout = {key: value for key, value in chosen.settings.items() if value is not None}
        tree = nested(layout | _largest_cache(chosen) | dict(settings), onto=tree)
    if ranking.candidates and job.task.predicts:  # with the cache that is written
        written = make_job(read_config(tree), world_size, mindformers=starter.release.name)
        ranking = replace(ranking, candidates=[replace(ranking.candidates[0], job=written, estimate=estimate(written))])
    return LaidOutStarter(tree, space, ranking)


def _simple_choices(job: Job) -> dict[str, Any]:
    """The features that most often fail to compile together are taken only where nothing fits without them."""
    simple: dict[str, Any] = {job.parallelism.cp.key: 1, job.pipeline.chunks.key: 1}
    if not job.optimizer.level.key:  # a PyNative file, which has no other choices
        return simple
    simple[job.optimizer.level.key] = "level1"
    if job.model.tuning.section.given and not job.model.expert_count:
        simple[job.parallelism.sequence_parallel.key] = False
    return simple


def _largest_cache(chosen: Candidate) -> dict[str, Any]:
    if not (serving := chosen.estimate.serving):
        return {}
    model = chosen.job.model
    tokens = max(
        min(serving.tokens_that_fit * 9 // 10, _MOST_CACHED_SEQUENCES * model.sequence.value), serving.cache_tokens
    )
    return {model.cache_blocks.key: tokens // model.cache_block_size.value}
