"""Styles for the cells beside column and row layers: attention, norms and embeddings."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

from mindspore import mint, nn, ops

from msctx.job.mesh import Mesh
from msctx.sharding.axis import Axis, Tensor
from msctx.sharding.cells import Cell, around, override, own_parameters
from msctx.sharding.styles.layers import heads_of, local_counts
from msctx.sharding.styles.style import Style, indivisible, register_style

_NEED_THE_WHOLE_TABLE = ("use_one_hot", "max_norm", "scale_grad_by_freq")


@register_style("heads")
@dataclass(frozen=True)
class SplitHeads(Style):
    """`divide` for an attention cell, whose counts of heads and widths are found by their usual names."""

    exclusive = False

    def problems(self, cell: Cell, degree: int) -> Iterator[str]:
        if not (heads := heads_of(cell)):
            yield "it has no count of heads under a usual name; name the count with the style divide"
            return
        yield from indivisible("the number of heads", heads.query, degree)
        if degree % heads.key_value:
            yield from indivisible("the number of key-value heads", heads.key_value, degree)

    def eager(self, cell: Cell, axis: Axis) -> None:
        cell.__dict__.update(local_counts(cell, axis.size))

    def graph(self, cell: Cell, mesh: Mesh) -> None:
        """The compiler shows the model's code whole shapes, so the counts stay."""


@register_style("norm")
@dataclass(frozen=True)
class NormOverSplit(Style):
    """Any norm across channels that are split along `dim`. They are joined for it, and its weights stay whole."""

    dim: int = -1

    def eager(self, cell: Cell, axis: Axis) -> None:
        def normalise(construct: Callable[..., Tensor], part: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            return axis.split(construct(axis.gather(part, self.dim), *args, **kwargs), self.dim)

        around(cell, normalise)

    def graph(self, cell: Cell, mesh: Mesh) -> None:
        """The compiler joins the channels by itself."""


@register_style("per_head")
@dataclass(frozen=True)
class PerHead(Style):
    """A cell that is applied to each head, such as a norm of the queries. Its weights' gradients are added up."""

    sums_gradients = True

    def eager(self, cell: Cell, axis: Axis) -> None:
        """The engine adds them."""

    def graph(self, cell: Cell, mesh: Mesh) -> None:
        """The compiler adds them."""


@register_style("group_norm")
@dataclass(frozen=True)
class SplitGroups(Style):
    """A GroupNorm over split channels. Each rank has whole groups, so nothing is exchanged."""

    def problems(self, cell: Cell, degree: int) -> Iterator[str]:
        if hasattr(cell, "num_groups") and hasattr(cell, "num_channels"):
            yield from indivisible("num_groups", cell.num_groups, degree)
        else:
            yield f"it is a {type(cell).__name__}, and this style is for a GroupNorm"

    def graph_problems(self, cell: Cell) -> Iterator[str]:
        if not isinstance(cell, nn.GroupNorm):
            yield "in graph mode it must be an nn.GroupNorm; use PyNative mode"

    def split_dims(self, cell: Cell) -> Mapping[str, int]:
        return dict.fromkeys(own_parameters(cell), 0)

    def eager(self, cell: Cell, axis: Axis) -> None:
        cell.num_groups //= axis.size
        cell.num_channels //= axis.size

    def graph(self, cell: Cell, mesh: Mesh) -> None:
        """MindSpore splits its own GroupNorm along the batch alone, so it is spelt out in operators that split."""
        split = (mesh.dp, mesh.mp, 1)
        per_channel = (mesh.mp, 1)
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
        is_embedding = isinstance(cell, nn.Embedding | mint.nn.Embedding)
        if not is_embedding or any(getattr(cell, name, None) for name in _NEED_THE_WHOLE_TABLE):
            options = ", ".join(_NEED_THE_WHOLE_TABLE)
            yield f"it is a {type(cell).__name__}, and this style is for an Embedding without {options}"
        else:
            yield from indivisible("vocab_size", getattr(cell, _table_name(cell)).shape[0], degree)

    def graph_problems(self, cell: Cell) -> Iterator[str]:
        if not isinstance(cell, nn.Embedding):
            yield "in graph mode it must be an nn.Embedding; use PyNative mode"

    def split_dims(self, cell: Cell) -> Mapping[str, int]:
        return {_table_name(cell): 0}

    def eager(self, cell: Cell, axis: Axis) -> None:
        count = (cell.vocab_size if isinstance(cell, nn.Embedding) else cell.num_embeddings) // axis.size
        first = axis.index * count

        def look_up(rows_of: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
            is_here = ops.logical_and(ids >= first, ids < first + count)
            rows = rows_of((ids - first) * is_here.astype(ids.dtype))
            return axis.leave(rows * is_here.astype(rows.dtype).expand_dims(-1))

        if isinstance(cell, nn.Embedding):
            override(cell, "gather", lambda table, ids, dim: look_up(lambda own: ops.gather(table, own, dim), ids))
            cell.init_tensor = None  # it would keep the whole table alive
            return
        around(cell, look_up)
        if cell.padding_idx is not None:
            padding = cell.padding_idx % cell.num_embeddings - first
            cell.padding_idx = padding if 0 <= padding < count else None

    def graph(self, cell: Cell, mesh: Mesh) -> None:
        cell.gather.shard(((mesh.mp, 1), (mesh.dp,)))


def _table_name(cell: Cell) -> str:
    return "embedding_table" if isinstance(cell, nn.Embedding) else "weight"
