from msctx.api._common import Overrides, own_errors, require_counts
from msctx.config import Source, read_config
from msctx.config.loading import load_config
from msctx.dialects import make_job
from msctx.run.launch.options import HostOptions
from msctx.run.measure.command import MeasureResult, measure_cluster
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress

__all__ = ["MeasureResult", "measure"]


@own_errors()
def measure(
    file: Source | None = None,
    *,
    output: Pathlike,
    force: bool = False,
    overrides: Overrides = None,
    world_size: int | None = None,
    nodes: int | None = None,
    node_rank: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    rank_table: Pathlike | None = None,
    log_dir: Pathlike | None = None,
    timeout: int = 600,
    skip_host_checks: bool = False,
    progress: Progress = None,
) -> MeasureResult:
    """Start ranks as `launch` does, and measure their chips and links. `file` gives the device and the ranks."""
    require_counts(world_size=world_size, nodes=nodes, master_port=master_port, timeout=timeout)
    require_counts(0, node_rank=node_rank)
    config = load_config(file, overrides) if file else read_config({}, overrides)
    hosts = HostOptions(nodes, node_rank, master_addr, master_port, rank_table, log_dir, timeout, skip_host_checks)
    return measure_cluster(make_job(config), world_size, hosts, output, Messenger(progress), force=force)
