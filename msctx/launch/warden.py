"""Stands between msrun and each of its processes, and records at once how that process ends.

    warden.py EVENTS_FILE PYTHON COMMAND...

msrun starts this with whichever `python` is on the PATH, so it uses the standard library alone.
"""

import atexit
import json
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback

LAUNCH_VARIABLE = "MSCTX_LAUNCH_PID"
IN_PROCESS = "--in-process"
STARTED, SCRIPT_FINISHED = "started", "script finished"

# The scheduler only introduces the ranks to each other. Running the user's script there would cost
# its imports, and repeat whatever it does before init().
_SCHEDULER = "from mindspore.communication import init; init()"


def record(events: str, status: int | str) -> None:
    """The status is STARTED, SCRIPT_FINISHED or an exit status."""
    rank = None if os.environ.get("MS_ROLE") == "MS_SCHED" else int(os.environ["RANK_ID"])
    with open(events, "a", encoding="utf-8") as file:
        file.write(json.dumps({"rank": rank, "pid": os.getpid(), "status": status, "time": time.time()}) + "\n")


def watch(events: str, python: str, command: list[str]) -> int:
    environ = dict(os.environ)
    if environ.get("MS_ROLE") == "MS_SCHED":
        command = [python, "-c", _SCHEDULER]
        environ.update(GLOG_v="2", GLOG_logtostderr="1")  # its log tells which ranks have joined
    elif command[0].endswith(".py"):
        command = [python, __file__, events, IN_PROCESS, *command]
    record(events, STARTED)
    signal.signal(signal.SIGTERM, lambda *_: None)  # the child gets it too, and may want time to save
    child = subprocess.Popen(command, env=environ)
    while child.poll() is None:
        try:
            child.wait(timeout=1)
        except subprocess.TimeoutExpired:
            if not _is_alive(int(environ.get(LAUNCH_VARIABLE) or os.getpid())):
                os.killpg(0, signal.SIGKILL)
    record(events, child.returncode)
    return child.returncode


def run_script(events: str, script: str) -> None:
    """Record a failure before the interpreter shuts down: MindSpore can wait there for the other ranks."""
    status = 0
    try:
        run_as_main(script)
    except SystemExit as stop:
        if stop.code and not isinstance(stop.code, int):
            print(stop.code, file=sys.stderr, flush=True)
        status = stop.code if isinstance(stop.code, int) else int(bool(stop.code))
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        status = 1
    if status:
        sys.stdout.flush()
        sys.stderr.flush()
        record(events, status)
    else:  # this runs once the script's threads have ended, and before every other exit handler
        atexit.register(record, events, SCRIPT_FINISHED)
    sys.exit(status)


def run_as_main(script: str) -> None:
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


if __name__ == "__main__":
    events_file, interpreter, *sys.argv = sys.argv[1:]
    if interpreter == IN_PROCESS:
        run_script(events_file, sys.argv[0])
    else:
        sys.exit(watch(events_file, interpreter, sys.argv))
