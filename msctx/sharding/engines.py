"""The two ways to carry an assignment out."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import mindspore as ms
from mindspore import ops

from msctx.layout.mesh import Mesh
from msctx.sharding.assignment import DONE, CellPlan
from msctx.sharding.axis import Axis
from msctx.sharding.checkpoint import WHOLE_SHAPE
from msctx.sharding.policy import Policy, PolicyError
from msctx.sharding.style import Cell, Replace, override

OPTIMIZER_LEVELS = {"zero2": "level2", "zero3": "level3", "model": "level3"}

_units = count(2)  # MindSpore fuses the collectives of parameters with one number; 1 is every parameter's default
_levels_in_use: set[str] = set()


def shard_eagerly(plans: Mapping[str, CellPlan], mesh: Mesh, axis_of: Callable[[str], Axis]) -> None:
    parts: dict[int, tuple[Any, Any]] = {}  # so that a parameter which two cells share stays shared
    for plan in reversed(list(plans.values())):  # inner cells first: outer styles see their final weights
        cell = plan.cell
        for style in sorted(plan.styles, key=lambda style: style.exclusive):
            if isinstance(style, Replace):
                style.eager(cell, None)
            elif mesh.degree(style.axis) > 1:
                for name, dim in style.split_dims(cell).items():
                    whole = getattr(cell, name)
                    _, part = parts.setdefault(id(whole), (whole, axis_of(style.axis).sliced(whole, dim)))
                    setattr(cell, name, part)
                style.eager(cell, axis_of(style.axis))  # type: ignore[attr-defined]
    _finish(plans)


def start_alike(net: Cell) -> None:
    """Slices and copies must come from one network, however each rank was seeded."""
    for parameter in net.get_parameters():
        parameter.init_data()
        if parameter.is_floating_point():
            parameter.set_data(ops.Broadcast(0)((parameter.astype(ms.float32),))[0].astype(parameter.dtype))


def average_gradients(net: Cell, axis: Axis) -> None:
    """Once for each parameter, whether by `ms.grad` or in a training cell, and in graphs too."""
    reduce, size = ops.AllReduce(group=axis.group), axis.size

    def average(gradient: Any) -> Any:
        return ops.cast(reduce(ops.cast(gradient, ms.float32).contiguous()) / size, gradient.dtype)

    for parameter in net.trainable_params():
        if not parameter.param_info.is_in_pynative_shard:
            parameter.param_info.is_in_pynative_shard = True  # MindSpore's own reducer then passes it over
            parameter.register_hook(average)


def shard_for_compiler(net: Cell, plans: Mapping[str, CellPlan], policy: Policy, mesh: Mesh) -> None:
    if level := OPTIMIZER_LEVELS.get(policy.state or ""):
        if others := _levels_in_use - {level}:
            raise PolicyError(
                f"state {policy.state} needs {level}, but another network of this job uses {others.pop()}"
            )
        _levels_in_use.add(level)
        ms.set_auto_parallel_context(
            enable_parallel_optimizer=True, parallel_optimizer_config={"optimizer_level": level}
        )
    for parameter in net.get_parameters():
        setattr(parameter, WHOLE_SHAPE, parameter.shape)
        if policy.state:
            parameter.parallel_optimizer = level is not None
    for path, plan in plans.items():
        cell: Any = plan.cell
        for style in plan.styles:
            if isinstance(style, Replace) or mesh.degree(style.axis) > 1:
                style.graph(cell, mesh)  # type: ignore[attr-defined]
        if plan.stage is not None:
            cell.pipeline_stage = plan.stage
        plan.is_unit |= policy.state == "model" and not policy.units and bool(path) and "." not in path
        if plan.is_unit:
            cell.set_comm_fusion(next(_units))
    _finish(plans)


def _finish(plans: Mapping[str, CellPlan]) -> None:
    """Recomputation comes last: it takes hold of a cell's method as it then is."""
    for plan in plans.values():
        if plan.styles:
            override(plan.cell, DONE, True)
        if plan.recomputed:
            plan.cell.recompute()
