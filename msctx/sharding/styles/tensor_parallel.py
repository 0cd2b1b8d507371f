"""Styles that split a linear layer or a convolution over the tensor-parallel ranks.

In `nn` layers both engines act on the operator, so the bias, the activation and a subclass's own code run as before.
Other layers add their bias in the same operator, so there the eager engine wraps the whole layer.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mindspore import nn

from msctx.diagnostics import SetupError
from msctx.job.mesh import Mesh
from msctx.sharding.axis import Axis, Tensor
from msctx.sharding.cells import Cell, around, evaluating, is_float, map_tensors, override, overriding, own_parameters
from msctx.sharding.comparison import differ
from msctx.sharding.placement import Cut
from msctx.sharding.styles.layers import Linear, linear_of, widths
from msctx.sharding.styles.style import Style, indivisible, register_style


@dataclass(frozen=True)
class _LinearStyle(Style):
    split_input: bool
    split_output: bool

    def problems(self, cell: Cell, degree: int) -> Iterator[str]:
        if not (linear := linear_of(cell)):
            yield f"it is a {type(cell).__name__}, and this style is for linear layers and convolutions"
            return
        groups = getattr(cell, "group", getattr(cell, "groups", 1))
        if groups != 1 or getattr(cell, "data_format", "NCHW") == "NHWC":
            yield "grouped and channels-last convolutions cannot be split"
        if self.split_output and isinstance(getattr(cell, "activation", None), nn.Softmax | nn.LogSoftmax):
            yield "its softmax needs all channels; set split_output to false"
        inputs, outputs = widths(cell)
        if self.split_input or self.split_dims(cell)["weight"] == linear.inputs:
            yield from indivisible("in_channels", inputs, degree)
        if self.split_output or self.split_dims(cell)["weight"] == linear.outputs:
            yield from self._output_problems(outputs, degree)

    def graph_problems(self, cell: Cell) -> Iterator[str]:
        if (linear := linear_of(cell)) and not linear.operator:
            yield "the compiler takes strategies only for nn.Dense, nn.Conv2d and nn.Conv3d; use PyNative mode"

    def _output_problems(self, outputs: int, degree: int) -> Iterator[str]:
        return indivisible("out_channels", outputs, degree)

    def _shard(self, cell: Cell, data: tuple[int, int], weight: tuple[int, int], mesh: Mesh) -> None:
        space = (1,) * (cell.weight.ndim - 2)
        getattr(cell, str(_linear(cell).operator)).shard((data + space, weight + space))
        if cell.has_bias:
            parts = mesh.mp if self.split_output else 1
            cell.bias_add.shard(((mesh.dp, parts, *space), (parts,)))


@register_style("column")
@dataclass(frozen=True)
class Column(_LinearStyle):
    """Each rank computes some of the output channels.

    `fused` is for a layer that holds several projections one after another: their number, or their sizes.
    `heads` is for keys or values with fewer heads than there are ranks: each head is then copied to several.
    """

    split_input: bool = False
    split_output: bool = True
    fused: int | Sequence[int] = 1
    heads: int | None = None

    def split_dims(self, cell: Cell) -> Mapping[str, int]:
        is_added_to_a_part = self.split_output or not _linear(cell).operator
        bias = {"bias": 0} if is_added_to_a_part and "bias" in own_parameters(cell) else {}
        return {"weight": _linear(cell).outputs, **bias}

    def cuts(self, cell: Cell, degree: int) -> Mapping[str, Cut]:
        if not self.split_output:  # the parts are joined again in their own order
            return super().cuts(cell, degree)
        sections = self._sections(widths(cell)[1]) if self.fused != 1 else ()
        copies = max(degree // (self.heads or degree), 1)
        return {name: Cut(dim, sections, copies) for name, dim in self.split_dims(cell).items()}

    def eager(self, cell: Cell, axis: Axis) -> None:
        linear = _linear(cell)
        outputs = widths(cell)[1] * self.cuts(cell, axis.size)["weight"].copies // axis.size

        def entering(tensor: Tensor) -> Tensor:
            if not is_float(tensor):
                return tensor
            return axis.enter(axis.gather(tensor, linear.channels) if self.split_input else tensor)

        def leaving(part: Tensor) -> Tensor:
            return part if self.split_output else axis.gather(part, linear.channels)

        def column(construct: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
            args, kwargs = map_tensors(entering, (args, kwargs))
            with overriding(cell, dict.fromkeys({"nf", "out_features", "out_channels"} & set(vars(cell)), outputs)):
                return leaving(construct(*args, **kwargs))

        if linear.operator:
            operator = _with_output_channels(cell, linear.operator, outputs)
            override(cell, linear.operator, lambda tensor, weight: leaving(operator(entering(tensor), weight)))
        else:
            around(cell, column)

    def graph(self, cell: Cell, mesh: Mesh) -> None:
        """The compiler shows the model's code whole tensors, so `fused` needs nothing."""
        self._shard(cell, (mesh.dp, 1), (mesh.mp, 1), mesh)

    def _sections(self, outputs: int) -> tuple[int, ...]:
        shares = [1] * self.fused if isinstance(self.fused, int) else self.fused
        return tuple(outputs // sum(shares) * share for share in shares)

    def _output_problems(self, outputs: int, degree: int) -> Iterator[str]:
        numbers = [*(self.fused if isinstance(self.fused, list | tuple) else [self.fused]), self.heads or 1]
        if len(numbers) < 2 or not all(type(number) is int and number > 0 for number in numbers):
            yield f"fused is {self.fused!r} and heads {self.heads!r}; give whole numbers above 0"
            return
        sections = self._sections(outputs)
        if sum(sections) != outputs:
            yield f"fused is {self.fused}, but the layer has {outputs} outputs"
        elif self.heads and self.heads % degree and (degree % self.heads or self.fused != 1):
            yield f"{self.heads} heads can be neither split over {degree} ranks nor copied to them"
        else:
            for section in sections:
                what = "out_channels" if self.fused == 1 else "a fused projection's size"
                yield from indivisible(what, section, min(degree, self.heads or degree))


@register_style("row")
@dataclass(frozen=True)
class Row(_LinearStyle):
    """Each rank takes some of the input channels, and the results are added."""

    split_input: bool = True
    split_output: bool = False

    def split_dims(self, cell: Cell) -> Mapping[str, int]:
        is_added_to_a_part = self.split_output and _linear(cell).operator
        bias = {"bias": 0} if is_added_to_a_part and "bias" in own_parameters(cell) else {}
        return {"weight": _linear(cell).inputs, **bias}

    def eager(self, cell: Cell, axis: Axis) -> None:
        linear = _linear(cell)
        is_trusted = type(cell).construct.__module__.startswith("mindspore.")

        def entering(tensor: Tensor) -> Tensor:
            return tensor if self.split_input or not is_float(tensor) else axis.split(tensor, linear.channels)

        def leaving(partial: Tensor) -> Tensor:
            whole = axis.leave(partial)
            return axis.split(whole, linear.channels) if self.split_output else whole

        def row(construct: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
            nonlocal is_trusted
            args, kwargs = map_tensors(entering, (args, kwargs))
            if not is_trusted:
                _refuse_if_not_linear(cell, construct, args, kwargs)
                is_trusted = True
            has_bias = "bias" in own_parameters(cell)
            once = {"bias": axis.enter(cell.bias) * int(axis.index == 0)} if has_bias else {}
            with overriding(cell, once):
                return leaving(construct(*args, **kwargs))

        if linear.operator:
            operator = getattr(cell, linear.operator)
            override(cell, linear.operator, lambda tensor, weight: leaving(operator(entering(tensor), weight)))
        else:
            around(cell, row)

    def graph(self, cell: Cell, mesh: Mesh) -> None:
        self._shard(cell, (mesh.dp, mesh.mp), (1, mesh.mp), mesh)


def _refuse_if_not_linear(cell: Cell, construct: Callable[..., Tensor], args: Any, kwargs: Any) -> None:
    """The ranks' results add up to the whole only if the layer's own code has no activation."""

    def at(factor: int) -> Tensor:
        scaled = map_tensors(lambda tensor: tensor * factor if is_float(tensor) else tensor, (args, kwargs))
        return construct(*scaled[0], **scaled[1])

    with evaluating(cell):
        if differ(at(-2), 3 * at(0) - 2 * at(1)):
            raise SetupError(f"{type(cell).__name__} is not linear in its input, so it cannot have the style row")


def _linear(cell: Cell) -> Linear:
    linear = linear_of(cell)
    assert linear, "`problems` has refused any other cell"
    return linear


def _with_output_channels(cell: Cell, name: str, channels: int) -> Any:
    """A convolution's operator holds its number of outputs."""
    operator = getattr(cell, name)
    if isinstance(cell, nn.Dense):
        return operator
    geometry = {"pad_mode": cell.pad_mode, "pad": cell.padding, "stride": cell.stride, "dilation": cell.dilation}
    return type(operator)(channels, cell.kernel_size, **geometry)
