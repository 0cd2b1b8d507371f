"""The job that `estimate` and `search` size: a config or a model's folder, on a cluster that the options describe."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msctx.authoring.search.start import start
from msctx.authoring.starter import Starter
from msctx.config import Config, Source, read_config
from msctx.config.loading import cluster_values, with_own_settings
from msctx.config.schema.releases import MINDFORMERS_RELEASES, RELEASES, TESTED_RELEASE, MindFormers
from msctx.diagnostics import UsageError
from msctx.dialects import make_job
from msctx.host.topology import discover
from msctx.job.registry import installed_release, own_sources
from msctx.rules.engine import raise_reading_errors
from msctx.sizing.calibration import calibrate
from msctx.sizing.cluster import CLUSTERS, DEFAULT_DEVICE, cluster_of, cluster_size, detected_settings
from msctx.sizing.measurements import read_measurement
from msctx.system.messages import Messenger

STARTER_RELEASES = MINDFORMERS_RELEASES[MINDFORMERS_RELEASES.index("1.6") :]

_ONE_HOST = 8


@dataclass(frozen=True)
class ClusterOptions:
    """The machines. What is None comes from the config."""

    device: str | None = None
    nodes: int | None = None
    devices_per_node: int | None = None
    memory_cap: str | None = None
    detect: bool = False
    measured: Sequence[str] = ()


@dataclass(frozen=True)
class SizingOptions:
    """The job. `task` and `seq_length` are for a model's folder."""

    overrides: Mapping[str, Any]
    world_size: int | None = None
    global_batch: int | None = None
    ignore: Sequence[str] = ()
    task: str | None = None
    seq_length: int | None = None


@dataclass(frozen=True)
class SizedJob:
    config: Config  # as it was written
    overrides: dict[str, Any]
    world_size: int | None
    is_folder: bool
    measured: tuple[str, ...]  # what the measurements have set, and what is still assumed


def release_for_starter(release: str | None = None) -> MindFormers:
    return RELEASES[release or installed_release() or TESTED_RELEASE]


def calibrated(
    measured: Sequence[str], source: Source, overrides: dict[str, Any], messenger: Messenger
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Returns the overrides with what the measurements set, and what to say of that."""
    if not measured:
        return overrides, ()
    measurements = [read_measurement(path) for path in measured]
    job = make_job(read_config({} if _is_folder(source) else source, overrides))
    chips = [each.device for each in measurements if each.device in CLUSTERS]
    chip = job.hardware.device.if_known() or next(iter(chips), DEFAULT_DEVICE)
    usable = [each for each in measurements if each.device in (None, chip)]
    for other in measurements:
        if other.device not in (None, chip):
            messenger.warn(
                f"{other.path} was measured on a {other.device}, and this job is for a {chip}, so it is set aside"
            )
    if not usable:
        return overrides, ("nothing was measured on this chip, so every rate is assumed",)
    calibration = calibrate(cluster_of(job.changed({job.hardware.device: chip})), usable)
    return cluster_values({"device": chip, **calibration.settings}) | overrides, calibration.notes


def _is_folder(source: Source) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def sized_job(source: Source, options: SizingOptions, cluster: ClusterOptions, messenger: Messenger) -> SizedJob:
    """A model's folder stands for the config that `init` would write for it."""
    overrides = _cluster_settings(cluster) | dict(options.overrides)
    overrides, notes = calibrated(cluster.measured, source, overrides, messenger)
    world_size = options.world_size
    is_folder = _is_folder(source)
    if is_folder:
        world_size = world_size or cluster_size(make_job(read_config({}, overrides))) or _ONE_HOST
        starter = Starter(Path(str(source)), options.task or "finetune", release_for_starter(), options.seq_length)
        source = start(starter, world_size, options.global_batch, overrides).tree
    elif options.task or options.seq_length:
        raise UsageError("--task and --seq-length are for a model folder; in a config, use --set")
    config = with_own_settings(read_config(source), ignore=options.ignore)
    job = make_job(read_config(config, overrides), mindformers=installed_release(), sources=own_sources())
    if cluster.memory_cap and not job.device.max_memory.key:
        advice = "for a card of another size, set `msctx.cluster.memory`"
        raise UsageError(f"this file's trainer cannot be given a limit such as --memory-cap; {advice}")
    if cluster.memory_cap:
        overrides = job.edits({job.device.max_memory: cluster.memory_cap}) | overrides
    raise_reading_errors(job.with_values(overrides))
    return SizedJob(config, overrides, world_size or cluster_size(job), is_folder, notes)


def _cluster_settings(cluster: ClusterOptions) -> dict[str, Any]:
    detected = detected_settings(discover().devices) if cluster.detect else {}
    flags = {"device": cluster.device, "nodes": cluster.nodes, "devices_per_node": cluster.devices_per_node}
    return cluster_values(detected) | cluster_values(flags)
