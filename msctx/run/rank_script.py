"""Runs the user's script as a rank of `msctx launch`, and tells the launch how the script ends.

rank_script.py CHANNEL SCRIPT ARGUMENT...
"""

import atexit
import faulthandler
import os
import runpy
import sys
import traceback
from contextlib import suppress

if __name__ == "__main__":  # the msctx that launched it may be a checkout, which is on no path
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

from msctx.run.launch.rank_wrapper import KEEP_BUILDER_VARIABLE, SCRIPT_FINISHED, STACKS_VARIABLE, record, stack_signal
from msctx.runtime.preemption import watch_trainers
from msctx.runtime.substitute import substitute_builder


def run_script(channel: int, script: str) -> None:
    """Record a failure before the interpreter shuts down: MindSpore can wait there for the other ranks."""
    status = 0
    pid = os.getpid()
    with suppress(OSError, KeyError, AttributeError):
        _dump_stacks_on_signal()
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
    """Reports as Python does: through the script's own hook, with which trackers record a crash."""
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
    faulthandler.register(stack_signal(), os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))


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
        substitute_builder()
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    descriptor, *sys.argv = sys.argv[1:]
    run_script(int(descriptor), sys.argv[0])
