"""ZeRO and mixed precision in PyNative mode: a cell's code sees whole weights, while its parameters stay slices.

The gathering is one step of the computation, whose gradient is a reduce-scatter. So MindSpore's own differentiation
finds the gradients of the slices, in any training loop.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, wraps
from itertools import groupby
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore.common.api import _pynative_executor

from msctx.sharding.axis import Axis, Tensor, uncast, unpacked, unpacked_means, with_gradient
from msctx.sharding.cells import Cell, around, is_float, map_tensors, override, own_methods, tensors_in
from msctx.sharding.checks import slice_use
from msctx.sharding.holders import containers, held_parameters, mapped
from msctx.sharding.placement import Parameter
from msctx.sharding.roll_call import Collective, roll_call
from msctx.sharding.zero.tags import Tags


class Gatherer:
    """Gathers one network's weights. `dims` has, by id, each parameter and the dim of its slices, or None."""

    def __init__(self, axis: Axis, dims: Mapping[int, int | None], dtype: Any, *, frees: bool) -> None:
        self._axis = axis
        self._dims = dict(dims)
        self._dtype = dtype
        self._frees = frees
        self._gathered: dict[int, Tensor] = {}
        self._running_cells = 0
        self._tags = Tags(axis)
        self.is_suspended = False

    def serve(self, cell: Cell, unit: Sequence[Parameter], path: str) -> None:
        """`unit` holds the parameters that are gathered together whenever this cell runs."""
        is_served = any(id(parameter) in self._dims for parameter in held_parameters(cell))
        casts_inputs = is_served and self._dtype is not None and not cell._cells
        if is_served:
            lists = {name: cell.__dict__.pop(name, each) for name, each in containers(cell).items()}
            override(cell, "_params_list", _AsSeen({**cell._params_list, **lists}, self, {}))
            override(cell, "_params", _AsSeen(cell._params, self, cell._params_list))
        for parameter in held_parameters(cell):
            self._tags.name(parameter, path)
        calls_roll = not path and any(dim is not None for dim in self._dims.values())

        def run(construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if calls_roll and not self.is_suspended:
                roll_call(Collective.FORWARD)
            if casts_inputs:
                args, kwargs = map_tensors(self._cast, (args, kwargs))
            with self._running([each for each in unit if id(each) not in self._gathered and not self.is_suspended]):
                return construct(*args, **kwargs)

        around(cell, run)
        for name in own_methods(cell):
            override(cell, name, self._computing(getattr(cell, name)))

    @contextmanager
    def suspended(self, wholes: Mapping[int, Parameter]) -> Iterator[None]:
        """While the cells hold `wholes`, by the ids of the slices that they replace, those are only cast."""
        stand_ins = [id(whole) for sliced, whole in wholes.items() if sliced in self._dims]
        self._dims |= dict.fromkeys(stand_ins)
        self.is_suspended = True
        try:
            yield
        finally:
            self.is_suspended = False
            for each in stand_ins:
                del self._dims[each]

    def as_seen(self, parameter: Parameter) -> Tensor:
        """Outside a computation it is the parameter itself, so that a script can freeze or inspect it."""
        if id(parameter) in self._gathered:
            return self._gathered[id(parameter)]
        if id(parameter) in self._dims and (self._running_cells or _pynative_executor.grad_flag()):
            return self._wholes([parameter])[0]  # such as a tied weight, outside its unit
        return parameter

    def _computing(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A method that is given data computes, as `construct` does. Any other only looks at the weights."""

        @wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            data = (*tensors_in((args, kwargs)), *args, *kwargs.values())
            has_data = any(
                isinstance(each, ms.Tensor | np.ndarray) and not isinstance(each, ms.Parameter) for each in data
            )
            with self._running([]) if has_data else nullcontext():
                return method(*args, **kwargs)

        return run

    @contextmanager
    def _running(self, unit: list[Parameter]) -> Iterator[None]:
        unit = sorted(unit, key=self._kind)
        wholes = self._wholes(unit)
        self._gathered.update(zip(map(id, unit), wholes, strict=True))
        self._running_cells += 1
        try:
            with self._not_saved(unit, wholes):
                yield
        finally:
            self._running_cells -= 1
            for parameter in unit:
                del self._gathered[id(parameter)]
        if not self._running_cells:
            self._tags.compare()

    def _not_saved(self, unit: list[Parameter], wholes: list[Tensor]) -> AbstractContextManager[Any]:
        """Where the backward pass needs a whole weight, it keeps only a way to gather it again."""
        if not unit or not self._frees or not _pynative_executor.grad_flag():
            return nullcontext()
        again = _Again(lambda: self._wholes(unit))
        shapes = {shape for whole in wholes for shape in (whole.shape, whole.shape[::-1])}
        known = {_address(whole): (number, whole.shape, whole.stride()) for number, whole in enumerate(wholes)}

        def pack(tensor: Tensor) -> Any:
            # Asking for an address waits for the device, so the shape is tested first.
            if tensor.shape not in shapes or (entry := known.get(_address(tensor))) is None:
                return tensor
            number, shape, stride = entry
            if (tensor.shape, tensor.stride()) == (shape, stride):
                return lambda: again.wholes[number]
            if (tensor.shape[::-1], tensor.stride()[::-1]) == (shape, stride):
                return lambda: again.wholes[number].T
            return tensor

        return ms.saved_tensors_hooks(pack, _unpack)  # type: ignore[no-any-return]

    def _kind(self, parameter: Parameter) -> tuple[bool, bool, str]:
        return self._dims[id(parameter)] is not None, parameter.requires_grad, str(parameter.dtype)

    @uncast()
    def _wholes(self, parameters: list[Parameter]) -> list[Tensor]:
        """Uses one collective for each run of parameters of one kind."""
        wholes: list[Tensor] = []
        for (is_sliced, is_trained, _), run in groupby(parameters, self._kind):
            parts = list(run)
            if not is_sliced:
                wholes += map(self._cast, parts)
            elif is_trained:
                wholes += with_gradient(self._joiner(parts), self._scatterer(parts), *parts)
            else:
                wholes += self._joiner(parts)(*parts)
        return wholes

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.astype(self._dtype) if self._dtype is not None and is_float(tensor) else tensor

    def _joiner(self, parameters: list[Parameter]) -> Callable[..., tuple[Tensor, ...]]:
        def join(*parts: Tensor) -> tuple[Tensor, ...]:
            rows = self._tags.joined([part.reshape(1, -1) for part in parts], parameters[0], self._cast)
            wholes = []
            for part, parameter, columns in zip(parts, parameters, unpacked(rows, parts), strict=True):
                dim = self._dims[id(parameter)] or 0
                by_rank = ops.movedim(columns.reshape(-1, *part.shape), 0, dim)
                wholes.append(by_rank.reshape(*part.shape[:dim], -1, *part.shape[dim + 1 :]))
            return tuple(whole.contiguous() for whole in wholes)

        return join

    def _scatterer(self, parameters: list[Parameter]) -> Callable[..., tuple[Tensor, ...]]:
        def scatter(*gradients: Tensor) -> tuple[Tensor, ...]:
            ranks = self._axis.size
            rows = []
            for gradient, part in zip(gradients, parameters, strict=True):
                dim = self._dims[id(part)] or 0
                by_rank = ops.movedim(gradient.reshape(*part.shape[:dim], ranks, *part.shape[dim:]), dim, 0)
                rows.append(by_rank.reshape(ranks, -1).astype(ms.float32))
            means = unpacked_means(self._axis.sum_and_slice(ops.cat(rows, 1)), parameters, ranks)
            slice_use.note_scattered(parameters, means)
            return means

        return scatter


class _AsSeen(OrderedDict[str, Any]):
    """A cell's table of parameters, or of their containers. `cell.weight` looks one up, and `items` does not."""

    def __init__(self, entries: Mapping[str, Any], gatherer: Gatherer, first: Mapping[str, Any]) -> None:
        super().__init__(entries.items())
        self.gatherer = gatherer
        self._first = first

    def __getitem__(self, name: str) -> Any:
        if name in self._first:  # a ParameterTuple may have the name of one of its members
            return self._first[name]
        return mapped(self.gatherer.as_seen, super().__getitem__(name))


def gatherer_of(cell: Cell) -> Gatherer | None:
    return cell._params.gatherer if isinstance(cell._params, _AsSeen) else None


class _Again:
    """A unit's weights in the backward pass. They are freed with the last step that has saved one of them."""

    def __init__(self, gather: Callable[[], list[Tensor]]) -> None:
        self._gather = gather

    @cached_property
    def wholes(self) -> list[Tensor]:
        with ms._no_grad():
            return self._gather()


def _address(tensor: Tensor) -> tuple[int, int]:
    return tensor.untyped_storage().data_ptr(), tensor.storage_offset()


def _unpack(saved: Any) -> Tensor:
    return saved if isinstance(saved, ms.Tensor) else saved()
