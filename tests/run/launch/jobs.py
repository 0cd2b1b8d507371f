"""A script that fails as it is told to, and ways to start it."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from tests.support import ROOT

CPU = ROOT / "configs/cpu.yaml"
SCRIPT = """
import atexit, os, signal, subprocess, sys, threading, time
import msctx

def fail(how):
    crash = lambda: os.kill(os.getpid(), signal.SIGSEGV)
    if os.environ["RANK_ID"] == "1":
        open("failed_at", "w").write(str(time.time()))
        {"raises": lambda: 1 / 0, "exits": lambda: sys.exit(3), "signal": crash, "leaves": sys.exit}[how]()

when, how = sys.argv[1:3]
if when == "before":
    fail(how)
if when == "shutdown":
    atexit.register(fail, how)  # runs after MindSpore's own exit handler, which is registered later
ctx = msctx.build_context(overrides={"optimizer.lr": ctx_lr} if (ctx_lr := os.environ.get("LR")) else {})
print(f"READY {ctx.rank_id} {ctx.config['seed']} {sys.argv[3:]}")  # in one write: ranks may share the pipe
if when == "forever":
    subprocess.Popen(["sleep", "300"], start_new_session=True)
open(f"ready_{ctx.rank_id}", "w").close()
if when == "after":
    fail(how)
if when == "forever":
    time.sleep(300)
ctx.barrier()
if when == "thread":
    threading.Timer(1, fail, [how]).start()
if when == "shutdown" and ctx.rank_id == 0:
    while not os.path.exists("failed_at"):
        time.sleep(0.1)
    time.sleep(2)
    print("SAVED")
"""


def processes_in(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if process.cwd() == str(folder) else []
    return found


def start(job, *words, prefix=(), env=()):
    command = [*prefix, sys.executable, "-m", "msctx", "launch", *map(str, words)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=job, env=os.environ | dict(env), **options)


def wait_for(*paths):
    deadline = time.monotonic() + 200
    for path in paths:
        while processes_in(path.parent) and not path.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert path.exists(), [ending.read_text() for ending in path.parent.rglob("ending_*.json")]
