"""Whole processes, each beside its peer in the same run."""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from msctx.config import load_config
from tests.authoring.folders import QWEN3_32B
from tests.rehearsal.test_evidence import write_job
from tests.support import ROOT, SHARED, reference_environment, write_yaml

QWEN_32B = SHARED / "mindformers-configs/r1.9.0/configs/qwen3/pretrain_qwen3_32b_4k.yaml"
DEEPSEEK_671B = SHARED / "mindformers-configs/r1.9.0/configs/deepseek3/pretrain_deepseek3_671b.yaml"
PYTHON = [sys.executable]
MSCTX = [sys.executable, "-m", "msctx"]
STEP = "2026-01-01 10:00:00,000 - mindformers[a.py:1] - INFO - {{ step:[{}/9999999], loss: 2.1, per_step_time: 7ms }}\n"
STEPS = "".join(map(STEP.format, range(1, 10_000)))  # 1 MB


def measure(*command, runs=1, env=(), files=(), status=0):
    """Median seconds and peak MiB of a command that must succeed, run in a scratch folder that holds `files`."""
    seconds = []
    memory = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
            for name, text in dict(files).items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_text(text)
            started = time.monotonic()
            words = ["/usr/bin/time", "-o", "peak", "-f", "%M", *map(str, command)]
            ended = subprocess.call(words, cwd=folder, env=os.environ | dict(env), stdout=log, stderr=log)
            seconds.append(time.monotonic() - started)
            log.seek(0)
            assert ended == status, log.read()[-3000:]
            memory.append(int(Path(folder, "peak").read_text().split()[-1]) / 1024)
    return median(seconds), median(memory)


def compare(ours, theirs, peer):
    print(f"msctx: {ours[0]:.2f} s, {ours[1]:.0f} MiB; {peer}: {theirs[0]:.2f} s, {theirs[1]:.0f} MiB")
    print(f"time ratio {ours[0] / theirs[0]:.3f} ({theirs[0] / ours[0]:.1f} times as fast)")


def check():
    validate = (
        "import sys; from mindformers import MindFormerConfig; "
        "from mindformers.core.context.validators import execute_validator as v; v(MindFormerConfig(sys.argv[1]))"
    )
    theirs = measure(*PYTHON, "-c", validate, QWEN_32B, runs=3)
    compare(measure(*MSCTX, "check", QWEN_32B, runs=9), theirs, "MindFormers")
    for count in (100, 200, 400):
        print(f"{count} files: {measure(*MSCTX, 'check', *[QWEN_32B] * count)[0]:.2f} s")
    for dp in (1, 4096):
        flags = (
            "--set",
            f"parallel_config.data_parallel={dp}",
            "--set",
            f"parallel.dataset_strategy={[[dp, 1]] * 4}",
            "--ignore",
            "too-few-samples",
        )
        print(f"{16 * dp} ranks: {measure(*MSCTX, 'check', QWEN_32B, *flags, runs=5)[0]:.2f} s")


def diagnose():
    """1,024 logs of 1 MB, in the page cache. One rank has failed, and the others have timed out."""
    noise = "[WARNING] DEVICE(7,7f,python):2026-01-01-10:00:00.000.000 [a.cc:1] Wait] Waiting for the other ranks\n"
    ending = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nRuntimeError: {}\n'
    for name, text in (("training", STEPS), ("only warnings", noise * (2**20 // len(noise)))):
        with tempfile.TemporaryDirectory() as folder:
            for rank in range(1024):
                error = "Out of Memory!!!" if rank == 700 else "EI0002: The wait times out."
                Path(folder, f"worker_{rank}.log").write_text(text + ending.format(error))
            print(f"logs of {name}:")
            grep = measure("grep", "-c", "ERROR", *Path(folder).iterdir(), runs=3, status=1)
            compare(measure(*MSCTX, "diagnose", folder, runs=3, status=1), grep, "grep -c ERROR")


def report():
    """1,024 logs of 1 MB of steps; then one log of 500 MB, which ends in an exception."""
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(1024):
            Path(folder, f"worker_{rank}.log").write_text(STEPS)
        grep = measure("grep", "-c", "loss", *Path(folder).iterdir(), runs=3)
        compare(measure(*MSCTX, "report", folder, runs=3, status=1), grep, "grep -c loss")
    with tempfile.NamedTemporaryFile("w", suffix=".log") as log:
        log.writelines(map(STEP.format, range(1, 4_600_000)))
        print("Traceback (most recent call last):\nValueError: bad", file=log, flush=True)
        print("diagnose, 500 MB:")
        grep = measure("grep", "-n", "Traceback", log.name, runs=3)
        compare(measure(*MSCTX, "diagnose", log.name, runs=3, status=1), grep, "grep -n Traceback")


def search():
    ours = measure(*MSCTX, "search", QWEN_32B, "--world-size", 4096, "--global-batch", 8192, runs=3)
    compare(ours, measure(*PYTHON, "-c", "import mindformers", runs=3), "import mindformers")


def launch():
    config = ROOT / "configs/cpu.yaml"
    scripts = sysconfig.get_path("scripts")
    theirs = (
        "from mindformers import build_context\n"
        "build_context({'use_parallel': True, 'context': {'device_target': 'CPU', 'mode': 1}, 'parallel': {}})"
    )
    files = {"ours.py": "import msctx; msctx.build_context()", "theirs.py": theirs}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ("--worker_num=2", "--local_worker_num=2", "--join=True", f"--master_port={port}")
    path = {"PATH": f"{scripts}:{os.environ['PATH']}"}
    peer = measure(f"{scripts}/msrun", *flags, "theirs.py", runs=3, env=path, files=files)
    compare(measure(*MSCTX, "launch", config, "--", "ours.py", runs=3, files=files), peer, "msrun with MindFormers")


def restart():
    """From a kill to the next step, against the time from the command to the first step."""
    script = (
        "import os, time, msctx\n"
        "ctx = msctx.build_context()\n"
        "ctx.barrier()\n"
        "print('step 1 loss 1.0 pid', os.getpid(), flush=True)\n"
        "time.sleep(300)"
    )
    ratios = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.py").write_text(script)
            command = [*MSCTX, "launch", ROOT / "configs/cpu.yaml", "--max-restarts", "1", "--", "train.py"]
            times = [time.monotonic()]
            with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
                for line in job.stdout:
                    if not line.startswith(b"step 1"):
                        continue
                    times.append(time.monotonic())
                    os.kill(int(line.split()[-1]), signal.SIGKILL)
        ratios.append((times[2] - times[1]) / (times[1] - times[0]))
        print(f"plain start: {times[1] - times[0]:.1f} s; from the kill: {times[2] - times[1]:.1f} s")
    print(f"time ratio {median(ratios):.2f}")


def rehearse():
    """Side by side, a core each, since either takes minutes."""
    files = {"configs/qwen3/parallel_speed_up.json": "{}"}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        tree = {key: value for key, value in load_config(QWEN_32B).to_dict().items() if "train_dataset" not in key}
        made_up = write_yaml(Path(folder, "job.yaml"), tree)  # its corpus is not here, so both make up the data
        driver = (SHARED / "tools/mindformers_dry_run.py", made_up, 16, 0, 0)
        theirs = pool.submit(measure, *PYTHON, *driver, env=reference_environment(Path(folder)), files=files)
        command = (*MSCTX, "rehearse", "--rank", 0, "--output", "logs")
        for ours in [measure(*command, QWEN_32B, *flags, files=files) for flags in (["--quick"], [])]:
            compare(ours, theirs.result(), "the plain driver")
    seconds, memory = measure(*command, DEEPSEEK_671B, "--quick")
    print(f"DeepSeek-V3 671B, quick: {seconds:.0f} s, {memory:.0f} MiB")


def build():
    """`rehearse --build-only` of a fine-tune, with sparse files for the weights."""
    peer = measure(*PYTHON, "-c", "import mindformers", runs=3)
    for name, ranks, files, sizes in (("a small Qwen3", 8, 1, {}), ("Qwen3-32B", 16, 17, QWEN3_32B)):
        with tempfile.TemporaryDirectory() as folder:
            write_job(Path(folder), task="finetune", ranks=ranks, files=files, **sizes)
            print(f"{name}:")
            command = (*MSCTX, "rehearse", f"{folder}/job.yaml", "--build-only", "--output", "logs")
            compare(measure(*command, runs=3), peer, "import mindformers")
