"""What would train wrongly beside sharding, and can be seen from here."""

import gc
from collections.abc import Iterable, Iterator
from typing import Any

from mindspore import nn
from mindspore.experimental import optim

from msctx.diagnostics import SetupError
from msctx.sharding.cells import Cell, is_float, override, walk
from msctx.sharding.holders import held_parameters, hidden_parameters
from msctx.sharding.placement import Parameter, is_placed, placement_of
from msctx.sharding.policy import PolicyError

# Set on each cell of a network while `verify=` runs it, and while it holds whole weights.
VERIFYING = "msctx_verifying"
WHOLE = "msctx_whole"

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


def refuse_other_holders(net: Cell, replaced: Iterable[Parameter]) -> None:
    """Whatever else holds a whole weight would go on using it, untrained."""
    identities = set(map(id, replaced))
    cells = dict(walk(net)) if identities else {}
    for path, cell in cells.items():
        for name, parameter in hidden_parameters(cell):
            if id(parameter) in identities:
                raise PolicyError(
                    f"{path or 'the network'} keeps {parameter.name} inside its `{name}`, where it cannot be replaced "
                    "by a slice; read the weight from its cell at each use"
                )
    own = set(map(id, cells.values()))
    if identities and any(True for _ in _other_holders(identities, own)):
        gc.collect()
        for cell, parameter in _other_holders(identities, own):
            raise PolicyError(
                f"a {type(cell).__name__} outside this network also holds {parameter.name}, and would keep the whole, "
                "untrained weight; shard one cell that holds both"
            )


def refuse_unlisted(parameter: Parameter, path: str) -> None:
    if parameter.requires_grad and not is_placed(parameter):
        raise PolicyError(
            f"{path or 'the network'} keeps {parameter.name} in a list or a dict, so MindSpore does not list it, "
            "and its gradient would not be averaged; put it in a ParameterTuple"
        )


def retire(whole: Parameter) -> None:
    """The script may still have it, as in a list of parameters that it made before `shard`."""
    name = whole.name

    def refuse(_gradient: Any) -> None:
        raise SetupError(
            f"{name} was replaced by a slice in `shard`, and gets no gradient; list the parameters afterwards"
        )

    if is_float(whole) and whole.requires_grad:
        whole.register_hook(refuse)


def refuse_copying(cell: Cell) -> None:
    """A copy's wrapped layers would still run the first network's weights."""

    def refuse(_memo: Any) -> None:
        raise SetupError("a sharded network cannot be copied; copy it before `shard`, and shard the copy too")

    override(cell, "__deepcopy__", refuse)


def refuse_if_whole(net: Cell) -> None:
    if WHOLE in vars(net):
        raise SetupError("inside `full_parameters` the weights get no gradients; leave the block to train")


def refuse_unsuited_optimizers(net: Cell) -> None:
    sliced = {id(each) for each in net.get_parameters() if placement_of(each).cuts}
    if not sliced:
        return
    for optimizer, weight in _optimizers_of(sliced):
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


def _other_holders(identities: set[int], own: set[int]) -> Iterator[tuple[Cell, Parameter]]:
    kinds = set(_subclasses(nn.Cell))
    for cell in [each for each in gc.get_objects() if type(each) in kinds and id(each) not in own]:
        held = held_parameters(cell) if "_params_list" in vars(cell) else ()  # else it is still being made
        yield from ((cell, each) for each in held if id(each) in identities)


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
