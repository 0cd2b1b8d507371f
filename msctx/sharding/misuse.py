"""What would train wrongly beside sharding, and can be seen from here."""

import gc
from collections.abc import Iterable, Iterator
from typing import Any

from mindspore import nn
from mindspore.experimental import optim

from msctx.diagnostics import SetupError
from msctx.sharding.cells import Cell, is_float
from msctx.sharding.placement import Parameter, is_placed, placement_of
from msctx.sharding.policy import PolicyError

# These scale a step by a norm or a mean of the whole weight, which a slice does not have.
_NEED_WHOLE_WEIGHTS = ("lamb", "lars", "adafactor", "came", "muon")


def refuse_earlier_optimizers(replaced: Iterable[Parameter]) -> None:
    identities = set(map(id, replaced))
    if identities and any(True for _ in _optimizers_of(identities)):
        gc.collect()  # one that the script has dropped does no harm
        for optimizer, weight in _optimizers_of(identities):
            raise PolicyError(
                f"an optimizer ({type(optimizer).__name__}) holds the whole {weight.name}, and would never update its "
                "slices; make the optimizer after `shard`"
            )


def refuse_unsuited_optimizers(net: Cell) -> None:
    sliced = {id(each) for each in net.get_parameters() if placement_of(each).cuts}
    for optimizer, weight in _optimizers_of(sliced) if sliced else ():
        if any(kind.__name__.lower() in _NEED_WHOLE_WEIGHTS for kind in type(optimizer).__mro__):
            raise SetupError(
                f"{type(optimizer).__name__} needs whole weights, but {weight.name} is split; "
                "use an optimizer that treats each element alone, such as AdamW"
            )


def refuse_later_parameters(net: Cell) -> None:
    for name, parameter in net.parameters_and_names():
        if parameter.requires_grad and is_float(parameter) and not is_placed(parameter):
            raise SetupError(f"{name} was added after `shard`, so its gradient is not averaged; add it before")


def refuse_if_unfrozen(parameters: Iterable[Parameter]) -> None:
    for parameter in parameters:
        if parameter.requires_grad:
            raise SetupError(
                f"{parameter.name} was unfrozen after `shard`, so its gradient is not averaged; "
                "leave it trainable until `shard` has run, and freeze it then"
            )


def _optimizers_of(identities: set[int]) -> Iterator[tuple[Any, Parameter]]:
    """A parameter does not know its optimizer, so this looks through the process's objects."""
    kinds = set(_subclasses(nn.Optimizer)) | set(_subclasses(optim.Optimizer))
    for optimizer in [each for each in gc.get_objects() if type(each) in kinds]:
        held = (weight for weight in getattr(optimizer, "parameters", ()) if id(weight) in identities)
        if (weight := next(held, None)) is not None:
            yield optimizer, weight


def _subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)
