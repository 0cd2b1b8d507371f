"""Options that a script's flags have at the top level, where MindSpore's set-up would not look for them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msctx.config.config import WRITTEN_BACK
from msctx.config.schema.options import OPTIONS, TOP_LEVEL_KEYS
from msctx.job import Job
from msctx.job.setting import Setting

_SECTIONS = ("parallel_config", "parallel", "context")  # the last wins a name that several have
_HOMES = {
    **{key.rpartition(".")[2]: key for section in _SECTIONS for key in OPTIONS if key.rpartition(".")[0] == section},
    # As the scripts of mindcv, mindyolo, mindocr and mindone call them.
    **dict.fromkeys(("distribute", "distributed", "is_parallel"), "use_parallel"),
    **dict.fromkeys(("ms_mode", "context_mode"), "context.mode"),
}


@dataclass(frozen=True)
class FlatKey:
    setting: Setting[Any]
    home: str


def flat_keys(job: Job) -> Iterator[FlatKey]:
    """Yields those whose value the job does not have. `mode: train` is no mode of MindSpore's, and so the script's."""
    parallelism = job.parallelism
    decided = {each.key: each.if_known() for each in (parallelism.enabled, parallelism.averages_gradients)}
    for name, home in _HOMES.items():
        if name not in job.config or name in TOP_LEVEL_KEYS or name in WRITTEN_BACK:
            continue
        setting = job.field(name)
        try:
            wanted = OPTIONS[home].kind.parse(setting.value)
        except ValueError:
            continue
        in_use = decided[home] if home in decided else job.field(home).if_known()
        if wanted != in_use and (wanted or in_use is not None):
            yield FlatKey(setting, home)
