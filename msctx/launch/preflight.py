"""What is wrong with this host, found before a job starts on it."""

from collections.abc import Iterator, Mapping
from glob import glob

from msctx.host.process import LAUNCHER_VARIABLES
from msctx.host.topology import Host, visible_devices

_IDLE_SHARE = 0.25  # an idle card shows a tenth of its memory in use at most


def launcher_problems(environ: Mapping[str, str]) -> Iterator[str]:
    if present := [name for name in LAUNCHER_VARIABLES if name in environ]:
        yield f"another launcher has set {', '.join(present)}; start the script under it directly, or unset them"


def device_problems(host: Host, environ: Mapping[str, str], workers: int, limit_mib: float | None) -> Iterator[str]:
    """`limit_mib` is the job's `max_device_memory`."""
    yield from host.notes
    if not host.devices:
        # A container may hold the devices without the tool that lists them.
        if not host.notes and (found := len(glob("/dev/davinci[0-9]*"))) < workers:
            yield f"the job needs {workers} Ascend device(s) here, and {found} were found; is npu-smi on the PATH?"
        return
    visible = visible_devices(host.devices, environ)
    if len(visible) < workers:
        hidden = "; widen ASCEND_RT_VISIBLE_DEVICES" if len(visible) < len(host.devices) else "; use more --nodes"
        yield f"{workers} workers need a device each, but {len(visible)} are visible{hidden}"
    for device in visible[:workers]:
        name = f"device {device.id} ({device.name})"
        if device.processes or device.used_mib > _IDLE_SHARE * device.memory_mib:
            users = f" by process {', '.join(map(str, device.processes))}" if device.processes else ""
            yield f"{name} is busy: {device.used_mib} MiB in use{users}; wait, or set ASCEND_RT_VISIBLE_DEVICES"
        elif limit_mib and 0 < device.memory_mib < limit_mib + device.used_mib:
            free = device.memory_mib - device.used_mib
            yield f"{name} has {free} MiB free, less than `max_device_memory`; lower that to {free // 1024}GB"
        elif device.health == "Critical":
            yield f"{name} reports its health as Critical; leave it out of ASCEND_RT_VISIBLE_DEVICES"
