"""Asks MindFormers' real trainer about configs. Each verdict stays in its case's folder, and is not asked again."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support import ROOT, SHARED, python, reference_environment, write_yaml


@contextmanager
def trainer(folder):
    """Yields `judge(name, tree, world_size, rank)`, which returns the case's folder and its verdict."""
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | reference_environment(folder / "standin")
    environment["PYTHONPATH"] += os.pathsep + str(ROOT)
    environment["PATH"] = os.path.dirname(sys.executable) + os.pathsep + environment["PATH"]  # the loader runs make
    (folder / "inputs").mkdir(exist_ok=True)
    python(SHARED / "tools/make_data.py", cwd=folder / "inputs", check=True)
    python(SHARED / "tools/make_corpus.py", folder / "inputs/data", check=True)
    command = [sys.executable, Path(__file__).with_name("trainer.py"), SHARED / "tools/mindformers_dry_run.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, cwd=folder, text=True, **pipes) as process:

        def judge(name, tree, world_size, rank):
            case = folder / name
            if not (case / "verdict.json").exists():
                shutil.rmtree(case, ignore_errors=True)
                shutil.copytree(folder / "inputs", case)
                write_yaml(case / "job.yaml", tree)
                print(json.dumps([str(case), world_size, rank]), file=process.stdin, flush=True)
                while "VERDICT" not in process.stdout.readline():
                    assert process.poll() is None, "the trainer's process ended"
            return case, json.loads((case / "verdict.json").read_text())

        yield judge
