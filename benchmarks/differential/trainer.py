"""The verdicts of MindFormers' trainer, through the shared driver. It is imported once, and forked for each config.

Each line of standard input is `[FOLDER, WORLD_SIZE, RANK]`, where FOLDER holds job.yaml. Each gets FOLDER/verdict.json.
"""

import json
import os
import runpy
import signal
import sys
import time
import traceback
from pathlib import Path

os.environ.update(MS_SIMULATION_LEVEL="0", RANK_SIZE="8", RANK_ID="0")

import mindformers  # noqa: F401

from msctx.rehearsal.simulator import let_callback_threads_sleep

TIME_LIMIT = 400


def run(driver, world_size, rank):
    for stream in (1, 2):
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    signal.alarm(TIME_LIMIT)
    let_callback_threads_sleep()  # they would only spin
    sys.argv = [driver, "job.yaml", str(world_size), str(rank), "0"]
    try:
        runpy.run_path(driver, run_name="__main__")
        Path("ending").write_text("")
    except BaseException as error:
        traceback.print_exc()
        Path("ending").write_text(" ".join(f"{type(error).__name__}: {error}".split())[:2000])


driver = sys.argv[1]
for line in sys.stdin:
    folder, world_size, rank = json.loads(line)
    started = time.monotonic()
    if not (child := os.fork()):
        os.chdir(folder)
        run(driver, world_size, rank)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    ending = Path(folder, "ending")
    error = ending.read_text() if ending.exists() else f"the process ended with status {status}"
    verdict = "unknown" if status == -signal.SIGALRM else "fails" if error else "passes"
    result = {"verdict": verdict, "error": error, "seconds": round(time.monotonic() - started)}
    Path(folder, "verdict.json").write_text(json.dumps(result))
    print("VERDICT", flush=True)
