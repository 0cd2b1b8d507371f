"""Which tensors of this process are slices. MindSpore's own functions would take them for whole ones."""

import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any

import mindspore as ms
from mindspore import nn, ops
from mindspore.communication import get_rank

from msctx.diagnostics import SetupError
from msctx.sharding.cells import Cell, tensors_in
from msctx.sharding.placement import Parameter, Placement, is_placed, placement_of

_NETWORKS: "weakref.WeakValueDictionary[int, Cell]" = weakref.WeakValueDictionary()  # the latest last
_IS_GUARD = "msctx_guard"


def watch_for_misuse(net: Cell) -> None:
    _NETWORKS[id(net)] = net
    _guard(ms.save_checkpoint, _refuse_saving)
    _guard(ops.clip_by_global_norm, _refuse_clipping)
    _guard(ops.clip_by_norm, _refuse_clipping)


def placements_of(tensors: dict[str, Any]) -> dict[str, Placement]:
    """An optimizer's state or an average of weights is split as its weight is.

    It is known as a clone of that weight, or by a name that ends in the weight's, as `moment1.head.weight` does.
    """
    own = {each.name: each for each in tensors.values() if is_placed(each)}
    weights = {each.name: each for each in _sliced()}
    clones = {id(clone): each for each in _sliced() for clone in getattr(each.param_info, "cloned_obj", ())}
    own_shapes = {each.shape for each in own.values() if placement_of(each).cuts}
    placements = {}
    for key, tensor in tensors.items():
        name = getattr(tensor, "name", None) or key
        beside = tensor if is_placed(tensor) else _named_after(name, own)
        candidates = (beside, clones.get(id(tensor)), _named_after(name, weights))
        weight = next((each for each in candidates if each is not None and each.shape == tensor.shape), None)
        is_suspect = placement_of(beside).cuts if beside is not None else tensor.shape in own_shapes
        if weight is None and tensor.size > 1 and is_suspect and isinstance(tensor, ms.Parameter):
            raise SetupError(unknown_split(name))
        placements[key] = placement_of(tensor if weight is None else weight)
    return placements


def sliced_shapes() -> set[tuple[int, ...]]:
    return {each.shape for each in _sliced()}


def unknown_split(name: str) -> str:
    return (
        f"cannot tell how {name} is split; a tensor that belongs to a weight must have its shape, and a name or a key "
        "that ends in the weight's name"
    )


def _sliced() -> Iterator[Parameter]:
    return (each for net in list(_NETWORKS.values()) for each in net.get_parameters() if placement_of(each).cuts)


def _named_after(name: str, weights: dict[str, Parameter]) -> Parameter | None:
    endings = (name[at + 1 :] for at, letter in enumerate(name) if letter in "._/")
    return next((weights[ending] for ending in endings if ending in weights), None)


def _guard(function: Callable[..., Any], refuse: Callable[..., None]) -> None:
    """Replaces the function in every module, since a script or a library may have imported it by name."""
    if hasattr(function, _IS_GUARD):
        return

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        refuse(*args, *kwargs.values())
        return function(*args, **kwargs)

    setattr(guarded, _IS_GUARD, True)
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(function.__name__) is function:
            setattr(module, function.__name__, guarded)


def _refuse_saving(saved: Any, path: Any = "", *_: Any) -> None:
    """A file that has this rank in its name is taken to be one of a set."""
    tensors = list(saved.get_parameters()) if isinstance(saved, nn.Cell) else tensors_in(saved)
    is_per_rank = re.search(rf"rank[_-]?0*{get_rank()}\b", re.sub(r"(?<=\d)_", " ", str(path)), re.IGNORECASE)
    if not is_per_rank and (sliced := [each for each in tensors if placement_of(each).cuts]):
        raise SetupError(
            f"MindSpore would save only this rank's slice of {sliced[0].name}; on every rank, call "
            "`ctx.save_full_checkpoint` or `ctx.save_state`, and give `Model.train` `ctx.checkpoint_callback`"
        )


def _refuse_clipping(gradients: Any, *_: Any) -> None:
    shapes = Counter(each.shape for each in tensors_in(gradients))
    for net in list(_NETWORKS.values()):
        if _are_its_gradients(shapes, net.trainable_params()):
            raise SetupError("each rank would clip its slices by their own norm; use `ctx.clip_grad_norm`")


def _are_its_gradients(shapes: Counter[Any], trained: Sequence[Parameter]) -> bool:
    has_slices = any(placement_of(each).cuts for each in trained)
    return has_slices and not Counter(each.shape for each in trained) - shapes
