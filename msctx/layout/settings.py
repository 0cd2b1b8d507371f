"""Settings whose final value depends on others. The rules and the plan both read them here."""

from typing import Any

from msctx.config import Config
from msctx.layout.job import Job

# The first spelling wins.
STRATEGY_SPELLINGS = {
    purpose: (f"parallel.strategy_ckpt_config.{purpose}_file", f"parallel.strategy_ckpt_{purpose}_file")
    for purpose in ("save", "load")
}
MEGATRON_LOADER = "BlendedMegatronDatasetDataLoader"
_INFERENCE_JIT = {"jit_level": "O0", "infer_boost": "on"}


def strategy_file(config: Config, purpose: str) -> str:
    nested, flat = STRATEGY_SPELLINGS[purpose]
    return str(config[nested] or config[flat] or "")


def jit_setting(job: Job, name: str) -> tuple[str, str | None]:
    """The key that sets `jit_level` or `infer_boost`, and the value, with MindFormers' default for inference."""
    nested, short = f"context.jit_config.{name}", f"context.{name}"
    key = short if short in job.config and nested not in job.config else nested
    boosts = job.infers and (job.is_mindformers or job.config["context.device_target"] == "Ascend")
    return key, job.config[key] or (_INFERENCE_JIT[name] if boosts else None)


def full_batch(job: Job) -> bool | None:
    """True only where the compiler splits the batch. For one's own network, a strategy beats the default."""
    wanted: bool | None = job.config["parallel.full_batch"]
    splits = "parallel.dataset_strategy" in job.config and job.config["parallel.dataset_strategy"] != "full_batch"
    outranked = splits and "parallel.full_batch" not in job.config and not job.is_mindformers
    return wanted and job.compiler_shards and not outranked


def dataset_strategy(job: Job) -> Any:
    """The strategy that reaches MindSpore. `full_batch` alone says whether the batch is whole."""
    strategy = job.config["parallel.dataset_strategy"]
    return None if full_batch(job) or strategy == "full_batch" else strategy


def mask_column(job: Job) -> str | None:
    """The column in which the loader delivers a mask, if it does."""
    columns = {"create_compressed_eod_mask": "actual_seq_len", "create_attention_mask": "attention_mask"}
    sections = ("train_dataset.data_loader", "train_dataset.data_loader.config")
    return next((column for flag, column in columns.items() if any(job.config[f"{s}.{flag}"] for s in sections)), None)


def loader_splits_batch(job: Job) -> bool:
    """For these loaders MindFormers' trainer sets a dataset strategy by itself."""
    return job.config["train_dataset.data_loader.type"] == MEGATRON_LOADER or mask_column(job) is not None


def optimizer_shard_size(config: Config) -> tuple[str, int]:
    """The key that limits the ranks sharing a weight, and its value; -1 for no limit."""
    nested = "parallel.parallel_optimizer_config.optimizer_weight_shard_size"
    flat = "parallel.optimizer_weight_shard_size"
    key = flat if flat in config else nested
    return key, config[key] or -1


def resplit(strategy: tuple[tuple[int, ...], ...], dp: int) -> list[list[int]]:
    """A dataset strategy for another data-parallel degree."""
    return [[dp, *column[1:]] for column in strategy]
