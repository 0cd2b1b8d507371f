"""The typed sections of a job. A dialect fills them from a config; nothing here knows a key."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from msctx.schema.kinds import Mode, ParallelMode
from msctx.sections.model import Model as Model
from msctx.sections.setting import Setting as Setting

Degree = int | Literal["auto"]
Strategy = tuple[tuple[int, ...], ...] | str | None
LayerCounts = bool | tuple[Any, ...] | Mapping[str, Any]


@dataclass(frozen=True)
class Task:
    run_mode: Setting[str | None]
    output_dir: Setting[str]
    train_deterministic: Setting[bool | None]
    infer_deterministic: Setting[bool | None]
    seed: Setting[Any]

    @property
    def has_usable_seed(self) -> bool:
        seed = self.seed.otherwise(None)
        return type(seed) is int and 0 <= seed < 2**32

    @property
    def trains(self) -> bool:
        return self.trains_explicitly or self.run_mode.value is None

    @property
    def trains_explicitly(self) -> bool:
        return self.run_mode.value in ("train", "finetune")

    @property
    def infers(self) -> bool:
        return self.run_mode.value in ("predict", "eval")

    @property
    def predicts(self) -> bool:
        return self.run_mode.value == "predict"


@dataclass(frozen=True)
class Device:
    target: Setting[str]
    id: Setting[int]
    mode: Setting[Mode]
    max_memory: Setting[str]
    jit_level: Setting[str | None]
    infer_boost: Setting[str | None]
    speed_up_file: Setting[str | None]
    precision_file: Setting[str | None]
    affinity: Setting[Mapping[str, Any] | str | None]
    cpu_lists: Setting[Mapping[str, Any] | None]
    save_graphs: Setting[int | None]
    graphs_path: Setting[str | None]
    dump: Setting[bool | None]
    dump_path: Setting[str | None]


@dataclass(frozen=True)
class Parallelism:
    enabled: Setting[bool]
    mode: Setting[ParallelMode]
    dp: Setting[int]
    mp: Setting[Degree]
    cp: Setting[Degree]
    pp: Setting[int]
    ep: Setting[int]
    mindspore_stages: Setting[int | None]
    device_num: Setting[int | None]
    sequence_parallel: Setting[bool | None]
    whole_embedding: Setting[bool]
    cp_algorithm: Setting[str | None]
    ulysses_degree: Setting[int]
    weight_shards: Setting[int]  # where the trainer derives dp: the ranks that share one copy of the weights

    @property
    def degrees(self) -> dict[str, Setting[Degree]]:
        return {"dp": self.dp, "mp": self.mp, "cp": self.cp, "pp": self.pp, "ep": self.ep}


@dataclass(frozen=True)
class Pipeline:
    section: Setting[Mapping[str, Any] | None]  # which holds the next two
    interleaved: Setting[bool | None]
    scheduler: Setting[str | None]
    chunks: Setting[int]  # of layers, on each stage (VPP)
    offset: Setting[Any]
    layer_ranges: Setting[Any]
    model_stages: Setting[int]
    sequence_splits: Setting[int]
    automatic: Setting[bool | None]


@dataclass(frozen=True)
class Batch:
    size: Setting[int]  # of a micro batch
    micro_batches: Setting[int]
    accumulation: Setting[int]
    mindspore_accumulation: Setting[int | None]
    interleaved_copies: Setting[int]
    global_size: Setting[int | None]
    full_batch: Setting[bool | None]
    strategy: Setting[Strategy]
    sink_mode: Setting[bool]
    sink_size: Setting[int]
    broadcast_level: Setting[int | None]
    per_token_loss: Setting[Any]


@dataclass(frozen=True)
class Recompute:
    layers: Setting[LayerCounts]
    select: Setting[LayerCounts]
    communication: Setting[LayerCounts]
    slice_activation: Setting[bool]
    regather_weights: Setting[Any]
    swap: Setting[Any]


@dataclass(frozen=True)
class Optimizer:
    name: Setting[Any]
    swap: Setting[Any]
    sharded: Setting[bool | None]
    level: Setting[str | None]
    shard_size: Setting[int | None]
    shard_threshold_kb: Setting[int | None]
    shard_accumulator: Setting[bool | None]


@dataclass(frozen=True)
class Data:
    columns: Setting[Any]
    model_inputs: Setting[Any]
    dynamic_batch: Setting[Any]
    sequence: Setting[int]
    eod_pad_length: Setting[Any]
    is_megatron: bool
    mask_column: str | None  # in which the loader delivers a mask, if it does

    @property
    def loader_splits_batch(self) -> bool:
        """For these loaders MindFormers' trainer sets a dataset strategy by itself."""
        return self.is_megatron or self.mask_column is not None


@dataclass(frozen=True)
class StrategyFile:
    """It has two spellings, and the nested one wins."""

    nested: Setting[str | None]
    flat: Setting[str | None]

    @property
    def path(self) -> str:
        return self.nested.value or self.flat.value or ""


@dataclass(frozen=True)
class Checkpoints:
    load: Setting[Any]
    reshard: Setting[bool]
    source_strategy: Setting[Any]
    reshard_processes: Setting[int]
    saved_strategy: StrategyFile
    loaded_strategy: StrategyFile


@dataclass(frozen=True)
class Hardware:
    device: Setting[str | None]
    nodes: Setting[int | None]
    devices_per_node: Setting[int | None]
    memory: Setting[str | None]
    tflops: Setting[float | None]
    node_bandwidth: Setting[float | None]
    network_bandwidth: Setting[float | None]


@dataclass(frozen=True)
class Own:
    """msctx's own settings."""

    ignore: Setting[tuple[str, ...]]
    bind_cpus: Setting[str | None]
    compare_ranks: Setting[bool]
    reduce_degrees: Setting[bool]
    sharding: Setting[Mapping[str, Any] | None]
