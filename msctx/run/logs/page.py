"""A job's curves as one HTML page, which needs no network."""

from collections.abc import Iterable
from html import escape
from math import isfinite

import pygal
from pygal.style import Style

from msctx.run.logs.series import Curve, Series

_MOST_POINTS = 5_000
_GUIDES = {"guide_stroke_color": "#dddddd", "major_guide_stroke_color": "#dddddd"}
_STYLE = Style(background="white", colors=("#1f5fbf", "#c0392b"), font_family="sans-serif", **_GUIDES)
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head><meta charset="utf-8"><title>msctx report</title></head>
<body style="font-family: sans-serif; max-width: 70em; margin: 1em auto">
<pre style="white-space: pre-wrap">{text}</pre>
{charts}
</body>
</html>
"""


def page(series: Series, lines: Iterable[str]) -> str:
    curves = {"loss": series.loss, "gradient norm": series.gradient_norm, "seconds a step": series.seconds}
    charts = [_chart(name, curve, series) for name, curve in curves.items() if curve.values]
    return _PAGE.format(text=escape("\n".join(lines)), charts="\n".join(charts))


def _chart(name: str, curve: Curve, series: Series) -> str:
    """Draws an SVG. All charts span the same steps."""
    if not any(map(isfinite, curve.values)):
        return f"<p><strong>The {name} is NaN or infinite at every step.</strong></p>"
    finite = [0.0, *filter(isfinite, curve.values)]
    bottom = min(finite)
    top = max(finite)
    chart = pygal.XY(width=1100, height=280, style=_STYLE, js=(), allow_interruptions=True, legend_at_bottom=True)
    chart.x_title = "step"
    chart.xrange = (0, series.number)
    chart.y_title = name
    chart.range = (bottom, top * 1.05 or 1)
    chart.show_legend = bool(series.restarts)
    chart.add(name, _points(curve), show_dots=len(curve.values) == 1)
    if series.restarts:
        marks = [point for step in series.restarts for point in ((step, bottom), (step, top), (step, None))]
        chart.add("restart", marks, show_dots=False, stroke_style={"dasharray": "4, 4"})
    return str(chart.render(disable_xml_declaration=True))


def _points(curve: Curve) -> list[tuple[int, float | None]]:
    """A long curve keeps the highest point of each stretch, so that no spike is lost. NaN leaves a gap."""
    stride = len(curve.values) // _MOST_POINTS + 1
    values = curve.values
    stretches = (range(start, min(start + stride, len(values))) for start in range(0, len(values), stride))
    kept = [max(stretch, key=values.__getitem__) for stretch in stretches]
    return [(curve.steps[n], values[n] if isfinite(values[n]) else None) for n in kept]
