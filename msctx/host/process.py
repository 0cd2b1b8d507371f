"""What the launcher's variables say about this process."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from glob import glob

from msctx.diagnostics import SetupError
from msctx.host.rank_table import RankTable, inherited_table

# What `msctx launch` and `msctx rehearse` tell the processes that they start.
CONFIG_VARIABLE = "MSCTX_CONFIG"
LOCAL_SIZE_VARIABLE = "MSCTX_LOCAL_WORLD_SIZE"
BOUND_VARIABLE = "MSCTX_BOUND_BY_MSRUN"  # msrun was asked to bind; this holds the CPUs that it started with
REHEARSAL_VARIABLE = "MSCTX_REHEARSAL"
CHANNEL_VARIABLE = "MSCTX_LAUNCH_CHANNEL"  # as in the rank wrapper, which cannot import this
GUARDED_VARIABLE = "MSCTX_GUARDED"

LAUNCHER_VARIABLES = (
    "MS_ROLE",
    "MS_SCHED_HOST",
    "MS_SCHED_PORT",
    "MS_WORKER_NUM",
    "MS_NODE_ID",
    "MS_SIMULATION_LEVEL",
    "RANK_ID",
    "OMPI_COMM_WORLD_SIZE",
)

DEVICES_PER_HOST = 8


class Launcher(Enum):
    NONE = "no launcher"
    DYNAMIC = "a dynamic cluster"
    RANK_TABLE = "a rank table"
    MPIRUN = "mpirun"
    DRY_RUN = "MindSpore's dry run"


@dataclass(frozen=True)
class Process:
    """`rank` is a forecast: a dynamic cluster may hand out another when communication starts."""

    launcher: Launcher = Launcher.NONE
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    device_id: int | None = None
    is_scheduler: bool = False
    on_modelarts: bool = False

    def as_rank(self, rank: int, world_size: int) -> "Process":
        """Takes the rank that the cluster has handed out. Only DEVICE_ID would have told the local rank before."""
        local_rank = rank % self.local_size if self.device_id is None else self.local_rank
        return replace(self, rank=rank, world_size=world_size, local_rank=local_rank)


def whole_variable(environ: Mapping[str, str], *names: str) -> int | None:
    """The first of these variables that is set."""
    name = next((name for name in names if environ.get(name, "").strip()), None)
    if name and not environ[name].strip().isdecimal():
        raise SetupError(f"{name} is {environ[name]!r}; set it to a whole number, or unset it")
    return int(environ[name]) if name else None


def mpirun_master(environ: Mapping[str, str]) -> str | None:
    """mpirun names no master. Its own address will do where it was typed on the first node."""
    own = re.search(r"tcp4?://(?:127\.[\d.]+,)?([\d.]+)", environ.get("OMPI_MCA_orte_hnp_uri", ""))
    return environ.get("MASTER_ADDR") or (own[1] if own else None)


def is_on_modelarts(environ: Mapping[str, str]) -> bool:
    """MindFormers decides it in the same way."""
    return not {"MA_LOG_DIR", "MA_JOB_DIR", "MA_LOCAL_LOG_PATH", "BATCH_GROUP_NAME"}.isdisjoint(environ)


def detect_process(environ: Mapping[str, str], *, communicates: bool = True) -> Process:
    number = partial(whole_variable, environ)
    device_id = number("DEVICE_ID")
    rank = number("RANK_ID") or 0
    local_rank = device_id
    local_size = number(LOCAL_SIZE_VARIABLE)
    if environ.get("MS_SIMULATION_LEVEL"):
        launcher = Launcher.DRY_RUN
        size = number("RANK_SIZE") or 1
        local_rank = None
    elif "MS_ROLE" in environ:
        launcher = Launcher.DYNAMIC
        size = number("MS_WORKER_NUM") or 1
        if "RANK_ID" not in environ and environ.get("MS_NODE_ID", "").isdecimal():
            rank = int(environ["MS_NODE_ID"]) % size
        if environ.get("MS_SCHED_HOST") in ("127.0.0.1", "localhost", "::1"):
            local_size = local_size or size
    elif "OMPI_COMM_WORLD_SIZE" in environ:
        launcher = Launcher.MPIRUN
        size = number("OMPI_COMM_WORLD_SIZE") or 1
        rank = number("OMPI_COMM_WORLD_RANK") or 0
        local_rank = number("OMPI_COMM_WORLD_LOCAL_RANK")
        local_size = number("OMPI_COMM_WORLD_LOCAL_SIZE")
        device_id = device_id if size == 1 else None  # every rank has inherited the same one
    elif "RANK_ID" in environ and (table := _table(environ, is_needed=communicates)):
        devices = table.server_of(rank).devices
        launcher = Launcher.RANK_TABLE
        size = table.size
        local_size = len(devices)
        local_rank = list(devices).index(rank)
        device_id = number("DEVICE_ID", "ASCEND_DEVICE_ID")
        device_id = _logical_id(devices[rank], environ) if device_id is None else device_id
    else:
        launcher = Launcher.NONE
        size = 1
        rank = 0
        local_rank = 0
    if rank >= size:
        raise SetupError(f"this process has rank {rank}, but {launcher.value} has {size} ranks")
    local_size = local_size or min(size, number("DEVICE_NUM_PER_NODE") or DEVICES_PER_HOST)
    local_rank = rank % local_size if local_rank is None else local_rank
    return Process(
        launcher,
        rank,
        size,
        local_rank,
        max(local_size, local_rank + 1),
        device_id,
        is_scheduler=launcher is Launcher.DYNAMIC and environ["MS_ROLE"] == "MS_SCHED",
        on_modelarts=is_on_modelarts(environ),
    )


def _table(environ: Mapping[str, str], *, is_needed: bool) -> RankTable | None:
    """A job that does not communicate runs whatever is wrong with a table that it has inherited."""
    try:
        table = inherited_table(environ)
        if table and (contradiction := table.size_contradiction(environ)):
            raise SetupError(contradiction)
    except SetupError:
        if is_needed:
            raise
        return None
    return table


def _logical_id(physical: int, environ: Mapping[str, str]) -> int:
    """A table counts the host's chips. CANN counts those that this container has, and then those that are visible."""
    mounted = sorted(int(path.removeprefix("/dev/davinci")) for path in glob("/dev/davinci[0-9]*"))
    visible = [int(each) for each in re.findall(r"\d+", environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))]
    device = mounted.index(physical) if physical in mounted else physical
    return visible.index(device) if device in visible else device


def forecast_process(environ: Mapping[str, str], rank: int, world_size: int, *, launched: bool) -> Process:
    """A rank of a job that is not running: under the launcher that `environ` shows, or else under msrun."""
    here = detect_process(environ, communicates=launched)
    launcher = Launcher.DYNAMIC if launched and here.launcher is Launcher.NONE else here.launcher
    local_size = min(world_size, DEVICES_PER_HOST)
    assignment = {"rank": rank, "world_size": world_size, "local_rank": rank % local_size, "local_size": local_size}
    return Process(launcher, **assignment, device_id=here.device_id, is_scheduler=False, on_modelarts=here.on_modelarts)
