"""What a column layer means for the cells beside it: whole heads on each rank, and norms that each head shares."""

import logging
from collections.abc import Iterator, Mapping

from msctx.sharding.cells import Cell
from msctx.sharding.styles.layers import PROJECTIONS, Heads, heads_of, widths
from msctx.sharding.styles.split_channels import PerHead
from msctx.sharding.styles.style import Style
from msctx.sharding.styles.tensor_parallel import Column, Row

Styled = Mapping[str, tuple[Cell, list[Style]]]

_PROJECTION_NAMES = {name for names in PROJECTIONS for name in names[:3]} | {"qkv", "to_qkv", "qkv_proj", "c_attn"}


def complete(cells: Styled, degree: int) -> Iterator[str]:
    """Gives the style per_head to the cells that need it, and yields each split that would cut a head."""
    children: dict[str, dict[str, tuple[Cell, list[Style]]]] = {}
    for path in filter(None, cells):
        children.setdefault(path.rpartition(".")[0], {})[path] = cells[path]
    for parent, siblings in children.items():
        columns = {
            path: (cell, style)
            for path, (cell, styles) in siblings.items()
            for style in styles
            if isinstance(style, Column) and style.split_output
        }
        if not columns:
            continue
        _warn_if_fused(columns, siblings)
        if parent in cells and (heads := heads_of(cells[parent][0])):
            for path, (cell, style) in columns.items():
                yield from _cut_heads(path, widths(cell)[1], style, heads, degree)
            _style_per_head(siblings, heads, {widths(cell)[0] for cell, _ in columns.values()})


def _cut_heads(path: str, width: int, style: Column, heads: Heads, degree: int) -> Iterator[str]:
    is_named = path.rpartition(".")[2] in _PROJECTION_NAMES
    counts = (heads.query, heads.key_value, heads.query + 2 * heads.key_value)
    count: float = heads.query if is_named else 0
    if heads.size:
        count = width / heads.size
    if style.heads or count not in counts:
        return
    if heads.query % degree:
        yield (
            f"{path}: {heads.query} heads do not divide by {degree}; "
            "use another model_parallel, or a policy that leaves the attention whole"
        )
    elif heads.key_value % degree and count != heads.query:
        problem = f"{path}: {heads.key_value} key-value heads do not divide by {degree}"
        if degree % heads.key_value == 0:
            problem += f"; Column(heads={heads.key_value}) with the style heads copies them"
        yield problem


def _style_per_head(siblings: Styled, heads: Heads, input_widths: set[int]) -> None:
    for cell, styles in siblings.values():
        shapes = {parameter.shape for parameter in cell.get_parameters()}
        if not styles and shapes == {(heads.size,)} and heads.size not in input_widths:
            styles.append(PerHead())


def _warn_if_fused(columns: Mapping[str, tuple[Cell, Column]], siblings: Styled) -> None:
    """This is no error, since the projections may be interleaved head by head, which a plain column splits well."""
    rows = [cell for cell, styles in siblings.values() if any(isinstance(style, Row) for style in styles)]
    row_inputs = {widths(cell)[0] for cell in rows}
    for path, (cell, style) in columns.items():
        width = widths(cell)[1]
        if style.fused == 1 and width not in row_inputs and any(width in (2 * n, 3 * n) for n in row_inputs):
            logging.getLogger("msctx").warning(
                "%s seems to hold several projections, which a plain column splits wrongly; "
                "give it Column(fused=...), and check with `verify=`",
                path,
            )
