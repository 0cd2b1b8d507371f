"""A table of what was done to each cell."""

from collections.abc import Mapping

from msctx.job.mesh import Mesh
from msctx.sharding.assignment import CellPlan
from msctx.system.tables import format_table


def split_shapes(plans: Mapping[str, CellPlan], mesh: Mesh) -> dict[str, str]:
    """Describes each sliced cell's first parameter, whole and on one rank. Take it before the network is changed."""
    shapes = {}
    for path, plan in plans.items():
        for style in plan.styles:
            degree = mesh.degree(style.axis)
            for name, cut in list(style.cuts(plan.cell, degree).items())[:1]:
                whole = list(getattr(plan.cell, name).shape)
                local = [size * cut.copies // degree if at == cut.dim else size for at, size in enumerate(whole)]
                shapes[path] = " -> ".join("x".join(map(str, shape)) for shape in (whole, local))
    return shapes


def summary(plans: Mapping[str, CellPlan], shapes: Mapping[str, str], mesh: Mesh) -> str:
    rows = []
    for path, plan in plans.items():
        done = [style.name for style in plan.styles if style.acts_in(mesh)]
        if plan.recomputed:
            done.append("recomputed")
        if plan.is_unit:
            done.append("unit")
        if plan.stage is not None:
            done.append(f"stage {plan.stage}")
        if done:
            rows.append((path or "(network)", type(plan.cell).__name__, ", ".join(done), shapes.get(path, "")))
    return format_table(("cell", "class", "done", "weight"), rows) if rows else ""
