"""Gives a script that imports MindFormers' `build_context` ours instead, with no edit."""

import os
from collections.abc import Callable, MutableMapping
from functools import wraps
from typing import Any

from msctx.system.imports import after_import, replace_everywhere


def substitute_builder() -> None:
    after_import("mindformers", lambda _: replace_everywhere("mindformers", "build_context", _ours_in_place_of))


def _ours_in_place_of(theirs: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(theirs)
    def build_context(config: Any) -> Any:
        from msctx.runtime import bridge, build
        from msctx.runtime.log import logger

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
