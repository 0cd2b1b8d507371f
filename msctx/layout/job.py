"""The typed job: a config's sections, the facts about its run that the config does not hold, and what follows."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import gcd, lcm
from typing import Any

from msctx.config import Config, Mode, ParallelMode, read_config
from msctx.dialects import Legacy, Mcore, dialect_of
from msctx.layout.mesh import COMPILER_ORDER, INFERENCE_ORDER, Mesh
from msctx.layout.registry import Registry, registry_for
from msctx.layout.stages import Chunks, layers_per_chunk
from msctx.schema.options import OPTIONS, Option, Release
from msctx.sections import Setting, Strategy
from msctx.sections.part import Parts

_INFERENCE_JIT = {"jit_level": "O0", "infer_boost": "on"}


@dataclass
class Job:
    config: Config
    ranks: int | None = None  # None: as many as the config implies
    mindspore: Release | None = None
    on_its_host: bool = False  # whether the files that the config names must exist here
    uses_every_section: bool = False  # False: its script may read no more than `build_context` does
    mindformers: str | None = None  # None: a release that suits the config
    sources: tuple[str, ...] = ()  # folders and scripts in which the user's own classes are registered
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)

    def __post_init__(self) -> None:
        self.dialect = dialect = dialect_of(self.config)
        self.task = dialect.task()
        self.device = dialect.device()
        self.parallelism = dialect.parallelism()
        self.pipeline = dialect.pipeline()
        self.batch = dialect.batch()
        self.recompute = dialect.recompute()
        self.optimizer = dialect.optimizer()
        self.data = dialect.data()
        self.model = dialect.hyperparameters.model(self.data.sequence)
        self.checkpoints = dialect.checkpoints()
        self.hardware = dialect.hardware()
        self.own = dialect.own()

    def with_values(self, values: Mapping[str, Any]) -> "Job":
        return replace(self, config=read_config(self.config, values))

    @cached_property
    def given_options(self) -> list[tuple[Option, Setting[Any]]]:
        return [(option, self.dialect.option(key)) for key, option in OPTIONS.items() if key in self.config]

    @cached_property
    def parts(self) -> Parts:
        return self.dialect.parts()

    @cached_property
    def registry(self) -> Registry:
        return registry_for(self.parts.used, self.mindformers, self.sources)

    @cached_property
    def unusable_keys(self) -> set[str]:
        """Those whose values were refused as the config was read."""
        return {each.key for each in (*self.config.problems, *self.dialect.problems) if each.severity == "error"}

    @property
    def is_mindformers(self) -> bool:
        """Whether MindFormers' graph-mode trainer builds the model."""
        return self.dialect.has_trainer

    @property
    def is_mcore(self) -> bool:
        return isinstance(self.dialect, Mcore)

    def output_dir(self, environ: Mapping[str, str]) -> str:
        """As written. MindFormers' scripts pass it in a variable, which counts where the config names none."""
        inherited = None if self.task.output_dir.given else environ.get("LOCAL_DEFAULT_PATH")
        return inherited or self.task.output_dir.value or "./output"

    @property
    def is_tested(self) -> bool:
        """Whether the rules about models have been confirmed on this kind."""
        return self.is_mcore or (isinstance(self.dialect, Legacy) and self.model.family.is_tested)

    @property
    def is_pretrained(self) -> bool:
        """Whether weights that exist already decide the model's sizes."""
        top_level = self.parts.top_level
        loads = top_level.get("load_checkpoint") or top_level.get("pretrained_model_dir")
        loads = loads or self.parts.new_checkpoint.get("load_path") or self.parts.model.get("checkpoint_name_or_path")
        return bool(loads) or top_level.get("run_mode", "train") != "train"

    @cached_property
    def world_size(self) -> int:
        if self.ranks is not None:
            return self.ranks
        if not self.parallelism.enabled.value:
            return 1
        written = self._written_degrees()
        if not self.dialect.derives_dp:
            return written.size
        shards = max(self.parallelism.weight_shards.value, 1)
        return written.pp * lcm(shards * written.mp * written.cp, written.ep)

    @cached_property
    def degrees(self) -> Mesh:
        """The degrees that the config asks for, with `auto` resolved. They may not fit the world."""
        degrees = self._written_degrees()
        free = max(self.world_size // (degrees.dp * degrees.pp), 1)
        if self.own.reduce_degrees.value and not self.task.trains_explicitly:
            mp = gcd(degrees.mp, free)
            degrees = replace(degrees, mp=mp, cp=gcd(degrees.cp, free // mp))
        rest = max(free // (degrees.mp * degrees.cp), 1)
        if self.parallelism.mp.value == "auto":
            return replace(degrees, mp=rest)
        return replace(degrees, cp=rest) if self.parallelism.cp.value == "auto" else degrees

    @cached_property
    def mesh(self) -> Mesh:
        """The mesh that runs: the data axis takes the ranks that the other axes leave."""
        if not self.parallelism.enabled.value:
            return Mesh()
        dp, left_over = divmod(self.world_size, self.degrees.size // self.degrees.dp)
        if not self.degrees_apply:
            return Mesh(dp=self.world_size)
        if left_over:  # where the job will be refused, its other mistakes should be found too
            return self.degrees if self._must_fit_exactly() else Mesh(dp=self.world_size)
        stand_alone = self.is_mindformers and self.parallel_mode is ParallelMode.STAND_ALONE
        return replace(self.degrees, dp=dp, order=INFERENCE_ORDER if stand_alone else COMPILER_ORDER)

    def network_mesh(self, mp: int | None, cp: int | None) -> Mesh:
        """For a network with degrees of its own. Raises ValueError where they do not suit the job."""
        if mp is None and cp is None:
            return self.mesh
        mp, cp = (1 if degree is None else degree for degree in (mp, cp))
        if not all(type(degree) is int and degree > 0 for degree in (mp, cp)):
            raise ValueError(f"a network's degrees are {mp!r} and {cp!r}; write whole numbers of at least 1")
        if self.world_size == 1:  # the same config serves on a laptop
            return self.mesh
        if self.device.mode.value is not Mode.PYNATIVE_MODE:
            raise ValueError("the compiler has one layout for the whole job; set `mode: PYNATIVE_MODE`")
        if (together := self.mesh.mp * self.mesh.cp) % (mp * cp):
            raise ValueError(
                f"a network is split over {mp * cp} ranks, but in this job {together} work on the same data; "
                f"make the job's model_parallel x context_parallel a multiple of {mp * cp}"
            )
        return replace(self.mesh, dp=self.mesh.dp * together // (mp * cp), mp=mp, cp=cp)

    @property
    def parallel_mode(self) -> ParallelMode:
        return self.parallelism.mode.value if self.parallelism.enabled.value else ParallelMode.STAND_ALONE

    @property
    def compiler_shards(self) -> bool:
        return self.parallel_mode in (ParallelMode.SEMI_AUTO_PARALLEL, ParallelMode.AUTO_PARALLEL)

    @property
    def degrees_apply(self) -> bool:
        """MindFormers' trainer resets every degree to 1 unless the compiler does the sharding."""
        resets = self.is_mindformers and not self.compiler_shards and not self.task.predicts
        return self.parallelism.enabled.value and not resets

    @property
    def weight_copies(self) -> int:
        """Where the trainer derives dp, it is copies of the weights, each shared among some ranks."""
        shards = self.parallelism.weight_shards.value
        return 1 if shards < 0 else max(self.mesh.dp // shards, 1)

    @property
    def layers(self) -> int:
        """The layers that are dealt out to stages. Legacy DeepSeek deals its MTP layers with them."""
        return self.model.layers.value + (0 if self.is_mcore else self.model.mtp_layers.value)

    @property
    def interleave(self) -> int:
        return self.pipeline.chunks.value if self.pipeline.interleaved.value else 1

    @property
    def micro_batches(self) -> int:
        """Forward passes in one step."""
        if self.mesh.pp > 1:
            return self.batch.micro_batches.value
        return self.batch.accumulation.value if self.compiler_shards else 1

    @property
    def micro_batch_size(self) -> int:
        copies = self.batch.interleaved_copies.value if self.compiler_shards else 1
        return self.batch.size.value * copies

    @property
    def global_batch(self) -> int:
        if self.dialect.derives_dp and self.batch.global_size.value:
            return self.batch.global_size.value
        return self.micro_batch_size * self.micro_batches * self.mesh.dp

    @property
    def full_batch(self) -> bool | None:
        """True only where the compiler splits the batch. For one's own network, a strategy beats the default."""
        splits = self.batch.strategy.value not in (None, "full_batch")
        outranked = splits and not self.batch.full_batch.given and not self.is_mindformers
        return self.batch.full_batch.value and self.compiler_shards and not outranked

    @property
    def dataset_strategy(self) -> Strategy:
        """The strategy that reaches MindSpore. `full_batch` alone says whether the batch is whole."""
        strategy = self.batch.strategy.value
        return None if self.full_batch or strategy == "full_batch" else strategy

    def jit_value(self, setting: Setting[str | None]) -> str | None:
        """`jit_level` or `infer_boost`, with MindFormers' default for inference."""
        boosts = self.task.infers and (self.is_mindformers or self.device.target.value == "Ascend")
        return setting.value or (_INFERENCE_JIT[setting.name] if boosts else None)

    def chunks(self) -> Chunks:
        """Layers per chunk of each stage; raises ValueError where the offsets are wrong."""
        return layers_per_chunk(self.layers, self.mesh.pp, self.interleave, self.pipeline.offset.value)

    def _must_fit_exactly(self) -> bool:
        is_semi_auto = self.parallel_mode is ParallelMode.SEMI_AUTO_PARALLEL
        return is_semi_auto and self.is_mindformers and "world-size" not in self.config.ignored

    def _written_degrees(self) -> Mesh:
        values = {axis: setting.value for axis, setting in self.parallelism.degrees.items()}
        numbers: dict[str, Any] = {axis: value for axis, value in values.items() if value != "auto"}
        if numbers["pp"] == 1:
            numbers["pp"] = self.parallelism.mindspore_stages.value or 1
        return Mesh(**numbers)


def communicates(config: Config) -> bool:
    enabled = Job(config).parallelism.enabled
    return enabled.state != "unusable" and enabled.value
