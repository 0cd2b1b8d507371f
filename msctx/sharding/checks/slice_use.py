"""A split weight may enter the loss only where it is gathered, or where a style has split the layer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mindspore as ms

from msctx.diagnostics import SetupError
from msctx.sharding.axis import Axis, Tensor
from msctx.sharding.comparison import differ
from msctx.sharding.placement import Parameter, placement_of

_REMEDY = "Where the loss reads a weight, as a penalty does, use `ctx.whole(weight)`"

# While a backward pass is traced, these hold a gradient for the id of each ZeRO slice.
_through_gathering: dict[int, Tensor] | None = None
_in_all: dict[int, Tensor] = {}


def note_scattered(slices: Sequence[Parameter], gradients: Sequence[Tensor]) -> None:
    """Notes the gradients that come back from the gathered weights."""
    if _through_gathering is not None:
        for weight, gradient in zip(slices, gradients, strict=True):
            _through_gathering[id(weight)] = gradient + _through_gathering.get(id(weight), 0)


def note_arrived(weight_id: int, gradient: Tensor) -> Tensor:
    """This is a slice's first hook, which gets its gradient from all its uses."""
    if _through_gathering is not None:
        _in_all[weight_id] = gradient * 1
    return gradient


@contextmanager
def tracing_gradients(weights: Sequence[Parameter]) -> Iterator[None]:
    """Refuses a backward pass in which a gradient reaches a ZeRO slice by another way than its gathering."""
    global _through_gathering
    gathered = _through_gathering = {}
    try:
        yield
        for weight in weights:
            arrived = _in_all.get(id(weight))
            if arrived is not None and differ(arrived, gathered.get(id(weight), arrived * 0)):
                raise SetupError(f"the loss was computed from this rank's slice of {weight.name}. {_REMEDY}")
    finally:
        _through_gathering = None
        _in_all.clear()


def refuse_unequal_losses(loss: Tensor, weights: Sequence[Parameter]) -> None:
    """The ranks that share a split layer compute one loss together. The layer's gradients count on that."""
    cuts = (each for weight in weights for each in placement_of(weight).cuts)
    for axis in dict.fromkeys(axis for axis, cut in cuts if not cut.is_of_state):
        assert isinstance(axis, Axis)
        with ms._no_grad():
            losses = axis.join(loss.reshape(1), 0)
        if losses.astype(ms.float32).isfinite().all() and differ(losses.min(), losses.max()):
            raise SetupError(
                f"the tensor-parallel ranks computed different losses: {losses.astype(ms.float32).asnumpy()}. "
                f"Give them the same data, and let the network's last layer join its output. {_REMEDY}"
            )
