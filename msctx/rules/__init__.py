"""Config + facts -> diagnostics. One file a family, one function a rule."""

import os
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

from msctx.config import Source, read_config
from msctx.config.loading import with_own_settings
from msctx.diagnostics import ConfigError
from msctx.layout.job import Job
from msctx.rules.engine import READING_CODES as READING_CODES
from msctx.rules.engine import NotChecked as NotChecked
from msctx.rules.engine import Report as Report
from msctx.rules.engine import check_job as check_job
from msctx.rules.rule import RULES as RULES
from msctx.schema.options import RELEASES

# The order is the order of causes: a wrong world size can explain a wrong batch, but not the reverse.
FAMILIES = (
    *("options", "world", "tensor", "pipeline", "experts", "batch", "optimizer"),
    *("inference", "checkpoints", "pynative", "sharding", "memory", "overrides"),
)
for _family in FAMILIES:
    import_module(f"{__name__}.{_family}")


def check(
    source: Source,
    *,
    overrides: Mapping[str, Any] | None = None,
    world_size: int | None = None,
    mindspore: str | None = None,
    device: str | None = None,
    ignore: Iterable[str] = (),
) -> Report:
    """Find a config's mistakes without MindSpore. However bad the config, this reports and never raises.

    `mindspore` is a release such as "2.9", `device` a chip such as "910B3", and `ignore` names rules.
    """
    if mindspore is not None and mindspore not in RELEASES:
        raise ValueError(f"mindspore is {mindspore!r}; expected one of {', '.join(RELEASES)}")
    if world_size is not None and world_size < 1:
        raise ValueError(f"world_size is {world_size}; expected 1 or more")
    try:
        config = with_own_settings(read_config(source, overrides), ignore=ignore, device=device)
    except ConfigError as error:
        return Report(os.fspath(source) if isinstance(source, str | os.PathLike) else None, error.diagnostics)
    return check_job(Job(config, world_size, RELEASES.get(mindspore or ""), uses_every_section=True))
