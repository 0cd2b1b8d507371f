"""A policy held against a network and a mesh: what each cell gets, or every reason why not."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches

from mindspore import nn

from msctx.job.mesh import Mesh
from msctx.job.stages import balanced_chunks, layers_per_chunk, stage_of_each_layer
from msctx.sharding.cells import Cell, own_parameters, walk
from msctx.sharding.placement import placement_of
from msctx.sharding.policy import Policy, PolicyError, Selector
from msctx.sharding.styles import attention
from msctx.sharding.styles.sequence_parallel import SequenceOverTensorRanks, SplitSequence
from msctx.sharding.styles.style import Style

DONE = "msctx_sharded"  # set on a cell that has its styles


@dataclass
class CellPlan:
    cell: Cell
    styles: list[Style] = field(default_factory=list)
    recomputed: bool = False
    stage: int | None = None
    is_unit: bool = False


def assign(net: Cell, policy: Policy, mesh: Mesh, engine: str) -> dict[str, CellPlan]:
    """Maps each path to its plan, in the network's order. Raises PolicyError, and never changes the network."""
    cells = dict(walk(net))
    by_cell = {id(cell): CellPlan(cell) for cell in cells.values()}
    plans = {path: by_cell[id(cell)] for path, cell in cells.items()}
    problems: list[str] = []

    def selected(selector: Selector) -> list[str]:
        paths = selector.select(cells)
        if not paths and not selector.may_match_nothing(cells):
            problems.append(_no_match(selector, cells))
        return paths

    for selector, style in policy.styles:
        _add_style(style, [plans[path] for path in selected(selector)])
    for selector in policy.recompute:
        for path in selected(selector):
            plans[path].recomputed = True
    units = [path for selector in policy.units for path in selected(selector)]
    for path in units:
        plans[path].is_unit = True
    problems += _state_problems(policy, units, engine)
    if policy.stages and (lists := selected(policy.stages)):
        problems += _assign_stages(lists, plans, policy, mesh, engine)

    plans = _by_first_path(plans)
    _lend_tensor_ranks(plans, mesh, engine)
    problems += _cell_problems(plans, mesh, engine)
    if not problems and engine == "eager" and mesh.mp > 1:
        problems += _sharing_problems(plans)
        problems += attention.complete({path: (plan.cell, plan.styles) for path, plan in plans.items()}, mesh.mp)
    if problems:
        raise PolicyError("\n  ".join(["the policy cannot be applied:", *dict.fromkeys(problems)]))
    return plans


def _add_style(style: Style, plans: list[CellPlan]) -> None:
    for plan in plans:
        if style not in plan.styles:
            plan.styles.append(style)


def _lend_tensor_ranks(plans: Mapping[str, CellPlan], mesh: Mesh, engine: str) -> None:
    """Without context parallelism, attention that no other style splits takes the tensor-parallel ranks."""
    if engine != "eager" or mesh.cp > 1 or mesh.mp == 1:
        return
    for plan in plans.values():
        if [type(style) for style in plan.styles] != [SplitSequence]:
            continue
        style = SequenceOverTensorRanks(**vars(plan.styles[0]))
        inside = {id(cell) for _, cell in walk(plan.cell)} - {id(plan.cell)}
        is_alone = not any(other.styles for other in plans.values() if id(other.cell) in inside)
        if is_alone and style.attentions(plan.cell) and not any(style.problems(plan.cell, mesh.mp)):
            plan.styles = [style]


def _by_first_path(plans: Mapping[str, CellPlan]) -> dict[str, CellPlan]:
    """A cell that stands at several paths is treated once."""
    first_paths = {id(plan): path for path, plan in reversed(list(plans.items()))}
    return {path: plan for path, plan in plans.items() if first_paths[id(plan)] == path}


def _cell_problems(plans: Mapping[str, CellPlan], mesh: Mesh, engine: str) -> Iterator[str]:
    for path, plan in plans.items():
        is_sparse = isinstance(plan.cell, nn.EmbeddingLookup) and plan.cell.sparse and plan.cell.trainable_params()
        if is_sparse and engine == "eager" and mesh.dp > 1:
            yield f"{path or 'the network'}: sparse gradients cannot be averaged; use nn.Embedding"
        yield from (f"{path or 'the network'}: {problem}" for problem in _style_problems(plan, mesh, engine))


def _no_match(selector: Selector, cells: Mapping[str, Cell]) -> str:
    known = {re.sub(r"\b\d+\b", "*", path) if "*" in str(selector) else path for path in cells}
    near = get_close_matches(str(selector), known | {type(cell).__name__ for cell in cells.values()}, 3, 0.4)
    return f"{selector} matches no cell" + (f"; did you mean {', '.join(near)}?" if near else "")


def _style_problems(plan: CellPlan, mesh: Mesh, engine: str) -> Iterator[str]:
    exclusive = [style for style in plan.styles if style.exclusive]
    if len(exclusive) > 1:
        yield f"it has two styles, {exclusive[0].name} and {exclusive[1].name}; narrow one pattern"
        return
    is_sliced = any(placement_of(each).cuts for each in own_parameters(plan.cell).values())
    if plan.styles and (hasattr(plan.cell, DONE) or is_sliced):
        yield "it is sharded already; shard each network once"
        return
    for style in plan.styles:
        degree = mesh.degree(style.axis)
        yield from (f"{style.name}: {problem}" for problem in style.problems(plan.cell, degree))
        if degree > 1 and not hasattr(style, engine):
            mode = "PyNative" if engine == "graph" else "semi-auto graph"
            yield f"the style {style.name} needs {mode} mode"
        if degree > 1 and engine == "graph":
            yield from (f"{style.name}: {problem}" for problem in style.graph_problems(plan.cell))


def _sharing_problems(plans: Mapping[str, CellPlan]) -> Iterator[str]:
    users: dict[int, tuple[str, int | None]] = {}
    for path, plan in plans.items():
        dims = {name: dim for style in plan.styles for name, dim in style.split_dims(plan.cell).items()}
        for name, parameter in plan.cell._params.items():
            other, dim = users.setdefault(id(parameter), (path, dims.get(name)))
            if parameter is not None and dim != dims.get(name):
                yield f"{path} and {other} share {name}, but split it differently; give them matching styles"


def _state_problems(policy: Policy, units: list[str], engine: str) -> Iterator[str]:
    if policy.compute_dtype and engine == "graph":
        yield "`compute_dtype` is for PyNative mode; in graph mode use mindspore.amp"
    if policy.units and policy.state not in ("zero3", "model"):
        yield "`units` needs `state: zero3` or `state: model`"
    if policy.state == "model":
        yield from (f"{path} is not a top-level cell; use zero3 for it" for path in units if "." in path)


def _assign_stages(
    lists: list[str], plans: Mapping[str, CellPlan], policy: Policy, mesh: Mesh, engine: str
) -> Iterator[str]:
    """Cells that are declared before the list go to the first stage, and those after it to the last."""
    path = lists[0]
    layers = plans[lists[0]].cell
    if len(lists) > 1 or not isinstance(layers, nn.CellList | nn.SequentialCell):
        yield f"`stages` must name one CellList or SequentialCell, and {policy.stages} does not"
        return
    if mesh.pp == 1:
        return
    if engine == "eager":
        yield "PyNative mode has no pipeline stages; use graph mode with SEMI_AUTO_PARALLEL"
    if len(layers) < mesh.pp:
        yield f"{path}: {len(layers)} layers cannot fill {mesh.pp} stages"
        return
    try:
        counts = balanced_chunks(len(layers), mesh.pp)
        counts = counts if policy.offset is None else layers_per_chunk(len(layers), mesh.pp, 1, policy.offset)
    except ValueError as error:
        yield f"{path}: offset {policy.offset}: {error}"
        return
    stages = iter(stage_of_each_layer(counts))
    outside = 0
    for other, plan in plans.items():
        parent = other.rpartition(".")[0]
        if other and parent == path:
            plan.stage = next(stages)
            outside = mesh.pp - 1
        elif not _leads_to(other, path) and _leads_to(parent, path) and plan.stage is None:
            plan.stage = outside


def _leads_to(ancestor: str, path: str) -> bool:
    return not ancestor or f"{path}.".startswith(f"{ancestor}.")
