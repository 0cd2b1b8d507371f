"""A table of what was done to each cell."""

from collections.abc import Mapping

from msctx.layout.mesh import Mesh
from msctx.sharding.assignment import Treatment
from msctx.tables import format_table


def split_shapes(treatments: Mapping[str, Treatment], mesh: Mesh) -> dict[str, str]:
    """Each sliced cell's first parameter, whole and on one rank. Take it before the network is changed."""
    shapes = {}
    for path, treatment in treatments.items():
        for style in treatment.styles:
            for name, dim in list(style.split_dims(treatment.cell).items())[:1]:
                whole = list(getattr(treatment.cell, name).shape)
                local = [size // mesh.degree(style.axis) if at == dim else size for at, size in enumerate(whole)]
                shapes[path] = " -> ".join("x".join(map(str, shape)) for shape in (whole, local))
    return shapes


def summary(treatments: Mapping[str, Treatment], shapes: Mapping[str, str]) -> str:
    rows = []
    for path, treatment in treatments.items():
        done = [style.name for style in treatment.styles]
        done += ["recomputed"] * treatment.recomputed + ["unit"] * treatment.is_unit
        done += [] if treatment.stage is None else [f"stage {treatment.stage}"]
        if done:
            rows.append((path or "(network)", type(treatment.cell).__name__, ", ".join(done), shapes.get(path, "")))
    return format_table(("cell", "class", "done", "weight"), rows)
