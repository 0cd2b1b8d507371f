"""Attention split along the sequence, over the context-parallel ranks."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mindspore as ms

from msctx.diagnostics import SetupError
from msctx.sharding.axis import Axis
from msctx.sharding.style import Cell, Style, override, register_style


@register_style("sequence")
@dataclass(frozen=True)
class SplitSequence(Style):
    """Each rank attends from its share of the queries to all of the keys. Inputs and output stay whole.

    The cell's first argument is the queries, with the sequence on `dim`, as is its output. Keys and values
    are other arguments. Arguments named in `masks`, or else any with `mask` or `bias` in the name, are cut
    along their second-last dim. A cell that makes a causal mask of its own cannot be split this way.
    """

    dim: int = -2
    masks: tuple[str, ...] | None = None
    axis = "cp"

    def problems(self, cell: Cell, degree: int) -> Iterator[str]:
        names = list(inspect.signature(cell.construct).parameters)
        if missing := [name for name in self.masks or () if name not in names]:
            yield f"its construct has no argument {missing[0]}"
        if len([name for name in names if not self._is_mask(name)]) < 2:
            yield "its queries and keys are one argument; choose the cell whose construct takes them apart"

    def eager(self, cell: Cell, axis: Axis) -> None:
        attend, signature = cell.construct, inspect.signature(cell.construct)

        def attend_from_a_share(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            (first, queries), *others = bound.arguments.items()
            length = queries.shape[self.dim]
            if length % axis.size:
                raise SetupError(f"{length} queries do not split over {axis.size} context-parallel ranks; pad them")
            if not any(isinstance(value, ms.Tensor) and not self._is_mask(name) for name, value in others):
                raise SetupError(
                    f"{type(cell).__name__} got no keys apart from its queries, so they would be split too"
                )
            bound.arguments[first] = axis.split(queries, self.dim)
            for name, value in others:
                if isinstance(value, ms.Tensor):
                    has_rows = self._is_mask(name) and value.ndim > 1 and value.shape[-2] == length
                    bound.arguments[name] = _share(value, axis, has_rows)
            return axis.gather(attend(*bound.args, **bound.kwargs), self.dim)

        override(cell, "construct", attend_from_a_share)
        for parameter in cell.trainable_params():  # each rank sees only its own queries' gradient
            parameter.register_hook(axis.sum)

    def _is_mask(self, name: str) -> bool:
        return name in self.masks if self.masks is not None else "mask" in name or "bias" in name


def _share(tensor: Any, axis: Axis, has_rows: bool) -> Any:
    if not tensor.is_floating_point():
        return axis.slice(tensor, -2) if has_rows else tensor
    return axis.split(tensor, -2) if has_rows else axis.enter(tensor)
