"""Batches, and how the dataset is split."""

from msctx.layout import settings
from msctx.layout.job import Job
from msctx.rules.keys import DATASET_STRATEGY, DP, FULL_BATCH, MODEL
from msctx.rules.rule import Finding, Findings, rule

_COPIES = "micro_batch_interleave_num"
_SINK_MODE = "runner_config.sink_mode"
_SINK_SIZE = "runner_config.sink_size"
_BROADCAST = "context.dataset_broadcast_opt_level"
_LOADER = "train_dataset.data_loader.type"
_SLICED = f"{MODEL}.input_sliced_sig"


def _trainer_runs(job: Job) -> bool:
    return job.is_mindformers and job.trains


@rule(
    "error",
    bad={DP: 8, FULL_BATCH: False, DATASET_STRATEGY: [[4, 1]] * 4},
    good={DATASET_STRATEGY: [[8, 1]] * 4},
)
def dataset_strategy(job: Job) -> Findings:
    """A `dataset_strategy` must be a list that splits each column's batch by `data_parallel`.

    `full_batch: false` needs one, unless the loader brings its own: without it the trainer goes back to whole batches.
    """
    if not _trainer_runs(job) or not job.compiler_shards:
        return
    strategy, dp = job.config[DATASET_STRATEGY], job.degrees.dp
    columns = job.config["train_dataset.input_columns"]
    count = len(columns) if isinstance(columns, tuple) else 0
    unsplit = job.config[FULL_BATCH] is False and not settings.loader_splits_batch(job)
    if not isinstance(strategy, tuple):
        if unsplit or strategy == "data_parallel":
            message = "to split the batch, MindFormers needs `dataset_strategy` as a list"
            fix = [[dp, 1] for _ in range(count or 4)]
            yield Finding(DATASET_STRATEGY if strategy else FULL_BATCH, message, {DATASET_STRATEGY: fix})
        return
    fix = settings.resplit((strategy + ((dp, 1),) * count)[: count or None], dp)
    if strategy[0][0] != dp:
        message = f"the batch is split {strategy[0][0]} ways, but data_parallel is {dp}"
        yield Finding(DATASET_STRATEGY, message, {DATASET_STRATEGY: fix})
    elif len(strategy) != len(fix):
        message = f"`dataset_strategy` has {len(strategy)} entries for {count} `input_columns`"
        yield Finding(DATASET_STRATEGY, message, {DATASET_STRATEGY: fix})


@rule("error", bad={_COPIES: 2}, good={_COPIES: 1})
def batch_interleave(job: Job) -> Findings:
    """Only legacy models can overlap copies of a micro batch."""
    if job.is_mcore and job.trains and job.config[_COPIES] > 1:
        yield Finding(_COPIES, "mcore refuses `micro_batch_interleave_num` above 1", {_COPIES: 1})


@rule("error", bad={_SINK_MODE: True, _SINK_SIZE: 0}, good={_SINK_MODE: False})
def sink_size(job: Job) -> Findings:
    """In sink mode a feed has one step or more, or -1 for a whole epoch."""
    size = job.config[_SINK_SIZE]
    if _trainer_runs(job) and job.config[_SINK_MODE] and size <= 0 and size != -1:
        yield Finding(_SINK_SIZE, f"a feed cannot have {size} steps", {_SINK_SIZE: 1})


@rule("error", bad={_BROADCAST: 3, _SINK_MODE: False}, good={_BROADCAST: 0})
def broadcast_needs_sink(job: Job) -> Findings:
    """Data that one rank reads for the others travels through the device's queue."""
    if _trainer_runs(job) and job.config[_BROADCAST] and not job.config[_SINK_MODE]:
        yield Finding(_SINK_MODE, "`dataset_broadcast_opt_level` needs sink mode", {_SINK_MODE: True})


@rule("warning", bad={_LOADER: settings.MEGATRON_LOADER, _SLICED: False}, good={_SLICED: True}, example="legacy")
def sliced_inputs(job: Job) -> Findings:
    """The Megatron loader shifts the labels itself, and a legacy model must be told so."""
    megatron = job.config[_LOADER] == settings.MEGATRON_LOADER
    if megatron and _trainer_runs(job) and not job.is_mcore and not job.model.flag("input_sliced_sig"):
        yield Finding(_SLICED, "the Megatron loader needs `input_sliced_sig`", {_SLICED: True})
