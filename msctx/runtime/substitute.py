"""Gives a script that imports MindFormers' `build_context` ours instead, with no edit."""

import os
from collections.abc import Callable, Mapping, MutableMapping
from functools import wraps
from typing import TYPE_CHECKING, Any

from msctx.system.imports import after_import, replace_everywhere

if TYPE_CHECKING:
    from msctx.job import Job

_PYNATIVE_TRAINER = "mindformers.pynative.trainer.trainer"


def substitute_builder() -> None:
    after_import("mindformers", lambda _: replace_everywhere("mindformers", "build_context", _ours_in_place_of))
    after_import(_PYNATIVE_TRAINER, _watch_trainer)


def _watch_trainer(module: Any) -> None:
    """MindFormers 2's PyNative trainer calls no builder. So its ranks are bound first, and compared once they join."""
    make = module.Trainer.__init__
    join = module.init_process_group
    jobs: list[Job] = []

    @wraps(make)
    def made(trainer: Any, config: Any = None, *args: Any, **kwargs: Any) -> None:
        from msctx.runtime.build import bind_without_building

        jobs[:] = [bind_without_building(config)] if isinstance(config, str | Mapping) else []
        make(trainer, config, *args, **kwargs)

    @wraps(join)
    def joined(*args: Any, **kwargs: Any) -> None:
        from msctx.runtime.agreement import compare_configs

        join(*args, **kwargs)
        if os.environ.get("MS_SIMULATION_LEVEL"):
            return
        for job in jobs:
            if job.own.compare_ranks.value:
                compare_configs(job.config, job.world_size)

    module.Trainer.__init__ = made
    module.init_process_group = joined


def _ours_in_place_of(theirs: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(theirs)
    def build_context(config: Any) -> Any:
        from msctx.runtime import bridge, build
        from msctx.system.log import logger

        # Their builder passes a second call over, and it alone can write the ranks back into other objects.
        if bridge.has_context() or not isinstance(config, MutableMapping):
            return theirs(config)
        overrides = build.substitute_overrides(config)
        if refusal := bridge.untested_release() or build.refusal(config, overrides):
            logger.warning("MindFormers' own build_context stays in place, because %s", refusal)
            return theirs(config)
        if os.environ.get("RANK_ID", "0") == "0":
            logger.info("this script gets msctx's build_context; `--keep-builder` leaves MindFormers' in place")
        build.build_context(config, overrides=overrides)
        return bridge.singleton()

    return build_context
