"""The msrun command for a launch, and the files that it leaves."""

import os
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from msctx.diagnostics import SetupError
from msctx.host.cpulist import format_list
from msctx.host.fault_tolerance import FaultTolerance
from msctx.host.process import BOUND_VARIABLE, CONFIG_VARIABLE, LOCAL_SIZE_VARIABLE
from msctx.job import Job
from msctx.run.launch import rank_wrapper
from msctx.run.launch.cluster import HostGroup
from msctx.run.launch.options import GRACE_SECONDS
from msctx.run.launch.preflight import LARGE_JOB_SECONDS, is_large
from msctx.run.launch.sharing import SHARED_VARIABLE, with_shared
from msctx.system.files import claim, run_folder

# msrun's flags that msctx must set itself, and what to use in their place.
OWN_FLAGS = {
    "--worker_num": "use --workers",
    "--local_worker_num": "use --workers and --nodes",
    "--join": "launch always waits for the job",
    "--worker_log_name": "launch reads the logs by their usual names",
    "--tail_worker_log": "use --tail",
    "--sim_level": "use `msctx rehearse`",
    "--sim_rank_id": "use `msctx rehearse`",
}

# Seconds between a rank's attempts to reach the scheduler, by the most workers that they suit.
# Beyond these, MindSpore's own 3 to 5 s stand, so the scheduler sees a few hundred requests a second at most.
_RETRY_SECONDS = {16: (0, 1), 256: (1, 2)}


@dataclass(frozen=True)
class Launch:
    cluster: HostGroup
    command: tuple[str, ...]
    folder: Path
    timeout: int
    rank_table: str | None = None
    flags: tuple[str, ...] = ()  # passed on to msrun
    has_config: bool = True
    communicates: bool = True
    keeps_builder: bool = False
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    device: int | None = None  # of a job of one rank; msrun would give it device 0
    hang_timeout: float | None = None
    grace: float = GRACE_SECONDS
    max_restarts: int = 0
    restarts: int = 0  # before this attempt
    shown_rank: int = 0
    shared_folders: tuple[Path, ...] = ()  # that every host sees
    register_path: str | None = None  # the folder of the user's own classes
    job: Job | None = field(default=None, repr=False)

    @property
    def fault_tolerance(self) -> FaultTolerance:
        return FaultTolerance.of(self.environ)

    @property
    def events(self) -> Path:
        return self.folder / f"events_{self.cluster.node_rank}.jsonl"

    @property
    def config(self) -> Path:
        return self.folder / f"config_{self.cluster.node_rank}.yaml"

    @property
    def ending(self) -> Path:
        return self.folder / f"ending_{self.cluster.node_rank}.json"

    @property
    def msrun_log(self) -> Path:
        return self.folder / f"msrun_{self.cluster.node_rank}.log"

    def log(self, rank: int | None) -> Path:
        return self.folder / ("scheduler.log" if rank is None else f"worker_{rank}.log")

    def command_line(self) -> list[str]:
        cluster = self.cluster
        flags = {
            "worker_num": cluster.workers,
            "local_worker_num": cluster.local_workers,
            "master_addr": cluster.master_addr,
            "master_port": cluster.master_port,
            "node_rank": cluster.node_rank,
            "log_dir": self.folder,
            "cluster_time_out": self.timeout,
            "rank_table_file": self.rank_table,
            "join": False,  # its own way of waiting is slow to notice a failure, and deaf to SIGTERM
        }
        own = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        python = "python" if Path(sys.executable).with_name("python").exists() else "python3"
        return [
            *msrun_program(),
            *own,
            *self.flags,
            python,
            rank_wrapper.__file__,
            str(self.events),
            sys.executable,
            *self.command,
        ]

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """What the job's processes get on top of `environ`."""
        defaults = {"PYTHONUNBUFFERED": "1"}
        retry = next((pause for most, pause in _RETRY_SECONDS.items() if self.cluster.workers <= most), None)
        if retry and not any(name.startswith("MS_RETRY_INTERVAL") for name in environ):
            defaults |= {"MS_RETRY_INTERVAL_LOWER": str(retry[0]), "MS_RETRY_INTERVAL_UPPER": str(retry[1])}
        if is_large(self.cluster.workers, has_table=bool(self.rank_table)):
            defaults["MS_NODE_TIMEOUT"] = str(LARGE_JOB_SECONDS)
        if self.fault_tolerance.replaces_one_rank:  # the scheduler runs no script that would set it
            defaults["MS_ENABLE_RECOVERY"] = "1"
        variables = {name: value for name, value in defaults.items() if name not in environ}
        variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environ.get("PATH", os.defpath)])
        variables[rank_wrapper.STACKS_VARIABLE] = str(self.folder / "stacks")
        variables["MSCTX_RESTART_COUNT"] = str(self.restarts)
        variables[LOCAL_SIZE_VARIABLE] = str(self.cluster.local_workers)
        if self.has_config:
            variables[CONFIG_VARIABLE] = str(self.config)
        if self.keeps_builder:
            variables[rank_wrapper.KEEP_BUILDER_VARIABLE] = "1"
        if self.device:
            variables[rank_wrapper.DEVICE_VARIABLE] = str(self.device)
        if self.register_path:
            variables["REGISTER_PATH"] = self.register_path
        if self.shared_folders:
            variables[SHARED_VARIABLE] = with_shared(environ.get(SHARED_VARIABLE, ""), self.shared_folders)
        if any(flag.startswith("--bind_") and not flag.lower().endswith("=false") for flag in self.flags):
            variables[BOUND_VARIABLE] = format_list(os.sched_getaffinity(0))
        return variables


def scheduler_command() -> list[str]:
    return [sys.executable, "-c", rank_wrapper.SCHEDULER]


def log_folder(cluster: HostGroup, output_dir: str, chosen: Path | None, *, create: bool) -> Path:
    """A chosen folder is used as it is, unless another job, ended or running, has this node's logs there."""
    suffix = f"-node{cluster.node_rank}" if cluster.nodes > 1 else ""
    if chosen is None:
        return run_folder(Path(output_dir, "launch"), suffix, create=create)
    chosen = Path(os.path.realpath(chosen))
    own_files = [chosen / f"worker_{rank}.log" for rank in cluster.ranks_of(cluster.node_rank)]
    own_files.append(chosen / f"events_{cluster.node_rank}.jsonl")
    is_free = claim(own_files) if create else not any(map(os.path.lexists, own_files))
    return chosen if is_free else run_folder(chosen, suffix, create=create)


def msrun_program() -> list[str]:
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    scripts = [Path(sysconfig.get_path("scripts", scheme), "msrun") for scheme in schemes]
    if script := next((script for script in scripts if script.is_file()), None):
        return [sys.executable, str(script)]
    if find_spec("mindspore"):
        return [sys.executable, "-m", "mindspore.parallel.cluster.run"]
    raise SetupError(f"{sys.executable} has no msrun: running a job needs MindSpore; pip install mindspore 'numpy<2'")
