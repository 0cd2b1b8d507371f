"""Where MindFormers 2's PyNative trainer has rules of its own. It derives the data-parallel degree itself."""

from itertools import accumulate, pairwise

from msctx.dialects import PyNative
from msctx.job import Job
from msctx.layout.stages import balanced_chunks
from msctx.rules.pipeline import fewer_stages
from msctx.rules.rule import Finding, Findings, nearest_divisors, round_up, rule
from msctx.rules.world import fitted_degrees


@rule(
    "error",
    bad={"parallelism.context_parallel": 3},
    good={"parallelism.context_parallel": 1},
    example="pynative",
    dialects=(PyNative,),
    ranks=8,
)
def pynative_world_size(job: Job) -> Findings:
    """The tensor, context and pipeline degrees must divide the ranks, and `data_parallel_shard` the rest."""
    degrees, shards = job.degrees, job.parallelism.weight_shards
    if job.world_size % degrees.size:
        fix = fitted_degrees(job)
        message = f"tp {degrees.mp} x cp {degrees.cp} x pp {degrees.pp} does not divide {job.world_size} ranks"
        yield Finding(next(iter(fix)), message, fix)
    elif job.mesh.dp % job.weight_copies:
        message = f"{job.mesh.dp} data-parallel ranks do not form groups of {shards.value}"
        yield Finding(shards, message, {shards: nearest_divisors(job.mesh.dp, shards.value)[0]})


@rule(
    "error",
    bad={"parallelism.tensor_parallel": 2, "parallelism.sequence_parallel": False},
    good={"parallelism.sequence_parallel": True},
    example="pynative",
    dialects=(PyNative,),
    ranks=8,
)
def pynative_sequence_parallel(job: Job) -> Findings:
    """Tensor parallelism needs sequence parallelism."""
    setting = job.parallelism.sequence_parallel
    if job.degrees.mp > 1 and not setting.value:
        yield Finding(setting, "tensor parallelism needs `sequence_parallel`", {setting: True}, safe=not setting.given)


@rule(
    "error",
    bad={"training.global_batch_size": 12},
    good={"training.global_batch_size": 16},
    example="pynative",
    dialects=(PyNative,),
    ranks=8,
)
def pynative_batch(job: Job) -> Findings:
    """The global batch is a whole number of micro batches on every data-parallel rank."""
    setting, step = job.batch.global_size, job.mesh.dp * job.batch.size.value
    if setting.value and setting.value % step:
        message = f"a global batch of {setting.value} is no multiple of {step}: dp {job.mesh.dp} x the local batch"
        yield Finding(setting, message, {setting: round_up(setting.value, step)})


@rule(
    "error",
    bad={"parallelism.pipeline_parallel": 2, "model.num_hidden_layers": 3},
    good={"parallelism.pipeline_parallel_layers_per_stage": ["0-1", "2-2"]},
    example="pynative",
    dialects=(PyNative,),
    ranks=8,
)
def pynative_layers(job: Job) -> Findings:
    """Layers must divide among the chunks, or each stage must list one range of layers for each chunk."""
    if (stages := job.mesh.pp) == 1:
        return
    layers, interleave, ranges = job.model.layers.value, job.pipeline.chunks.value, job.pipeline.layer_ranges
    if layers < stages * interleave:
        message = f"{layers} layers cannot fill {stages * interleave} chunks"
        yield Finding(job.parallelism.pp, message, fewer_stages(job), confirmed=not ranges.given)
        return
    if isinstance(ranges.value, tuple):
        fits = len(ranges.value) == stages and all(str(entry).count(",") == interleave - 1 for entry in ranges.value)
    else:
        fits = layers % (stages * interleave) == 0
    if not fits:
        counts = (count for row in balanced_chunks(layers, stages, interleave) for count in row)
        spans = [f"{start}-{end - 1}" for start, end in pairwise(accumulate(counts, initial=0))]
        fix = {ranges: [",".join(spans[stage::stages]) for stage in range(stages)]}
        message = f"{layers} layers do not divide among {stages} stages of {interleave} chunks"
        yield Finding(ranges if ranges.value else job.parallelism.pp, message, fix)
