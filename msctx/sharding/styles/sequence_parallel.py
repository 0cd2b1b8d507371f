"""A cell split along the sequence, over the context-parallel ranks."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import mindspore as ms
from mindspore import ops

from msctx.diagnostics import SetupError
from msctx.sharding import randomness
from msctx.sharding.axis import Axis, Tensor
from msctx.sharding.cells import Cell, around, evaluating, is_float, map_tensors, overriding, tensors_in, walk
from msctx.sharding.comparison import differ
from msctx.sharding.placement import placement_of
from msctx.sharding.styles.layers import PROJECTIONS, heads_of, linear_of, local_counts, widths
from msctx.sharding.styles.style import Style, indivisible, register_style

_POSITIONS = re.compile("pos|rot|rope|freq|cos|sin|emb")
_NORMS = (("norm_q", "q_norm"), ("norm_k", "k_norm"), ())


@register_style("sequence")
@dataclass(frozen=True)
class SplitSequence(Style):
    """Each rank computes its share of the tokens. Inputs and output stay whole.

    The cell's first argument is the tokens, with the sequence on `dim`, as is its output. `per_token` names other
    arguments that are split with it. Attention to keys from another argument needs nothing more; there the arguments
    in `masks`, or else any with `mask` or `bias` in the name, are split along their second-last dim.
    Self-attention in the cell is computed as in Ulysses: all tokens, for a share of the heads. With a single head, each
    rank takes a share of the queries. `projections` names its query, key, value and output layers, where they have no
    usual names.
    """

    dim: int = -2
    masks: tuple[str, ...] | None = None
    per_token: Sequence[str] = ()
    projections: Sequence[str] = ()
    axis = "cp"
    sums_gradients = True

    def problems(self, cell: Cell, degree: int) -> Iterator[str]:
        names = list(inspect.signature(cell.construct).parameters)
        if missing := [name for name in (*(self.masks or ()), *self.per_token) if name not in names]:
            yield f"its construct has no argument {missing[0]}"
        attentions = self.attentions(cell)
        if self.projections and not attentions:
            yield f"it holds no attention with a count of heads and the four layers {', '.join(self.projections)}"
        elif not attentions and len([name for name in names if not self.is_mask(name)]) < 2:
            yield (
                "its queries and keys are one argument; choose the cell whose construct takes them apart, "
                "or name its query, key, value and output layers in `projections`"
            )
        for attention, _ in attentions:
            if not any(map(self.may_be_keys, list(inspect.signature(attention.construct).parameters)[1:])):
                yield from _undivided_heads(attention, degree)

    def eager(self, cell: Cell, axis: Axis) -> None:
        region = _Region(self, cell, axis)
        for attention, layers in self.attentions(cell):
            _Attention(region, attention, layers)
        around(cell, region.run)

    def attentions(self, cell: Cell) -> list[tuple[Cell, list[Cell]]]:
        """Lists each attention cell in it, and its four layers."""
        found = {}
        candidates = [self.projections] if self.projections else PROJECTIONS
        for _, attention in walk(cell):
            if not heads_of(attention):
                continue
            inside = dict(walk(attention))
            for names in candidates:
                if len(names) == 4 and all(name in inside and linear_of(inside[name]) for name in names):
                    found[id(attention)] = attention, [inside[name] for name in names]
        return list(found.values())

    def is_mask(self, name: str) -> bool:
        return name in self.masks if self.masks is not None else "mask" in name or "bias" in name

    def may_be_keys(self, name: str) -> bool:
        is_other = _POSITIONS.search(name) or name.startswith(("past", "use_", "output_", "kwargs"))
        return not (is_other or self.is_mask(name) or name in self.per_token)


class SequenceOverTensorRanks(SplitSequence):
    axis = "mp"


class _Region:
    """The cell that has the style."""

    def __init__(self, style: SplitSequence, cell: Cell, axis: Axis) -> None:
        self.style = style
        self.axis = axis
        self._cell = cell
        self.is_bypassed = False
        self._signature = inspect.signature(cell.construct)
        self._has_attention = bool(style.attentions(cell))
        self._is_checked = False

    def run(self, construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_checked and _are_plain((args, kwargs)):
            self._check(construct, args, kwargs)
        if not self._is_checked and not self._has_attention and len(tensors_in((args, kwargs))) < 2:
            raise SetupError(
                f"{type(self._cell).__name__} got no keys apart from its queries, so they would be split too"
            )
        return self._split_call(construct, args, kwargs)

    def cut_masks(self, arguments: dict[str, Any], length: int) -> None:
        share = length // self.axis.size
        for name, value in arguments.items():
            if isinstance(value, ms.Tensor) and self.style.is_mask(name) and value.shape[-2:-1] == (length,):
                arguments[name] = value.narrow(-2, self.axis.index * share, share)

    def _split_call(self, construct: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        axis = self.axis
        bound = self._signature.bind(*args, **kwargs)
        first, tokens = next(iter(bound.arguments.items()))
        dim = self.style.dim % tokens.ndim
        length = tokens.shape[dim]
        if length % axis.size and isinstance(self.style, SequenceOverTensorRanks):
            return self._shared_call(construct, args, kwargs)
        if length % axis.size:
            raise SetupError(f"{length} queries do not split over {axis.size} context-parallel ranks; pad them")
        for name, value in bound.arguments.items():
            is_per_token = name in self.style.per_token and getattr(value, "shape", ())[dim : dim + 1] == (length,)
            if name == first or is_per_token:
                bound.arguments[name] = axis.split(value, dim)
            else:
                bound.arguments[name] = map_tensors(lambda each: axis.enter(each) if is_float(each) else each, value)
        if not self._has_attention:
            self.cut_masks(bound.arguments, length)
        with randomness.splitting(axis, True) if self._cell.training else nullcontext():
            output = construct(*bound.args, **bound.kwargs)
        return _with_first(output, lambda part: axis.gather(part, self.style.dim))

    def _shared_call(self, construct: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The tokens do not divide, so each rank computes all of them, and answers for a share of the gradient."""
        axis = self.axis
        args, kwargs = map_tensors(lambda each: axis.enter(each) if is_float(each) else each, (args, kwargs))
        self.is_bypassed = True
        try:
            return _with_first(construct(*args, **kwargs), lambda whole: axis.leave(whole / axis.size))
        finally:
            self.is_bypassed = False

    def _check(self, construct: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Code that mixes tokens in a way that we cannot see would be wrong in silence, so one call is compared."""
        self._is_checked = self.is_bypassed = True
        with evaluating(self._cell):
            try:
                with randomness.RandomSnapshot().replayed():
                    whole = construct(*args, **kwargs)
            finally:
                self.is_bypassed = False
            split = self._split_call(construct, args, kwargs)
            self._is_checked = not differ(tensors_in(split)[0], tensors_in(whole)[0])
        if not self._is_checked:
            raise SetupError(
                f"{type(self._cell).__name__} gives other results when its sequence is split. If it holds "
                "self-attention, name the query, key, value and output layers in `projections`"
            )


class _Attention:
    """Ulysses: after the projections the ranks trade their tokens for heads, and before the output layer back again.

    So the cell's own code sees the whole sequence, with whole masks and rotary embeddings. Since that code takes the
    length from its input, the rank's tokens are repeated to fill it; the projections compute only one repetition.
    """

    def __init__(self, region: _Region, cell: Cell, layers: list[Cell]) -> None:
        self._region = region
        self._cell = cell
        self._axis = region.axis
        self._dim = region.style.dim
        self._signature = inspect.signature(cell.construct)
        self._attends_to_itself = False
        heads = heads_of(cell)
        assert heads
        self._head_size = heads.size or widths(layers[0])[1] // heads.query
        self._has_one_head = heads.query == 1
        if self._has_one_head:
            self._wrap(layers[0], before=self._own_tokens)
            self._wrap(layers[3], after=self._repeated)
        else:
            for layer, norms in zip(layers, _NORMS, strict=False):
                self._wrap(layer, before=self._once)
                self._wrap(_norm_across_heads(cell, norms, layer) or layer, after=self._to_heads)
            self._wrap(layers[3], before=self._to_tokens, after=self._repeated)
        around(cell, self._run)

    def _run(self, construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._region.is_bypassed:
            return construct(*args, **kwargs)
        bound = self._signature.bind(*args, **kwargs)
        tokens = next(iter(bound.arguments.values()))
        if any(self._are_keys(name, value, tokens) for name, value in bound.arguments.items()):
            self._region.cut_masks(bound.arguments, tokens.shape[self._dim] * self._axis.size)
            return construct(*bound.args, **bound.kwargs)
        if self._has_one_head:
            return self._with_own_queries(construct, bound, tokens)
        for problem in _undivided_heads(self._cell, self._axis.size):
            raise SetupError(f"{type(self._cell).__name__}: {problem}")
        repeated = self._repeated(tokens)
        args, kwargs = map_tensors(lambda each: repeated if each is tokens else each, (args, kwargs))
        self._attends_to_itself = True
        try:
            with overriding(self._cell, local_counts(self._cell, self._axis.size)):
                return _with_first(construct(*args, **kwargs), self._once)
        finally:
            self._attends_to_itself = False

    def _with_own_queries(self, construct: Callable[..., Any], bound: inspect.BoundArguments, tokens: Tensor) -> Any:
        """The cell's code gets all the tokens, for its keys and for any norm across them."""
        whole = self._axis.enter(self._axis.gather(tokens, self._dim))
        self._region.cut_masks(bound.arguments, whole.shape[self._dim])
        args, kwargs = map_tensors(lambda each: whole if each is tokens else each, (bound.args, bound.kwargs))
        self._attends_to_itself = True
        try:
            return _with_first(construct(*args, **kwargs), self._own_tokens)
        finally:
            self._attends_to_itself = False

    def _own_tokens(self, whole: Tensor) -> Tensor:
        share = whole.shape[self._dim] // self._axis.size
        return whole.narrow(self._dim, self._axis.index * share, share).contiguous()

    def _are_keys(self, name: str, value: Any, tokens: Tensor) -> bool:
        """Whether the cell attends to this argument. A rotary embedding is at most as wide as a head."""
        if not is_float(value) or value is tokens or value.ndim != tokens.ndim or self._region.style.is_mask(name):
            return False
        return not (_POSITIONS.search(name) and value.shape[-1] <= self._head_size)

    def _wrap(self, cell: Cell, before: Any = None, after: Any = None) -> None:
        def run(construct: Callable[..., Tensor], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            if not self._attends_to_itself:
                return construct(tensor, *args, **kwargs)
            output = construct(before(tensor) if before else tensor, *args, **kwargs)
            return after(output) if after else output

        around(cell, run)

    def _repeated(self, tokens: Tensor) -> Tensor:
        return ops.cat([tokens] * self._axis.size, self._dim)

    def _once(self, repeated: Tensor) -> Tensor:
        return repeated.narrow(self._dim, 0, repeated.shape[self._dim] // self._axis.size).contiguous()

    def _to_heads(self, tensor: Tensor) -> Tensor:
        return self._axis.exchange(tensor, split=-1, join=self._dim)

    def _to_tokens(self, tensor: Tensor) -> Tensor:
        return self._axis.exchange(tensor, split=self._dim, join=-1)


def _undivided_heads(attention: Cell, degree: int) -> Iterator[str]:
    heads = heads_of(attention)
    assert heads
    if heads.query == 1:
        return
    yield from indivisible("the number of heads", heads.query, degree)
    yield from indivisible("the number of key-value heads", heads.key_value, degree)


def _norm_across_heads(attention: Cell, names: Sequence[str], projection: Cell) -> Cell | None:
    """Such a norm needs all the heads of a token, so it comes before the all-to-all."""
    norms = (attention._cells[name] for name in names if attention._cells.get(name) is not None)
    width = (widths(projection)[1],)
    return next(
        (norm for norm in norms if any(placement_of(each).shape == width for each in norm.get_parameters())), None
    )


def _with_first(output: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """An attention cell may return its weights or its cache after the tokens."""
    return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)


def _are_plain(value: Any) -> bool:
    """Another object, such as a cache, may remember a call that was only a test."""
    if isinstance(value, dict | tuple | list):
        return all(map(_are_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, ms.Tensor | int | float | str)
