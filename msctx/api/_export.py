from importlib.util import find_spec
from pathlib import Path

from msctx.api._common import Overrides, own_errors, require_choice, require_counts
from msctx.config import Source
from msctx.diagnostics import SetupError
from msctx.export.options import DTYPES, ExportOptions, ExportResult
from msctx.rules import CheckOptions
from msctx.rules.engine import raise_reading_errors
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress

__all__ = ["ExportResult", "export"]


@own_errors()
def export(
    config: Source,
    *,
    output: Pathlike,
    step: int | None = None,
    adapter: bool = False,
    dtype: str | None = None,
    model_dir: Pathlike | None = None,
    prove: bool = True,
    force: bool = False,
    overrides: Overrides = None,
    world_size: int | None = None,
    progress: Progress = None,
) -> ExportResult:
    """Write a job's last whole save, or that of `step`, as a folder that transformers or peft loads."""
    require_counts(world_size=world_size)
    require_choice("dtype", dtype, DTYPES)
    if not find_spec("numpy"):
        raise SetupError("`export` needs NumPy; install it with `pip install numpy`, or with msctx's extra `data`")
    from msctx.export import command

    job = CheckOptions(overrides, world_size).job_of(config)
    raise_reading_errors(job)
    options = ExportOptions(Path(output), step, adapter, dtype, Path(model_dir) if model_dir else None, prove, force)
    return command.export(job, options, Messenger(progress))
