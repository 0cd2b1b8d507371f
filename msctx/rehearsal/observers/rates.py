"""Computes learning rates with MindFormers' own schedules. A simulated device computes nothing, so a fork does it."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import mindspore
from mindformers.core.lr import build_lr

from msctx.system.imports import replace_everywhere

_SECONDS = 60


class RateCalculator:
    """Make it before the rank sets its device."""

    def __init__(self) -> None:
        self.sections: dict[int, dict[str, Any]] = {}  # from which each schedule was built, by its id
        self.pipe, other_end = Pipe()
        if os.fork() == 0:
            self.pipe.close()
            _serve(other_end)
        other_end.close()
        replace_everywhere("mindformers", "build_lr", self._keeping_section)

    def rates(self, schedule: Any, steps: Sequence[int]) -> list[float] | None:
        """The steps count from 0. Returns None for a schedule that the fork cannot build."""
        if id(schedule) not in self.sections:
            return None
        with suppress(OSError, EOFError):
            self.pipe.send((self.sections[id(schedule)], steps))
            if self.pipe.poll(_SECONDS):
                rates: list[float] | None = self.pipe.recv()
                return rates
        return None

    def _keeping_section(self, build: Callable[..., Any]) -> Callable[..., Any]:
        def built(config: Any = None, *args: Any, **kwargs: Any) -> Any:
            section = dict(config or {})
            schedule = build(config, *args, **kwargs)
            self.sections[id(schedule)] = section
            return schedule

        return built


def _serve(pipe: Connection) -> None:
    try:
        while True:
            pipe.send(_computed(*pipe.recv()))
    finally:
        os._exit(0)


def _computed(section: dict[str, Any], steps: Sequence[int]) -> list[float] | None:
    for name in ("MS_SIMULATION_LEVEL", "RANK_SIZE", "RANK_ID"):
        os.environ.pop(name, None)
    with suppress(Exception):  # a class of the user's may need what only the rank has
        mindspore.set_device("CPU")
        schedule = build_lr(section)
        return [float(schedule.construct(mindspore.Tensor(step, mindspore.int32)).asnumpy()) for step in steps]
    return None
