from collections.abc import Iterable
from pathlib import Path

from msctx.api._common import listed, own_errors
from msctx.run.diagnose import DiagnoseResult, diagnose_logs, stacks_of
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress

__all__ = ["DiagnoseResult", "diagnose"]


@own_errors()
def diagnose(
    paths: Pathlike | Iterable[Pathlike],
    *,
    config: Pathlike | None = None,
    stacks: bool = False,
    progress: Progress = None,
) -> DiagnoseResult:
    """Say why a job died, from its logs. With `stacks`, take the Python stacks of a running job instead."""
    places = tuple(map(Path, listed(paths)))
    if stacks:
        return DiagnoseResult(stacks=stacks_of(places))
    Messenger(progress).status("reading the logs")
    return diagnose_logs(places, config)
