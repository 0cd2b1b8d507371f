"""MindSpore's random numbers: the same on ranks that hold the same tensor, and different on the others."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import mindspore as ms
import numpy as np

from msctx.sharding.axis import Axis

# `ops` functions take their seeds from this module's variables, and `mint` ones from the default generator.
_ops_seeds: Any = import_module("mindspore.common.seed")


@dataclass(frozen=True)
class Stream:
    seed: int | None
    operators: dict[tuple[str, int], int]
    generator: Any

    @classmethod
    def current(cls) -> "Stream":
        return cls(_ops_seeds._GLOBAL_SEED, dict(_ops_seeds._KERNEL_SEED), ms.get_rng_state())

    def resume(self) -> None:
        _ops_seeds._GLOBAL_SEED = self.seed
        _ops_seeds._KERNEL_SEED = dict(self.operators)
        ms.set_rng_state(self.generator)


@dataclass(frozen=True)
class _Regions:
    entered: int = 0  # so that each region draws other numbers
    set_aside: dict[Axis, Stream] = field(default_factory=dict)  # the shared stream of each open region


_regions = _Regions()


def set_seed(seed: int) -> None:
    random.seed(seed)
    ms.set_seed(seed)  # NumPy's and the datasets' too
    ms.manual_seed(seed)


def branch(*key: object) -> None:
    """Go on with a stream that depends on this one and on `key`. Datasets and NumPy keep their seeds."""
    seed = random.Random(repr((_ops_seeds._GLOBAL_SEED, *key))).randrange(1, 2**31 - 1)
    _ops_seeds._GLOBAL_SEED = seed
    _ops_seeds._KERNEL_SEED = {}
    ms.manual_seed(seed)


def operator_seeds(name: str) -> tuple[int, int]:
    """Returns the next pair of seeds of this rank's stream, as a new operator would get them."""
    first, second = _ops_seeds._get_graph_seed(0, name)
    return first, second


def is_split(axis: Axis) -> bool:
    return axis in _regions.set_aside


def set_split(axis: Axis, split: bool) -> None:
    """Where tensors are split along `axis` each rank has a stream of its own, and the shared one waits."""
    global _regions
    set_aside = dict(_regions.set_aside)
    if split and axis not in set_aside:
        _regions = _Regions(_regions.entered + 1, set_aside | {axis: Stream.current()})
        branch(_regions.entered, axis.index)
    elif not split and axis in set_aside:
        set_aside.pop(axis).resume()
        _regions = replace(_regions, set_aside=set_aside)


@contextmanager
def splitting(axis: Axis, split: bool) -> Iterator[None]:
    before = is_split(axis)
    set_split(axis, split)
    try:
        yield
    finally:
        set_split(axis, before)


class RandomSnapshot:
    """The streams as they are now, to draw the same numbers again later."""

    def __init__(self) -> None:
        self._stream = Stream.current()
        self._regions = _regions

    def resume(self) -> None:
        global _regions
        self._stream.resume()
        _regions = self._regions

    @contextmanager
    def replayed(self) -> Iterator[None]:
        now = RandomSnapshot()
        self.resume()
        try:
            yield
        finally:
            now.resume()


def state() -> dict[str, Any]:
    """Returns the state of MindSpore, NumPy and Python, as JSON can hold it."""
    stream = Stream.current()
    numpy = np.random.get_state()
    operators = [[*key, value] for key, value in stream.operators.items()]
    return {
        "mindspore": [stream.seed, operators, stream.generator.asnumpy().tolist(), _regions.entered],
        "numpy": [numpy[0], numpy[1].tolist(), *numpy[2:]],
        "python": random.getstate(),
    }


def set_state(saved: dict[str, Any]) -> None:
    global _regions
    seed, operators, generator, entered = saved["mindspore"]
    Stream(seed, {(name, first): value for name, first, value in operators}, ms.Tensor(generator, ms.uint8)).resume()
    _regions = _Regions(entered)
    np.random.set_state(tuple(saved["numpy"]))
    version, words, gaussian = saved["python"]
    random.setstate((version, tuple(words), gaussian))
