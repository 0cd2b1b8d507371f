"""The policy in the tensor-parallel plan that a Hugging Face model carries."""

from collections.abc import Iterator, Mapping
from typing import Any

from mindspore import mint, nn

from msctx.sharding.cells import Cell, own_parameters, walk
from msctx.sharding.policy import Policy, PolicyError, Selector
from msctx.sharding.styles.layers import heads_of, linear_of, widths
from msctx.sharding.styles.split_channels import SplitHeads, SplitVocabulary
from msctx.sharding.styles.style import Style
from msctx.sharding.styles.tensor_parallel import Column, Row

# None leaves the cell whole, which is right since we keep activations whole between layers.
_STYLES: dict[str, Style | None] = {
    "colwise": Column(),
    "colwise_rep": Column(split_output=False),
    "rowwise": Row(),
    "rowwise_rep": Row(split_input=False),
    "embedding_rowwise": SplitVocabulary(),
    "replicate": None,
    "sequence_parallel": None,
}


def carries_a_plan(net: Cell) -> bool:
    return any(True for _, cell in walk(net) for _ in _plans(cell))


def policy_of(net: Cell, degree: int) -> Policy | None:
    """Returns None where the network carries no plan."""
    cells = dict(walk(net))
    plans = [(path, plan) for path, cell in cells.items() for plan in _plans(cell)]
    if not plans:
        return None
    styles: dict[str, Style] = {}
    problems = [f"{pattern} is {name}" for _, plan in plans for pattern, name in plan.items() if name not in _STYLES]
    for prefix, plan in plans:
        if cells[prefix]._cells.keys() & _first_names(plan):  # every cell may have the config, but the plan fits one
            styles |= _styles_of(plan, prefix, cells)
    _follow_ties(styles, cells, degree)
    for parent in dict.fromkeys(path.rpartition(".")[0] for path, style in styles.items() if style == Column()):
        problems += _complete(parent, styles, cells, degree)
    if problems or not styles:
        reasons = "\n  ".join(dict.fromkeys(problems)) or "it matches none of its cells"
        raise PolicyError(f"the plan of {type(net).__name__} cannot be followed; give it a policy:\n  {reasons}")
    targets: Mapping[Any, Style] = styles
    return Policy(targets)


def _plans(cell: Cell) -> Iterator[Mapping[str, str]]:
    for plan in (getattr(getattr(cell, "config", None), "base_model_tp_plan", None), getattr(cell, "_tp_plan", None)):
        if isinstance(plan, Mapping) and plan:
            yield plan


def _styles_of(plan: Mapping[str, str], prefix: str, cells: Mapping[str, Cell]) -> dict[str, Style]:
    styles: dict[str, Style] = {}
    for pattern, name in plan.items():
        if style := _STYLES.get(name):
            styles |= {path: _suited(style, cells[path]) for path in Selector(pattern, prefix).select(cells)}
    return styles


def _first_names(plan: Mapping[str, str]) -> set[str]:
    return {pattern.partition(".")[0] for pattern in plan}


def _suited(style: Style, cell: Cell) -> Style:
    return SplitVocabulary() if isinstance(cell, nn.Embedding | mint.nn.Embedding) else style


def _follow_ties(styles: dict[str, Style], cells: Mapping[str, Cell], degree: int) -> None:
    """An embedding is split with the head that shares its weight. A vocabulary that does not divide stays whole."""
    tables = {
        id(table): path
        for path, cell in cells.items()
        if isinstance(cell, nn.Embedding | mint.nn.Embedding)
        for table in own_parameters(cell).values()
    }
    for path, style in list(styles.items()):
        if style != Column(split_output=False) or not linear_of(cells[path]):
            continue
        embedding = tables.get(id(cells[path].weight))
        if widths(cells[path])[1] % degree:
            del styles[path]
        elif embedding is not None:
            styles[embedding] = SplitVocabulary()


def _complete(parent: str, styles: dict[str, Style], cells: Mapping[str, Cell], degree: int) -> Iterator[str]:
    """Adds what a cell with column layers needs, and yields what it holds that the plan does not provide for."""
    cell = cells[parent]
    heads = heads_of(cells[parent])
    children = {f"{parent}.{name}".lstrip("."): child for name, child in cell._cells.items() if child is not None}
    columns = {
        path: widths(child)[1] for path, child in children.items() if styles.get(path) == Column() and linear_of(child)
    }
    if not any(style == Row() and path.startswith(parent) for path, style in styles.items()):
        yield f"{parent} has column layers, but no row layer to join their results"
    inputs = {widths(cells[path])[0] for path in columns}
    split_shapes = {(width,) for width in columns.values() if width not in inputs}
    for path, child in children.items():
        shapes = {parameter.shape for parameter in child.get_parameters()}
        is_planned = any(f"{other}.".startswith(f"{path}.") for other in styles)
        # In attention, only a norm of one head is known to be safe.
        is_at_risk = shapes - {(heads.size,)} if heads else shapes & split_shapes
        if is_at_risk and not is_planned:
            yield f"{path} has weights that meet split tensors, but no style"
    if heads:
        yield from (f"{parent}.{name} meets split heads, but has no style" for name in _trained(cell))
        styles[parent] = SplitHeads()
        if heads.size and heads.key_value < degree:
            narrow = (path for path, width in columns.items() if width == heads.key_value * heads.size)
            styles |= dict.fromkeys(narrow, Column(heads=heads.key_value))


def _trained(cell: Cell) -> list[str]:
    return [name for name, parameter in own_parameters(cell).items() if parameter.requires_grad]
