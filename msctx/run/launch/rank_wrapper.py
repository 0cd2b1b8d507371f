"""Stands between msrun and each of its processes, and records at once how that process ends.

    rank_wrapper.py EVENTS_FILE PYTHON COMMAND...

msrun starts this with whichever `python` is on the PATH, so it uses the standard library alone.
"""

import atexit
import faulthandler
import json
import os
import runpy
import select
import shutil
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress

# A named pipe that `msctx launch` reads. Unlike a file among the logs, it survives a full disk and a deleted folder.
CHANNEL_VARIABLE = "MSCTX_LAUNCH_CHANNEL"
KEEP_BUILDER_VARIABLE = "MSCTX_KEEP_BUILDER"
DEVICE_VARIABLE = "MSCTX_DEVICE_ID"
STACKS_VARIABLE = "MSCTX_STACKS"
IN_PROCESS = "--in-process"
STARTED, SCRIPT_FINISHED = "started", "script finished"

_POLL_MILLISECONDS = 50

# The scheduler only introduces the ranks to each other. Running the user's script there would cost
# its imports, and repeat whatever it does before init().
SCHEDULER = "from mindspore.communication import init; init()"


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
        command = [python, __file__, str(channel), IN_PROCESS, *command]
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


def run_script(channel: int, script: str) -> None:
    """Record a failure before the interpreter shuts down: MindSpore can wait there for the other ranks."""
    status = 0
    pid = os.getpid()
    with suppress(OSError, KeyError, AttributeError):
        _dump_stacks_on_signal()
    with suppress(ImportError):
        from msctx.runtime.preemption import watch_trainers

        watch_trainers()
    try:
        run_as_main(script)
    except SystemExit as stop:
        status = _exit_status(stop.code)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        _report(error.with_traceback(frames))
        status = 1
    if os.getpid() != pid:  # a process that the script forked is not the rank
        sys.exit(status)
    if status:
        sys.stdout.flush()
        sys.stderr.flush()
        record(channel, status)
    else:  # this runs once the script's threads have ended, and before every other exit handler
        atexit.register(record, channel, SCRIPT_FINISHED)
    sys.exit(status)


def _report(error: BaseException) -> None:
    """As Python does: through the script's own hook, with which trackers record a crash."""
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except SystemExit:
        pass
    except BaseException:
        traceback.print_exc()  # with the script's exception as its context


def _dump_stacks_on_signal() -> None:
    """The handler is written in C, so it runs even while the rank is blocked in a collective."""
    os.makedirs(os.environ[STACKS_VARIABLE], exist_ok=True)
    path = os.path.join(os.environ[STACKS_VARIABLE], f"rank_{os.environ['RANK_ID']}.txt")
    faulthandler.register(signal.SIGRTMIN + 7, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))


def _exit_status(code: object) -> int:
    """A status has eight bits, so `sys.exit(256)`, as after `os.system`, would pass for success."""
    if code is None or code == 0:
        return 0
    if isinstance(code, int) and code % 256:
        return code % 256
    print(f"the script called sys.exit({code})" if isinstance(code, int) else code, file=sys.stderr)
    return 1


def run_as_main(script: str) -> None:
    if not os.environ.get(KEEP_BUILDER_VARIABLE):
        with suppress(ImportError):  # this process runs on msctx's own Python, but that may run it from a checkout
            from msctx.runtime.substitute import substitute_builder

            substitute_builder()
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    events, interpreter, *sys.argv = sys.argv[1:]
    if interpreter == IN_PROCESS:
        run_script(int(events), sys.argv[0])
    else:
        sys.exit(watch(open_channel(events), interpreter, sys.argv))
