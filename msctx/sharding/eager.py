"""Carries an assignment out in PyNative mode: each rank holds its slices, and the layers call collectives."""

import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from msctx.sharding import batch_norm, dropout, misuse, tensor_files
from msctx.sharding.assignment import CellPlan
from msctx.sharding.axis import Place, Tensor, is_simulated
from msctx.sharding.cells import Cell, is_float, own_parameters
from msctx.sharding.gathering import Gatherer
from msctx.sharding.gradients import Reducer, sum_over_copies, watch
from msctx.sharding.placement import Cut, Parameter, Placement, is_placed, overlaps, placement_of
from msctx.sharding.policy import Policy, PolicyError
from msctx.sharding.recompute import recompute
from msctx.sharding.style import Replace, Style
from msctx.sharding.tensor_files import Piece

_WEIGHT_NAMES = ("weight", "bias", "gamma", "beta", "embedding_table")


@dataclass
class Weight:
    """A parameter, and what is to become of it."""

    parameter: Parameter
    users: list[tuple[Cell, str]] = field(default_factory=list)  # each cell and attribute that holds it
    cuts: dict[str, Cut] = field(default_factory=dict)  # by axis
    summed_over: set[str] = field(default_factory=set)  # the axes whose ranks each see a part of its gradient
    is_gathered: bool = False
    stored: Piece | None = None

    @property
    def may_be_state(self) -> bool:
        """A layer may write to a parameter that is not trained, such as a running mean."""
        return not self.parameter.requires_grad and not any(name in _WEIGHT_NAMES for _, name in self.users)


def decide(plans: Mapping[str, CellPlan], policy: Policy, place: Place) -> list[Weight]:
    """Changes nothing. Parameters that an earlier call has taken are left out, unless a style now splits them."""
    weights: dict[int, Weight] = {}
    for plan in plans.values():
        for name, parameter in own_parameters(plan.cell).items():
            weights.setdefault(id(parameter), Weight(parameter)).users.append((plan.cell, name))
    for cell, style in _active_styles(plans, place):
        for name, cut in style.cuts(cell, place.mesh.degree(style.axis)).items():
            weights[id(getattr(cell, name))].cuts[style.axis] = cut
        for parameter in cell.get_parameters() if style.sums_gradients else ():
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


def fill(weights: list[Weight], place: Place, *, sliced: bool = True) -> None:
    """Give each parameter its values, from its file or from rank 0. One whole parameter exists at a time."""
    for weight in weights:
        old = weight.parameter
        is_new = sliced and (weight.cuts or (weight.summed_over and is_placed(old)))
        placement = _placement(weight, place) if is_new else Placement.whole(old.shape)
        if weight.stored:
            part = tensor_files.read([weight.stored], placement.held, old.dtype)
        else:
            part = _part_of(_from_rank_0(old, place), placement)
        if is_new:
            weight.parameter = placement.parameter(part, like=old)
            for cell, name in weight.users:
                setattr(cell, name, weight.parameter)
        elif part is not old:
            old.set_data(part)


def apply_styles(plans: Mapping[str, CellPlan], place: Place) -> None:
    for cell, style in _active_styles(plans, place):
        style.eager(cell, place.axis(style.axis))  # type: ignore[attr-defined]
    for path, plan in plans.items():
        dropout.draw_from_the_streams(plan.cell)
        if place.mesh.dp > 1:
            batch_norm.synchronise(path, plan.cell, place.axis("dp"))
    if place.mesh.mp > 1:
        dropout.follow_splits(plans, place.axis("mp"))


def made_by_styles(net: Cell, before: list[Parameter], place: Place) -> list[Weight]:
    """A style of the user's own may put new parameters into a cell."""
    known = set(map(id, before))
    made = [each for each in net.get_parameters() if id(each) not in known]
    for each in made:
        is_first = place.mesh.index("dp", place.rank) == place.mesh.index("cp", place.rank) == 0
        replace(placement_of(each), is_first_copy=is_first).mark(each)
    return [Weight(each) for each in made]


def gather_on_use(plans: Mapping[str, CellPlan], weights: list[Weight], policy: Policy, place: Place) -> None:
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
    gatherer, units = Gatherer(place.axis("dp"), dims, dtype, frees=frees), _units(plans, policy)
    for path, plan in plans.items():
        if any(id(each) in dims for each in plan.cell.get_parameters()):
            gatherer.serve(plan.cell, [each for each in units.get(path, ()) if id(each) in dims])


def reduce_gradients(net: Cell, weights: list[Weight], place: Place) -> None:
    """Once for each parameter, whether by `ms.grad` or in a training cell."""
    reducers: dict[tuple[str, ...], Reducer] = {}
    inspect = _inspector(net, [each.parameter for each in weights if each.may_be_state])
    for weight in weights:
        parameter = placement_of(weight.parameter).mark(weight.parameter)
        if not is_float(parameter) or place.mesh.size == 1 or weight.may_be_state:  # `ms.jit` cannot hook state
            continue
        parameter.param_info.is_in_pynative_shard = True  # MindSpore's own reducer then passes it over
        if "mp" in weight.cuts and weight.cuts["mp"].copies > 1:
            sum_over_copies(parameter, place.axis("mp"), weight.cuts["mp"].copies)
        averaged = ("dp",) if place.mesh.dp > 1 and "dp" not in weight.cuts else ()
        axes = (*averaged, *sorted(weight.summed_over))
        if not axes:
            watch(parameter, inspect)
            continue
        if axes not in reducers:
            replicas = place.mesh.dp if averaged else 1
            reducers[axes] = Reducer([place.axis(name) for name in axes], replicas, inspect)
        reducers[axes].add(parameter)


def recompute_cells(plans: Mapping[str, CellPlan]) -> None:
    for plan in plans.values():
        if plan.recomputed:
            recompute(plan.cell)


def _active_styles(plans: Mapping[str, CellPlan], place: Place) -> Iterator[tuple[Cell, Style]]:
    """Inner cells first, so that an outer style wraps what they have become."""
    for plan in reversed(list(plans.values())):
        for style in sorted(plan.styles, key=lambda style: style.exclusive):
            if isinstance(style, Replace) or place.mesh.degree(style.axis) > 1:
                yield plan.cell, style


def _can_be_gathered(weight: Weight) -> bool:
    """What a layer writes must not go to a copy."""
    return not weight.may_be_state and is_float(weight.parameter) and not batch_norm.is_batch_norm(weight.users[0][0])


def _slice_state(weight: Weight, place: Place) -> None:
    """Along the first dim that divides. A parameter that has none stays whole."""
    for dim, length in enumerate(_placement(weight, place).local_shape):
        if length % place.mesh.dp == 0:
            weight.cuts["dp"] = Cut(dim)
            return


def _placement(weight: Weight, place: Place) -> Placement:
    placement = Placement.whole(weight.parameter.shape)
    for name, cut in weight.cuts.items():
        placement = placement.cut(place.axis(name), cut)
    copies = {name: cut.copies for name, cut in weight.cuts.items()}
    indexes = {name: place.mesh.index(name, place.rank) for name in ("dp", "mp", "cp")}
    is_first = all(index % copies[name] == 0 if name in copies else index == 0 for name, index in indexes.items())
    return replace(placement, is_first_copy=is_first)


def _from_rank_0(parameter: Parameter, place: Place) -> Tensor:
    """Slices and copies must come from one network, however each rank was seeded."""
    parameter.init_data()
    if place.mesh.size == 1 or is_simulated() or not is_float(parameter):
        return parameter
    return ops.Broadcast(0)((parameter.astype(ms.float32),))[0].astype(parameter.dtype)


def _part_of(whole: Tensor, placement: Placement) -> Tensor:
    if not placement.cuts:
        return whole
    values = tensor_files.to_array(whole)
    part = np.empty(placement.local_shape, values.dtype)
    for ours, theirs in overlaps(placement.held, Placement.whole(whole.shape).held):
        part[ours] = values[theirs]
    return ms.Tensor(part, whole.dtype)


def _units(plans: Mapping[str, CellPlan], policy: Policy) -> dict[str, list[Parameter]]:
    """By path, the parameters that are gathered together. Outside the units, each layer gathers its own."""
    paths = {path for path, plan in plans.items() if plan.is_unit} or _default_units(plans, policy)
    for path in plans:  # a list is never called, so its members stand for it
        if path and path.rpartition(".")[0] in paths and _is_list(plans[path.rpartition(".")[0]].cell):
            paths.add(path)
    units: dict[str, dict[int, Parameter]] = {}
    for path, plan in plans.items():
        inside = (unit for unit in _ancestors(path) if unit in paths or plans[unit].recomputed)
        unit = units.setdefault(next(inside, path), {})
        unit.update((id(each), each) for each in own_parameters(plan.cell).values())
    return {path: list(unit.values()) for path, unit in units.items()}


def _default_units(plans: Mapping[str, CellPlan], policy: Policy) -> set[str]:
    """For `model` the top-level cells; otherwise the members of each list of layers."""
    if policy.state == "model":
        return {path for path in plans if path and "." not in path}
    lists = {path for path, plan in plans.items() if isinstance(plan.cell, nn.CellList | nn.SequentialCell)}
    return {path for path in plans if path and path.rpartition(".")[0] in lists}


def _is_list(cell: Cell) -> bool:
    return isinstance(cell, nn.CellList | nn.CellDict)


def _ancestors(path: str) -> Iterator[str]:
    """From the cell itself up to the network."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def _inspector(net: Cell, without_hooks: list[Parameter]) -> Callable[[], None]:
    """Looks for misuse in the backward pass. The optimizer is looked for only in the first."""
    pending = [weakref.ref(net)]

    def inspect() -> None:
        misuse.refuse_if_unfrozen(without_hooks)
        if pending and (net := pending.pop()()) is not None:
            misuse.refuse_later_parameters(net)
            misuse.refuse_unsuited_optimizers(net)

    return inspect
