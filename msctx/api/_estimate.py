from collections.abc import Iterable, Sequence

from msctx.api._common import Overrides, listed, own_errors, require_choice, require_counts, rule_names
from msctx.authoring.estimate import EstimateResult, estimate_job
from msctx.authoring.sized_job import (
    ClusterOptions,
    SizingOptions,
)
from msctx.authoring.starter import TASKS
from msctx.config import Source
from msctx.dialects.script import script_command
from msctx.rehearsal.script_estimate import ScriptEstimateResult, estimate_script
from msctx.rules.target import read_target
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress

__all__ = ["EstimateResult", "ScriptEstimateResult", "estimate"]


@own_errors()
def estimate(
    file: Source | None = None,
    *,
    script: Sequence[str] = (),
    overrides: Overrides = None,
    world_size: int | None = None,
    global_batch: int | None = None,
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
) -> EstimateResult | ScriptEstimateResult:
    """Estimate each stage's memory, and the time of a step. `file` is a config, or the folder of a model.

    A `script` of your own is rehearsed, and gives a ScriptEstimateResult.
    """
    require_counts(world_size=world_size, global_batch=global_batch, seq_length=seq_length)
    require_choice("task", task, TASKS)
    options = SizingOptions(overrides or {}, world_size, global_batch, rule_names(ignore), task, seq_length)
    cluster = ClusterOptions(device, nodes, devices_per_node, memory_cap, detect, listed(measured))
    messenger = Messenger(progress)
    if file is not None and script and not script_command(script):
        return estimate_script(file, script, options, cluster, messenger)
    source = read_target(file, script, {}, messenger).config if script or file is None else file
    return estimate_job(source, options, cluster, messenger)
