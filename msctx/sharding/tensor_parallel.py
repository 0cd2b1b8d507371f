"""Styles that split a layer's weights over the tensor-parallel ranks.

Both engines act on the operator inside a layer, so its bias, its activation and a subclass's own code
run as before.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

from mindspore import nn, ops

from msctx.layout.mesh import Mesh
from msctx.sharding.axis import Axis, Tensor
from msctx.sharding.style import Cell, Style, indivisible, override, register_style

# The attribute that holds each layer's operator. Its channels are on dim 1.
_OPERATORS = {nn.Dense: "matmul", nn.Conv2d: "conv2d", nn.Conv3d: "conv3d"}
_CHANNELS = 1


@dataclass(frozen=True)
class _Linear(Style):
    split_input: bool
    split_output: bool

    def problems(self, cell: Cell, degree: int) -> Iterator[str]:
        if _OPERATORS.keys().isdisjoint(type(cell).__mro__):
            yield f"it is a {type(cell).__name__}, and this style is for nn.Dense, nn.Conv2d and nn.Conv3d"
            return
        if getattr(cell, "group", 1) != 1 or getattr(cell, "data_format", "NCHW") == "NHWC":
            yield "grouped and channels-last convolutions cannot be split"
        if self.split_output and isinstance(getattr(cell, "activation", None), nn.Softmax | nn.LogSoftmax):
            yield "its softmax needs all channels; set split_output to false"
        if self.split_input or self.split_dims(cell)["weight"] == 1:
            yield from indivisible("in_channels", cell.in_channels, degree)
        if self.split_output or self.split_dims(cell)["weight"] == 0:
            yield from indivisible("out_channels", cell.out_channels, degree)

    def _bias_dims(self, cell: Cell) -> dict[str, int]:
        return {"bias": 0} if self.split_output and cell.has_bias else {}

    def _shard(self, cell: Cell, data: tuple[int, int], weight: tuple[int, int], mesh: Mesh) -> None:
        space = (1,) * (cell.weight.ndim - 2)
        getattr(cell, _operator_name(cell)).shard((data + space, weight + space))
        if cell.has_bias:
            parts = mesh.mp if self.split_output else 1
            cell.bias_add.shard(((mesh.dp, parts, *space), (parts,)))


@register_style("column")
@dataclass(frozen=True)
class Column(_Linear):
    """Each rank computes some of the output channels."""

    split_input: bool = False
    split_output: bool = True

    def split_dims(self, cell: Cell) -> Mapping[str, int]:
        return {"weight": 0, **self._bias_dims(cell)}

    def eager(self, cell: Cell, axis: Axis) -> None:
        operator = _with_output_channels(cell, cell.out_channels // axis.size)

        def column(tensor: Tensor, weight: Tensor) -> Tensor:
            whole = axis.gather(tensor, _CHANNELS) if self.split_input else tensor
            part = operator(axis.enter(whole), weight)
            return part if self.split_output else axis.gather(part, _CHANNELS)

        override(cell, _operator_name(cell), column)

    def graph(self, cell: Cell, mesh: Mesh) -> None:
        self._shard(cell, (mesh.dp, 1), (mesh.mp, 1), mesh)


@register_style("row")
@dataclass(frozen=True)
class Row(_Linear):
    """Each rank takes some of the input channels, and the results are added."""

    split_input: bool = True
    split_output: bool = False

    def split_dims(self, cell: Cell) -> Mapping[str, int]:
        return {"weight": 1, **self._bias_dims(cell)}

    def eager(self, cell: Cell, axis: Axis) -> None:
        operator = getattr(cell, _operator_name(cell))

        def row(tensor: Tensor, weight: Tensor) -> Tensor:
            part = tensor if self.split_input else axis.split(tensor, _CHANNELS)
            whole = axis.leave(operator(part, weight))
            return axis.split(whole, _CHANNELS) if self.split_output else whole

        override(cell, _operator_name(cell), row)

    def graph(self, cell: Cell, mesh: Mesh) -> None:
        self._shard(cell, (mesh.dp, mesh.mp), (1, mesh.mp), mesh)


@register_style("group_norm")
@dataclass(frozen=True)
class SplitGroups(Style):
    """A GroupNorm over split channels. Each rank has whole groups, so nothing is exchanged."""

    def problems(self, cell: Cell, degree: int) -> Iterator[str]:
        if isinstance(cell, nn.GroupNorm):
            yield from indivisible("num_groups", cell.num_groups, degree)
        else:
            yield f"it is a {type(cell).__name__}, and this style is for nn.GroupNorm"

    def split_dims(self, cell: Cell) -> Mapping[str, int]:
        return {"gamma": 0, "beta": 0}

    def eager(self, cell: Cell, axis: Axis) -> None:
        cell.num_groups //= axis.size
        cell.num_channels //= axis.size

    def graph(self, cell: Cell, mesh: Mesh) -> None:
        """MindSpore splits its own GroupNorm along the batch alone, so it is spelt out in operators that split."""
        split, per_channel = (mesh.dp, mesh.mp, 1), (mesh.mp, 1)
        cell.split_mean = ops.ReduceMean(keep_dims=True).shard((split,))
        cell.split_sub = ops.Sub().shard((split, split))
        cell.split_mul = ops.Mul().shard((split, split))
        cell.split_add_eps = ops.Add().shard((split, ()))
        cell.split_rsqrt = ops.Rsqrt().shard((split,))
        cell.split_expand = ops.ExpandDims().shard(((mesh.mp,),))
        cell.split_scale = ops.Mul().shard((split, per_channel))
        cell.split_shift = ops.Add().shard((split, per_channel))
        override(cell, "_cal_output", MethodType(_normalise_groups, cell))


def _normalise_groups(self: Cell, x: Tensor) -> Tensor:
    groups = x.reshape(x.shape[0], self.num_groups, -1)
    centred = self.split_sub(groups, self.split_mean(groups, 2))
    variance = self.split_mean(self.split_mul(centred, centred), 2)
    normal = self.split_mul(centred, self.split_rsqrt(self.split_add_eps(variance, self.eps)))
    scaled = self.split_scale(normal.reshape(x.shape[0], self.num_channels, -1), self.split_expand(self.gamma, 1))
    return self.split_shift(scaled, self.split_expand(self.beta, 1)).reshape(x.shape)


@register_style("vocabulary")
@dataclass(frozen=True)
class SplitVocabulary(Style):
    """Each rank holds some rows of an embedding. The output is whole."""

    def problems(self, cell: Cell, degree: int) -> Iterator[str]:
        if not isinstance(cell, nn.Embedding) or cell.use_one_hot:
            yield f"it is a {type(cell).__name__}, and this style is for nn.Embedding without use_one_hot"
        else:
            yield from indivisible("vocab_size", cell.vocab_size, degree)

    def split_dims(self, cell: Cell) -> Mapping[str, int]:
        return {"embedding_table": 0}

    def eager(self, cell: Cell, axis: Axis) -> None:
        def look_up(table: Tensor, ids: Tensor, dim: int) -> Tensor:
            own = ids - axis.index * len(table)
            is_here = ops.logical_and(own >= 0, own < len(table))
            rows = ops.gather(table, own * is_here.astype(own.dtype), dim)
            return axis.leave(rows * is_here.astype(rows.dtype).expand_dims(-1))

        override(cell, "gather", look_up)
        cell.init_tensor = None  # it would keep the whole table alive

    def graph(self, cell: Cell, mesh: Mesh) -> None:
        cell.gather.shard(((mesh.mp, 1), (mesh.dp,)))


def _operator_name(cell: Cell) -> str:
    return next(name for kind, name in _OPERATORS.items() if isinstance(cell, kind))


def _with_output_channels(cell: Cell, channels: int) -> Any:
    """A convolution's operator holds its number of outputs."""
    operator = getattr(cell, _operator_name(cell))
    if isinstance(cell, nn.Dense):
        return operator
    geometry = {"pad_mode": cell.pad_mode, "pad": cell.padding, "stride": cell.stride, "dilation": cell.dilation}
    return type(operator)(channels, cell.kernel_size, **geometry)
