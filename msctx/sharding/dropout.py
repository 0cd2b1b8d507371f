"""Tells the random streams where a network's tensors are split over the tensor-parallel ranks."""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import mindspore as ms
from mindspore import mint, nn, ops

from msctx.diagnostics import SetupError
from msctx.sharding import randomness
from msctx.sharding.assignment import CellPlan
from msctx.sharding.axis import Axis, Tensor, is_simulated
from msctx.sharding.cells import Cell, around, override, tensors_in
from msctx.sharding.styles.tensor_parallel import Column, Row

_SEED_ATTRIBUTES = (("Seed0", "Seed1"), ("seed", "seed2"))


def draw_from_the_streams(cell: Cell) -> None:
    """nn.Dropout keeps a stream inside its kernel, which can be neither saved nor replayed."""
    if type(cell).construct is nn.Dropout.construct and "construct" not in vars(cell):
        override(cell, "construct", MethodType(_dropout, cell))


def reseed_operators(cell: Cell) -> None:
    """A random operator took its seeds when the cell was made, and so has the same ones on every rank."""
    for operator in (each for each in vars(cell).values() if isinstance(each, ops.Primitive)):
        for names in _SEED_ATTRIBUTES:
            if any(operator.attrs.get(name) for name in names):  # with none, it seeds itself
                for name, seed in zip(names, randomness.operator_seeds(operator.name), strict=True):
                    operator.add_prim_attr(name, seed)
                    setattr(operator, name, seed)


def _dropout(self: Cell, x: Tensor) -> Tensor:
    p = 1 - self.keep_prob if self.p is None else self.p
    return ops.dropout(x, float(p)) if self.training and p else x


def follow_splits(plans: Mapping[str, CellPlan], axis: Axis) -> None:
    """Dropout that is a function is taken to be split from a column layer to the next row layer of the same cell."""
    parents = {}
    for path, plan in plans.items():
        if isinstance(plan.cell, nn.Dropout | mint.nn.Dropout):
            _judge_by_input(plan.cell, axis)
        for style in plan.styles:
            if isinstance(style, Column | Row):
                _switch_after(plan.cell, style, axis, path)
                parent = _caller(path, plans)
                parents[id(parent)] = parent
    for parent in parents.values():
        _switch_back_after(parent, axis)


def _caller(path: str, plans: Mapping[str, CellPlan]) -> Cell:
    while path:
        path = path.rpartition(".")[0]
        if not isinstance(plans[path].cell, nn.CellList | nn.CellDict):
            break
    return plans[path].cell


def _switch_after(cell: Cell, style: Column | Row, axis: Axis, path: str) -> None:
    is_checked = style.split_input

    def run(construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_checked
        if not cell.training:
            return construct(*args, **kwargs)
        if not is_checked and _differs(tensors_in((args, kwargs))[0], axis):
            raise SetupError(
                f"the input of {path} differs between the tensor-parallel ranks. Give them the same data; "
                "and if a dropout function comes before it, make that an nn.Dropout cell"
            )
        is_checked = True
        output = construct(*args, **kwargs)
        randomness.set_split(axis, style.split_output)
        return output

    around(cell, run)


def _switch_back_after(cell: Cell, axis: Axis) -> None:
    def run(construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with randomness.splitting(axis, randomness.is_split(axis)):
            return construct(*args, **kwargs)

    around(cell, run)


def _judge_by_input(cell: Cell, axis: Axis) -> None:
    """A dropout cell shows its input, so the ranks compare that once."""
    is_split: bool | None = None

    def run(construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_split
        if not cell.training or cell.p == 0:
            return construct(*args, **kwargs)
        if is_split is None:
            tensor = tensors_in((args, kwargs))[0]
            says_nothing = bool(tensor.max() == tensor.min())  # as behind weights that start at one value
            is_split = _differs(tensor, axis) or (says_nothing and randomness.is_split(axis))
        with randomness.splitting(axis, is_split):
            return construct(*args, **kwargs)

    around(cell, run)


def _differs(tensor: Tensor, axis: Axis) -> bool:
    """Beyond the rounding by which kernels that are not deterministic may differ."""
    if is_simulated():
        return False
    tolerance = 1e-4 if tensor.dtype == ms.float32 else 1e-2
    with ms._no_grad():
        mine = tensor.astype(ms.float32)
        gap = axis.sum((axis.sum(mine) / axis.size - mine).abs().sum().reshape(1))
        return bool(gap > tolerance * axis.sum(mine.abs().sum().reshape(1)))
