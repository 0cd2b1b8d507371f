from msctx.api._common import Overrides, own_errors, require_choice, require_counts
from msctx.authoring.migration import TARGETS
from msctx.authoring.migration.command import MigrateResult, migrate_config
from msctx.config import Source, read_config
from msctx.system.files import Pathlike

__all__ = ["MigrateResult", "migrate"]


@own_errors()
def migrate(
    file: Source,
    *,
    to: str,
    output: Pathlike,
    overrides: Overrides = None,
    world_size: int | None = None,
    force: bool = False,
) -> MigrateResult:
    """Write the same job as an mcore config or a PyNative file. Another `world_size` keeps the global batch."""
    require_choice("to", to, TARGETS)
    require_counts(world_size=world_size)
    return migrate_config(read_config(file, overrides), to, output, world_size, force=force)
