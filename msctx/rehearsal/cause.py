"""From a failed compile to a few lines, and to the config key or source line behind them."""

import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from msctx.config.tree import leaves
from msctx.job import Job
from msctx.schema.options import OPTIONS
from msctx.sections import Setting

_MOST_LINES = 6
_LOGGED_ERROR = re.compile(r"\[ERROR\] (?:PARALLEL|PIPELINE|OPTIMIZER|DEVICE)\(.*?\] \w+\] (.*)")
_GRAPH_FRAME = re.compile(r"In file (\S+?):(\d+)")
_STACK_HEADING = re.compile(r"\n-{20,}\n- (?!Framework Error Message|Kernel select failed)")
_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
    "<",
)


def summarise(error: str, log: Sequence[str]) -> str:
    """The exception's own words. Where sharding fails they say little, and the cause was logged before."""
    raised = [line for line in _STACK_HEADING.split(error)[0].splitlines() if line.strip("- ")]
    logged = dict.fromkeys(match[1] for match in map(_LOGGED_ERROR.match, log) if match)
    lines = [*raised[: _MOST_LINES // 2], *(line for line in logged if line not in error), *raised[_MOST_LINES // 2 :]]
    return "\n".join(line[:500] for line in lines[:_MOST_LINES])


def source_line(error: str, frames: Sequence[Sequence[object]]) -> str | None:
    """The innermost place in the user's own code: within the compiled graph if that is named."""
    places = [*frames, *_GRAPH_FRAME.findall(error)]
    own = [f"{path}:{line}" for path, line in places if not str(path).startswith(_NOT_THE_USERS)]
    return own[-1] if own else None


def config_key(cause: str, job: Job) -> str | None:
    """The setting that the cause mentions first, among those that the config gives."""
    given = [key for key, _ in leaves(job.config.tree) if key in OPTIONS or key.split(".")[0] in ("model", "parallel")]
    names = {key.rpartition(".")[2]: key for key in given} | _other_names(job)
    mentions = [
        (match.start(), key)
        for name, key in names.items()
        if key in job.config and name not in ("type", "mode") and (match := re.search(rf"\b{re.escape(name)}\b", cause))
    ]
    return min(mentions)[1] if mentions else None


def _other_names(job: Job) -> dict[str, str]:
    """What the stack calls a setting where that is not the setting's name."""
    parallelism = job.parallelism
    settings: dict[str, Setting[object]] = {
        "tensor_parallel": parallelism.mp,
        "tensor_model_parallel_size": parallelism.mp,
        "expert_model_parallel_size": parallelism.ep,
        "device_num": parallelism.dp,
        "sequence parallelism": parallelism.sequence_parallel,
        "Offset": job.pipeline.offset,
        "pipeline_scheduler": job.pipeline.section,
    }
    fields = job.registry.release.model_keys  # MindFormers' messages call a model's key by any of its names
    for size in job.model.sizes:
        field = fields.get(size.name)
        settings |= {name: size for name, other in fields.items() if field and field == other}
        settings |= {field: size} if field else {}
    return {name: setting.key for name, setting in settings.items()}
