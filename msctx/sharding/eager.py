"""Carries an assignment out in PyNative mode: each rank holds its slices, and the layers call collectives."""

import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from msctx.diagnostics import some_of
from msctx.sharding import batch_norm, dropout, misuse
from msctx.sharding.assignment import CellPlan
from msctx.sharding.axis import RankPosition, Tensor, is_simulated
from msctx.sharding.cells import Cell, around, is_float, own_parameters
from msctx.sharding.checks import slice_use
from msctx.sharding.holders import held_parameters, rebind
from msctx.sharding.placement import Cut, Parameter, Placement, is_placed, overlaps, placement_of
from msctx.sharding.policy import Policy, PolicyError
from msctx.sharding.recompute import is_recomputed_by_mindspore, recompute
from msctx.sharding.roll_call import announce_waiting
from msctx.sharding.state import tensor_files
from msctx.sharding.state.tensor_files import Piece
from msctx.sharding.styles.style import Style
from msctx.sharding.zero.gathering import Gatherer
from msctx.sharding.zero.gradients import Reducer, add_hook, sum_over_copies
from msctx.sharding.zero.units import units_of

_WEIGHT_NAMES = ("weight", "bias", "gamma", "beta", "embedding_table")


@dataclass
class ParameterPlan:
    """A parameter, and what is to become of it."""

    parameter: Parameter
    users: list[tuple[Cell, str]] = field(default_factory=list)  # each cell and attribute that names it
    holders: list[Cell] = field(default_factory=list)  # also those that have it in a tuple, a list or a dict
    cuts: dict[str, Cut] = field(default_factory=dict)  # by axis
    summed_over: set[str] = field(default_factory=set)  # the axes whose ranks each see a part of its gradient
    is_gathered: bool = False
    stored: Piece | None = None

    @property
    def may_be_state(self) -> bool:
        """A layer may write to a parameter that is not trained, such as a running mean."""
        return not self.parameter.requires_grad and not any(name in _WEIGHT_NAMES for _, name in self.users)


def decide(plans: Mapping[str, CellPlan], policy: Policy, place: RankPosition) -> list[ParameterPlan]:
    """Changes nothing. Parameters that an earlier call has taken are left out, unless a style now splits them."""
    weights = _weights_in(plans, place)
    for cell, style in _active_styles(plans, place):
        for name, cut in style.cuts(cell, place.mesh.degree(style.axis)).items():
            weights[id(getattr(cell, name))].cuts[style.axis] = cut
        if style.sums_gradients:
            for parameter in cell.get_parameters():
                weights[id(parameter)].summed_over.add(style.axis)
    shards_state = policy.shards_state and place.mesh.dp > 1
    for weight in weights.values():
        if placement_of(weight.parameter).cuts:
            if weight.summed_over:
                raise PolicyError(f"{weight.parameter.name} is sharded already; give all styles in one policy")
            continue
        weight.is_gathered = (shards_state or bool(policy.compute_dtype)) and _can_be_gathered(weight)
        if weight.is_gathered and shards_state:
            _slice_state(weight, place)
    return [each for each in weights.values() if not is_placed(each.parameter) or each.cuts or each.summed_over]


def fill(weights: list[ParameterPlan], place: RankPosition, *, sliced: bool = True) -> None:
    """Give each parameter its values, from its file or from rank 0. One whole parameter exists at a time."""
    for weight in weights:
        old = weight.parameter
        is_new = sliced and (weight.cuts or (weight.summed_over and is_placed(old)))
        placement = _placement(weight, place) if is_new else Placement.whole(old.shape)
        if weight.stored:
            part = tensor_files.read([weight.stored], placement.held, old.dtype)
        else:
            part = part_of(from_rank_0(old.init_data(), place), placement)
        if is_new:
            weight.parameter = placement.parameter(part, like=old)
            for cell in weight.holders:
                rebind(cell, {id(old): weight.parameter})
            misuse.retire(old)
        elif part is not old:
            old.set_data(part)


def apply_styles(plans: Mapping[str, CellPlan], place: RankPosition) -> None:
    for cell, style in _active_styles(plans, place):
        style.eager(cell, place.axis(style.axis))  # type: ignore[attr-defined]
    for path, plan in plans.items():
        dropout.draw_from_the_streams(plan.cell)
        if place.mesh.dp > 1:
            batch_norm.synchronise(path, plan.cell, place.axis("dp"))
    if place.mesh.mp > 1:
        dropout.follow_splits(plans, place.axis("mp"))


def prepare_for_compiling(plans: Mapping[str, CellPlan], place: RankPosition) -> None:
    """Under data parallelism in graph mode. Call it when the rank has its own random stream."""
    for path, plan in plans.items():
        dropout.reseed_operators(plan.cell)
        batch_norm.synchronise(path, plan.cell, place.axis("dp"))


def made_by_styles(net: Cell, before: list[Parameter], place: RankPosition) -> list[ParameterPlan]:
    """A style of the user's own may put new parameters into a cell."""
    known = set(map(id, before))
    made = [each for each in net.get_parameters() if id(each) not in known]
    for each in made:
        is_first = place.mesh.index("dp", place.rank) == place.mesh.index("cp", place.rank) == 0
        replace(placement_of(each), is_first_copy=is_first).mark(each)
    return [ParameterPlan(each) for each in made]


def gather_on_use(
    plans: Mapping[str, CellPlan], weights: list[ParameterPlan], policy: Policy, place: RankPosition
) -> None:
    gathered = [weight for weight in weights if weight.is_gathered]
    if not gathered:
        return
    dims = {id(each.parameter): each.cuts["dp"].dim if "dp" in each.cuts else None for each in gathered}
    dtype = policy.compute_dtype and getattr(ms, policy.compute_dtype)
    frees = policy.shards_state and policy.state != "zero2"
    if frees and not hasattr(ms, "saved_tensors_hooks"):
        frees = False
        logging.getLogger("msctx").warning(
            "this MindSpore cannot free gathered weights, so %s acts as zero2", policy.state
        )
    gatherer = Gatherer(place.axis("dp"), dims, dtype, frees=frees)
    units = units_of(plans, policy)
    for path, plan in plans.items():
        if any(id(each) in dims for each in (*plan.cell.get_parameters(), *held_parameters(plan.cell))):
            gatherer.serve(plan.cell, [each for each in units.get(path, ()) if id(each) in dims], path)


def reduce_gradients(net: Cell, weights: list[ParameterPlan], place: RankPosition) -> None:
    """Once for each parameter, whether by `ms.grad` or in a training cell."""
    reducers: dict[tuple[tuple[str, ...], ...], Reducer] = {}
    inspect = _inspector(net, [each.parameter for each in weights if each.may_be_state])

    def inspected(gradient: Tensor) -> Tensor:
        inspect()
        return gradient

    for weight in weights:
        summed_ranks = prod(place.mesh.degree(name) for name in weight.summed_over)
        parameter = replace(placement_of(weight.parameter), summed_ranks=summed_ranks).mark(weight.parameter)
        if not is_float(parameter) or place.mesh.size == 1 or weight.may_be_state:  # `ms.jit` cannot hook state
            continue
        parameter.param_info.is_in_pynative_shard = True  # MindSpore's own reducer then passes it over
        if "dp" in weight.cuts:
            add_hook(parameter, partial(slice_use.note_arrived, id(parameter)))
        if "mp" in weight.cuts and weight.cuts["mp"].copies > 1:
            sum_over_copies(parameter, place.axis("mp"), weight.cuts["mp"].copies)
        averaged = ("dp",) if place.mesh.dp > 1 and "dp" not in weight.cuts else ()
        axes = (*averaged, *sorted(weight.summed_over))
        sliced_over = tuple(sorted(weight.cuts))
        if not axes and not sliced_over:
            add_hook(parameter, inspected)
            continue
        if (axes, sliced_over) not in reducers:
            replicas = place.mesh.dp if averaged else 1
            summed = [place.axis(name) for name in axes]
            sliced = [place.axis(name) for name in sliced_over]
            reducers[axes, sliced_over] = Reducer(summed, replicas, inspect, sliced)
        reducers[axes, sliced_over].add(parameter)


def announce_calls(net: Cell, place: RankPosition) -> None:
    """Where all ranks work on the same data, none may run the network more often than another."""

    def run(construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        announce_waiting()
        return construct(*args, **kwargs)

    if place.mesh.dp == 1 and place.mesh.size > 1:
        around(net, run)


def take_over_recomputation(plans: Mapping[str, CellPlan], policy: Policy, place: RankPosition) -> None:
    """Changes only the plans: a cell that the script has marked counts as named in the policy."""
    if policy.shards_state or policy.compute_dtype or place.mesh.size > place.mesh.dp:
        for plan in plans.values():
            plan.recomputed |= is_recomputed_by_mindspore(plan.cell)


def warn_of_whole_frozen_weights(weights: list[ParameterPlan]) -> None:
    """A frozen network is often an average of a trained one, whose slices it must then match."""
    is_frozen = not any(each.parameter.requires_grad for each in weights)
    whole = [each for each in weights if each.may_be_state and not batch_norm.is_batch_norm(each.users[0][0])]
    if is_frozen and whole and any("dp" in each.cuts for each in weights):
        logging.getLogger("msctx").warning(
            "%s stays whole, since it is frozen and a layer may write to it; "
            "to split it as in a network that is trained, freeze it after `shard`",
            some_of([each.parameter.name for each in whole]),
        )


def recompute_cells(plans: Mapping[str, CellPlan]) -> None:
    for plan in plans.values():
        if plan.recomputed:
            recompute(plan.cell)


def _weights_in(plans: Mapping[str, CellPlan], place: RankPosition) -> dict[int, ParameterPlan]:
    weights: dict[int, ParameterPlan] = {}
    for plan in plans.values():
        for name, parameter in own_parameters(plan.cell).items():
            weights.setdefault(id(parameter), ParameterPlan(parameter)).users.append((plan.cell, name))
    for path, plan in plans.items():
        for parameter in held_parameters(plan.cell):
            if id(parameter) in weights:
                weights[id(parameter)].holders.append(plan.cell)
            elif place.mesh.size > 1:
                misuse.refuse_unlisted(parameter, path)
    return weights


def _active_styles(plans: Mapping[str, CellPlan], place: RankPosition) -> Iterator[tuple[Cell, Style]]:
    """Inner cells first, so that an outer style wraps what they have become."""
    for plan in reversed(list(plans.values())):
        for style in sorted(plan.styles, key=lambda style: style.exclusive):
            if style.acts_in(place.mesh):
                yield plan.cell, style


def _can_be_gathered(weight: ParameterPlan) -> bool:
    """What a layer writes must not go to a copy."""
    return not weight.may_be_state and is_float(weight.parameter) and not batch_norm.is_batch_norm(weight.users[0][0])


def _slice_state(weight: ParameterPlan, place: RankPosition) -> None:
    """Along the first dim that divides. A parameter that has none stays whole."""
    for dim, length in enumerate(_placement(weight, place).local_shape):
        if length % place.mesh.dp == 0:
            weight.cuts["dp"] = Cut(dim, is_of_state=True)
            return


def _placement(weight: ParameterPlan, place: RankPosition) -> Placement:
    placement = Placement.whole(weight.parameter.shape)
    for name, cut in weight.cuts.items():
        placement = placement.cut(place.axis(name), cut)
    copies = {name: cut.copies for name, cut in weight.cuts.items()}
    indexes = {name: place.mesh.index(name, place.rank) for name in ("dp", "mp", "cp")}
    is_first = all(index % copies[name] == 0 if name in copies else index == 0 for name, index in indexes.items())
    return replace(placement, is_first_copy=is_first)


def from_rank_0(tensor: Tensor, place: RankPosition) -> Tensor:
    """Slices and copies must come from one network, however each rank was seeded."""
    if place.mesh.size == 1 or is_simulated() or not tensor.size:
        return tensor
    if is_float(tensor) and tensor.dtype != ms.float64:
        return ops.Broadcast(0)((tensor.astype(ms.float32),))[0].astype(tensor.dtype)
    values = tensor.asnumpy()  # byte by byte, since float32 would round them
    octets = ops.Broadcast(0)((ms.Tensor(np.frombuffer(values.tobytes(), np.uint8), ms.float32),))[0]
    return ms.Tensor(octets.asnumpy().astype(np.uint8).view(values.dtype).reshape(values.shape))


def part_of(whole: Tensor, placement: Placement) -> Tensor:
    if not placement.cuts:
        return whole
    values = tensor_files.to_array(whole)
    part = np.empty(placement.local_shape, values.dtype)
    for ours, theirs in overlaps(placement.held, Placement.whole(whole.shape).held):
        part[ours] = values[theirs]
    return ms.Tensor(part, whole.dtype)


def _inspector(net: Cell, without_hooks: list[Parameter]) -> Callable[[], None]:
    """Looks for misuse in the backward pass. The optimizer is looked for only in the first."""
    reference = weakref.ref(net)
    is_first = True

    def inspect() -> None:
        nonlocal is_first
        misuse.refuse_if_unfrozen(without_hooks)
        if (net := reference()) is None or misuse.VERIFYING in vars(net):
            return
        misuse.refuse_if_whole(net)
        if is_first:
            is_first = False
            misuse.refuse_later_parameters(net)
            misuse.refuse_unsuited_optimizers(net)

    return inspect
