"""From what the user names to the job's logs: a config or an `output_dir` leads to them by the run's record."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msctx.diagnostics import SetupError

if TYPE_CHECKING:
    from msctx.run.record import Start

_RECORD = "msctx_run.json"
_CONFIG_ENDINGS = (".yaml", ".yml")
_OF_A_NODE = re.compile(r"\d{8}-\d{6}(-node\d+)")


@dataclass(frozen=True)
class Places:
    logs: tuple[Path, ...]
    last_start: "Start | None" = None  # as the record has it
    config: Path | None = None  # where one was named in place of the logs

    @property
    def configs(self) -> list[Path]:
        """Those that `launch` left with the logs, the latest first; or one that a person put there."""
        patterns = ("restart_*/config_*.yaml", "config_*.yaml", "config.yaml")
        found = [each for path in self.logs for pattern in patterns for each in path.glob(pattern)]
        latest_first = sorted(found, key=lambda each: each.stat().st_mtime, reverse=True)
        return [*latest_first, *filter(None, [self.config])]


def places_of(paths: Sequence[Path]) -> Places:
    config = next((path for path in paths if path.suffix in _CONFIG_ENDINGS and os.path.isfile(path)), None)
    logs: list[Path] = []
    last_start = None
    for path in paths:
        folder = _output_of(path) if path == config else path
        if starts := _starts_in(folder):
            logs += _log_folders(folder, starts)
            last_start = starts[-1]
        elif path == config:
            raise SetupError(
                f"no launch is recorded in {folder}; run this where the job was launched, or name its logs"
            )
        else:
            logs.append(path)
    return Places(tuple(logs), last_start or _recorded_beside(logs), config)


def _output_of(config: Path) -> Path:
    from msctx.config import load_config
    from msctx.dialects import make_job
    from msctx.run.folder import JobFolder

    return JobFolder.of(make_job(load_config(config))).path


def _all_starts(folder: Path) -> "list[Start]":
    if not os.path.isfile(folder / _RECORD):
        return []
    from msctx.run.folder import JobFolder
    from msctx.run.record import read_record

    return [start for start in read_record(JobFolder(folder, folder, folder)).starts if start.logs]


def _starts_in(folder: Path) -> "list[Start]":
    """Lists those that led to the last. A script's launches may have nothing to do with one another."""
    starts = _all_starts(folder)
    if not starts:
        return []
    if not starts[-1].trains:
        return [start for start in starts if _launch_of(start) == _launch_of(starts[-1])]
    training = [start for start in starts if start.trains]
    first = max((index for index, start in enumerate(training) if not start.step), default=0)
    return training[first:]


def _launch_of(start: "Start") -> Path:
    logs = Path(start.logs or "")
    return logs.parent if logs.name.startswith("restart_") else logs


def _log_folders(folder: Path, starts: "list[Start]") -> list[Path]:
    """The record names node 0's. The whole folder may have been copied since."""
    launches = dict.fromkeys(map(_launch_of, starts))
    here = [next(filter(os.path.isdir, (folder / "launch" / each.name, each)), None) for each in launches]
    if here[-1] is None:
        raise SetupError(f"the logs of the last start are not in {list(launches)[-1]}; name the folder that holds them")
    found = list(filter(None, here))
    by_node: dict[str, list[Path]] = {}
    if _OF_A_NODE.match(found[-1].name):
        for each in sorted(found[-1].parent.iterdir()):
            if (node := _OF_A_NODE.match(each.name)) and node[1] != "-node0":
                by_node.setdefault(node[1], []).append(each)
    return [*found, *(each for folders in by_node.values() for each in folders[-len(found) :])]


def _recorded_beside(logs: list[Path]) -> "Start | None":
    """A launch's log folder lies two levels below its record."""
    named = {os.path.realpath(each) for each in logs}
    for folder in dict.fromkeys(Path(each).parent.parent for each in named):
        with suppress(SetupError):
            starts = [start for start in _all_starts(folder) if os.path.realpath(_launch_of(start)) in named]
            if starts:
                return starts[-1]
    return None
