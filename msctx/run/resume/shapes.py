"""What the names and the shapes of a save's tensors show: whether it is of this model, and of this layout."""

from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import Any

from msctx.config import UnknownValue
from msctx.job import Job
from msctx.job.stages import stage_of_each_layer
from msctx.job.weights import (
    ADAPTER,
    ATTENTION_OUTPUTS,
    FEED_FORWARD_OUTPUTS,
    Shape,
    layers_in,
    name_in_layer,
    whole_shape,
)
from msctx.run.record import Start
from msctx.run.resume.saves import RankSave, Save, tensors

_SECOND_ADAPTER_MATRICES = (".lora_B.weight", ".lora_b", "delta_lora_b")  # their columns are LoRA's rank


def why_of_another_model(job: Job, save: Save) -> str | None:
    """`save` must be whole. It is judged only as far as msctx knows the model's weights."""
    if not job.model.code.is_built_in:
        return None
    saved = {(name, tensor.shape) for file in save.weight_files for name, tensor in tensors(file).items()}
    names = {name for name, _ in saved}
    if not layers_in(names):
        return None
    for find in (_other_depth(job, names), _other_adapters(job, saved), _other_sizes(job, saved, save)):
        with suppress(UnknownValue, StopIteration):
            return next(find)
    return None


def _other_depth(job: Job, names: set[str]) -> Iterator[str]:
    layers = 1 + max(layers_in(names))
    if layers not in (job.model.layers.value, job.layers) and not job.checkpoints.saving.only_adapters:
        yield f"it has {layers} layers, and this job has {job.model.layers.value}"
    if any(".experts." in name for name in names) and not job.model.expert_count:
        yield "it has experts, and this job has none"


def _other_adapters(job: Job, saved: set[tuple[str, Shape]]) -> Iterator[str]:
    tuning = job.model.tuning
    has_adapters = any(ADAPTER.search(name) for name, _ in saved)
    if has_adapters and not tuning.section.if_known():
        yield "it has adapters, and this job has none"
    if not tuning.is_lora:
        return
    if not has_adapters:
        yield "it has no adapters, and this job has LoRA"
    for name, shape in sorted(saved):
        if name.endswith(_SECOND_ADAPTER_MATRICES) and layers_in([name]) and shape[1:] != (tuning.rank.value,):
            yield f"its adapters have rank {shape[-1]}, and this job's have rank {tuning.rank.value}"


def _other_sizes(job: Job, saved: set[tuple[str, Shape]], save: Save) -> Iterator[str]:
    """Each tensor must be a slice of the job's weight, and one tensor degree must explain all split columns."""
    column_parts = set()
    for name, shape in sorted(saved):
        if not (whole := whole_shape(job.model, name)) or len(shape) != len(whole) or not prod(shape):
            continue
        rows, columns = (size / part for size, part in zip(whole, shape, strict=True))
        may_split_columns = name_in_layer(name) in (*ATTENTION_OUTPUTS, *FEED_FORWARD_OUTPUTS)
        if may_split_columns:
            column_parts.add(columns)
        is_slice = rows.is_integer() and columns.is_integer() and _ranks_of(save) % (rows * columns) == 0
        splits_alike = len(column_parts) == 1 if may_split_columns else columns == 1
        if not is_slice or not (splits_alike or job.model.tensor_parallel_3d.value):
            yield f"it holds {name} as {list(shape)}, and this job's whole weight is {list(whole)}"


def _ranks_of(save: Save) -> int:
    """The newer format may leave out a rank's file, but each name ends in the number of ranks."""
    if isinstance(save, RankSave):
        return len(save.files)
    return int(save.weight_files[0].stem.rpartition("-")[2])


def layout_of(job: Job) -> dict[str, Any]:
    """All that decides which slice of a weight a rank holds."""
    layout = job.layout
    facts: dict[str, Any] = {"ranks": job.world_size}
    facts |= {axis: layout.mesh.degree(axis) for axis in ("mp", "cp", "pp", "ep")}
    facts["optimizer level"] = layout.optimizer_level
    facts["optimizer shards"] = layout.shard_size
    facts["optimizer threshold"] = layout.shard_threshold_kb
    facts["whole vocabulary"] = layout.whole_vocabulary
    if job.mesh.pp > 1 and job.model.layers.if_known():
        facts["layers"] = job.chunks()
    return facts


def why_of_another_layout(job: Job, save: RankSave, start: Start) -> str | None:
    """Why the job's ranks may not load these files as they are."""
    if len(save.files) != job.world_size:
        return f"{len(save.files)} ranks saved it, and this job has {job.world_size}"
    if job.world_size == 1:
        return None
    now = layout_of(job)
    for name, before in (start.layout or {}).items():
        if before != now.get(name):
            return f"{name} was {before}, and is now {now.get(name)}"
    if start.layout is None and any(".experts." in name for name in tensors(save.path)):
        return "its files do not show how the experts were split"
    if start.logs and start.layout:  # a launch has recorded it
        return None
    return _other_layers(job, save) or _other_slices(job, save)


def _other_layers(job: Job, save: RankSave) -> str | None:
    if not job.model.layers.if_known():
        return None
    stages = stage_of_each_layer(job.chunks())[: job.model.layers.value]
    for stage, rank in enumerate(job.mesh.group("pp", 0)):
        saved = layers_in(tensors(save.files[rank]))
        if saved and not saved >= {layer for layer, its_stage in enumerate(stages) if its_stage == stage}:
            return f"rank {rank} saved other layers than it now has"
    return None


def _other_slices(job: Job, save: RankSave) -> str | None:
    """The attention's output is split by mp in its columns, and by the optimizer's shards in its rows."""
    saved = tensors(save.path)
    name = next((name for name in saved if name_in_layer(name) in ATTENTION_OUTPUTS), "")
    if not (whole := whole_shape(job.model, name)):
        return None
    layout = job.layout
    rows = whole[0]
    columns = whole[1] // job.mesh.mp
    if layout.optimizer_level and 4 * rows * columns >= 1024 * layout.shard_threshold_kb:
        shards = layout.shard_size if layout.shard_size > 0 else job.mesh.dp * job.mesh.cp
        rows = rows if rows % shards else rows // shards
    if saved[name].shape == (rows, columns):
        return None
    return f"rank 0 saved a weight as {saved[name].shape}, which this layout makes {(rows, columns)}"
