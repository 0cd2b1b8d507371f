from collections.abc import Iterable, Mapping
from pathlib import Path

from msctx.api._common import Overrides, listed, own_errors, require_choice, require_counts
from msctx.authoring.init import InitOptions, InitResult, write_starter
from msctx.authoring.sized_job import STARTER_RELEASES, ClusterOptions, release_for_starter
from msctx.authoring.starter import FLAG_FOR_KEY, TASKS, Starter
from msctx.diagnostics import UsageError
from msctx.huggingface.data.options import DataOptions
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
    data: Pathlike | Iterable[Pathlike] | None = None,
    epochs: int | None = None,
    overrides: Overrides = None,
    columns: Mapping[str, str] | None = None,
    drop: str | Iterable[str] = (),
    skip_bad: bool = False,
    skip_long: bool = False,
    trust_remote_code: bool = False,
    mindformers: str | None = None,
    force: bool = False,
    graph_mode: bool = False,
    measured: Pathlike | Iterable[Pathlike] = (),
    progress: Progress = None,
) -> InitResult:
    """Write a config for a Hugging Face model folder, with the fastest layout that fits. `data` is prepared for it."""
    require_counts(world_size=world_size, global_batch=global_batch, epochs=epochs, seq_length=seq_length)
    require_choice("task", task, TASKS)
    require_choice("mindformers", mindformers, STARTER_RELEASES)
    if task == "predict" and (data or global_batch or epochs):
        raise UsageError("--data, --global-batch and --epochs are for training; a prediction takes none of them")
    for key in overrides or ():
        if flag := FLAG_FOR_KEY.get(key):
            raise UsageError(f"other settings follow from `{key}`; give it as {flag}")
    release = release_for_starter(mindformers)
    starter = Starter(Path(model_dir), task, release, seq_length, graph_mode=graph_mode, epochs=epochs or 1)
    reading = DataOptions(dict(columns or {}), listed(drop), skip_bad, skip_long, trust_remote_code)
    options = InitOptions(world_size, output, force, global_batch, listed(data or ()), reading, overrides or {})
    cluster = ClusterOptions(device, measured=listed(measured))
    return write_starter(starter, options, cluster, Messenger(progress))
