"""Walking a network, wrapping its cells, and reaching the tensors in their arguments."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import wraps
from types import FunctionType, MethodType
from typing import Any

import mindspore as ms

Cell = Any


def walk(cell: Cell, path: str = "", ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Cell]]:
    """Yields each cell after its parent. One that stands at several paths comes once for each."""
    yield path, cell
    for name, child in cell._cells.items():
        if child is not None and id(child) not in (*ancestors, id(cell)):
            yield from walk(child, f"{path}.{name}".lstrip("."), (*ancestors, id(cell)))


def own_parameters(cell: Cell) -> dict[str, Any]:
    return {name: parameter for name, parameter in cell._params.items() if parameter is not None}


def stored_buffers(cell: Cell) -> dict[str, Any]:
    """Returns the buffers that belong in a checkpoint."""
    buffers = cell._buffers.items()
    return {name: each for name, each in buffers if each is not None and name not in cell._non_persistent_buffers_set}


def named_buffers(net: Cell) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): each for path, cell in walk(net) for name, each in stored_buffers(cell).items()
    }


def own_methods(cell: Cell) -> list[str]:
    """Lists the methods that its class has beyond MindSpore's, other than `construct`."""
    kinds = (kind for kind in type(cell).__mro__ if not kind.__module__.startswith(("mindspore.", "builtins")))
    names = {name for kind in kinds for name, each in vars(kind).items() if isinstance(each, FunctionType)}
    return sorted(name for name in names if not name.startswith("__") and not hasattr(ms.nn.Cell, name))


def override(cell: Cell, name: str, value: object) -> None:
    """Cell's own `__setattr__` would refuse a function in an operator's place."""
    object.__setattr__(cell, name, value)


@contextmanager
def overriding(cell: Cell, values: Mapping[str, object]) -> Iterator[None]:
    """Inside the block the cell's code sees these attributes, in place of its own or of its parameters."""
    attributes = cell.__dict__
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


@contextmanager
def evaluating(net: Cell) -> Iterator[None]:
    """No dropout and no gradients."""
    with in_evaluation_mode(net), ms._no_grad():
        yield


@contextmanager
def in_evaluation_mode(net: Cell) -> Iterator[None]:
    """Each cell gets its own mode back."""
    modes = [(cell, cell.training) for _, cell in walk(net)]
    net.set_train(False)
    try:
        yield
    finally:
        for cell, training in modes:  # parents come first, and would set their children's
            if cell.training != training:
                cell.set_train(training)


def around(cell: Cell, function: Callable[..., Any]) -> None:
    """The cell now computes `function(construct, *args, **kwargs)`, and keeps the signature that callers inspect."""
    construct = cell.construct

    def wrapper(_: Cell, /, *args: Any, **kwargs: Any) -> Any:
        return function(construct, *args, **kwargs)

    if isinstance(construct, MethodType):
        wraps(construct.__func__)(wrapper)
    override(cell, "construct", MethodType(wrapper, cell))


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """The same tuples, lists and dicts, with `function` of each tensor. One without tensors is not copied."""
    if isinstance(value, ms.Tensor):
        return function(value)
    if not tensors_in(value):
        return value
    if isinstance(value, dict):
        result = copy(value)
        for key, item in value.items():
            result[key] = map_tensors(function, item)
        return result
    items = [map_tensors(function, item) for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, ms.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    items = value if isinstance(value, tuple | list) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def is_float(value: object) -> bool:
    return isinstance(value, ms.Tensor) and bool(value.is_floating_point())
