"""MindFormers 2's PyNative files, with `parallelism:` and `training:`. Their trainer derives the data degree."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from msctx.config import Config
from msctx.config.schema.kinds import (
    ANY_NUMBER,
    ANYTHING,
    COUNT,
    DEGREE,
    FLAG,
    PARALLEL_MODE,
    SIZE_OR_ALL,
    TEXT,
    WHOLE,
    list_of,
)
from msctx.config.schema.pynative import field_at
from msctx.config.schema.releases import MINDFORMERS_RELEASES, RELEASES
from msctx.config.tree import freeze
from msctx.dialects import loaders
from msctx.dialects.base import Dialect
from msctx.dialects.model import McoreModel
from msctx.job import Job
from msctx.job.data import NamedPath
from msctx.job.layout import Layout
from msctx.job.registry import Registry
from msctx.job.sections import (
    Batch,
    Changes,
    Checkpoints,
    Component,
    Data,
    Device,
    Model,
    Optimizer,
    Parallelism,
    Pipeline,
    Recompute,
    Schedule,
    Setting,
    Task,
)
from msctx.job.setting import fixed
from msctx.job.stages import Chunks, as_ranges, layer_range, layers_of_each_stage, ranges_for

_LOADER = "train_dataset.dataloader"
_NO_MEMORY_LIMIT = "1024GB"  # MindSpore's default
_SCHEDULE = "parallelism.pipeline_parallel_schedule"
# The settings of `parallelism` that sizing counts, and then those that do not change the memory.
_SIZED = {
    *("data_parallel_shard", "dense_fsdp_shard_size", "reshard_after_forward_policy", "sequence_parallel"),
    *("tensor_parallel", "context_parallel", "expert_parallel", "pipeline_parallel", "pipeline_parallel_schedule"),
    *("pipeline_parallel_layers_per_stage", "pipeline_parallel_interleave_num", "pipeline_parallel_microbatch_size"),
    *("disable_gradient_division", "npu_nums_per_device", "data_parallel_shard_strategy"),
}


class PyNative(Dialect):
    name = "pynative"

    @classmethod
    def describes(cls, config: Config) -> bool:
        return config.is_pynative_file

    @cached_property
    def registry(self) -> Registry:
        """An earlier release that happens to be installed says nothing about such a file."""
        is_named = self.mindformers and RELEASES[self.mindformers].since("2.0")
        return Registry(
            RELEASES[self.mindformers if self.mindformers and is_named else MINDFORMERS_RELEASES[-1]],
            sources=self.sources,
        )

    @cached_property
    def components(self) -> tuple[Component, ...]:
        model = self.component("mcore_config", "model", "model_type")
        named = (
            model,
            Component("mcore_models", "model", self.config, "architectures", is_typed=True),
            Component("lr", "lr_scheduler", self.config, "type", is_typed=True),
        )
        return tuple(each for each in named if each.is_section)

    def field(self, key: str) -> Setting[Any]:
        if (value := self.written(key) if key else self.config.written) is not None:
            return Setting(key, "given", value, self.config.origin(key))
        return fixed(freeze(field_at(self.registry.release.name, key).get("default")), key)

    def paths(self) -> Iterator[NamedPath]:
        yield self.read("checkpoint.load_path", ANYTHING), "weights"
        yield self.read("checkpoint.base_load_path", ANYTHING), "weights"
        yield from loaders.paths(self, self.component("dataset_loader", _LOADER, "type"))

    def task(self) -> Task:
        return replace(super().task(), steps=self.read("training.steps", COUNT, 1000), is_whole=True)

    def device(self) -> Device:
        """Its trainer accepts `max_device_memory`, and never applies it."""
        return replace(super().device(), max_memory=fixed(_NO_MEMORY_LIMIT))

    def parallelism(self) -> Parallelism:
        return Parallelism(
            enabled=self.read("use_parallel", FLAG),
            mode=self.read("parallel.parallel_mode", PARALLEL_MODE),
            dp=fixed(1),
            mp=self.read("parallelism.tensor_parallel", DEGREE),
            cp=self.read("parallelism.context_parallel", DEGREE),
            pp=self.read("parallelism.pipeline_parallel", DEGREE),
            ep=self.read("parallelism.expert_parallel", DEGREE),
            sequence_parallel=self.read("parallelism.sequence_parallel", FLAG, False),
            cp_algorithm=self.read("parallelism.context_parallel_method", TEXT, "colossal"),
            dp_is="derived",
            mindspore_stages=self.optional("parallel.pipeline_stages", DEGREE),
            device_num=self.optional("parallel.device_num", COUNT),
            weight_shards=self.read("parallelism.data_parallel_shard", SIZE_OR_ALL),
        )

    def pipeline(self) -> Pipeline:
        chunks = self.read("parallelism.pipeline_parallel_interleave_num", DEGREE)
        ranges = self.optional("parallelism.pipeline_parallel_layers_per_stage", ANYTHING)
        return replace(super().pipeline(), chunks=chunks, layer_ranges=ranges)

    def micro_batch_size(self) -> Setting[int]:
        return self.read("training.local_batch_size", COUNT)

    def batch(self) -> Batch:
        return replace(
            super().batch(),
            global_size=self.read("training.global_batch_size", COUNT, 1),
            ramp_up=self.read("training.rampup_batch_size", ANYTHING),
        )

    def model(self) -> Model:
        config = self.component("mcore_config", "model", "model_type")
        architecture = self.component("mcore_models", "model", "architectures")
        model = McoreModel(self, self.registry, config, architecture).model()
        tuning = replace(
            model.tuning,
            section=self.read("lora_config", ANYTHING),
            is_lora="lora_config" in self.config,
            rank=self.read("lora_config.lora_rank", COUNT, 8),
            alpha=self.read("lora_config.lora_alpha", ANY_NUMBER, 16),
            dropout=self.read("lora_config.lora_dropout", ANY_NUMBER, 0.0),
            targets=self.read("lora_config.target_modules", TEXT),
            freezes_by_itself=True,
        )
        experts = replace(model.experts, dispatcher=self.field("parallelism.moe_token_dispatcher_type"))
        is_tested = model.family.in_pynative and self.name in model.family.sized_in
        code = replace(model.code, is_tested=is_tested, has_stages=model.family.pynative_pipeline, is_compiled=False)
        model = replace(model, code=code, tuning=tuning, experts=experts)
        length = self.data().loader.length
        return model if model.sequence.given or length.state == "absent" else replace(model, sequence=length)

    def data(self) -> Data:
        component = self.component("dataset_loader", _LOADER, "type")
        return Data(
            loaders.pynative_loader(self, component),
            columns=self.read(f"{_LOADER}.column_names", list_of(TEXT), ("input_ids", "labels")),
            workers=(self.read("train_dataset.num_parallel_workers", WHOLE),),
            section=self.read("train_dataset", ANYTHING),
            starts_over=True,
        )

    def recompute(self) -> Recompute:
        """Both modes recompute the listed layers whole."""
        listed = self.field("recompute.full_recompute_layer")
        layers = frozenset[int]()
        if self.written("recompute.mode") in ("full", "select"):
            with suppress(ValueError, TypeError):  # a rule reports it
                layers = frozenset(layer for each in listed.value for layer in layer_range(each))
        return Recompute(
            layers=Setting(listed.key, listed.state, layers, listed.origin),
            regather_weights=fixed(True),
            swap=self.read("swap.enable", FLAG, False),
        )

    def optimizer(self) -> Optimizer:
        shards = self.read("parallelism.data_parallel_shard", SIZE_OR_ALL)
        always = {"sharded": fixed(True), "level": fixed("level3"), "shard_size": shards, "swap": fixed(False)}
        reshards = self.read("parallelism.reshard_after_forward_policy", TEXT, "default")
        return replace(super().optimizer(), reshards=reshards, **always)  # type: ignore[arg-type]

    def checkpoints(self) -> Checkpoints:
        """A `load_path` resumes, unless the file says otherwise."""
        found = super().checkpoints()
        saving = replace(
            found.saving,
            interval=self.read("checkpoint.save_interleaved_steps", COUNT, 1000),
            only_adapters=self.written("checkpoint.save_trainable_only") is True,
        )
        return replace(
            found,
            resumes=bool(found.load.if_known()) and not found.resume.if_known(),
            saving=saving,
            base=self.read("checkpoint.base_load_path", TEXT),
        )

    def schedule(self) -> Schedule:
        return self._schedule_of(next((each for each in self.components if each.role == "lr"), None))

    def layout(self, job: Job) -> Layout:
        """Its trainer shards weights, gradients and optimizer state."""
        return Layout(
            job.mesh,
            job.micro_batch_size,
            job.micro_batches,
            job.interleave if job.mesh.pp > 1 else 1,
            sequence_parallel=job.parallelism.sequence_parallel.value,
            optimizer_level=3,
            shard_size=job.mesh.dp // job.weight_copies * job.mesh.cp if job.weight_copies > 1 else -1,
            shard_threshold_kb=0,
            scheduler="gpipe" if self.written(_SCHEDULE) == "gpipe" else "1f1b",
            regathers=True,
            dense_shard_size=self.read("parallelism.dense_fsdp_shard_size", COUNT).if_known(),
        )

    def unmodelled(self) -> Iterator[Setting[Any]]:
        """Any setting of `parallelism` may change the memory, unless it is known here."""
        for name, value in (self.written("parallelism") or {}).items():
            key = f"parallelism.{name}"
            described = field_at(self.registry.release.name, key)
            if name not in _SIZED and "default" in described and value != freeze(described["default"]):
                yield self.field(key)

    def changes_for(self, job: Job, layout: Layout) -> Changes:
        mesh = layout.mesh
        changes: Changes = {each: mesh.degree(axis) for axis, each in job.parallelism.degrees.items() if each.key}
        changes |= {
            job.parallelism.sequence_parallel: mesh.mp > 1,
            job.optimizer.shard_size: layout.shard_size,
            job.batch.size: layout.micro_batch_size,
            job.pipeline.chunks: layout.interleave,
        }
        changes[job.batch.global_size] = layout.micro_batch_size * layout.micro_batches * mesh.dp
        if mesh.pp > 1:
            changes[self.field(_SCHEDULE)] = "interleaved_1f1b" if layout.interleave > 1 else "1f1b"
        if mesh.cp > 1 and not any(
            each.value for each in (*job.model.compressed_masks, job.data.loader.compressed_mask)
        ):
            changes[job.model.compressed_masks[1]] = True
        dense_shards = self.field("parallelism.dense_fsdp_shard_size")
        if dense_shards.given:
            changes[dense_shards] = None
        return changes

    def stage_changes(self, job: Job, chunks: Chunks, recomputed: Sequence[int] | None) -> Changes:
        is_even = len({count for row in chunks for count in row}) == 1
        changes: Changes = {job.pipeline.layer_ranges: "auto" if is_even else ranges_for(chunks)}
        if recomputed is not None:
            stages = zip(layers_of_each_stage(chunks), recomputed, strict=True)
            ranges = as_ranges(layer for layers, count in stages for layer in layers[:count])
            changes |= {
                self.field("recompute.mode"): "full" if ranges else "None",
                job.recompute.layers: ranges or None,
            }
        return changes
