"""The typed job: a config's sections, the facts about its run that the config does not hold, and what follows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import gcd, lcm
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from msctx.config import Config, Mode, ParallelMode, read_config
from msctx.config.config import OVERRIDE
from msctx.config.schema.kinds import ANYTHING, Kind, Strategy
from msctx.config.schema.options import OPTIONS, Option, Release
from msctx.diagnostics import Diagnostic
from msctx.job import sections
from msctx.job.data import NamedPath
from msctx.job.inputs import Input, inputs_of
from msctx.job.layout import Layout
from msctx.job.mesh import COMPILER_ORDER, INFERENCE_ORDER, Mesh
from msctx.job.registry import Registry
from msctx.job.sections import Changes, Setting
from msctx.job.stages import Chunks, chunks_of_ranges, count_for, layers_of_each_stage, layers_per_chunk
from msctx.system import headers

T = TypeVar("T")

_INFERENCE_JIT = {"jit_level": "O0", "infer_boost": "on"}


class ConfigKeys(Protocol):
    """What a job asks of the dialect that has read it. Only the dialect knows the keys of the config."""

    name: ClassVar[str]
    has_trainer: ClassVar[bool]
    is_mcore: ClassVar[bool]
    mindformers: str | None

    def read(self, key: str, kind: Kind[T]) -> Setting[T]: ...

    def written(self, key: str) -> Any: ...

    def field(self, key: str) -> Setting[Any]: ...

    def paths(self) -> Iterator[NamedPath]: ...

    def unmodelled(self) -> Iterator[Setting[Any]]: ...

    def write(self, changes: Mapping[Setting[Any], Any]) -> dict[str, Any]: ...

    def layout(self, job: "Job") -> Layout: ...

    def changes_for(self, job: "Job", layout: Layout) -> Changes: ...

    def stage_changes(self, job: "Job", chunks: Chunks, recomputed: Sequence[int] | None) -> Changes: ...


@dataclass(frozen=True, eq=False)
class Job:
    config: Config
    dialect: ConfigKeys
    registry: Registry
    components: tuple[sections.Component, ...]  # the sections that its trainer reads
    task: sections.Task
    device: sections.Device
    parallelism: sections.Parallelism
    pipeline: sections.Pipeline
    batch: sections.Batch
    recompute: sections.Recompute
    optimizer: sections.Optimizer
    schedule: sections.Schedule
    data: sections.Data
    model: sections.Model
    checkpoints: sections.Checkpoints
    hardware: sections.Hardware
    own: sections.MsctxOptions
    problems: tuple[Diagnostic, ...]  # found as it was read
    ranks: int | None  # None: as many as the config implies
    mindspore: Release | None
    on_its_host: bool  # whether the files that the config names must exist here
    uses_every_section: bool  # False: its script may read no more than `build_context` does
    environ: Mapping[str, str] = field(repr=False)
    reread: Callable[["Job", Config], "Job"] = field(repr=False)  # reads another config with the same facts

    def edits(self, changes: Mapping[Setting[Any], Any]) -> dict[str, Any]:
        """The keys and values that make these changes in the job's config."""
        return self.dialect.write(changes)

    def changed(self, changes: Mapping[Setting[Any], Any]) -> "Job":
        return self.with_values(self.edits(changes))

    def with_values(self, values: Mapping[str, Any]) -> "Job":
        return self.with_config(read_config(self.config, values))

    def with_config(self, config: Config) -> "Job":
        return self.reread(self, config)

    @property
    def layout(self) -> Layout:
        return self.dialect.layout(self)

    def changes_for(self, layout: Layout) -> Changes:
        return self.dialect.changes_for(self, layout)

    def stage_changes(self, chunks: Chunks, recomputed: Sequence[int] | None) -> Changes:
        return self.dialect.stage_changes(self, chunks, recomputed)

    def field(self, *names: str) -> Setting[Any]:
        """Reads a field of a PyNative file, or its default: `job.field("swap", "enable")`."""
        return self.dialect.field(".".join(names))

    def is_written_as_null(self, *names: str) -> bool:
        """A null that `--set` or a fix gives removes the key instead."""
        return self.config.origins.get(".".join(names)) is not OVERRIDE

    @property
    def base_files(self) -> tuple[str, ...]:
        return self.config.files[1:]

    @cached_property
    def given_options(self) -> list[tuple[Option, Setting[object]]]:
        return [(option, self.dialect.read(key, ANYTHING)) for key, option in OPTIONS.items() if key in self.config]

    def written(self, setting: Setting[object]) -> Any:
        """Returns the value as the config spells it."""
        return self.dialect.written(setting.key)

    @cached_property
    def inputs(self) -> list[Input]:
        """The files that it reads."""
        return inputs_of(self.dialect.paths(), None if self.on_its_host else self.config.path, self.config.path)

    @property
    def weights(self) -> Input | None:
        """The checkpoint; failing that the model's folder, whose weights MindFormers then loads."""
        return next((each for content in ("weights", "model") for each in self.inputs if each.content == content), None)

    @property
    def pretrained_folder(self) -> Path | None:
        """The folder with the config.json of the model that the job starts from, if it is here."""
        folders = (each.path for each in self.inputs if each.content in ("weights", "model") and each.path)
        return next((folder for folder in folders if (folder / "config.json").is_file()), None)

    @property
    def fine_tunes(self) -> bool:
        """A job in the `train` mode does so too if it takes only the weights of a checkpoint."""
        has_weights = bool(self.weights and self.weights.path and headers.tensors_in(self.weights.path))
        starts_from_weights = self.task.trains and has_weights and not self.checkpoints.resumes
        return self.task.run_mode.value == "finetune" or starts_from_weights

    @property
    def is_mindformers(self) -> bool:
        """Whether MindFormers' graph-mode trainer builds the model."""
        return self.dialect.has_trainer

    @property
    def is_mcore(self) -> bool:
        return self.dialect.is_mcore

    def output_dir(self, environ: Mapping[str, str]) -> str:
        """MindFormers' scripts pass the folder in a variable, which counts where the config names none."""
        inherited = None if self.task.output_dir.given else environ.get("LOCAL_DEFAULT_PATH")
        return inherited or self.task.output_dir.value or "./output"

    @property
    def is_pretrained(self) -> bool:
        """Whether weights that exist already decide the model's sizes."""
        named = (self.checkpoints.load, self.checkpoints.model_folder, self.checkpoints.of_model)
        return any(each.if_known() for each in named) or self.task.run_mode.if_known() not in ("train", None)

    @cached_property
    def world_size(self) -> int:
        if self.ranks is not None:
            return self.ranks
        if not self.parallelism.enabled.value:
            return 1
        written = self._written_degrees()
        if self.parallelism.dp_is != "derived":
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
        """A network may have degrees of its own. Raises ValueError where they do not suit the job."""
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
        """Where the trainer derives dp, that axis holds copies of the weights, each shared among some ranks."""
        shards = self.parallelism.weight_shards.value
        return 1 if shards < 0 else max(self.mesh.dp // shards, 1)

    @property
    def layers(self) -> int:
        """The layers that are dealt out to stages."""
        return self.model.layers.value + (self.model.mtp_layers.value if self.model.code.stages_hold_mtp else 0)

    @property
    def interleave(self) -> int:
        return (
            self.pipeline.chunks.value if self.pipeline.interleaved.value or self.parallelism.dp_is == "derived" else 1
        )

    @property
    def micro_batches(self) -> int:
        """Forward passes in one step."""
        if stated := self.batch.global_size.value:
            return max(stated // (self.micro_batch_size * self.mesh.dp), 1)
        if self.mesh.pp > 1:
            return self.batch.micro_batches.value
        return self.batch.accumulation.value if self.compiler_shards else 1

    @property
    def micro_batch_size(self) -> int:
        copies = self.batch.interleaved_copies.value if self.compiler_shards else 1
        return self.batch.size.value * copies

    @property
    def global_batch(self) -> int:
        return self.batch.global_size.value or self.micro_batch_size * self.micro_batches * self.mesh.dp

    @property
    def most_steps(self) -> int | None:
        """The step at which it has ended at the latest. None where only the data can tell."""
        sizes = self.data.loader.sizes.if_known()
        if self.task.steps.is_known or not sizes:
            return self.task.steps.if_known()
        steps = sizes[0] // self.global_batch * self.task.epochs.value
        at_once = self.batch.sink_size.value if self.batch.sink_mode.value else 1
        return steps - steps % max(at_once, 1)

    @property
    def full_batch(self) -> bool | None:
        """True only where the compiler splits the batch. For one's own network, a strategy beats the default."""
        splits = self.batch.strategy.value not in (None, "full_batch")
        outranked = splits and not self.batch.full_batch.given and not self.is_mindformers
        return self.batch.full_batch.value and self.compiler_shards and not outranked

    @property
    def dataset_strategy(self) -> Strategy | None:
        """The strategy that reaches MindSpore. `full_batch` alone says whether the batch is whole."""
        strategy = self.batch.strategy.value
        return None if self.full_batch or strategy == "full_batch" else strategy

    def jit_value(self, setting: Setting[str | None]) -> str | None:
        """`jit_level` or `infer_boost`, with MindFormers' default for inference."""
        boosts = self.task.infers and (self.is_mindformers or self.device.target.value == "Ascend")
        return setting.value or (_INFERENCE_JIT[setting.name] if boosts else None)

    def chunks(self) -> Chunks:
        """Layers per chunk of each stage; raises ValueError where the offsets are wrong."""
        if (ranges := self.pipeline.layer_ranges.value) not in (None, "auto") and self.mesh.pp > 1:
            return chunks_of_ranges(ranges, self.layers, self.mesh.pp, self.interleave)
        return layers_per_chunk(self.layers, self.mesh.pp, self.interleave, self.pipeline.offset.value)

    def recomputed_layers(self) -> list[int]:
        """How many on each stage."""
        setting = self.recompute.layers.value
        stages = layers_of_each_stage(self.chunks())
        if isinstance(setting, frozenset):
            return [len(setting.intersection(layers)) for layers in stages]
        return [min(count_for(setting, stage), len(layers)) for stage, layers in enumerate(stages)]

    def _must_fit_exactly(self) -> bool:
        is_semi_auto = self.parallel_mode is ParallelMode.SEMI_AUTO_PARALLEL
        return is_semi_auto and self.is_mindformers and "world-size" not in self.config.ignored

    def _written_degrees(self) -> Mesh:
        values = {axis: setting.value for axis, setting in self.parallelism.degrees.items()}
        numbers: dict[str, Any] = {axis: value for axis, value in values.items() if value != "auto"}
        if numbers["pp"] == 1:
            numbers["pp"] = self.parallelism.mindspore_stages.value or 1
        return Mesh(**numbers)
