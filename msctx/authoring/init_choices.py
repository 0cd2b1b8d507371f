"""What `init` chose that costs something, or that the user may not expect."""

from collections.abc import Iterator
from dataclasses import replace

from msctx.authoring.search.ranking import Candidate
from msctx.authoring.starter import Starter
from msctx.authoring.starter.data import Corpus, PreparedFile
from msctx.diagnostics import plural
from msctx.sizing.memory import MemoryModel

_MANY_ROWS_LEFT = 0.02


def choices(starter: Starter, best: Candidate, global_batch: int) -> Iterator[str]:
    job = best.job
    if not job.task.trains:
        return
    if starter.task == "pretrain" and any(starter.folder.glob("*.safetensors")):
        yield f"it starts from random weights; to go on from those in {starter.folder}, use --task finetune"
    yield from _of_data(starter, global_batch)
    if job.optimizer.swap.if_known():
        size = f"about {_swapped_bytes_of_a_host(best) / 1e9:,.0f} GB of each host's memory"
        yield f"`{job.optimizer.swap.key}` is on, since nothing else fits: it takes {size}, and time in each step"
    if job.recompute.layers.if_known():
        yield f"`{job.recompute.layers.key}` is on: each recomputed layer takes about a third more time"


def _of_data(starter: Starter, global_batch: int) -> Iterator[str]:
    steps = starter.steps(global_batch)
    if steps is None:
        if isinstance(starter.data, Corpus):
            yield "the corpus is not here, so the number of steps does not follow from it; set the loader's `sizes`"
        return
    batch = f"{plural(global_batch, 'row')} of {starter.sequence:,} tokens"
    interval = plural(starter.save_interval(global_batch), "step")
    yield f"{plural(starter.epochs, 'epoch')} in {plural(steps, 'step')}, each of {batch}; it saves every {interval}"
    rows = starter.rows or 0
    if isinstance(starter.data, PreparedFile) and rows % global_batch > _MANY_ROWS_LEFT * rows:
        yield f"each epoch leaves out {rows % global_batch} of the {rows} rows, which fill no whole step"


def _swapped_bytes_of_a_host(best: Candidate) -> float:
    estimate = best.estimate
    shape = estimate.shape
    on_device = MemoryModel(replace(shape, training=replace(shape.training, swaps_optimizer=False)), best.layout)
    ranks = min(best.job.world_size, estimate.cluster.devices_per_node)
    return ranks * max(on_device.memory(stage).moments for stage in estimate.stages)
