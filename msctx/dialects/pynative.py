"""MindFormers 2's PyNative files, with `parallelism:` and `training:`. Their trainer derives the data degree."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from msctx.config import Config
from msctx.diagnostics import MsctxError
from msctx.dialects.base import Dialect
from msctx.dialects.model import McoreModel
from msctx.dialects.registry import Registry
from msctx.layout.layout import Layout
from msctx.schema.kinds import ANYTHING, COUNT, DEGREE, FLAG, PARALLEL_MODE, SIZE_OR_ALL, TEXT
from msctx.schema.releases import MINDFORMERS_RELEASES, RELEASES
from msctx.sections import Batch, Changes, Data, Model, Parallelism, Pipeline, Setting, Task
from msctx.sections.data import Loader
from msctx.sections.setting import fixed

if TYPE_CHECKING:
    from msctx.job import Job

_LOADER = "train_dataset.dataloader"


class PyNative(Dialect):
    name = "pynative"
    foreign_sections = ("parallel_config", "runner_config", "recompute_config")

    @classmethod
    def describes(cls, config: Config) -> bool:
        return config.is_pynative_file

    @cached_property
    def registry(self) -> Registry:
        """An earlier release that happens to be installed says nothing about such a file."""
        is_named = self.mindformers and RELEASES[self.mindformers].since("2.0")
        return Registry(RELEASES[self.mindformers if self.mindformers and is_named else MINDFORMERS_RELEASES[-1]])

    def task(self) -> Task:
        return replace(super().task(), is_whole=True)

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
        return replace(super().batch(), global_size=self.optional("training.global_batch_size", COUNT))

    def model(self) -> Model:
        config = self.component("mcore_config", "model", "model_type")
        architecture = self.component("mcore_models", "model", "architectures")
        model, length = McoreModel(self, self.registry, config, architecture).model(), self.data().loader.length
        model = replace(model, code=replace(model.code, is_tested=False))
        return model if model.sequence.given or length.state == "absent" else replace(model, sequence=length)

    def data(self) -> Data:
        length = self.first_given(f"{_LOADER}.config.seq_length", f"{_LOADER}.seq_length")
        return Data(Loader(length=self.read(length, COUNT)))

    def layout(self, job: "Job") -> Layout:
        """Its trainer shards weights, gradients and optimizer state."""
        return Layout(
            job.mesh,
            job.micro_batch_size,
            job.micro_batches,
            job.interleave if job.mesh.pp > 1 else 1,
            sequence_parallel=job.parallelism.sequence_parallel.value,
            optimizer_level=3,
            shard_size=job.parallelism.weight_shards.value,
            shard_threshold_kb=0,
        )

    def changes_for(self, job: "Job", layout: Layout) -> Changes:
        raise MsctxError("search does not lay out MindFormers 2's PyNative files; `msctx estimate` sizes one layout")
