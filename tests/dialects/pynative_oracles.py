"""MindFormers 2's real loader, and its real trainer over the shared stand-in for hyper-parallel."""

import json
import os
import sys
from functools import cache

import yaml

from msctx.config.tree import nested
from tests.support import SHARED, python, reference_environment, side_package

SLIPS = SHARED / "pynative-slips"
LOADS = """
import sys
from pathlib import Path
from msctx.rehearsal.pynative import loader_in
loader = loader_in(Path(sys.argv[1], "mindformers"))
for path in sys.argv[2:]:
    try:
        loader.load_from_yaml(path)
        print("loads")
    except Exception as error:
        print(repr(error))
"""


@cache
def release(name="2.1"):
    return side_package(f"mindformers-{name}", f"mindformers=={name}.0")


def loader_verdicts(files, name="2.1"):
    return python("-c", LOADS, release(name), *files, check=True).stdout.splitlines()


def trainer_verdicts(folder, ranks, *words):
    """Run in `folder`, which gets the corpus that the shared files name."""
    python(SHARED / "tools/make_corpus.py", "data", cwd=folder, check=True)
    env = reference_environment(folder / "standin") | {"CASE_SECONDS": "200"}
    env["PYTHONPATH"] = os.pathsep.join([str(release()), env["PYTHONPATH"]])
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    result = python(SHARED / "tools/pynative_dry_run.py", ranks, 0, *words, cwd=folder, env=env, timeout=3000)
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith('{"file"')]


def changed(name, values):
    """A shared clean file. None is written as null."""
    return nested(values, onto=yaml.safe_load((SLIPS / f"{name}.yaml").read_text()))
