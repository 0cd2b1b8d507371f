from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from msctx import api
from msctx.cli import common
from msctx.cli.progress import working
from msctx.diagnostics import printable
from msctx.run.logs.series import Curve

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 50


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PATH...")
@click.option("--config", metavar="FILE", help="The job's config.  [default: the one that launch left in the folder]")
@common.device_option
@click.option("--plot", metavar="FILE", help="Write the curves as one HTML page, which opens offline.")
@click.option("--save", metavar="FILE", help="Write the config and its step time, for `--measured`.")
@common.force_option
@click.option("--follow", is_flag=True, help="Report again on each new step, until the job ends.")
@common.format_option()
def report(format: str, **options: Any) -> None:
    """Say how a job is going, from its logs.

    PATHs and the exit status are as for `diagnose`.
    """
    with working() as terminal:
        result = api.report(progress=terminal, **options)
    if format == "json":
        common.echo_json(result.to_dict())
    else:
        for line in result.lines():
            click.echo(printable(line))
        curves = {"loss": result.series.loss, "step time": result.series.seconds}
        for name, curve in curves.items():
            if any(map(isfinite, curve.values)):
                click.echo(f"{name:>9}  {_chart(curve)}")
        if result.findings:
            click.echo(f"`msctx explain {result.findings[0].code}` says what to do")
    raise SystemExit(result.exit_status)


def _chart(curve: Curve) -> str:
    """The scale starts at 0, so that noise does not look like a trend. An `x` is NaN."""
    values = curve.values
    width = min(_WIDTH, len(curve.values))
    columns = [values[n * len(values) // width : (n + 1) * len(values) // width] for n in range(width)]
    means = [fmean(column) if all(map(isfinite, column)) else None for column in columns]
    numbers = [mean for mean in means if mean is not None]
    low = min([0, *numbers])
    high = max([0, *numbers])
    bars = ("x" if mean is None else _BARS[round(7 * (mean - low) / (high - low or 1))] for mean in means)
    return f"{''.join(bars)}  {low:.3g} to {high:.3g}"
