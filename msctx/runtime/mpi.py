"""On the CPU, MindSpore cannot join under mpirun. Its ranks form a dynamic cluster instead."""

import os
import subprocess
import sys
from zlib import crc32

from msctx.diagnostics import SetupError
from msctx.host.process import mpirun_master

# The scheduler ends with the rank that started it, even one that is killed.
_SCHEDULER = "import ctypes; ctypes.CDLL(None).prctl(1, 9); from mindspore.communication import init; init()"


def form_dynamic_cluster(rank: int, world_size: int, local_size: int) -> None:
    address = "127.0.0.1" if local_size == world_size else mpirun_master(os.environ)
    if address is None:
        raise SetupError("mpirun names no master: give it `-x MASTER_ADDR=...`, with the address of rank 0's host")
    port = os.environ.get("MASTER_PORT") or str(20000 + crc32(os.environ.get("PMIX_NAMESPACE", "").encode()) % 10000)
    for name in [name for name in os.environ if name.startswith(("OMPI_", "PMIX_"))]:
        del os.environ[name]
    os.environ.update(MS_WORKER_NUM=str(world_size), MS_SCHED_HOST=address, MS_SCHED_PORT=port)
    if rank == 0:
        subprocess.Popen([sys.executable, "-c", _SCHEDULER], env=os.environ | {"MS_ROLE": "MS_SCHED"})
    os.environ.update(MS_ROLE="MS_WORKER", MS_NODE_ID=str(rank), RANK_ID=str(rank))
