"""Carries an assignment out in graph mode: operators get strategies, and MindSpore's compiler does the rest."""

from collections.abc import Mapping
from itertools import count

import mindspore as ms

from msctx.job.mesh import Mesh
from msctx.sharding.assignment import CellPlan
from msctx.sharding.cells import Cell
from msctx.sharding.policy import Policy, PolicyError
from msctx.sharding.state.whole_file import WHOLE_SHAPE
from msctx.sharding.styles.style import Replace

_OPTIMIZER_LEVELS = {"zero2": "level2", "zero3": "level3", "model": "level3"}

_units = count(2)  # MindSpore fuses the collectives of parameters with one number; 1 is every parameter's default
_levels_in_use: set[str] = set()


def shard_for_compiler(net: Cell, plans: Mapping[str, CellPlan], policy: Policy, mesh: Mesh) -> None:
    level = _set_level(policy)
    for parameter in net.get_parameters():
        setattr(parameter, WHOLE_SHAPE, parameter.shape)
        if policy.state:
            parameter.parallel_optimizer = level is not None
    for path, plan in plans.items():
        for style in plan.styles:
            if isinstance(style, Replace) or mesh.degree(style.axis) > 1:
                style.graph(plan.cell, mesh)  # type: ignore[attr-defined]
        if plan.stage is not None:
            plan.cell.pipeline_stage = plan.stage
        plan.is_unit |= policy.state == "model" and not policy.units and bool(path) and "." not in path
        if plan.is_unit:
            plan.cell.set_comm_fusion(next(_units))
    for plan in plans.values():  # last, since it takes hold of a cell's method as it then is
        if plan.recomputed:
            plan.cell.recompute()


def _set_level(policy: Policy) -> str | None:
    if level := _OPTIMIZER_LEVELS.get(policy.state or ""):
        if others := _levels_in_use - {level}:
            raise PolicyError(
                f"state {policy.state} needs {level}, but another network of this job uses {others.pop()}"
            )
        _levels_in_use.add(level)
        ms.set_auto_parallel_context(
            enable_parallel_optimizer=True, parallel_optimizer_config={"optimizer_level": level}
        )
    return level
