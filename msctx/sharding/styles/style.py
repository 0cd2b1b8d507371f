"""What a style is, and the two that split nothing themselves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, ClassVar, TypeVar

from msctx.job.mesh import Mesh
from msctx.sharding.axis import Axis
from msctx.sharding.cells import Cell, override
from msctx.sharding.placement import Cut

StyleType = TypeVar("StyleType", bound=type["Style"])

STYLES: dict[str, type["Style"]] = {}


class Style:
    """One way to split a cell along one axis of the mesh. With a degree of 1 it changes nothing.

    A style has one method for PyNative mode and one for graph mode. Without one, it is refused in that mode.
    They are `eager(cell, axis)` and `graph(cell, mesh)`.
    """

    name: ClassVar[str] = "style"
    axis: ClassVar[str] = "mp"
    exclusive: ClassVar[bool] = True  # a cell takes one such style, and any number of the others
    sums_gradients: ClassVar[bool] = False  # whether each rank sees only a part of its whole weights' gradients

    def acts_in(self, mesh: Mesh) -> bool:
        return mesh.degree(self.axis) > 1

    def problems(self, cell: Cell, degree: int) -> Iterator[str]:
        """Why this cell cannot be split so. Asked of every cell before any is changed."""
        return iter(())

    def graph_problems(self, cell: Cell) -> Iterator[str]:
        """Why it cannot be split so in graph mode."""
        return iter(())

    def cuts(self, cell: Cell, degree: int) -> Mapping[str, Cut]:
        """`split_dims`, for a style whose slices are not simply equal parts."""
        return {name: Cut(dim) for name, dim in self.split_dims(cell).items()}

    def split_dims(self, cell: Cell) -> Mapping[str, int]:
        """The cell's parameters that are sliced, by attribute, and along which dim."""
        return {}


def register_style(name: str) -> Callable[[StyleType], StyleType]:
    """A class decorator that lets policies, in Python or in a config, use a style by name."""

    def register(style: StyleType) -> StyleType:
        if name in STYLES:
            raise ValueError(f"the style {name} is registered already; choose another name")
        style.name = name
        STYLES[name] = style
        return style

    return register


def indivisible(what: str, size: int, degree: int) -> Iterator[str]:
    if size % degree:
        yield f"{what} is {size}, which does not divide by {degree}; change it, or the degree"


@register_style("divide")
@dataclass(frozen=True)
class Divide(Style):
    """Divide a count of heads or channels by the tensor degree, for code that reshapes a split tensor."""

    attributes: str | Sequence[str]
    exclusive = False

    @property
    def names(self) -> Sequence[str]:
        return [self.attributes] if isinstance(self.attributes, str) else self.attributes

    def problems(self, cell: Cell, degree: int) -> Iterator[str]:
        for name in self.names:
            value = getattr(cell, name, None)
            if type(value) is int:
                yield from indivisible(name, value, degree)
            else:
                yield f"it has no whole number called {name}"

    def eager(self, cell: Cell, axis: Axis) -> None:
        for name in self.names:
            setattr(cell, name, getattr(cell, name) // axis.size)

    def graph(self, cell: Cell, mesh: Mesh) -> None:
        """The compiler shows the model's code whole shapes, so the counts stay."""


@register_style("replace")
@dataclass(frozen=True)
class Replace(Style):
    """Give the cell another method, at any degree. `function` takes the cell first."""

    method: str
    function: Callable[..., Any]
    exclusive = False

    def acts_in(self, mesh: Mesh) -> bool:
        return True

    def problems(self, cell: Cell, degree: int) -> Iterator[str]:
        if not callable(getattr(cell, self.method, None)):
            yield f"it has no method {self.method}"
        if not callable(self.function):
            yield f"{self.function!r} is not a function; `replace` is for policies written in Python"

    def eager(self, cell: Cell, _: object) -> None:
        override(cell, self.method, MethodType(self.function, cell))

    graph = eager
