"""The state of whatever else a training loop keeps: a scheduler, a loss scaler, an average, a second optimizer."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import setitem
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from msctx.diagnostics import SetupError
from msctx.sharding.cells import Cell, named_buffers
from msctx.sharding.holders import held_parameters
from msctx.sharding.state.schedulers import schedulers_of
from msctx.system.log import logger

_MOST_DEPTH = 6


@dataclass(frozen=True)
class Leaf:
    """A tensor, which is filled in place; or a plain value, which `assign` replaces."""

    key: str
    value: Any
    assign: Callable[[Any], object]


class ExtraState:
    """`known` are the ids of what is saved already, to which these objects may refer.

    `saved` are the keys of the state that is being loaded.
    """

    def __init__(self, named: Mapping[str, Any], known: set[int], weights: list[Any], saved: Collection[str]) -> None:
        self._seen = set(known)
        self._weights = weights
        self._referred_to = {id(getattr(each, "optimizer", None)) for each in named.values()}
        self._loaders: list[Callable[[], object]] = []
        self.leaves: list[Leaf] = []
        for name, each in named.items():
            if not isinstance(name, str) or _is_plain(each, in_place=True):
                raise SetupError(
                    f"`others` takes objects by their names, not {name!r}: {each!r:.40}; use `extra` for that"
                )
            self.leaves += self._leaves(_prefix(name, each, saved), each, _unassignable, _MOST_DEPTH)

    def add_schedulers_of(self, optimizer: Cell) -> None:
        """Nobody expects to name them, and a forgotten one would warm up again."""
        found = [each for each in schedulers_of(optimizer) if id(each) not in self._seen]
        is_scheduled = any("initial_lr" in group for group in getattr(optimizer, "param_groups", ()))
        if is_scheduled and not schedulers_of(optimizer) and id(optimizer) not in self._referred_to:
            logger.warning("the optimizer has a scheduler that is not MindSpore's; name it in `others=` to keep it")
        inner = {id(each) for outer in found for each in getattr(outer, "_schedulers", ())}
        outer = sorted((each for each in found if id(each) not in inner), key=lambda each: type(each).__name__)
        for name, count in Counter(type(each).__name__ for each in outer).items():
            if count > 1:
                raise SetupError(f"the optimizer has {count} schedulers of the class {name}; name each in `others=`")
        for each in outer:
            self.leaves += self._leaves(f"schedulers/{type(each).__name__}", each, _unassignable, _MOST_DEPTH)

    def finish_loading(self) -> None:
        for load in self._loaders:
            load()

    def _leaves(self, key: str, value: Any, assign: Callable[[Any], object], depth: int) -> Iterator[Leaf]:
        if _is_plain(value, in_place=depth == _MOST_DEPTH):
            yield Leaf(key, value, assign)
        elif id(value) not in self._seen and not _is_code(value):
            self._seen.add(id(value))
            if isinstance(value, ms.Tensor | np.ndarray):
                yield Leaf(key, value, assign)
                return
            if not depth or not (isinstance(value, Mapping | list | tuple) or hasattr(value, "__dict__")):
                raise SetupError(f"cannot save {key}, a {type(value).__name__}; give its owner a `state_dict`")
            for name, member, assign_member in self._members(value):
                yield from self._leaves(f"{key}/{name}", member, assign_member, depth - 1)

    def _members(self, value: Any) -> Iterator[tuple[str, Any, Callable[[Any], object]]]:
        if isinstance(value, nn.Cell):
            yield from _members_of_cell(value)
        elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            state = dict(value.state_dict())
            self._loaders.append(partial(value.load_state_dict, state))
            yield from self._members(state)
        elif isinstance(value, Mapping):
            yield from ((str(name), each, partial(setitem, value, name)) for name, each in value.items())
        elif isinstance(value, list | tuple):
            names = self._names_in(value)
            for place, each in enumerate(value):
                yield names[place], each, partial(setitem, value, place) if isinstance(value, list) else _unassignable
        else:
            yield from ((name, each, partial(setattr, value, name)) for name, each in vars(value).items())

    def _names_in(self, items: Any) -> list[str]:
        """A list with one tensor for each weight is named after the weights, which says how each is split."""
        shapes = [getattr(each, "shape", None) for each in items]
        for weights in (self._weights, [each for each in self._weights if each.requires_grad]):
            if shapes == [each.shape for each in weights]:
                return [each.name for each in weights]
        return [str(place) for place in range(len(items))]


def _prefix(name: str, value: Any, saved: Collection[str]) -> str:
    """A scheduler that has a name now may have been saved without one."""
    prefixes = (f"others/{name}", f"schedulers/{type(value).__name__}")
    return next((each for each in prefixes if any(key.startswith(f"{each}/") for key in saved)), prefixes[0])


def _members_of_cell(cell: Cell) -> Iterator[tuple[str, Any, Callable[[Any], object]]]:
    listed = dict(cell.parameters_and_names())
    unlisted = [each for each in held_parameters(cell) if all(each is not other for other in listed.values())]
    tensors = {**listed, **{each.name: each for each in unlisted}, **named_buffers(cell)}
    yield from ((name, each, _unassignable) for name, each in tensors.items())
    if not type(cell).__module__.startswith("mindspore."):  # such as a count of updates
        own = {name: each for name, each in vars(cell).items() if name not in vars(nn.Cell())}
        numbers = {name: each for name, each in own.items() if isinstance(each, int | float | ms.Tensor)}
        yield from ((name, each, partial(setattr, cell, name)) for name, each in numbers.items())


def _is_plain(value: Any, *, in_place: bool = False) -> bool:
    """Whether JSON holds it. A container that the caller holds must be filled `in_place`, member by member."""
    if isinstance(value, list | tuple) and not in_place:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | np.generic)


def _is_code(value: Any) -> bool:
    is_kept = isinstance(value, nn.Cell) or hasattr(value, "state_dict")
    return isinstance(value, ms.dtype.Type) or (callable(value) and not is_kept and _has_no_state(value))


def _has_no_state(function: Any) -> bool:
    return isinstance(function, type | partial | ms.ops.Primitive) or hasattr(function, "__qualname__")


def _unassignable(_value: Any) -> None:
    """Such a value stands in a tuple, or is filled in place."""
