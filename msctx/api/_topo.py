from msctx.api._common import own_errors, require_counts
from msctx.host.survey import TopoResult, survey_host
from msctx.system.files import Pathlike

__all__ = ["TopoResult", "topo"]


@own_errors()
def topo(
    *,
    ranks: int | None = None,
    sysroot: Pathlike | None = None,
    save: Pathlike | None = None,
    bind_file: Pathlike | None = None,
    force: bool = False,
) -> TopoResult:
    """Describe a host, and the cores that each rank gets."""
    require_counts(ranks=ranks)
    return survey_host(ranks, sysroot, save, bind_file, force=force)
