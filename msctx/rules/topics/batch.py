"""Batches, and how the dataset is split."""

from msctx.dialects import GRAPH_TRAINER, Mcore
from msctx.host.fault_tolerance import FaultTolerance
from msctx.job import Job
from msctx.job.mesh import resplit
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import COMPRESSED_CORPUS, CORPUS, DATASET_STRATEGY, DP, FULL_BATCH, MODEL, SINK_MODE

_USUAL_COLUMNS = 4


@rule(
    "error",
    bad={DP: 8, FULL_BATCH: False, DATASET_STRATEGY: [[4, 1]] * 4},
    good={DATASET_STRATEGY: [[8, 1]] * 4},
    dialects=GRAPH_TRAINER,
)
def dataset_strategy(job: Job) -> Findings:
    """A `dataset_strategy` must be a list that splits each column's batch by `data_parallel`.

    `full_batch: false` needs one, unless the loader brings its own: without it the trainer goes back to whole batches.
    """
    setting = job.batch.strategy
    is_refused_in_any_mode = setting.value == "data_parallel" and job.registry.release.since("1.7")
    if not job.task.trains or not (job.compiler_shards or is_refused_in_any_mode):
        return
    dp = job.degrees.dp
    strategy = setting.value
    filled_in = job.data.loader.columns if job.data.loader.splits_batch else ()
    count = len(job.data.columns.if_known() or filled_in)
    if not isinstance(strategy, tuple):
        unsplit = job.batch.full_batch.value is False and not job.data.loader.splits_batch
        if unsplit or strategy == "data_parallel":
            message = "to split the batch, MindFormers needs `dataset_strategy` as a list"
            fix = [[dp, 1] for _ in range(count or _USUAL_COLUMNS)]
            yield Finding(setting if strategy else job.batch.full_batch, message, {setting: fix}, safe=bool(count))
        return
    columns = job.data.columns.if_known() or filled_in
    is_square = job.data.loader.mask_column == "attention_mask"
    usual = tuple((dp, 1, 1, 1) if is_square and name == "attention_mask" else (dp, 1) for name in columns)
    fix = resplit((strategy + usual[len(strategy) :])[: count or None], dp)
    if strategy[0][0] != dp:
        message = f"the batch is split {strategy[0][0]} ways, but data_parallel is {dp}"
        yield Finding(setting, message, {setting: fix}, safe=job.ranks == job.degrees.size)  # else dp may be the slip
    elif len(strategy) != len(fix):
        message = f"`dataset_strategy` has {len(strategy)} entries for {count} columns"
        yield Finding(setting, message, {setting: fix})


@rule("error", bad={"micro_batch_interleave_num": 2}, good={"micro_batch_interleave_num": 1}, dialects=(Mcore,))
def batch_interleave(job: Job) -> Findings:
    """Only legacy models support `micro_batch_interleave_num` above 1."""
    copies = job.batch.interleaved_copies
    if job.task.trains and copies.value > 1:
        yield Finding(copies, "mcore refuses `micro_batch_interleave_num` above 1", {copies: 1})


@rule("error", bad={SINK_MODE: True, "runner_config.sink_size": 0}, good={SINK_MODE: False}, dialects=GRAPH_TRAINER)
def sink_size(job: Job) -> Findings:
    """In sink mode, `sink_size` must be at least 1, or -1 for a whole epoch."""
    size = job.batch.sink_size
    if job.task.trains and job.batch.sink_mode.value and size.value <= 0 and size.value != -1:
        yield Finding(size, f"`sink_size` must be at least 1, or -1, not {size.value}", {size: 1})


@rule(
    "error",
    bad={"runner_config.sink_size": 2},
    good={"runner_config.sink_size": 1},
    dialects=GRAPH_TRAINER,
    environ={"MS_ENABLE_TFT": "{TTP:1}"},
)
def fault_tolerance(job: Job) -> Findings:
    """With MindSpore's fault tolerance on, in MS_ENABLE_TFT, MindFormers needs `sink_size: 1`."""
    size = job.batch.sink_size
    if FaultTolerance.of(job.environ).changes_the_trainer and size.given and size.value != 1:
        yield Finding(size, f"under MS_ENABLE_TFT, `sink_size` must be 1, not {size.value}", {size: 1})


@rule(
    "error",
    bad={"context.dataset_broadcast_opt_level": 3, SINK_MODE: False},
    good={"context.dataset_broadcast_opt_level": 0},
    dialects=GRAPH_TRAINER,
)
def broadcast_needs_sink(job: Job) -> Findings:
    """`dataset_broadcast_opt_level: 3` needs sink mode, since the data is broadcast through the device's queue."""
    sink_mode = job.batch.sink_mode
    if job.task.trains and job.batch.broadcast_level.value and not sink_mode.value:
        yield Finding(
            sink_mode, "`dataset_broadcast_opt_level` needs sink mode", {sink_mode: True}, safe=not sink_mode.given
        )


@rule(
    "error",
    after_setup=True,
    bad={**CORPUS, f"{MODEL}.input_sliced_sig": False},
    good={f"{MODEL}.input_sliced_sig": True},
    example="legacy",
    dialects=GRAPH_TRAINER,
)
def sliced_inputs(job: Job) -> Findings:
    """The Megatron loader and packing shift the labels themselves, and a legacy model must be told so.

    mcore never shifts them, so there `input_sliced_sig: false` is a warning.
    """
    sliced = job.model.sliced_inputs
    is_legacy = job.model.code.conversion is None
    if job.data.loader.needs_sliced_inputs and not sliced.value and (sliced.given or is_legacy):
        confirmed = is_legacy and job.registry.release.is_tested
        yield Finding(sliced, "this loader needs `input_sliced_sig`", {sliced: True}, confirmed=confirmed, safe=True)


@rule(
    "error",
    bad={**CORPUS, **COMPRESSED_CORPUS, f"{MODEL}.input_sliced_sig": True, "micro_batch_interleave_num": 2},
    good={"micro_batch_interleave_num": 1},
    example="legacy",
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def sample_ends(job: Job) -> Findings:
    """With `create_compressed_eod_mask`, the loader counts where each sample ends from the start of its micro batch.

    It does not know of interleaved copies, nor before MindFormers 1.9 of gradient accumulation. All but the first
    part of such a batch then get the ends of other rows.
    """
    batch = job.batch
    mask = job.data.loader.compressed_mask
    if not job.task.trains or not mask.if_known() or not job.compiler_shards:
        return
    if batch.interleaved_copies.value > 1:
        message = f"with `{mask.name}`, each interleaved copy but the first gets the wrong ends of its samples"
        yield Finding(batch.interleaved_copies, message, {batch.interleaved_copies: 1})
    if job.mesh.pp == 1 and batch.accumulation.value > 1 and not job.registry.release.since("1.9"):
        message = f"with `{mask.name}`, each accumulated batch but the first gets the wrong ends of its samples"
        yield Finding(batch.accumulation, message, advice=f"turn `{mask.name}` off, or use MindFormers 1.9 or later")
