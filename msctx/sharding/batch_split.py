"""A network with fewer model-parallel ranks than the job splits each batch among the ranks that would repeat it."""

import logging
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import nn
from mindspore.common.api import _pynative_executor

from msctx.diagnostics import SetupError
from msctx.sharding import batch_norm, randomness
from msctx.sharding.axis import Axis, RankPosition, Tensor, is_simulated, with_gradient
from msctx.sharding.cells import Cell, around, evaluating, is_float, map_tensors, tensors_in, walk
from msctx.sharding.comparison import differ
from msctx.sharding.uncompiled import run_jit_functions_eagerly

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def split_batches(net: Cell, place: RankPosition, ranks_on_one_batch: int) -> None:
    """`place` is in the network's own mesh, where some neighbours along dp get the same data."""
    repeats = ranks_on_one_batch // (place.mesh.mp * place.mesh.cp)
    if repeats == 1 or not all(_sees_the_whole_batch(cell) for _, cell in walk(net)):
        return
    along_dp = place.mesh.group("dp", place.rank)
    block, index = divmod(along_dp.index(place.rank), repeats)
    axis = Axis(repeats, index, place.group("mp", along_dp[block * repeats : (block + 1) * repeats]))
    around(net, _Splitter(net, axis))
    run_jit_functions_eagerly()


class _Splitter:
    """It splits only inside a loss function, where all ranks take part."""

    def __init__(self, net: Cell, axis: Axis) -> None:
        self._net = net
        self._axis = axis
        self._is_right: dict[str, bool] = {}  # for each way of calling the network

    def __call__(self, construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = args, kwargs
        if not _pynative_executor.grad_flag() or not _is_plain(arguments):
            return construct(*args, **kwargs)
        way = repr(map_tensors(lambda tensor: tensor.ndim, arguments))
        if way not in self._is_right:
            self._is_right[way] = self._gives_the_whole(construct, arguments)
        if self._is_right[way] and self._divides(arguments):
            return self._in_parts(construct, arguments)
        return construct(*args, **kwargs)

    def _divides(self, value: Any) -> bool:
        """Whether all tensors have one first dim, which the ranks can share."""
        lengths = {each.shape[0] if each.ndim else 0 for each in tensors_in(value)}
        return len(lengths) == 1 and 0 not in lengths and lengths.pop() % self._axis.size == 0

    def _in_parts(self, construct: Callable[..., Any], arguments: Arguments) -> Any:
        """The network's gradients are averaged over these ranks, and so each part's must count that many times."""
        axis = self._axis

        def entering(whole: Tensor) -> Tensor:
            return (
                _with_gradient_times(axis.split(whole, 0), 1 / axis.size) if is_float(whole) else axis.slice(whole, 0)
            )

        def leaving(part: Tensor) -> Tensor:
            return axis.gather(_with_gradient_times(part, axis.size), 0) if is_float(part) else axis.join(part, 0)

        args, kwargs = map_tensors(entering, arguments)
        with randomness.splitting(axis, True):
            return map_tensors(leaving, construct(*args, **kwargs))

    def _gives_the_whole(self, construct: Callable[..., Any], arguments: Arguments) -> bool:
        """Only a trial shows whether the first dim is a batch. It is two calls on every rank, for ZeRO's sake."""
        axis = self._axis
        divides = self._divides(arguments)
        args, kwargs = map_tensors(lambda each: axis.slice(each, 0), arguments) if divides else arguments
        with evaluating(self._net), randomness.RandomSnapshot().replayed():
            whole = construct(*arguments[0], **arguments[1])
            try:
                part = construct(*args, **kwargs)
            except (ValueError, RuntimeError) as error:
                raise SetupError(
                    f"{type(self._net).__name__} fails on a part of its inputs' first dim; if that is not the batch, "
                    "give its policy `split_batch: false`"
                ) from error
            is_right = divides and _is_plain(whole) and self._are_parts_of(tensors_in(part), tensors_in(whole))
        if not is_right:
            logging.getLogger("msctx").info(
                "%s repeats its work on %s ranks: the first dim of its tensors is no batch that they can share",
                type(self._net).__name__,
                axis.size,
            )
        return is_right

    def _are_parts_of(self, parts: list[Tensor], wholes: list[Tensor]) -> bool:
        axis = self._axis
        if len(parts) != len(wholes) or not all(map(self._divides, wholes)):
            return False
        differs = any(differ(part, axis.slice(whole, 0)) for part, whole in zip(parts, wholes, strict=True))
        return not (differs if is_simulated() else bool(axis.sum(ms.Tensor([float(differs)]))))


def _with_gradient_times(tensor: Tensor, factor: float) -> Tensor:
    return with_gradient(lambda each: each * 1, lambda gradient: gradient * factor, tensor)


def _is_plain(value: Any) -> bool:
    """Any other object, such as a cache or a list of lengths, may hold something for each sample."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    if isinstance(value, list):
        return all(isinstance(each, ms.Tensor) for each in value)
    return value is None or isinstance(value, ms.Tensor | bool | str)


def _sees_the_whole_batch(cell: Cell) -> bool:
    is_synchronised = isinstance(cell, nn.BatchNorm1d | nn.BatchNorm2d) and cell.format == "NCHW"
    return is_synchronised or not batch_norm.is_batch_norm(cell)
