"""Every place in which a cell keeps a parameter: under a name, or inside a tuple, a list or a dict."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import mindspore as ms
from mindspore import nn

from msctx.sharding.cells import Cell, own_parameters

Parameter = Any
_MOST_DEPTH = 3


def containers(cell: Cell) -> dict[str, Any]:
    """Returns the attributes that are containers and hold a parameter."""
    attributes = {**vars(cell), **dict(cell._params_list.items())}
    return {
        name: each for name, each in attributes.items() if name not in _of_any_cell() and any(True for _ in _in(each))
    }


def held_parameters(cell: Cell) -> list[Parameter]:
    inside = (parameter for container in containers(cell).values() for parameter in _in(container))
    return list({id(each): each for each in (*own_parameters(cell).values(), *inside)}.values())


def rebind(cell: Cell, new: Mapping[int, Parameter]) -> None:
    """Wherever the cell holds a parameter whose id is in `new`, it holds that one instead."""
    for name, parameter in own_parameters(cell).items():
        cell._params[name] = new.get(id(parameter), parameter)
    for name, container in containers(cell).items():
        table = cell.__dict__ if name in vars(cell) else cell._params_list
        table[name] = mapped(lambda each: new.get(id(each), each), container)


def mapped(function: Callable[[Parameter], Any], value: Any) -> Any:
    """The container with `function` of each parameter. If that changes none, it is the container itself."""
    if isinstance(value, ms.Parameter):
        return function(value)
    if not isinstance(value, tuple | list | dict):
        return value
    before = list(value.values() if isinstance(value, dict) else value)
    after = [mapped(function, item) for item in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, after, strict=True))
    if isinstance(value, ms.ParameterTuple) and not all(isinstance(item, ms.Parameter) for item in after):
        return tuple(after)
    return value._make(after) if hasattr(value, "_make") else type(value)(after)


def hidden_parameters(cell: Cell) -> Iterator[tuple[str, Parameter]]:
    """Yields the parameters inside other objects and functions, where `rebind` cannot reach them."""
    for name, value in vars(cell).items():
        if name not in _of_any_cell():
            yield from ((name, each) for each in _hidden_in(value, _MOST_DEPTH, is_hidden=False))


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _in(value: Any) -> Iterator[Parameter]:
    if isinstance(value, ms.Parameter):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in _items(value):
            yield from _in(item)


def _hidden_in(value: Any, depth: int, *, is_hidden: bool) -> Iterator[Parameter]:
    if isinstance(value, ms.Parameter) and is_hidden:
        yield value
    elif isinstance(value, tuple | list | dict) and depth:
        for item in _items(value):
            yield from _hidden_in(item, depth - 1, is_hidden=is_hidden)
    elif depth:
        for item in _referents(value):
            yield from _hidden_in(item, depth - 1, is_hidden=True)


def _referents(value: Any) -> list[Any]:
    if isinstance(value, partial):
        return [*value.args, *value.keywords.values()]
    if isinstance(value, FunctionType):
        with suppress(ValueError):  # a variable that is not set yet
            return [*(each.cell_contents for each in value.__closure__ or ()), *(value.__defaults__ or ())]
    if isinstance(value, nn.Cell | ms.Tensor | type | ModuleType) or type(value).__module__.startswith("msctx"):
        return []
    return list(getattr(value, "__dict__", {}).values())


@cache
def _of_any_cell() -> frozenset[str]:
    return frozenset(vars(nn.Cell()))
