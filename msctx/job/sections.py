"""The typed sections of a job. A dialect fills them from a config; nothing here knows a key.

A field with a default is one for which some dialect has no key.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from msctx.config.schema.kinds import Degree, LayerCounts, Mode, ParallelMode, Strategy
from msctx.job.component import Component as Component
from msctx.job.data import Data as Data
from msctx.job.model import Model as Model
from msctx.job.setting import Changes as Changes
from msctx.job.setting import Setting as Setting
from msctx.job.setting import absent, fixed


@dataclass(frozen=True)
class Task:
    run_mode: Setting[str | None]
    output_dir: Setting[str]
    train_deterministic: Setting[bool | None]
    infer_deterministic: Setting[bool | None]
    seed: Setting[object]
    trainer: Setting[object] = absent()  # the section that names MindFormers' trainer
    use_legacy: Setting[bool] = fixed(False)
    evaluates: Setting[bool] = fixed(False)  # during training
    epochs: Setting[int] = fixed(1)
    steps: Setting[int] = absent()  # where the config states them, and the data does not decide
    skips_spikes: Setting[bool] = fixed(False)  # of the gradients' norm
    stops_at_spikes: Setting[bool] = fixed(False)
    trainer_seeds: bool = True  # False: `build_context` does
    is_whole: bool = False  # whether a trainer will read every section and file, whatever script starts it

    @property
    def has_usable_seed(self) -> bool:
        seed = self.seed.if_known()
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
    sequence_parallel: Setting[bool]
    cp_algorithm: Setting[str]
    # With more ranks than the degrees need, dp is refused, or takes the rest; or it has no key at all.
    dp_is: Literal["fixed", "the rest", "derived"]
    mindspore_stages: Setting[int | None]
    device_num: Setting[int | None]
    averages_gradients: Setting[bool | None] = fixed(None)
    whole_embedding: Setting[bool] = fixed(True)
    ulysses_degree: Setting[int] = fixed(1)
    weight_shards: Setting[int] = fixed(-1)  # the ranks that share one copy of the weights

    @property
    def degrees(self) -> dict[str, Setting[Degree]]:
        return {"dp": self.dp, "mp": self.mp, "cp": self.cp, "pp": self.pp, "ep": self.ep}


@dataclass(frozen=True)
class Pipeline:
    section: Setting[Mapping[str, Any] | None]  # which holds the next two
    interleaved: Setting[bool | None]
    scheduler: Setting[str | None]
    automatic: Setting[bool | None]
    chunks: Setting[int] = fixed(1)  # of layers, on each stage (VPP)
    offset: Setting[object] = fixed(0)
    layer_ranges: Setting[object] = fixed(None)
    model_stages: Setting[int] = fixed(0)
    sequence_splits: Setting[int] = fixed(1)


@dataclass(frozen=True)
class Batch:
    size: Setting[int]  # of a micro batch
    full_batch: Setting[bool | None]
    strategy: Setting[Strategy | None]
    mindspore_accumulation: Setting[int | None]
    global_size: Setting[int | None] = fixed(None)
    ramp_up: Setting[object] = absent()  # the global batch then grows to `global_size` while the job runs
    micro_batches: Setting[int] = fixed(1)
    accumulation: Setting[int] = fixed(1)
    interleaved_copies: Setting[int] = fixed(1)
    sink_mode: Setting[bool] = fixed(False)
    sink_size: Setting[int] = fixed(1)
    broadcast_level: Setting[int | None] = fixed(None)
    per_token_loss: Setting[bool] = fixed(False)


@dataclass(frozen=True)
class Recompute:
    layers: Setting[LayerCounts] = fixed(False)
    select: Setting[LayerCounts] = fixed(False)
    communication: Setting[LayerCounts] = fixed(False)
    slice_activation: Setting[bool] = fixed(False)
    regather_weights: Setting[bool] = fixed(False)
    swap: Setting[bool] = fixed(False)
    swapped_layers: Setting[object] = absent()
    swapped_operators: Setting[object] = absent()


@dataclass(frozen=True)
class Optimizer:
    name: Setting[str]
    swap: Setting[bool]
    sharded: Setting[bool | None]
    level: Setting[str | None]
    shard_size: Setting[int | None]
    shard_threshold_kb: Setting[int | None]
    shard_accumulator: Setting[bool | None]
    reshards: Setting[str] = fixed("default")  # whether FSDP frees gathered weights after the forward pass
    fused: Setting[bool] = fixed(False)
    fused_only: tuple[Setting[object], ...] = ()  # the options that only the fused AdamW has


@dataclass(frozen=True)
class Schedule:
    """The learning rate's schedule. Where its class is not one of MindFormers' own, all is absent."""

    section: Setting[object] = absent()
    name: str = ""
    warmup_steps: Setting[object] = absent()
    warmup_ratio: Setting[object] = absent()
    warmup_epochs: Setting[object] = absent()
    needs_warmup: bool = False
    decay_starts: tuple[Setting[object], ...] = ()  # the class needs one of these
    groups: tuple[Component, ...] = ()  # of weights, each with a schedule of its own


@dataclass(frozen=True)
class StrategyFile:
    """A strategy file has two keys, and the nested one wins."""

    nested: Setting[str | None]
    flat: Setting[str | None]

    @property
    def path(self) -> str:
        return self.nested.value or self.flat.value or ""


@dataclass(frozen=True)
class Saving:
    saves: bool
    folder: str = ""  # which holds the saves, where that is not the output's `checkpoint`
    in_rank_folders: bool = False  # False: a folder for each step
    prefix: str | None = None  # of its files' names; None where the config does not decide it
    interval: Setting[int] = absent()  # in steps
    kept: Setting[int] = absent()  # how many saves of one start are kept
    checks_health: bool = False  # the trainer then resumes only from a save that it has marked as healthy
    only_adapters: bool = False
    drops_copies: bool = False  # of the weights that several ranks hold
    loads_without_copies: Setting[bool] = fixed(False)
    data_skips: tuple[Setting[object], ...] = ()  # these decide where the data goes on, in the place of the save


@dataclass(frozen=True)
class Checkpoints:
    saved_strategy: StrategyFile
    loaded_strategy: StrategyFile
    lists_only_trainable: Setting[bool | None]  # in strategy files
    model_folder: Setting[str]
    load: Setting[str]
    resume: Setting[object]  # the switch, which may name a file
    resumes: bool
    fresh_start: object  # the value of `resume` that does not
    saving: Saving
    format: Setting[str] = fixed("safetensors")
    in_rank_folders: bool = False  # False: the newer format, which has a loader of its own and needs no strategy
    loads_rank_folders: Setting[bool] = absent()  # MindFormers 1.7 has one switch for saving, and this for loading
    resumes_without_meta: Setting[bool] = absent()  # from each rank's newest file, and not by its meta.json
    base: Setting[str] = absent()  # the weights under a save that holds only adapters
    remote_url: Setting[str] = absent()  # of the output folder, on ModelArts
    of_model: Setting[str] = absent()  # which a legacy model loads by itself
    reshard: Setting[bool] = fixed(False)
    source_strategy: Setting[str] = absent()
    reshard_processes: Setting[int] = fixed(1)


@dataclass(frozen=True)
class Hardware:
    device: Setting[str | None]
    nodes: Setting[int | None]
    devices_per_node: Setting[int | None]
    memory: Setting[str | None]
    tflops: Setting[float | None]
    node_bandwidth: Setting[float | None]
    network_bandwidth: Setting[float | None]
    factors: tuple[Setting[float | None], ...]


@dataclass(frozen=True)
class MsctxOptions:
    ignore: Setting[tuple[str, ...]]
    bind_cpus: Setting[str | None]
    compare_ranks: Setting[bool]
    reduce_degrees: Setting[bool]
    model_dir: Setting[str | None]
    sharding: Setting[Mapping[str, Any] | None]
