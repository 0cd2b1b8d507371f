"""Stands between msrun and each of its processes, and records at once how that process ends.

    rank_wrapper.py EVENTS_FILE PYTHON COMMAND...

msrun starts this with whichever `python` is on the PATH, so it uses the standard library alone.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

# A named pipe that `msctx launch` reads. Unlike a file among the logs, it survives a full disk and a deleted folder.
CHANNEL_VARIABLE = "MSCTX_LAUNCH_CHANNEL"
KEEP_BUILDER_VARIABLE = "MSCTX_KEEP_BUILDER"
DEVICE_VARIABLE = "MSCTX_DEVICE_ID"
STACKS_VARIABLE = "MSCTX_STACKS"
STARTED = "started"
SCRIPT_FINISHED = "script finished"
RANK_SCRIPT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "rank_script.py")

_POLL_MILLISECONDS = 50

# The scheduler only introduces the ranks to each other. Running the user's script there would cost
# its imports, and repeat whatever it does before init().
SCHEDULER = "from mindspore.communication import init; init()"


def stack_signal() -> int:
    """A rank writes its stack on this signal, which nothing else uses."""
    return int(signal.SIGRTMIN) + 7


def record(channel: int, status: int | str) -> None:
    """The status is STARTED, SCRIPT_FINISHED or an exit status."""
    rank = None if os.environ.get("MS_ROLE") == "MS_SCHED" else int(os.environ["RANK_ID"])
    event = {"rank": rank, "pid": os.getpid(), "status": status, "time": time.time()}
    with suppress(OSError):
        os.write(channel, json.dumps(event).encode() + b"\n")


def open_channel(events_file: str) -> int:
    if CHANNEL_VARIABLE not in os.environ:  # someone runs the command that `--dry-run` printed
        os.makedirs(os.path.dirname(events_file), exist_ok=True)
        return os.open(events_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    channel = os.open(os.environ[CHANNEL_VARIABLE], os.O_WRONLY | os.O_NONBLOCK)  # fails if launch is gone
    os.set_blocking(channel, True)
    return channel


def watch(channel: int, python: str, command: list[str]) -> int:
    environ = dict(os.environ)
    if DEVICE_VARIABLE in environ:
        environ["DEVICE_ID"] = environ[DEVICE_VARIABLE]
    if environ.get("MS_ROLE") == "MS_SCHED":
        command = [python, "-c", SCHEDULER]
        environ.update(GLOG_v="2", GLOG_logtostderr="1")  # its log tells which ranks have joined
    elif command[0].endswith(".py"):
        command = [python, RANK_SCRIPT, str(channel), *command]
    record(channel, STARTED)
    # A rank may want time to save, and needs the scheduler meanwhile. A child inherits only the ignoring.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN if environ.get("MS_ROLE") == "MS_SCHED" else lambda *_: None)
    output, childs_end = os.pipe()
    child = subprocess.Popen(command, env=environ, stdout=childs_end, stderr=childs_end, pass_fds=[channel])
    _relay(child, output, channel)
    record(channel, child.returncode)
    return child.returncode


def _relay(child: "subprocess.Popen[bytes]", output: int, channel: int) -> None:
    """Copy the child's output to its log until it ends. A log that cannot be written must not stop it."""
    poller = select.poll()
    poller.register(output, select.POLLIN)
    poller.register(channel, 0)  # reports only that nobody reads it any more
    has_ended = False
    while not has_ended:
        has_ended = child.poll() is not None
        for ready, _ in poller.poll(0 if has_ended else _POLL_MILLISECONDS):
            if ready == channel:
                shutil.rmtree(os.path.dirname(os.environ[CHANNEL_VARIABLE]), ignore_errors=True)
                os.killpg(0, signal.SIGKILL)
            with suppress(OSError):
                os.write(1, os.read(output, 2**20))


if __name__ == "__main__":
    events_file, interpreter, *arguments = sys.argv[1:]
    sys.exit(watch(open_channel(events_file), interpreter, arguments))
