"""Reads a Config into a Job, in the first dialect that describes it."""

import os
from collections.abc import Mapping

from msctx.config import Config
from msctx.config.schema.options import Release
from msctx.dialects.base import Dialect
from msctx.dialects.graph import Custom, Legacy, Mcore
from msctx.dialects.pynative import PyNative
from msctx.job import Job

DIALECTS: tuple[type[Dialect], ...] = (PyNative, Custom, Mcore, Legacy)


def make_job(
    config: Config,
    ranks: int | None = None,
    *,
    mindspore: Release | None = None,
    mindformers: str | None = None,
    sources: tuple[str, ...] = (),
    on_its_host: bool = False,
    uses_every_section: bool = False,
    environ: Mapping[str, str] = os.environ,
) -> Job:
    """Without `mindformers`, a release that suits the config reads it. `sources` register the user's classes."""
    dialect = next(each for each in DIALECTS if each.describes(config))(config, mindformers, sources, ranks)
    return Job(
        config=config,
        dialect=dialect,
        registry=dialect.registry,
        components=dialect.components,
        task=dialect.task(),
        device=dialect.device(),
        parallelism=dialect.parallelism(),
        pipeline=dialect.pipeline(),
        batch=dialect.batch(),
        recompute=dialect.recompute(),
        optimizer=dialect.optimizer(),
        schedule=dialect.schedule(),
        data=dialect.data(),
        model=dialect.model(),
        checkpoints=dialect.checkpoints(),
        hardware=dialect.hardware(),
        own=dialect.own(),
        problems=(*config.problems, *dialect.problems),
        ranks=ranks,
        mindspore=mindspore,
        on_its_host=on_its_host,
        uses_every_section=uses_every_section,
        environ=environ,
        reread=_reread,
    )


def communicates(config: Config) -> bool:
    return bool(make_job(config).parallelism.enabled.if_known())


def _reread(job: Job, config: Config) -> Job:
    """A change may give the config another dialect, so that is chosen again."""
    return make_job(
        config,
        job.ranks,
        mindspore=job.mindspore,
        mindformers=job.dialect.mindformers,
        sources=job.registry.sources,
        on_its_host=job.on_its_host,
        uses_every_section=job.uses_every_section,
        environ=job.environ,
    )
