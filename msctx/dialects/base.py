"""What a dialect is. It reads here only the keys that `build_context` takes from any config."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from msctx.config import Config
from msctx.config.schema import kinds
from msctx.config.schema.kinds import ANYTHING, COUNT, FLAG, NATURAL, NUMBER, SECTION, SIZE_OR_ALL, TEXT
from msctx.config.schema.options import MEASURED_PARTS
from msctx.config.tree import thaw
from msctx.diagnostics import MsctxError, to_yaml
from msctx.dialects.reader import Reader
from msctx.job import Job
from msctx.job.data import NamedPath
from msctx.job.layout import Layout
from msctx.job.registry import Registry, registry_for
from msctx.job.sections import (
    Batch,
    Changes,
    Checkpoints,
    Component,
    Data,
    Device,
    Hardware,
    Model,
    MsctxOptions,
    Optimizer,
    Parallelism,
    Pipeline,
    Recompute,
    Saving,
    Schedule,
    Setting,
    StrategyFile,
    Task,
)
from msctx.job.stages import Chunks, offset_for

_SHARDING = "parallel.parallel_optimizer_config"


class Dialect(Reader, ABC):
    """One way to write a job. It is chosen once for a config, and is the only code that knows its keys."""

    name: ClassVar[str]
    has_trainer: ClassVar[bool] = False  # whether MindFormers' graph-mode trainer builds the model
    is_mcore: ClassVar[bool] = False

    def __init__(self, config: Config, mindformers: str | None, sources: tuple[str, ...], ranks: int | None) -> None:
        super().__init__(config)
        self.ranks = ranks
        self.mindformers = mindformers
        self.sources = sources

    @classmethod
    @abstractmethod
    def describes(cls, config: Config) -> bool: ...

    @abstractmethod
    def parallelism(self) -> Parallelism: ...

    @abstractmethod
    def model(self) -> Model: ...

    @abstractmethod
    def data(self) -> Data: ...

    @abstractmethod
    def layout(self, job: Job) -> Layout: ...

    @abstractmethod
    def changes_for(self, job: Job, layout: Layout) -> Changes:
        """What turns the job into this layout, with the settings that depend on it."""

    def stage_changes(self, job: Job, chunks: Chunks, recomputed: Sequence[int] | None) -> Changes:
        """What gives each stage these layers, and recomputes so many of its first ones. None leaves that as it is."""
        changes: Changes = {job.pipeline.offset: offset_for(chunks)}
        if recomputed is None:
            return changes | {job.recompute.layers: job.recompute.layers.value}
        everything = list(recomputed) == [sum(counts) for counts in zip(*chunks, strict=True)]
        return {job.recompute.layers: everything or (any(recomputed) and list(recomputed))} | changes

    def unmodelled(self) -> Iterator[Setting[Any]]:
        """Yields the settings that may change the memory, and that sizing does not count."""
        return iter(())

    def field(self, key: str) -> Setting[Any]:
        return self.read(key, ANYTHING)

    def write(self, changes: Mapping[Setting[Any], Any]) -> dict[str, Any]:
        """The edits to the config: each dotted key with its new value, as YAML would hold it."""
        for setting, value in changes.items():
            if not setting.key and value != setting.if_known():
                raise MsctxError(f"a {self.name} config has no key for a setting that must become {to_yaml(value)}")
        return {setting.key: thaw(value) for setting, value in changes.items() if setting.key}

    @cached_property
    def components(self) -> tuple[Component, ...]:
        """The sections that this job's trainer reads."""
        return ()

    @cached_property
    def registry(self) -> Registry:
        return registry_for(self.components, self.mindformers, self.sources)

    def paths(self) -> Iterator[NamedPath]:
        yield self.read("pretrained_model_dir", ANYTHING), "model"
        yield self.read("checkpoint.load_path", ANYTHING), "weights"

    def task(self) -> Task:
        return Task(
            run_mode=self.optional("run_mode", TEXT),
            output_dir=self.read("output_dir", TEXT),
            train_deterministic=self.optional(self._also_in_context("train_precision_sync"), FLAG),
            infer_deterministic=self.optional(self._also_in_context("infer_precision_sync"), FLAG),
            seed=self.optional(self._also_in_context("seed"), ANYTHING),
        )

    def device(self) -> Device:
        def jit(name: str) -> Setting[str | None]:
            nested = f"context.jit_config.{name}"
            return self.optional(self.first_given(nested, f"context.{name}", nested), TEXT)

        return Device(
            target=self.read("context.device_target", TEXT),
            id=self.read("context.device_id", NATURAL),
            mode=self.read("context.mode", kinds.MODE),
            max_memory=self.read("context.max_device_memory", TEXT),
            jit_level=jit("jit_level"),
            infer_boost=jit("infer_boost"),
            speed_up_file=self.optional("context.ascend_config.parallel_speed_up_json_path", TEXT),
            precision_file=self.optional("context.ascend_config.op_precision_mode", TEXT),
            affinity=self.optional("context.affinity_config", kinds.AFFINITY_CONFIG),
            cpu_lists=self.optional("context.affinity_cpu_list", kinds.CPU_LISTS),
            save_graphs=self.optional("context.save_graphs", kinds.GRAPH_DETAIL),
            graphs_path=self.optional("context.save_graphs_path", TEXT),
            dump=self.optional("context.enable_dump", FLAG),
            dump_path=self.optional("context.save_dump_path", TEXT),
        )

    def pipeline(self) -> Pipeline:
        return Pipeline(
            section=self.optional("parallel.pipeline_config", SECTION),
            interleaved=self.optional("parallel.pipeline_config.pipeline_interleave", FLAG),
            scheduler=self.optional("parallel.pipeline_config.pipeline_scheduler", TEXT),
            automatic=self.optional("parallel.auto_pipeline", FLAG),
        )

    @abstractmethod
    def micro_batch_size(self) -> Setting[int]: ...

    def batch(self) -> Batch:
        return Batch(
            size=self.micro_batch_size(),
            full_batch=self.optional("parallel.full_batch", FLAG),
            strategy=self.optional("parallel.dataset_strategy", kinds.DATASET_STRATEGY),
            mindspore_accumulation=self.optional("parallel.grad_accumulation_step", COUNT),
        )

    def recompute(self) -> Recompute:
        return Recompute()

    def optimizer(self) -> Optimizer:
        size = self.first_given("parallel.optimizer_weight_shard_size", f"{_SHARDING}.optimizer_weight_shard_size")
        return Optimizer(
            name=self.read("optimizer.type", TEXT, "AdamW"),
            swap=self.read("optimizer.swap", FLAG, False),
            sharded=self.optional("parallel.enable_parallel_optimizer", FLAG),
            level=self.optional(f"{_SHARDING}.optimizer_level", TEXT),
            shard_size=self.optional(size, SIZE_OR_ALL),
            shard_threshold_kb=self.optional(f"{_SHARDING}.parallel_optimizer_threshold", NATURAL),
            shard_accumulator=self.optional(f"{_SHARDING}.gradient_accumulation_shard", FLAG),
        )

    def schedule(self) -> Schedule:
        return Schedule()

    def checkpoints(self) -> Checkpoints:
        def strategy(purpose: str) -> StrategyFile:
            nested = f"parallel.strategy_ckpt_config.{purpose}_file"
            flat = f"parallel.strategy_ckpt_{purpose}_file"
            return StrategyFile(self.optional(nested, TEXT), self.optional(flat, TEXT))

        load = self.read("checkpoint.load_path", TEXT)
        skips_optimizer = self.read("checkpoint.no_load_optim", ANYTHING)
        return Checkpoints(
            saved_strategy=strategy("save"),
            loaded_strategy=strategy("load"),
            lists_only_trainable=self.optional("parallel.strategy_ckpt_config.only_trainable_params", FLAG),
            model_folder=self.read("pretrained_model_dir", TEXT),
            load=load,
            resume=skips_optimizer,
            resumes=bool(load.if_known()) and skips_optimizer.if_known() is False,
            fresh_start=True,
            saving=Saving(
                saves=self.written("checkpoint.enable_save") is not False,
                folder=self.read("checkpoint.save_path", TEXT).if_known() or "",
                prefix=self.read("checkpoint.prefix", TEXT).if_known(),
                interval=self.read("checkpoint.save_interleaved_steps", COUNT),
            ),
        )

    def hardware(self) -> Hardware:
        return Hardware(
            device=self.optional("msctx.cluster.device", TEXT),
            nodes=self.optional("msctx.cluster.nodes", COUNT),
            devices_per_node=self.optional("msctx.cluster.devices_per_node", COUNT),
            memory=self.optional("msctx.cluster.memory", TEXT),
            tflops=self.optional("msctx.cluster.tflops", NUMBER),
            node_bandwidth=self.optional("msctx.cluster.node_bandwidth", NUMBER),
            network_bandwidth=self.optional("msctx.cluster.network_bandwidth", NUMBER),
            factors=tuple(self.optional(f"msctx.cluster.{part}_factor", NUMBER) for part in MEASURED_PARTS),
        )

    def own(self) -> MsctxOptions:
        return MsctxOptions(
            ignore=self.read("msctx.ignore", kinds.NAMES),
            bind_cpus=self.optional("msctx.bind_cpus", TEXT),
            compare_ranks=self.read("msctx.compare_ranks", FLAG),
            reduce_degrees=self.read("msctx.reduce_degrees", FLAG),
            model_dir=self.optional("msctx.model_dir", TEXT),
            sharding=self.optional("msctx.sharding", SECTION),
        )

    def _schedule_of(self, schedule: Component | None, groups: tuple[Component, ...] = ()) -> Schedule:
        if schedule is None or not self.registry.is_built_in(schedule):
            return Schedule(groups=groups)
        defaults = self.registry.release.signature(schedule.role, schedule.class_name).defaults
        starts = ("decay_start_steps", "decay_start_ratio")
        return Schedule(
            schedule.whole,
            schedule.class_name,
            warmup_steps=schedule["warmup_steps"],
            warmup_ratio=schedule["warmup_ratio"],
            warmup_epochs=schedule["warmup_epochs"],
            needs_warmup="warmup_ratio" in defaults and defaults.get("warmup_steps") is None,
            groups=groups,
            decay_starts=tuple(schedule[name] for name in starts if defaults.get(name, 0) is None),
        )

    def _also_in_context(self, name: str) -> str:
        return self.first_given(f"context.{name}", name)
