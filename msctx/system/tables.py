"""Tables as plain text."""

import io
from collections.abc import Iterable

from msctx.diagnostics import printable


def format_table(headers: Iterable[str], rows: Iterable[Iterable[object]], width: int = 200) -> str:
    """A header that starts with `>` is aligned to the right. Users' text stays text, and is folded, never cut."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header.lstrip(">"), justify="right" if header[:1] == ">" else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=width, markup=False, highlight=False, emoji=False, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
