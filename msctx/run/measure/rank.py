"""What each rank of `msctx measure` runs. The first rank of each host writes what all have found to the named file."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import mindspore as ms
import numpy as np
import psutil
from mindspore import mint, ops
from mindspore.communication import GlobalComm, create_group

import msctx
from msctx.host.cpulist import format_list
from msctx.host.npu_smi import Npu
from msctx.host.topology import discover, visible_devices
from msctx.sharding.axis import Axis, Tensor, is_simulated, on_cpu
from msctx.sharding.ranks import gather_bytes
from msctx.sizing.calibration import BETWEEN, WITHIN
from msctx.system.files import write_json

_MATRIX_SECONDS = 3
_REPEATS = 5
_FLOAT32 = 4


def main(output: str) -> None:
    idle = visible_devices(discover().devices, os.environ)  # before MindSpore and HCCL take their buffers
    ctx = msctx.build_context()
    rank = ctx.rank_id
    size = ctx.device_num
    local_size = min(ctx.plan.process.local_size, ctx.device_num)
    found = _about_this_rank(ctx, idle)
    ctx.barrier()
    found["tflops"] = _tflops()
    first = rank - rank % local_size
    groups = {WITHIN: range(first, first + local_size), BETWEEN: range(rank - first, size, local_size)}
    found["collectives"] = []
    for place, ranks in groups.items():
        if len(ranks) > 1:
            axis = Axis(len(ranks), ranks.index(rank), _group(ranks, size))
            found["collectives"] += [
                each | {"place": place, "ranks": list(ranks)} for each in _collectives(ctx, axis, ranks)
            ]
    own = json.dumps(found | {"node": rank // local_size}).encode()
    every = gather_bytes(own) if size > 1 and not is_simulated() else [own]
    if rank == first:
        write_json(output, [json.loads(each) for each in every])


def _group(ranks: range, world_size: int) -> str:
    if len(ranks) == world_size:
        return str(GlobalComm.WORLD_COMM_GROUP)
    name = f"msctx_measure_{ranks.start}_{ranks.step}"
    create_group(name, list(ranks))
    return name


def _about_this_rank(ctx: Any, idle: Sequence[Npu]) -> dict[str, Any]:
    """The CPUs are read back from the kernel, thread by thread."""
    cpus: set[int] = set()
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            cpus |= os.sched_getaffinity(thread.id)
    chip = "CPU"
    free_mib = psutil.virtual_memory().available // 2**20
    if not on_cpu():
        seen = idle[ms.get_context("device_id") :]
        device = seen[0] if seen else Npu(0, "Ascend")
        chip = device.name
        free_mib = device.memory_mib - device.used_mib
    return {
        "rank": ctx.rank_id,
        "host": socket.gethostname(),
        "chip": chip,
        "free_mib": free_mib,
        "cpus": format_list(cpus),
        "binding": str(ctx.binding),
        "is_bound": bool(ctx.binding and ctx.binding.cpus_bound and cpus <= set(ctx.binding.cpus)),
    }


def _tflops() -> float:
    """The mean over some seconds, so that a chip that is throttled or shared shows it."""
    side, dtype = (512, ms.float32) if on_cpu() else (8192, ms.bfloat16)
    matrix = ms.Tensor(np.random.default_rng(0).standard_normal((side, side), np.float32)).astype(dtype)
    times: list[float] = []
    while sum(times) * _REPEATS < _MATRIX_SECONDS and not (times and is_simulated()):
        times.append(_seconds(lambda: ops.matmul(matrix, matrix)))
    return 2 * side**3 * len(times) / sum(times) / 1e12


def _collectives(ctx: Any, axis: Axis, members: range) -> Iterator[dict[str, Any]]:
    """Each rank's tensor has one row for each rank, filled with a number that says whose and which it is."""
    ranks = axis.size
    others = np.arange(axis.size)
    share = (ranks - 1) / ranks
    # The call, the first column of its result, and the bytes that pass a link for each byte of the tensor.
    kinds: dict[str, tuple[Callable[[Tensor], Tensor], Any, float]] = {
        "all-reduce": (axis.sum, ranks * (others.sum() + others), 2 * share),
        "all-gather": (lambda rows: axis.join(rows[:1], 0), ranks * others, share),
        "all-to-all": (lambda rows: axis.exchange(rows, 0, 1).reshape(rows.shape), ranks * others + axis.index, share),
        "send": (lambda rows: _from_neighbour(axis, members, rows), ranks * _sender(axis) + others, 1),
    }
    for name, (call, expected, traffic) in kinds.items():
        times = []
        is_correct = True
        width = (2**19 if on_cpu() else 2**25) // ranks // (ranks if on_cpu() else 1) + 1
        for columns in (1, width):
            rows = ms.Tensor(np.repeat(ranks * axis.index + others, columns).reshape(ranks, columns), ms.float32)
            result = call(rows)
            is_correct &= is_simulated() or bool((result.asnumpy() == expected[:, None]).all())
            ctx.barrier()
            times.append(_seconds(lambda rows=rows, call=call: call(rows)))  # type: ignore[misc]
        rate = traffic * ranks * width * _FLOAT32 / times[1] / 1e9
        yield {"name": name, "latency_seconds": times[0], "gigabytes_per_second": rate, "correct": is_correct}


def _sender(axis: Axis) -> int:
    """Each even rank sends to the next, and keeps its own."""
    return axis.index - axis.index % 2


def _from_neighbour(axis: Axis, members: range, rows: Tensor) -> Tensor:
    if on_cpu():  # which has no send
        return axis.join(rows, 0)[_sender(axis) * axis.size :][: axis.size]
    if axis.index % 2:
        received = mint.empty_like(rows)
        mint.distributed.recv(received, members[_sender(axis)], axis.group)
        return received
    if axis.index + 1 < axis.size:
        mint.distributed.send(rows, members[axis.index + 1], axis.group)
    return rows


def _seconds(call: Callable[[], Tensor]) -> float:
    """Times one call, as the mean of a few."""
    _wait_for(call())
    started = time.perf_counter()
    for _ in range(_REPEATS):
        result = call()
    _wait_for(result)
    return (time.perf_counter() - started) / _REPEATS


def _wait_for(result: Tensor) -> None:
    if on_cpu():
        result.asnumpy()
    else:
        ms.runtime.synchronize()


if __name__ == "__main__":
    main(sys.argv[1])
