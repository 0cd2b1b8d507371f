from msctx.api._common import Overrides, own_errors, require_counts
from msctx.authoring.diff import DiffResult, diff_configs
from msctx.config import Source, read_config

__all__ = ["DiffResult", "diff"]


@own_errors()
def diff(first: Source, second: Source, *, overrides: Overrides = None, world_size: int | None = None) -> DiffResult:
    """Compare two jobs as they would run, with what follows from their settings. `overrides` go on top of both."""
    require_counts(world_size=world_size)
    return diff_configs(read_config(first, overrides), read_config(second, overrides), world_size)
