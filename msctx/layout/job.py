"""A config, and the facts about its run that the config does not hold."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, lcm
from typing import Any

from msctx.config import Config, ParallelMode
from msctx.config.options import Release
from msctx.layout.mesh import COMPILER_ORDER, DEGREE_KEYS, INFERENCE_ORDER, Mesh
from msctx.layout.model import Model
from msctx.layout.stages import Chunks, layers_per_chunk

PYNATIVE_DEGREE_KEYS = {
    "mp": "parallelism.tensor_parallel",
    "cp": "parallelism.context_parallel",
    "pp": "parallelism.pipeline_parallel",
    "ep": "parallelism.expert_parallel",
}


@dataclass(frozen=True)
class Job:
    config: Config
    ranks: int | None = None  # None: as many as the config implies
    mindspore: Release | None = None
    on_its_host: bool = False  # whether the files that the config names must exist here

    def with_values(self, values: Mapping[str, Any]) -> "Job":
        return replace(self, config=self.config.with_values(values))

    @cached_property
    def model(self) -> Model:
        return Model(self.config)

    @cached_property
    def world_size(self) -> int:
        if self.ranks is not None:
            return self.ranks
        if not self.config["use_parallel"]:
            return 1
        written = self._written_degrees()
        if self.config.is_pynative_file:
            shards = max(self.config["parallelism.data_parallel_shard"], 1)
            return written.pp * lcm(shards * written.mp * written.cp, written.ep)
        return written.size

    @cached_property
    def degrees(self) -> Mesh:
        """The degrees that the config asks for, with `auto` resolved. They may not fit the world."""
        degrees = self._written_degrees()
        automatic = [axis for axis in ("mp", "cp") if self.config[DEGREE_KEYS[axis]] == "auto"]
        free = max(self.world_size // (degrees.dp * degrees.pp), 1)
        if self.config["msctx.reduce_degrees"] and not self.trains_explicitly:
            mp = gcd(degrees.mp, free)
            degrees = replace(degrees, mp=mp, cp=gcd(degrees.cp, free // mp))
        rest = max(free // (degrees.mp * degrees.cp), 1)
        if automatic:
            degrees = replace(degrees, mp=rest) if automatic[0] == "mp" else replace(degrees, cp=rest)
        return degrees

    @cached_property
    def mesh(self) -> Mesh:
        """The mesh that runs: the data axis takes the ranks that the other axes leave."""
        if not self.config["use_parallel"]:
            return Mesh()
        dp, left_over = divmod(self.world_size, self.degrees.size // self.degrees.dp)
        runs_anyway = self.parallel_mode is ParallelMode.AUTO_PARALLEL or "world-size" in self.config.ignored
        if not self.degrees_apply or (
            left_over and (runs_anyway or not (self.compiler_shards and self.is_mindformers))
        ):
            return Mesh(dp=self.world_size)
        if left_over:  # the job will be refused, and its other mistakes should be found too
            return self.degrees
        stand_alone = self.is_mindformers and self.parallel_mode is ParallelMode.STAND_ALONE
        return replace(self.degrees, dp=dp, order=INFERENCE_ORDER if stand_alone else COMPILER_ORDER)

    @property
    def parallel_mode(self) -> ParallelMode:
        mode: ParallelMode = self.config["parallel.parallel_mode"]
        return mode if self.config["use_parallel"] else ParallelMode.STAND_ALONE

    @property
    def compiler_shards(self) -> bool:
        return self.parallel_mode in (ParallelMode.SEMI_AUTO_PARALLEL, ParallelMode.AUTO_PARALLEL)

    @property
    def degrees_apply(self) -> bool:
        """MindFormers' trainer resets every degree to 1 unless the compiler does the sharding."""
        resets = self.is_mindformers and not self.compiler_shards and self.config["run_mode"] != "predict"
        return bool(self.config["use_parallel"]) and not resets

    @property
    def is_mindformers(self) -> bool:
        """Whether MindFormers' graph-mode trainer builds the model."""
        return self.model.is_described and not self.config.is_pynative_file

    @property
    def is_mcore(self) -> bool:
        return self.is_mindformers and not self.config["use_legacy"]

    @property
    def trains(self) -> bool:
        return self.trains_explicitly or self.config["run_mode"] is None

    @property
    def trains_explicitly(self) -> bool:
        return self.config["run_mode"] in ("train", "finetune")

    @property
    def infers(self) -> bool:
        return self.config["run_mode"] in ("predict", "eval")

    @property
    def layers(self) -> int:
        """The layers that are dealt out to stages. Legacy DeepSeek deals its extra prediction with them."""
        extra = 0 if self.is_mcore else min(self.model.count("extra_predictions", 0), 8)
        return self.model.count("layers") + extra

    @property
    def interleave(self) -> int:
        interleaved = self.config["parallel.pipeline_config.pipeline_interleave"]
        return self.model.count("pp_interleave_num", 1) if interleaved else 1

    @property
    def micro_batches(self) -> int:
        """Forward passes in one step."""
        if self.mesh.pp > 1:
            return int(self.config["parallel_config.micro_batch_num"])
        return int(self.config["runner_config.gradient_accumulation_steps"]) if self.compiler_shards else 1

    @property
    def micro_batch_size(self) -> int:
        copies = self.config["micro_batch_interleave_num"] if self.compiler_shards else 1
        return int(self.config["runner_config.batch_size"] * copies)

    @property
    def global_batch(self) -> int:
        return self.micro_batch_size * self.micro_batches * self.mesh.dp

    def chunks(self) -> Chunks:
        """Layers per chunk of each stage; raises ValueError where the offsets are wrong."""
        return layers_per_chunk(self.layers, self.mesh.pp, self.interleave, self.model.value("offset", 0))

    def _written_degrees(self) -> Mesh:
        keys = PYNATIVE_DEGREE_KEYS if self.config.is_pynative_file else DEGREE_KEYS
        values = {axis: self.config[key] for axis, key in keys.items()}
        if values["pp"] == 1:
            values["pp"] = self.config["parallel.pipeline_stages"] or 1
        return Mesh(**{axis: value for axis, value in values.items() if value != "auto"})
