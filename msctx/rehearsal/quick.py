"""Cuts a model to the fewest layers that keep every kind of layer in every chunk of every stage."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from msctx.config import UnknownValue
from msctx.config.tree import thaw
from msctx.job import Job
from msctx.job.stages import offset_for
from msctx.rules import check_job

_DENSE = "dense"
_EXPERTS = "experts"
_MTP = "MTP"


def cut(job: Job) -> tuple[dict[str, Any], str]:
    """The settings that cut it, and what to tell the user. A cut must never hide a mistake."""
    unchecked = replace(job.with_values({job.own.ignore.key: None}), uses_every_section=True)
    if any(error.code not in ("unknown-key", "memory-limit") for error in check_job(unchecked).errors):
        return {}, "all layers are kept, because removing some could hide a mistake in the config"
    try:
        values = _fewer_layers(job) | _fewer_micro_batches(job)
    except (UnknownValue, ValueError):
        return {}, "all layers are kept, because their number is not known"
    smaller = job.with_values(values)
    sizes = [
        ("layers", smaller.model.layers.value, job.model.layers.value),
        ("micro batches", smaller.micro_batches, job.micro_batches),
    ]
    cuts = [f"{kept} of {whole} {name}" for name, kept, whole in sizes if kept < whole]
    if not cuts:
        return {}, "the model is small already, so all layers are kept"
    return values, f"keeping {' and '.join(cuts)}"


def _fewer_layers(job: Job) -> dict[str, Any]:
    model = job.model
    layers = count()
    kept = []
    counts = []
    for chunk, row in enumerate(job.chunks()):
        counts.append([0] * len(row))
        for stage, size in enumerate(row):
            recomputed = _recomputed(job.recompute.layers.value, chunk, stage)
            kinds = [(_kind(job, next(layers)), place < recomputed) for place in range(size)]
            kept += [kind for kind, _ in dict.fromkeys(kinds)]
            counts[chunk][stage] = len(set(kinds))
    own = [kind for kind in kept if kind != _MTP]
    if len(own) == model.layers.value:
        return {}
    values: dict[str, Any] = {model.layers.key: len(own), job.pipeline.offset.key: offset_for(counts)}
    if model.experts.dense_layers.value:
        values[model.experts.dense_layers.key] = own.index(_EXPERTS) if _EXPERTS in own else len(own)
    elif model.experts.layer_pattern.value != 1:
        values[model.experts.layer_pattern.key] = [int(kind == _EXPERTS) for kind in own]
    for setting in (job.recompute.layers, job.recompute.select, job.recompute.communication):
        if setting.given:
            values[setting.key] = _at_most_one(thaw(setting.value))
    return values


def _kind(job: Job, layer: int) -> str:
    experts = job.model.experts
    pattern = job.model.experts.layer_pattern.value
    if layer >= job.model.layers.value:
        return _MTP
    if not job.model.expert_count or layer < experts.dense_layers.value:
        return _DENSE
    return _EXPERTS if (pattern[layer] if isinstance(pattern, tuple) else layer % max(pattern, 1) == 0) else _DENSE


def _recomputed(setting: Any, chunk: int, stage: int) -> int:
    """How many of a chunk's first layers differ from its others by being recomputed."""
    if not isinstance(setting, tuple) or not setting:
        return 0
    row = setting[chunk % len(setting)] if isinstance(setting[0], tuple) else setting
    return int(row[stage]) if stage < len(row) else 0


def _at_most_one(counts: Any) -> Any:
    if isinstance(counts, Mapping):
        return {name: _at_most_one(value) for name, value in counts.items()}
    if isinstance(counts, list):
        return list(map(_at_most_one, counts))
    return min(counts, 1) if type(counts) is int else counts


def _fewer_micro_batches(job: Job) -> dict[str, Any]:
    """Each micro batch is a copy of the graph. A schedule needs one for each stage, and zero bubble two."""
    if job.mesh.pp == 1:
        return {job.batch.accumulation.key: 2} if job.batch.accumulation.value > 2 else {}
    least = job.mesh.pp * (2 if job.pipeline.scheduler.value == "zero_bubble_v" else 1)
    return {job.batch.micro_batches.key: least} if job.batch.micro_batches.value > least else {}
