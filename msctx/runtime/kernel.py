"""Linux's calls for CPU and memory affinity, and reading back what they did."""

import ctypes
import errno
import os
import platform
from collections.abc import Iterable
from contextlib import suppress

# The C library wraps neither call. Their numbers, as (set_mempolicy, get_mempolicy):
_SYSCALLS = {"x86_64": (238, 239), "aarch64": (237, 236)}
_MPOL_PREFERRED = 1
_MPOL_PREFERRED_MANY = 5
_NODE_BITS = 1024


def thread_masks() -> dict[int, set[int]]:
    masks = {}
    for thread in map(int, os.listdir("/proc/self/task")):
        with suppress(ProcessLookupError):
            masks[thread] = os.sched_getaffinity(thread)
    return masks


def confine_threads(cpus: set[int]) -> None:
    """Move every thread that can run outside `cpus`. A thread may start another meanwhile, so look again."""
    for _ in range(10):
        if not (unbound := [thread for thread, mask in thread_masks().items() if not mask <= cpus]):
            return
        for thread in unbound:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cpus)


def prefer_nodes(nodes: Iterable[int]) -> None:
    """Applies to this thread and those that it starts. Unlike with a strict binding, a full node kills no job."""
    first, *others = nodes
    try:
        _set_policy(_MPOL_PREFERRED_MANY if others else _MPOL_PREFERRED, [first, *others])
    except OSError as error:
        if not others or error.errno != errno.EINVAL:
            raise
        _set_policy(_MPOL_PREFERRED, [first])  # before Linux 5.15, only one node can be preferred


def preferred_nodes() -> tuple[int, ...]:
    mask = ctypes.create_string_buffer(_NODE_BITS // 8)
    _syscall(1, ctypes.byref(ctypes.c_int()), mask, ctypes.c_ulong(_NODE_BITS), None, ctypes.c_ulong(0))
    bits = int.from_bytes(mask.raw, "little")
    return tuple(node for node in range(_NODE_BITS) if bits >> node & 1)


def _set_policy(policy: int, nodes: list[int]) -> None:
    mask = sum(1 << node for node in nodes).to_bytes(_NODE_BITS // 8, "little")
    _syscall(0, policy, mask, ctypes.c_ulong(_NODE_BITS))


def _syscall(which: int, *arguments: object) -> None:
    if platform.machine() not in _SYSCALLS:
        raise OSError(errno.ENOSYS, f"no memory policy on {platform.machine()}")
    number = ctypes.c_long(_SYSCALLS[platform.machine()][which])
    if ctypes.CDLL(None, use_errno=True).syscall(number, *arguments) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
