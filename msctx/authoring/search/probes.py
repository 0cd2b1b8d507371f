"""A few short jobs for a small cluster, whose step times show the rates that a large one will have."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd
from pathlib import Path
from typing import Any

from msctx.authoring.search.probe_config import on_made_up_data, write_corpus
from msctx.authoring.search.ranking import Candidate, rank
from msctx.authoring.search.space import DIMENSIONS, Space
from msctx.config import read_config
from msctx.diagnostics import MsctxError
from msctx.job import Job

_STEPS = 30
_MOST_PROBES = 5
_SHORT_SEQUENCE = 512
_FEWER_LAYERS = (4, 2, 1)


def probes_for(space: Space, world_size: int, folder: Path) -> list[Job]:
    """The probes' data, and a copy of the model's config.json, are written to `folder`."""
    if not (space.job.task.trains and space.job.task.trainer.given):
        raise MsctxError("--probes needs a whole config for training in graph mode")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MsctxError(f"{folder} is not an empty folder; name another for --probes")
    probes: dict[object, Candidate] = {}
    for choices in _choices(space, world_size):
        if len(probes) < _MOST_PROBES and (probe := _probe(space.job, world_size, folder.absolute(), **choices)):
            probes.setdefault((probe.layout, probe.estimate.shape.sequence), probe)
    if not probes:
        raise MsctxError(f"not even one layer of this model fits on {world_size} devices; raise --probe-world-size")
    write_corpus(folder, space.shape.vocab)
    return [each.job for each in probes.values()]


def _choices(space: Space, world_size: int) -> Iterator[dict[str, Any]]:
    """Each choice spends most of its time in another part of the time model. The last ones are in reserve."""
    shape = space.shape
    sequence = space.shape.sequence
    widest = gcd(world_size, space.cluster.devices_per_node, shape.heads if shape.latent else shape.kv_heads)
    short = min(sequence, _SHORT_SEQUENCE)
    yield {"sequence": sequence, "passes": 8, "mp": 1}  # computing
    yield {"sequence": sequence, "passes": 8, "mp": gcd(widest, 2)}  # links: two devices have only one between them
    yield {"sequence": short, "passes": 8, "mp": widest}  # fixed costs
    yield {"sequence": short, "passes": 1, "mp": 1}  # the gradients' traffic
    yield {"sequence": sequence, "passes": 8, "mp": gcd(widest, 2, world_size // 2), "pp": 2}
    yield {"sequence": sequence, "passes": 2, "mp": widest}
    yield {"sequence": short, "passes": 2, "mp": widest}


def _probe(
    whole: Job, world_size: int, folder: Path, sequence: int, passes: int, mp: int, pp: int = 1
) -> Candidate | None:
    """The probe gets as many of the few layers as fit."""
    if not (batch := passes * world_size // (mp * pp)):
        return None
    tree = on_made_up_data(whole, folder, sequence, batch * _STEPS)
    job = whole.with_config(read_config(tree))
    choices = {"mp": mp, "pp": pp, "cp": 1, "interleave": 1, "micro-batch-size": 1, "optimizer-level": "level1"}
    held = {DIMENSIONS[name](job).key: value for name, value in choices.items()}
    for layers in _FEWER_LAYERS:
        cut = job.with_values(held).changed(_with_layers(job, layers) | {job.model.sequence: sequence})
        if found := rank(Space.of(replace(cut, ranks=world_size), batch, held), world_size, 1).candidates:
            return found[0]
    return None


def _with_layers(job: Job, layers: int) -> dict[Any, Any]:
    """All of the commoner kind."""
    model = job.model
    changes: dict[Any, Any] = {model.layers: layers, job.pipeline.offset: 0, job.recompute.layers: False}
    if model.expert_count and model.experts.dense_layers.value:
        changes[model.experts.dense_layers] = 0
    if model.expert_count and model.experts.layer_pattern.value != 1:
        changes[model.experts.layer_pattern] = 1
    return changes
