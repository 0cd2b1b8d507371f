"""A job's verdict, figures and curves as one HTML page, which needs no network."""

from collections.abc import Iterable, Sequence
from html import escape
from math import isfinite
from statistics import fmean
from typing import TYPE_CHECKING

import pygal
from pygal.style import Style

from msctx.diagnostics import printable
from msctx.run.logs.findings import FINDINGS, LogFinding
from msctx.run.logs.series import Curve

if TYPE_CHECKING:
    from msctx.run.report import ReportResult

Point = tuple[float, float | None]

_MOST_POINTS = 3_000
_SMOOTHED_POINTS = 100
_FEW_POINTS = 40  # which are not smoothed
_MOST_MARKS = 100
_COLOURS = {"raw": "#b4c9ea", "curve": "#1f5fbf", "save": "#2e8b57", "restart": "#777777", "finding": "#c0392b"}
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>
body {{ font-family: sans-serif; color: #222; max-width: 70em; margin: 2em auto; padding: 0 1em; line-height: 1.4 }}
h2 {{ font-size: 1.1em; margin: 1.6em 0 0.4em }}
.verdict {{ padding: 0.8em 1em; border-left: 6px solid; overflow-wrap: anywhere }}
.sound {{ border-color: #2e8b57; background: #eef7f1 }}
.unsound {{ border-color: #c0392b; background: #fbefee }}
.figures {{ display: flex; flex-wrap: wrap; gap: 1em; margin: 1.2em 0 }}
.figures div {{ flex: 1 1 11em; padding: 0.7em 1em; border: 1px solid #ddd; border-radius: 6px }}
dd {{ margin: 0 }}
.value {{ font-size: 1.6em; font-weight: bold }}
.small, dt {{ color: #555; font-size: 0.9em }}
li {{ margin-bottom: 0.5em; overflow-wrap: anywhere }}
</style>
</head>
<body>
<h1>{title}</h1>
<p class="verdict {soundness}">{verdict}</p>
<dl class="figures">{figures}</dl>
{findings}
{charts}
<ul class="small">{notes}</ul>
</body>
</html>
"""


def page(result: "ReportResult") -> str:
    series = result.series
    curves = {"Loss": series.loss, "Gradient norm": series.gradient_norm, "Step time in seconds": series.seconds}
    charts = (f"<h2>{name}</h2>{_chart(name, curve, result)}" for name, curve in curves.items() if curve.values)
    figures = (
        f'<div><dt>{name}</dt><dd class="value">{_text(value)}</dd><dd class="small">{_text(explanation)}</dd></div>'
        for name, value, explanation in result.figures()
    )
    count = len(result.findings)
    with_findings = f", with {count} finding{'s' if count > 1 else ''}" if count else ""
    return _PAGE.format(
        title=f"Training report: {result.state}{with_findings}",
        soundness="unsound" if result.exit_status else "sound",
        verdict=_text(result.headline[:1].upper() + result.headline[1:]),
        figures="".join(figures),
        findings=_findings(result.findings),
        charts="\n".join(charts),
        notes="".join(f"<li>{_text(note)}</li>" for note in result.notes()),
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _findings(findings: Sequence[LogFinding]) -> str:
    items = (
        f'<li><strong>{each.code}</strong>: {_text(str(each))}<br><span class="small">'
        f"What to do: {_text(FINDINGS[each.code][1])}.</span></li>"
        for each in findings
    )
    return f"<h2>Findings</h2><ul>{''.join(items)}</ul>" if findings else ""


def _chart(name: str, curve: Curve, result: "ReportResult") -> str:
    """Draws an SVG. All charts span the same steps."""
    if not any(map(isfinite, curve.values)):
        return f"<p><strong>The {name.lower()} is NaN or infinite at every step.</strong></p>"
    finite = [0.0, *filter(isfinite, curve.values)]
    bottom, top = min(finite), max(finite) * 1.05 or 1
    series = result.series
    lines = [("curve", "each logged step", _points(curve))]
    if curve is series.loss and len(curve.values) > _FEW_POINTS:
        lines = [("raw", "each logged step", _points(curve)), ("curve", "smoothed", _smoothed(curve))]
    marks = [("save", "save", series.saves), ("restart", "restart", series.restarts)]
    marks += [("finding", each.code, [each.step]) for each in result.findings if each.step is not None]
    marks = [mark for mark in marks if mark[2]]
    style = _style(_COLOURS[kind] for kind, _, _ in (*lines, *marks))
    chart = pygal.XY(width=1100, height=300, style=style, js=(), allow_interruptions=True, legend_at_bottom=True)
    chart.legend_at_bottom_columns = min(len(lines) + len(marks), 6)
    chart.truncate_legend = -1
    chart.x_title = "step"
    chart.xrange = (0, series.number)
    chart.range = (bottom, top)
    for kind, label, points in lines:
        chart.add(label, points, show_dots=len(points) == 1, stroke_style={"width": 1 if kind == "raw" else 2})
    for kind, label, steps in marks:
        height = bottom + (top - bottom) * (0.06 if kind == "save" else 1)
        dashes = {"width": 2} if kind == "save" else {"width": 2, "dasharray": "5, 4"}
        chart.add(label, _upright(steps, bottom, height), show_dots=False, stroke_style=dashes)
    return str(chart.render(disable_xml_declaration=True))


def _style(colours: Iterable[str]) -> Style:
    guides = {"guide_stroke_color": "#dddddd", "major_guide_stroke_color": "#dddddd"}
    sizes = {"label_font_size": 12, "major_label_font_size": 12, "title_font_size": 13, "legend_font_size": 13}
    return Style(background="white", colors=tuple(colours), font_family="sans-serif", **guides, **sizes)


def _upright(steps: Sequence[int], bottom: float, top: float) -> list[Point]:
    shown = steps[:: len(steps) // _MOST_MARKS + 1]
    return [point for step in shown for point in ((step, bottom), (step, top), (step, None))]


def _stretches(curve: Curve, most: int) -> list[range]:
    width = -(-len(curve.values) // most)
    return [range(start, min(start + width, len(curve.values))) for start in range(0, len(curve.values), width)]


def _points(curve: Curve) -> list[Point]:
    """A long curve keeps the highest point of each stretch, so that no spike is lost. NaN leaves a gap."""
    values = curve.values
    kept = [max(stretch, key=values.__getitem__) for stretch in _stretches(curve, _MOST_POINTS)]
    return [(curve.steps[n], values[n] if isfinite(values[n]) else None) for n in kept]


def _smoothed(curve: Curve) -> list[Point]:
    """Each point is the mean of a stretch."""
    points: list[Point] = []
    for stretch in _stretches(curve, min(_SMOOTHED_POINTS, len(curve.values) // 5)):
        mean = sum(curve.values[stretch.start : stretch.stop]) / len(stretch)
        points.append((fmean(curve.steps[stretch.start : stretch.stop]), mean if isfinite(mean) else None))
    return points
