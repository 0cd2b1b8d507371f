import os
from collections.abc import Iterable
from pathlib import Path

from msctx.api._common import listed, own_errors, require_choice, require_counts
from msctx.authoring.init import InitOptions, InitResult, write_starter
from msctx.authoring.sized_job import STARTER_RELEASES, ClusterOptions, release_for_starter
from msctx.authoring.starter import TASKS, Starter
from msctx.diagnostics import UsageError
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress

__all__ = ["InitResult", "init"]


@own_errors()
def init(
    model_dir: Pathlike,
    *,
    task: str,
    world_size: int,
    output: Pathlike,
    seq_length: int | None = None,
    device: str | None = None,
    global_batch: int | None = None,
    data: Pathlike | None = None,
    mindformers: str | None = None,
    force: bool = False,
    graph_mode: bool = False,
    measured: Pathlike | Iterable[Pathlike] = (),
    progress: Progress = None,
) -> InitResult:
    """Write a config for a Hugging Face model folder, with the fastest layout that fits."""
    require_counts(world_size=world_size, global_batch=global_batch, seq_length=seq_length)
    require_choice("task", task, TASKS)
    require_choice("mindformers", mindformers, STARTER_RELEASES)
    if task == "predict" and (data or global_batch):
        raise UsageError("--data and --global-batch are for training; a prediction takes neither")
    data_path = os.fspath(data) if data else None
    starter = Starter(Path(model_dir), task, release_for_starter(mindformers), seq_length, data_path, graph_mode)
    options = InitOptions(world_size, output, force, global_batch)
    cluster = ClusterOptions(device, measured=listed(measured))
    return write_starter(starter, options, cluster, Messenger(progress))
