"""ZeRO and mixed precision in PyNative mode: a cell's code sees whole weights, while its parameters stay slices.

The gathering is one step of the computation, whose gradient is a reduce-scatter. So MindSpore's own differentiation
finds the gradients of the slices, in any training loop.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from itertools import groupby
from typing import Any

import mindspore as ms
from mindspore import ops
from mindspore.common.api import _pynative_executor

from msctx.sharding.axis import Axis, Tensor, unpacked, unpacked_means, with_gradient
from msctx.sharding.cells import Cell, around, is_float, map_tensors, override, own_parameters
from msctx.sharding.placement import Parameter


class Gatherer:
    """One for a network. `dims` has, by id, each parameter that it serves and the dim of its slices, or None."""

    def __init__(self, axis: Axis, dims: Mapping[int, int | None], dtype: Any, *, frees: bool) -> None:
        self._axis, self._dims, self._dtype, self._frees = axis, dims, dtype, frees
        self._gathered: dict[int, Tensor] = {}
        self._running_cells = 0

    def serve(self, cell: Cell, unit: Sequence[Parameter]) -> None:
        """`unit` holds the parameters that are gathered together whenever this cell runs."""
        is_served = any(id(parameter) in self._dims for parameter in own_parameters(cell).values())
        casts_inputs = is_served and self._dtype is not None and not cell._cells
        if is_served:
            override(cell, "_params", _Parameters(cell._params, self._as_seen))

        def run(construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if casts_inputs:
                args, kwargs = map_tensors(self._cast, (args, kwargs))
            with self._running([each for each in unit if id(each) not in self._gathered]):
                return construct(*args, **kwargs)

        around(cell, run)

    def _as_seen(self, parameter: Parameter) -> Tensor:
        """Outside a computation it is the parameter itself, so that a script can freeze or inspect it."""
        if id(parameter) in self._gathered:
            return self._gathered[id(parameter)]
        if id(parameter) in self._dims and (self._running_cells or _pynative_executor.grad_flag()):
            return self._wholes([parameter])[0]  # such as a tied weight, outside its unit
        return parameter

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

    def _wholes(self, parameters: list[Parameter]) -> list[Tensor]:
        """One collective for each run of parameters of one kind."""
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
            rows = self._axis.join(self._cast(ops.cat([part.reshape(1, -1) for part in parts], 1)), 0)
            wholes = []
            for part, parameter, columns in zip(parts, parameters, unpacked(rows, parts), strict=True):
                dim = self._dims[id(parameter)] or 0
                by_rank = ops.movedim(columns.reshape(-1, *part.shape), 0, dim)
                wholes.append(by_rank.reshape(*part.shape[:dim], -1, *part.shape[dim + 1 :]))
            return tuple(whole.contiguous() for whole in wholes)

        return join

    def _scatterer(self, parameters: list[Parameter]) -> Callable[..., tuple[Tensor, ...]]:
        def scatter(*gradients: Tensor) -> tuple[Tensor, ...]:
            ranks, rows = self._axis.size, []
            for gradient, part in zip(gradients, parameters, strict=True):
                dim = self._dims[id(part)] or 0
                by_rank = ops.movedim(gradient.reshape(*part.shape[:dim], ranks, *part.shape[dim:]), dim, 0)
                rows.append(by_rank.reshape(ranks, -1).astype(ms.float32))
            return unpacked_means(self._axis.sum_and_slice(ops.cat(rows, 1)), parameters, ranks)

        return scatter


class _Parameters(OrderedDict[str, Any]):
    """A cell's table of parameters. `cell.weight` looks one up, while `get_parameters` goes through the items."""

    def __init__(self, parameters: Mapping[str, Any], as_seen: Callable[[Parameter], Tensor]) -> None:
        super().__init__(parameters)
        self._as_seen = as_seen

    def __getitem__(self, name: str) -> Tensor:
        return self._as_seen(super().__getitem__(name))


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
