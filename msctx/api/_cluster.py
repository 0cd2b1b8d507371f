"""The job that `estimate` and `search` size: a config or a model's folder, on a cluster that the options describe."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msctx.api._common import listed, require_choice, require_counts, rule_names
from msctx.authoring.search.start import start
from msctx.authoring.starter import TASKS, Starter
from msctx.config import Config, Source, UnknownValue, read_config
from msctx.config.loading import cluster_values, with_own_settings
from msctx.config.schema.releases import MINDFORMERS_RELEASES, RELEASES, TESTED_RELEASE
from msctx.diagnostics import MsctxError, UsageError
from msctx.dialects import make_job
from msctx.host.topology import discover
from msctx.job.registry import installed_release, own_sources
from msctx.rules.engine import raise_reading_errors
from msctx.sizing.cluster import CLUSTERS, DEFAULT_DEVICE, cluster_of, cluster_size, detected_settings
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger

STARTER_RELEASES = MINDFORMERS_RELEASES[MINDFORMERS_RELEASES.index("1.6") :]

_ONE_HOST = 8


@dataclass(frozen=True)
class Sized:
    config: Config  # as it was written
    overrides: dict[str, Any]
    world_size: int | None
    is_folder: bool


def starter_of(
    folder: Pathlike, task: str, seq_length: int | None, data: str | None = None, release: str | None = None
) -> Starter:
    require_choice("task", task, TASKS)
    require_choice("mindformers", release, STARTER_RELEASES)
    require_counts(seq_length=seq_length)
    return Starter(Path(folder), task, RELEASES[release or installed_release() or TESTED_RELEASE], seq_length, data)


def cluster_settings(
    device: str | None, nodes: int | None, devices_per_node: int | None, *, detect: bool
) -> dict[str, Any]:
    flags = {"device": device, "nodes": nodes, "devices_per_node": devices_per_node}
    return cluster_values(detected_settings(discover().devices) if detect else {}) | cluster_values(flags)


def calibrated(
    measured: Pathlike | Iterable[Pathlike], source: Source, overrides: dict[str, Any], messenger: Messenger
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The overrides with what the measurements set, and what to say of that."""
    if not listed(measured):
        return overrides, ()
    from msctx.api._measurements import read_measurement
    from msctx.sizing.calibration import calibrate

    measurements = [read_measurement(path) for path in listed(measured)]
    job = make_job(read_config({} if _is_folder(source) else source, overrides))
    chips = [each.device for each in measurements if each.device in CLUSTERS]
    chip = job.hardware.device.if_known() or next(iter(chips), DEFAULT_DEVICE)
    usable = [each for each in measurements if each.device in (None, chip)]
    for other in measurements:
        if other.device in (None, chip):
            continue
        messenger.warn(
            f"{other.path} was measured on a {other.device}, and this job is for a {chip}, so it is set aside"
        )
    if not usable:
        return overrides, ("nothing was measured on this chip, so every rate is assumed",)
    calibration = calibrate(cluster_of(job.changed({job.hardware.device: chip})), usable)
    return cluster_values({"device": chip, **calibration.settings}) | overrides, calibration.notes


def _is_folder(source: Source) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def sized(
    source: Source,
    overrides: dict[str, Any],
    world_size: int | None,
    global_batch: int | None,
    ignore: Iterable[str],
    task: str | None,
    seq_length: int | None,
    memory_cap: str | None,
) -> Sized:
    """A model's folder stands for the config that `init` would write for it."""
    require_counts(world_size=world_size, global_batch=global_batch)
    is_folder = _is_folder(source)
    if is_folder:
        world_size = world_size or cluster_size(make_job(read_config({}, overrides))) or _ONE_HOST
        source = start(
            starter_of(str(source), task or "finetune", seq_length), world_size, global_batch, overrides
        ).tree
    elif task or seq_length:
        raise UsageError("--task and --seq-length are for a model folder; in a config, use --set")
    config = with_own_settings(read_config(source), ignore=rule_names(ignore))
    job = make_job(read_config(config, overrides), mindformers=installed_release(), sources=own_sources())
    if memory_cap:
        overrides = job.edits({job.device.max_memory: memory_cap}) | overrides
    raise_reading_errors(job.with_values(overrides))
    return Sized(config, overrides, world_size or cluster_size(job), is_folder)


@contextmanager
def naming_missing_values() -> Iterator[None]:
    try:
        yield
    except UnknownValue as missing:
        raise MsctxError(
            f"no estimate: `{missing}` has no usable value; set it, or `pretrained_model_dir`"
        ) from missing
