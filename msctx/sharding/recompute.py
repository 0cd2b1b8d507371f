"""Recomputation in PyNative mode.

MindSpore's own draws other dropout masks the second time, gives no gradient to tensors inside a tuple, and none to a
weight that is unfrozen later. This stands on it, and fixes the three.
"""

from typing import Any

import mindspore as ms
from mindspore import nn

from msctx.sharding.axis import Tensor
from msctx.sharding.cells import Cell, is_float, map_tensors, override, tensors_in
from msctx.sharding.randomness import RandomSnapshot


class _OneCall(nn.Cell):  # type: ignore[misc]
    """A call of `cell`, as a function from float tensors to float tensors."""

    def __init__(self, cell: Cell, arguments: tuple[Any, Any]) -> None:
        super().__init__(auto_prefix=False)
        self.cell = cell
        override(self, "arguments", arguments)
        self.moment = RandomSnapshot()
        self.outputs: list[Any] = []

    def check_names_and_refresh_name(self) -> None:
        """The parameters keep the names that they have in the network."""

    def construct(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = _with_floats(self.arguments, inputs)
        if self.outputs:
            with self.moment.replayed():
                return _floats(self.cell.construct(*args, **kwargs))
        output = self.cell.construct(*args, **kwargs)
        self.outputs.append(output)
        return _floats(output)


def is_recomputed_by_mindspore(cell: Cell) -> bool:
    """`cell.recompute()` keeps the cell's method as it was then, which would pass over what sharding adds."""
    return cell._recompute_cell is not None


def recompute(cell: Cell) -> None:
    def run(*args: Any, **kwargs: Any) -> Any:
        call = _OneCall(cell, (args, kwargs))
        results = ms.recompute(call, *_floats((args, kwargs)))
        output = call.outputs[0]
        call.outputs[0] = None
        return _with_floats(output, results)

    if not is_recomputed_by_mindspore(cell):
        cell.recompute()  # for `ms.jit`
    override(cell, "_recompute_cell", run)  # what a cell calls in place of `construct`, while gradients are recorded
    cell._cells.pop("_recompute_cell", None)


def _floats(value: Any) -> tuple[Tensor, ...]:
    return tuple(tensor for tensor in tensors_in(value) if is_float(tensor))


def _with_floats(value: Any, floats: tuple[Tensor, ...]) -> Any:
    remaining = iter(floats)
    return map_tensors(lambda tensor: next(remaining) if is_float(tensor) else tensor, value)
