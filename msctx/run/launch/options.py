"""The flags of `launch`, in groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msctx.config import Source
from msctx.system.files import Pathlike

GRACE_SECONDS = 25  # Kubernetes and Slurm send SIGKILL after 30


@dataclass(frozen=True)
class JobOptions:
    """What is run."""

    file: Source | None
    script: Sequence[str] = ()  # none: MindFormers' trainer
    overrides: Mapping[str, Any] | None = None
    world_size: int | None = None
    ignore: Sequence[str] = ()
    register_path: Pathlike | None = None
    keep_builder: bool = False
    resume: bool = False
    start_over: bool = False
    keeps_a_record: bool = True  # False: it is no job of the user's, and may run beside one


@dataclass(frozen=True)
class HostOptions:
    """Where the job runs. What is None comes from the scheduler or the rank table."""

    nodes: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    rank_table: Pathlike | None = None
    log_dir: Pathlike | None = None
    timeout: int = 600
    skip_host_checks: bool = False


@dataclass(frozen=True)
class WatchOptions:
    """How it is started and watched."""

    msrun_flags: Sequence[str] = ()
    hang_timeout: float | None = None
    tail: int | None = None
    max_restarts: int = 0
    grace: float = GRACE_SECONDS
