"""What a cluster's scheduler says about this node's place in the job. One function a scheduler."""

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from msctx.host.process import mpirun_master, whole_variable

Environ = Mapping[str, str]


@dataclass(frozen=True)
class Allocation:
    """What is None is not given. `doubt` says why the rest cannot be trusted, unless the flags give it all."""

    scheduler: str | None = None
    nodes: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    workers: int | None = None
    devices_per_node: int | None = None
    inputs: tuple[str, ...] = ()  # prefixes of variables that are meant for the launcher, and not for its ranks
    scheduler_is_apart: bool = False  # MindSpore's scheduler runs in a pod that has no ranks
    is_scheduler_only: bool = False  # and this is that pod
    doubt: str | None = None
    refusal: str | None = None
    warning: str | None = None


def detect_allocation(environ: Environ) -> Allocation:
    """Schedulers nest, as mpirun does inside Slurm, so the innermost comes first."""
    readers = (_ascend_job, _modelarts, _volcano, _indexed_job, _open_mpi, _slurm)
    return next(filter(None, (read(environ) for read in readers)), Allocation())


def _ascend_job(environ: Environ) -> Allocation | None:
    has_no_devices = environ.get("MS_ROLE") == "MS_SCHED" and environ.get("NPU_POD") == "false"
    if not has_no_devices and not {"MS_NODE_RANK", "MS_LOCAL_WORKER"} <= environ.keys():
        return None
    workers = whole_variable(environ, "MS_WORKER_NUM")
    local = whole_variable(environ, "MS_LOCAL_WORKER")
    node_rank = whole_variable(environ, "MS_NODE_RANK") or 0
    inputs = ("MS_ROLE", "MS_SCHED_PORT", "MS_WORKER_NUM")  # TaskD looks for its manager at MS_SCHED_HOST
    if workers == 0 or (local == 0 and not has_no_devices):
        cause = "MS_WORKER_NUM is 0" if has_no_devices or local != 0 else "MS_LOCAL_WORKER is 0"
        advice = "the operator counts only the devices under `resources.requests`, so list them there too"
        return Allocation("AscendJob", inputs=inputs, refusal=f"{cause}, so no rank would start here; {advice}")
    return Allocation(
        "AscendJob",
        nodes=workers // local if workers and local else None,
        node_rank=node_rank,
        master_addr=environ.get("MS_SCHED_HOST"),
        master_port=whole_variable(environ, "MS_SCHED_PORT") or 2222,
        workers=workers,
        inputs=inputs,
        scheduler_is_apart=has_no_devices or (node_rank == 0 and environ.get("MS_ROLE") == "MS_WORKER"),
        is_scheduler_only=has_no_devices,
    )


def _modelarts(environ: Environ) -> Allocation | None:
    if not (nodes := whole_variable(environ, "MA_NUM_HOSTS")):
        return None
    return Allocation(
        "ModelArts",
        nodes,
        whole_variable(environ, "VC_TASK_INDEX") if nodes > 1 else 0,
        _first(environ.get("VC_WORKER_HOSTS")),
        devices_per_node=whole_variable(environ, "MA_NUM_GPUS"),
    )


def _volcano(environ: Environ) -> Allocation | None:
    if (index := whole_variable(environ, "VC_TASK_INDEX", "VK_TASK_INDEX")) is None:
        return None
    tasks = [name for name in environ if re.fullmatch(r"VC_\w+_HOSTS", name)]
    if len(tasks) != 1:
        doubt = "each of its tasks counts its pods from 0" if tasks else "its `svc` plugin is off"
        return Allocation(
            "Volcano", doubt=f"{doubt}; use one task and the plugins `env` and `svc`" if tasks or index else None
        )
    hosts = environ[tasks[0]]
    nodes = whole_variable(environ, tasks[0].removesuffix("HOSTS") + "NUM") or len(hosts.split(","))
    return Allocation("Volcano", nodes, index, _first(hosts))


def _indexed_job(environ: Environ) -> Allocation | None:
    """A pod is called JOB-INDEX, and its full name has the headless Service after that."""
    if (index := whole_variable(environ, "JOB_COMPLETION_INDEX")) is None:
        return None
    name = environ.get("HOSTNAME") or socket.gethostname()
    full_name = socket.getfqdn(name) if "MASTER_ADDR" not in environ and name == socket.gethostname() else name
    first, count = re.subn(rf"^([^.]*)-{index}(?=\.|$)", r"\1-0", full_name if full_name.startswith(name) else name)
    master = environ.get("MASTER_ADDR") or (first if count else None)
    return Allocation(
        "Indexed Job", whole_variable(environ, "NNODES"), index, master, whole_variable(environ, "MASTER_PORT")
    )


def _open_mpi(environ: Environ) -> Allocation | None:
    if not (nodes := whole_variable(environ, "OMPI_COMM_WORLD_SIZE")):
        return None
    is_one_a_node = (whole_variable(environ, "OMPI_COMM_WORLD_LOCAL_SIZE") or 1) == 1
    advice = "write `mpirun --map-by ppr:1:node --bind-to none`, or start the script without `msctx launch`"
    return Allocation(
        "Open MPI",
        nodes,
        whole_variable(environ, "OMPI_COMM_WORLD_RANK"),
        mpirun_master(environ),
        whole_variable(environ, "MASTER_PORT"),
        inputs=("OMPI_", "PMIX_"),  # MindSpore would copy them over each rank's own number
        refusal=None if is_one_a_node else f"mpirun started several launches on this node; {advice}",
    )


def _slurm(environ: Environ) -> Allocation | None:
    """Only a step's variables count: sbatch's own script runs on one node."""
    if "SLURM_STEP_NODELIST" not in environ:
        is_batch = (whole_variable(environ, "SLURM_JOB_NUM_NODES") or 1) > 1
        warning = "this is no Slurm step, so it runs on one of the job's nodes; write `srun --ntasks-per-node=1` first"
        return Allocation(warning=warning) if is_batch else None
    nodes, tasks = (whole_variable(environ, f"SLURM_STEP_NUM_{name}") or 1 for name in ("NODES", "TASKS"))
    return Allocation(
        "Slurm",
        nodes,
        whole_variable(environ, "SLURM_NODEID"),
        first_slurm_host(environ["SLURM_STEP_NODELIST"]),
        refusal=f"srun started {tasks} tasks on {nodes} node(s); give it `--ntasks-per-node=1`"
        if tasks > nodes
        else None,
    )


def first_slurm_host(nodelist: str) -> str:
    """`npu[08-11,14],big3` begins with npu08."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", nodelist).partition(",")[0]


def _first(hosts: str | None) -> str | None:
    return (hosts or "").partition(",")[0].strip() or None
