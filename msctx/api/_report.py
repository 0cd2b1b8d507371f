import os
from collections.abc import Iterable
from pathlib import Path

from msctx.api._common import listed, own_errors, require_choice
from msctx.config.schema.options import DEVICE_NAMES
from msctx.diagnostics import UsageError
from msctx.run.report import ReportOptions, ReportResult, report_on_logs
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress

__all__ = ["ReportResult", "report"]


@own_errors()
def report(
    paths: Pathlike | Iterable[Pathlike],
    *,
    config: Pathlike | None = None,
    device: str | None = None,
    plot: Pathlike | None = None,
    save: Pathlike | None = None,
    force: bool = False,
    follow: bool = False,
    progress: Progress = None,
) -> ReportResult:
    """Say how a job is going, from its logs. With `follow`, note each change, and return when the job has ended."""
    require_choice("device", device, DEVICE_NAMES)
    if plot and save and os.path.realpath(plot) == os.path.realpath(save):
        raise UsageError(f"--plot and --save both name {plot}; give each a file of its own")
    places = tuple(map(Path, listed(paths)))
    return report_on_logs(places, ReportOptions(config, device, plot, save, force, follow), Messenger(progress))
