"""MindFormers 2's PyNative files, with `parallelism:` and `training:`. Their trainer derives the data degree."""

from dataclasses import replace
from types import MappingProxyType

from msctx.config import Config
from msctx.dialects.base import Dialect
from msctx.dialects.reader import default
from msctx.sections import Batch, Parallelism, Pipeline


class PyNative(Dialect):
    name = "pynative"
    derives_dp = True
    model_section = "model"
    model_defaults = MappingProxyType({"params_dtype": "float32", "seq_length": 4096})
    loader_section = "train_dataset.dataloader"
    stray_sections = ("parallel_config", "runner_config", "recompute_config")

    @classmethod
    def describes(cls, config: Config) -> bool:
        return config.is_pynative_file

    def parallelism(self) -> Parallelism:
        return replace(
            super().parallelism(),
            dp=default("parallelism.data_parallel", 1),
            mp=self.option("parallelism.tensor_parallel"),
            cp=self.option("parallelism.context_parallel"),
            pp=self.option("parallelism.pipeline_parallel"),
            ep=self.option("parallelism.expert_parallel"),
            sequence_parallel=self.option("parallelism.sequence_parallel"),
            cp_algorithm=self.other("parallelism.context_parallel_method"),
            weight_shards=self.option("parallelism.data_parallel_shard"),
        )

    def pipeline(self) -> Pipeline:
        chunks = self.option("parallelism.pipeline_parallel_interleave_num")
        ranges = self.other("parallelism.pipeline_parallel_layers_per_stage")
        return replace(super().pipeline(), chunks=chunks, layer_ranges=ranges)

    def batch(self) -> Batch:
        return replace(super().batch(), size=self.option("training.local_batch_size"))
