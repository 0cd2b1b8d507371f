"""From an exception of MindSpore's compiler to a few lines, and to the source line behind them."""

import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path

_MOST_LINES = 6
_LOGGED_ERROR = re.compile(r"\[ERROR\] (?:PARALLEL|PIPELINE|OPTIMIZER|DEVICE)\(.*?\] \w+\] (.*)")
_GRAPH_FRAME = re.compile(r"In file (\S+?):(\d+)")
_STACK_HEADING = re.compile(r"\n-{20,}\n- (?!Framework Error Message|Kernel select failed)")
_DATASETS_CAUSE = re.compile(r"- Python Call Stack: *\n-+\n(?:.*\n)*?(\S.*)\n\n-{20,}")  # that section's last line
_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
    "<",
)


def summarise(error: str, log: Sequence[str]) -> str:
    """The exception's own words. Where sharding fails they say little, and the cause was logged before."""
    raised = [line for line in _STACK_HEADING.split(error)[0].splitlines() if line.strip("- ")]
    raised += _DATASETS_CAUSE.findall(error)
    logged = dict.fromkeys(match[1] for match in map(_LOGGED_ERROR.match, log) if match)
    lines = [*raised[: _MOST_LINES // 2], *(line for line in logged if line not in error), *raised[_MOST_LINES // 2 :]]
    return "\n".join(line[:500] for line in lines[:_MOST_LINES])


def source_line(error: str, frames: Sequence[Sequence[object]]) -> str | None:
    """The innermost place in the user's own code: within the compiled graph if that is named."""
    places = [*frames, *_GRAPH_FRAME.findall(error)]
    own = [f"{path}:{line}" for path, line in places if not str(path).startswith(_NOT_THE_USERS)]
    return own[-1] if own else None
