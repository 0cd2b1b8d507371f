"""The cells whose weights ZeRO gathers together."""

import re
from collections.abc import Iterator, Mapping

from mindspore import nn

from msctx.sharding.assignment import CellPlan
from msctx.sharding.cells import Cell, own_parameters
from msctx.sharding.placement import Parameter
from msctx.sharding.policy import Policy

_LAYER_DROP = re.compile(r"layer_?drop|drop_?layer|stochastic_depth")


def units_of(plans: Mapping[str, CellPlan], policy: Policy) -> dict[str, list[Parameter]]:
    """Maps each unit's path to the parameters that are gathered together. Any other layer gathers its own."""
    paths = {path for path, plan in plans.items() if plan.is_unit} or _default_units(plans, policy)
    for path in plans:  # a list is never called, so its members stand for it
        if path and _parent(path) in paths and _is_list(plans[_parent(path)].cell):
            paths.add(path)
    units: dict[str, dict[int, Parameter]] = {}
    for path, plan in plans.items():
        inside = (unit for unit in _ancestors(path) if unit in paths or plans[unit].recomputed)
        unit = units.setdefault(next(inside, path), {})
        unit.update((id(each), each) for each in own_parameters(plan.cell).values())
    return {path: list(unit.values()) for path, unit in units.items()}


def _default_units(plans: Mapping[str, CellPlan], policy: Policy) -> set[str]:
    """`model` takes the top-level cells. Other states take the layers of each outermost list.

    Ranks may run different experts, or drop different layers. So a cell that chooses is one unit with all its choices.
    """
    choosers = {_caller(path, plans) for path in plans if path and _is_chosen_from(path, plans)}
    if policy.state == "model":
        members = {path for path in plans if path and "." not in path}
    else:
        lists = {path for path, plan in plans.items() if isinstance(plan.cell, nn.CellList | nn.SequentialCell)}
        members = {path for path in plans if path and _parent(path) in lists}
    layers = {path for path in members if _is_list(plans[_parent(path)].cell) and not _is_list(plans[path].cell)}
    whole = choosers | (members if policy.state == "model" else layers)
    whole -= {path for path in whole if _is_list(plans[path].cell)}
    return {path for path in members | choosers if not any(above in whole for above in list(_ancestors(path))[1:])}


def _is_chosen_from(path: str, plans: Mapping[str, CellPlan]) -> bool:
    if not _is_list(plans[path].cell):
        return False
    caller = plans[_caller(path, plans)].cell
    settings = {**vars(caller), **getattr(getattr(caller, "config", None), "__dict__", {})}
    drops = any(_LAYER_DROP.search(name) and type(value) is float and value > 0 for name, value in settings.items())
    return drops or "expert" in path.rpartition(".")[2].lower()


def _caller(path: str, plans: Mapping[str, CellPlan]) -> str:
    return next((above for above in _ancestors(path) if not _is_list(plans[above].cell)), "")


def _is_list(cell: Cell) -> bool:
    return isinstance(cell, nn.CellList | nn.CellDict)


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _ancestors(path: str) -> Iterator[str]:
    """Yields the paths from the cell itself up to the network."""
    while path:
        yield path
        path = _parent(path)
    yield ""
