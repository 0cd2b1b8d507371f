"""A job's curves as one HTML page, which needs no network."""

from collections.abc import Iterable
from html import escape
from math import isfinite
from typing import Any

from plotly.io import to_html

from msctx.logs.series import Curve, Series

_MOST_POINTS = 20_000
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head><meta charset="utf-8"><title>msctx report</title></head>
<body style="font-family: sans-serif; max-width: 70em; margin: 1em auto">
<pre style="white-space: pre-wrap">{text}</pre>
{chart}
</body>
</html>
"""


def page(series: Series, lines: Iterable[str]) -> str:
    """Only numbers go to Plotly, since it reads tags in its own text."""
    every = {"loss": series.loss, "gradient norm": series.gradient_norm, "seconds a step": series.seconds}
    curves = {name: curve for name, curve in every.items() if curve.values}
    layout: dict[str, Any] = {
        "grid": {"rows": len(curves), "columns": 1},
        "height": 80 + 240 * len(curves),
        "margin": {"t": 30},
        "showlegend": False,
        "xaxis": {"title": {"text": "step"}, "range": [0, series.number * 1.01]},
        "shapes": [_restart_mark(step) for step in series.restarts],
    }
    traces = []
    for row, (name, curve) in enumerate(curves.items(), 1):
        suffix = str(row) if row > 1 else ""
        layout[f"yaxis{suffix}"] = {"title": {"text": name}, "rangemode": "tozero"}
        traces.append({"name": name, "yaxis": f"y{suffix}", "line": {"width": 1}, **_points(curve)})
    figure = {"data": traces, "layout": layout}
    chart = to_html(figure, {"displaylogo": False}, include_plotlyjs=True, full_html=False, validate=False)
    return _PAGE.format(text=escape("\n".join(lines)), chart=chart)


def _points(curve: Curve) -> dict[str, list[Any]]:
    """A long curve keeps the highest point of each stretch, so that no spike is lost. NaN leaves a gap."""
    stride, values = len(curve.values) // _MOST_POINTS + 1, curve.values
    stretches = (range(start, min(start + stride, len(values))) for start in range(0, len(values), stride))
    kept = [max(stretch, key=values.__getitem__) for stretch in stretches]
    return {"x": [curve.steps[n] for n in kept], "y": [values[n] if isfinite(values[n]) else None for n in kept]}


def _restart_mark(step: int) -> dict[str, Any]:
    place = {"x0": step, "x1": step, "yref": "paper", "y0": 0, "y1": 1}
    label = {"text": "restart", "textposition": "end"}
    return {"type": "line", **place, "line": {"dash": "dot", "color": "gray", "width": 1}, "label": label}
