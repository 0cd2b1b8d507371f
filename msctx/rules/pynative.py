"""MindFormers 2's PyNative files, whose trainer derives the data-parallel degree itself."""

from math import gcd

from msctx.layout.job import PYNATIVE_DEGREE_KEYS, Job
from msctx.layout.stages import balanced_chunks
from msctx.rules.rule import Finding, Findings, nearest_divisors, round_up, rule

_TP, _CP, _PP, _EP = (PYNATIVE_DEGREE_KEYS[axis] for axis in ("mp", "cp", "pp", "ep"))
_SHARDS = "parallelism.data_parallel_shard"
_SEQUENCE = "parallelism.sequence_parallel"
_RANGES = "parallelism.pipeline_parallel_layers_per_stage"
_BATCH = "training.global_batch_size"
_LAYERS = "model.num_hidden_layers"


def _data_degrees(job: Job) -> tuple[int, int]:
    """The copies of the weights, and the ranks that share each copy."""
    dp, shards = job.mesh.dp, job.config[_SHARDS]
    copies = 1 if shards < 0 else max(dp // shards, 1)
    return copies, dp // copies


@rule("error", bad={_CP: 3}, good={_CP: 1}, example="pynative", ranks=8)
def pynative_world_size(job: Job) -> Findings:
    """The tensor, context and pipeline degrees must divide the ranks, and the shards what is left."""
    if not job.config.is_pynative_file:
        return
    degrees, world = job.degrees, job.world_size
    if world % degrees.size:
        mp = gcd(degrees.mp, world)
        pp = gcd(degrees.pp, world // mp)
        wanted = {_TP: mp, _PP: pp, _CP: gcd(degrees.cp, world // (mp * pp))}
        fix = {key: degree for key, degree in wanted.items() if degree != job.config[key]}
        message = f"tp {degrees.mp} x cp {degrees.cp} x pp {degrees.pp} does not divide {world} ranks"
        yield Finding(next(iter(fix)), message, fix)
    elif job.mesh.dp % _data_degrees(job)[0]:
        shards = job.config[_SHARDS]
        message = f"{job.mesh.dp} data-parallel ranks do not form groups of {shards}"
        yield Finding(_SHARDS, message, {_SHARDS: nearest_divisors(job.mesh.dp, shards)[0]})


@rule("error", bad={_TP: 2, _SEQUENCE: False}, good={_SEQUENCE: True}, example="pynative", ranks=8)
def pynative_sequence_parallel(job: Job) -> Findings:
    """Tensor parallelism needs sequence parallelism."""
    if job.config.is_pynative_file and job.degrees.mp > 1 and not job.config[_SEQUENCE]:
        yield Finding(_SEQUENCE, "tensor parallelism needs `sequence_parallel`", {_SEQUENCE: True})


@rule("error", bad={_BATCH: 12}, good={_BATCH: 16}, example="pynative", ranks=8)
def pynative_batch(job: Job) -> Findings:
    """The global batch is a whole number of micro batches on every data-parallel rank."""
    if job.config.is_pynative_file and (batch := job.config[_BATCH]):
        step = job.mesh.dp * job.config["training.local_batch_size"]
        if batch % step:
            message = f"a global batch of {batch} is no multiple of {step}: dp {job.mesh.dp} x the local batch"
            yield Finding(_BATCH, message, {_BATCH: round_up(batch, step)})


@rule("error", bad={_EP: 16}, good={_EP: 4}, example="pynative", ranks=8)
def pynative_expert_degree(job: Job) -> Findings:
    """Experts are spread over the ranks that share one copy of a stage's weights."""
    if job.config.is_pynative_file:
        ranks, ep = _data_degrees(job)[1] * job.mesh.cp * job.mesh.mp, job.mesh.ep
        if ranks % ep:
            message = f"expert_parallel {ep} does not divide the {ranks} ranks that share a copy"
            yield Finding(_EP, message, {_EP: nearest_divisors(ranks, ep)[0]})


@rule("error", bad={_PP: 2, _LAYERS: 3}, good={_RANGES: ["0-1", "2-2"]}, example="pynative", ranks=8)
def pynative_layers(job: Job) -> Findings:
    """Layers must divide among the chunks, or each stage must list one range of layers for each chunk."""
    if not job.config.is_pynative_file or (stages := job.mesh.pp) == 1:
        return
    layers, ranges = job.model.count("layers"), job.config[_RANGES]
    interleave = job.config["parallelism.pipeline_parallel_interleave_num"]
    if layers < stages * interleave:
        message = f"{layers} layers cannot fill {stages * interleave} chunks"
        yield Finding(_PP, message, advice="use fewer stages or chunks", confirmed=ranges is None)
        return
    if isinstance(ranges, tuple):
        fits = len(ranges) == stages and all(str(entry).count(",") == interleave - 1 for entry in ranges)
    else:
        fits = layers % (stages * interleave) == 0
    if not fits:
        spans, start = [], 0
        for count in (count for row in balanced_chunks(layers, stages, interleave) for count in row):
            spans.append(f"{start}-{start + count - 1}")
            start += count
        fix = {_RANGES: [",".join(spans[stage::stages]) for stage in range(stages)]}
        message = f"{layers} layers are not laid out over {stages} stages of {interleave} chunks"
        yield Finding(_RANGES if ranges else _PP, message, fix)


@rule(
    "warning", bad={_TP: 4, _SEQUENCE: True, "model.num_attention_heads": 6}, good={_TP: 2}, example="pynative", ranks=8
)
def pynative_heads(job: Job) -> Findings:
    """Each tensor-parallel rank takes whole heads, which Ulysses then splits again."""
    if not job.config.is_pynative_file or job.mesh.mp * job.mesh.cp == 1:
        return
    model, mp = job.model, job.mesh.mp
    heads = model.heads()
    grouped = not model.has_latent_attention and model.family != "deepseek_v4"
    common = gcd(heads, model.kv_heads()) if grouped else heads
    if common % mp:
        message = f"{heads} heads do not split over {mp} tensor-parallel ranks"
        if heads % mp == 0:
            message = f"{model.kv_heads()} key-value heads do not split over {mp} tensor-parallel ranks"
        yield Finding(_TP, message, {_TP: gcd(common, mp)})
    elif job.config[key := "parallelism.context_parallel_method"] == "ulysses" and heads // mp % job.mesh.cp:
        message = f"{heads // mp} heads a rank do not split over {job.mesh.cp} Ulysses ranks"
        yield Finding(key, message, {key: "colossal"})
