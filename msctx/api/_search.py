from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from msctx.api._common import Overrides, listed, own_errors, require_choice, require_counts, rule_names
from msctx.authoring.search.command import SearchOptions, SearchResult, search_layouts
from msctx.authoring.search.space import DIMENSIONS
from msctx.authoring.sized_job import (
    ClusterOptions,
    SizingOptions,
)
from msctx.authoring.starter import TASKS
from msctx.config import Source
from msctx.rehearsal.command import why_it_fails
from msctx.rehearsal.script_search import ScriptSearchResult, search_script
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress

__all__ = ["ScriptSearchResult", "SearchResult", "search"]


@own_errors()
def search(
    file: Source,
    *,
    script: Sequence[str] = (),
    overrides: Overrides = None,
    world_size: int | None = None,
    global_batch: int | None = None,
    pin: Mapping[str, Any] | None = None,
    top: int = 10,
    write: Pathlike | None = None,
    force: bool = False,
    verify: bool = False,
    probes: Pathlike | None = None,
    probe_world_size: int = 8,
    ignore: Iterable[str] = (),
    task: str | None = None,
    seq_length: int | None = None,
    device: str | None = None,
    nodes: int | None = None,
    devices_per_node: int | None = None,
    memory_cap: str | None = None,
    detect: bool = False,
    measured: Pathlike | Iterable[Pathlike] = (),
    progress: Progress = None,
) -> SearchResult | ScriptSearchResult:
    """List the layouts that fit, best first. `pin={"pp": 2, "mp": None}` holds pp at 2, and mp as it is.

    With a `script` of your own it lays out that script's networks, and gives a ScriptSearchResult.
    """
    require_counts(top=top, probe_world_size=probe_world_size)
    for name in pin or ():
        require_choice("--pin", name, DIMENSIONS)
    require_counts(world_size=world_size, global_batch=global_batch, seq_length=seq_length)
    require_choice("task", task, TASKS)
    options = SizingOptions(overrides or {}, world_size, global_batch, rule_names(ignore), task, seq_length)
    cluster = ClusterOptions(device, nodes, devices_per_node, memory_cap, detect, listed(measured))
    messenger = Messenger(progress)
    rehearse = partial(why_it_fails, messenger=messenger) if verify else None
    choices = SearchOptions(pin or {}, top, write, force, probes, probe_world_size, rehearse)
    if script:
        return search_script(file, script, options, cluster, choices, messenger)
    return search_layouts(file, options, cluster, choices, messenger)
