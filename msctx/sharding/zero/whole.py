"""Gives a sharded network its whole weights for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import ops

from msctx.diagnostics import SetupError
from msctx.sharding.assignment import DONE
from msctx.sharding.axis import Axis, Tensor, with_gradient
from msctx.sharding.cells import Cell, overriding, own_parameters, walk
from msctx.sharding.checks import slice_use
from msctx.sharding.eager import part_of
from msctx.sharding.holders import rebind
from msctx.sharding.misuse import WHOLE
from msctx.sharding.placement import Parameter, Placement, placement_of
from msctx.sharding.zero.gathering import gatherer_of


def whole_weight(weight: Parameter) -> Tensor:
    """Joins the slices, so that each gets its part of the whole's gradient."""
    whole = weight
    for axis, cut in reversed(placement_of(weight).cuts):
        assert isinstance(axis, Axis)
        if cut.is_of_state:  # each data-parallel rank has a loss of its own
            whole = with_gradient(partial(axis.join, dim=cut.dim), partial(_mean_slice, weight, axis, cut.dim), whole)
        else:
            whole = cut.in_order(axis.gather(whole, cut.dim), axis, cut.dim)
    return _as_one_of_the_summed(whole, weight)


def _mean_slice(weight: Parameter, axis: Axis, dim: int, gradient: Tensor) -> Tensor:
    mean = axis.slice(axis.sum(gradient), dim) / axis.size
    slice_use.note_scattered([weight], [mean])
    return mean


def _as_one_of_the_summed(whole: Tensor, weight: Parameter) -> Tensor:
    """Inside a split sequence the ranks add up a weight's gradients, but here each has all of it."""
    ranks = placement_of(weight).summed_ranks
    return whole if ranks == 1 else with_gradient(lambda each: each * 1, lambda gradient: gradient / ranks, whole)


@contextmanager
def whole_weights(net: Cell) -> Iterator[None]:
    """What the block writes into a weight goes back into this rank's slice."""
    if WHOLE in vars(net):
        yield
        return
    cells = list({id(cell): cell for _, cell in walk(net)}.values())
    slices = {id(each): each for cell in cells for each in own_parameters(cell).values() if placement_of(each).cuts}
    places = {id(each): (cell, name) for cell in cells for name, each in own_parameters(cell).items()}
    with ms._no_grad():
        wholes = {key: ms.Parameter(placement_of(each).joined(each), each.name, False) for key, each in slices.items()}
    with ExitStack() as stack:
        stack.callback(_restore, cells, slices, wholes, places)
        for gatherer in filter(None, {gatherer_of(cell) for cell in cells}):
            stack.enter_context(gatherer.suspended(wholes))
        for cell in cells:
            marks: dict[str, Any] = {WHOLE: True}
            if split := _split_by_style(cell):
                marks["construct"] = _with_parts(cell, split)
            stack.enter_context(overriding(cell, marks))
            rebind(cell, wholes)
        yield


def _split_by_style(cell: Cell) -> dict[str, Placement]:
    """Tensor parallelism stays, so such a layer still computes with its part."""
    named = {name: placement_of(each) for name, each in own_parameters(cell).items()} if DONE in vars(cell) else {}
    parts = {name: each.without_state_sharding() for name, each in named.items()}
    return {name: each for name, each in parts.items() if each.cuts}


def _with_parts(cell: Cell, split: Mapping[str, Placement]) -> Callable[..., Any]:
    construct = cell.construct

    def run(*args: Any, **kwargs: Any) -> Any:
        with overriding(cell, {name: _narrowed(cell._params[name], each) for name, each in split.items()}):
            return construct(*args, **kwargs)

    return run


def _narrowed(whole: Tensor, placement: Placement) -> Tensor:
    for dim, ranges in enumerate(placement.held):
        if placement.local_shape[dim] != placement.shape[dim]:
            whole = ops.cat([whole.narrow(dim, start, stop - start) for start, stop in ranges], dim)
    return whole


def _restore(
    cells: list[Cell], slices: Mapping[int, Parameter], wholes: Mapping[int, Parameter], places: Mapping[int, Any]
) -> None:
    """The block may also have put a new parameter in a weight's place."""
    back = {id(wholes[key]): each for key, each in slices.items()}
    reshaped = []
    for key, sliced in slices.items():
        cell, name = places[key]
        whole: Any = own_parameters(cell).get(name, wholes[key])
        if whole.shape == placement_of(sliced).shape:
            sliced.assign_value(part_of(whole.astype(sliced.dtype), placement_of(sliced)))
            back[id(whole)] = sliced
        else:
            reshaped.append(sliced.name)
    for cell in cells:
        rebind(cell, back)
    if reshaped:
        raise SetupError(f"{reshaped[0]} got another shape inside `full_parameters`; change shapes before `shard`")
