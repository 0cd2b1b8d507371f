"""Finds the mistakes in a job. The engine is here, and the rules are in `topics`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from msctx.config import Config, Source, read_config
from msctx.config.loading import with_own_settings
from msctx.config.schema.options import RELEASES
from msctx.config.schema.releases import MINDFORMERS_RELEASES
from msctx.diagnostics import ConfigError, Diagnostic, Origin, UsageError
from msctx.dialects import make_job
from msctx.job import Job
from msctx.job.registry import installed_release, own_sources
from msctx.rules.engine import READING_CODES as READING_CODES
from msctx.rules.engine import NotChecked as NotChecked
from msctx.rules.engine import Report as Report
from msctx.rules.engine import check_job as check_job
from msctx.rules.rule import RULES as RULES


@dataclass(frozen=True)
class Topic:
    title: str
    depends_on_layout: bool = False  # whether another layout can fix or break what its rules find


# The order is the order of causes: a wrong world size can explain a wrong batch, but not the reverse.
TOPICS = {
    "options": Topic("Options", depends_on_layout=True),
    "pynative_fields": Topic("PyNative fields"),
    "classes": Topic("Classes"),
    "values": Topic("Values"),
    "schedules": Topic("Learning rate"),
    "model": Topic("Model"),
    "folder": Topic("Model folder"),
    "world": Topic("World size", depends_on_layout=True),
    "tensor": Topic("Tensor and context parallelism", depends_on_layout=True),
    "pipeline": Topic("Pipeline", depends_on_layout=True),
    "experts": Topic("Experts", depends_on_layout=True),
    "batch": Topic("Batch", depends_on_layout=True),
    "optimizer": Topic("Optimizer sharding", depends_on_layout=True),
    "mixes": Topic("Features together", depends_on_layout=True),
    "inference": Topic("Inference", depends_on_layout=True),
    "data": Topic("Data"),
    "labels": Topic("Labels and end tokens"),
    "files": Topic("Files"),
    "weights": Topic("Weights"),
    "checkpoints": Topic("Checkpoints", depends_on_layout=True),
    "pynative": Topic("PyNative layouts", depends_on_layout=True),
    "pynative_training": Topic("PyNative training"),
    "sharding": Topic("Sharding policies", depends_on_layout=True),
    "memory": Topic("Memory", depends_on_layout=True),
    "overrides": Topic("Changed values", depends_on_layout=True),
    "patterns": Topic("Name patterns"),
    "guards": Topic("Constructors"),
    "keys": Topic("Keys without effect"),
}
for _topic in TOPICS:
    import_module(f"{__name__}.topics.{_topic}")

BESIDE_THE_LAYOUT = tuple(code for code, rule in RULES.items() if not TOPICS[rule.topic].depends_on_layout)


@dataclass(frozen=True)
class CheckOptions:
    """What is known of a job beside its config."""

    overrides: Mapping[str, Any] | None = None
    world_size: int | None = None
    mindspore: str | None = None
    mindformers: str | None = None
    device: str | None = None
    ignore: Sequence[str] = ()
    register_paths: Sequence[str | os.PathLike[str]] = ()

    def job_of(self, source: Source) -> Job:
        config = with_own_settings(read_config(source, self.overrides), ignore=self.ignore, device=self.device)
        return whole_job(config, self.world_size, self.mindspore, self.mindformers, self.register_paths)


def check(
    source: Source,
    *,
    overrides: Mapping[str, Any] | None = None,
    world_size: int | None = None,
    mindspore: str | None = None,
    device: str | None = None,
    ignore: Iterable[str] = (),
    mindformers: str | None = None,
    register_paths: Iterable[str | os.PathLike[str]] = (),
) -> Report:
    """Find a config's mistakes without MindSpore. However bad the config, this reports and never raises.

    `mindspore` and `mindformers` are releases such as "2.9" and "1.9", `device` a chip such as "910B3", and `ignore`
    names rules. `register_paths` are the folders and scripts in which your own classes are registered.
    """
    options = CheckOptions(overrides, world_size, mindspore, mindformers, device, tuple(ignore), tuple(register_paths))
    return report_on(source, options)


def report_on(source: Source, options: CheckOptions, judge: Callable[[Job], Report] = check_job) -> Report:
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    try:
        return judge(options.job_of(source))
    except ConfigError as error:
        return Report(path, error.diagnostics)
    except UsageError:
        raise
    except Exception as error:  # one file must not end the check of the others
        message = f"msctx failed on this config, so it is not checked: {type(error).__name__}: {error}"
        origin = Origin.of_config(path)
        return Report(path, (Diagnostic("internal-error", "error", "", message, "please report this", origin),))


def whole_job(
    config: Config,
    world_size: int | None = None,
    mindspore: str | None = None,
    mindformers: str | None = None,
    register_paths: Iterable[str | os.PathLike[str]] = (),
) -> Job:
    """The job as MindFormers' trainer would run it, with every section."""
    for name, release, known in (
        ("mindspore", mindspore, RELEASES),
        ("mindformers", mindformers, MINDFORMERS_RELEASES),
    ):
        if release is not None and release not in known:
            raise UsageError(f"{name} is {release!r}; expected one of {', '.join(known)}")
    if world_size is not None and (type(world_size) is not int or world_size < 1):
        raise UsageError(f"world_size is {world_size}; expected 1 or more")
    return make_job(
        config,
        world_size,
        mindspore=RELEASES.get(mindspore or ""),
        uses_every_section=True,
        mindformers=mindformers or installed_release(),
        sources=own_sources(register_paths),
    )
