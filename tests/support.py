"""What the tests share: paths, small jobs, and ways to run real processes."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from msctx.config import load_config
from msctx.config.tree import nested

ROOT = Path(__file__).resolve().parents[1]
REFERENCES = ROOT / "tests" / "references"
SHARED = ROOT.parent / "shared"
MODEL = "model.model_config"
NOT_APPLICABLE = "does not apply: "

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"{NOT_APPLICABLE}../shared is absent")
needs_mindformers = pytest.mark.skipif(not importlib.util.find_spec("mindformers"), reason="no MindFormers")


def small_job(kind="dense", *changes):
    """A reference job that compiles in half a minute, as a dict. A change to None removes its key."""
    tree = load_config(REFERENCES / f"{kind}.yaml").to_dict()
    if kind not in ("pynative", "custom"):
        layers = "num_layers" if kind == "legacy" else "num_hidden_layers"
        sizes = {
            layers: 2,
            "hidden_size": 512,
            "intermediate_size": 1024,
            "vocab_size": 1024,
            "seq_length": 256,
        }
        tree = nested({f"{MODEL}.{name}": size for name, size in sizes.items()}, onto=tree)
    for change in changes:
        tree = nested(change, onto=tree)
    return without_none(tree)


def without_none(tree):
    if not isinstance(tree, dict):
        return tree
    return {name: without_none(value) for name, value in tree.items() if value is not None}


def write_yaml(path, tree):
    path.write_text(yaml.safe_dump(tree, sort_keys=False))
    return path


def run(*command, env=(), timeout=280, **options):
    command = [str(part) for part in command]
    env = os.environ | dict(env)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout, **options)


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def msctx(*arguments, **options):
    return python("-m", "msctx", *arguments, **options)


def output_of(result):
    return (result.stdout + result.stderr)[-6000:]


def reports(folder):
    """What each rank of a test's script wrote as report_RANK.json."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob("report_*.json"))]


def reference_environment(folder):
    """Build the shared stand-in in `folder`, and return the variables that the shared driver needs."""
    python(SHARED / "tools/ascend_standin.py", folder, check=True)
    places = {"LD_LIBRARY_PATH": "latest/lib64", "PYTHONPATH": "python"}
    places |= {"ASCEND_HOME_PATH": "latest", "ASCEND_OPP_PATH": "latest/opp"}
    return {name: str(folder / place) for name, place in places.items()}


def rehearse(folder, *words, timeout=900):
    """The ranks' results from `msctx rehearse`, run in `folder`."""
    result = msctx("rehearse", "--format", "json", "--output", "rehearsals", *words, cwd=folder, timeout=timeout)
    ranks = json.loads(result.stdout).get("ranks")
    assert ranks, output_of(result)
    assert result.returncode == (not all(rank["passed"] for rank in ranks))
    return ranks


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def does_not_apply(reason):
    """The one kind of skip that CI allows: nothing could be installed that would let the test run."""
    return f"{NOT_APPLICABLE}{reason}"


def slow_cases(*cases):
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow) for case in cases]


def side_package(name, *requirements):
    """Returns a folder for PYTHONPATH, into which these are installed once, without their dependencies."""
    folder = ROOT / f".venv-package-{name}"
    if not folder.is_dir():
        draft = Path(f"{folder}-{os.getpid()}")
        if python("-m", "pip", "install", "--no-deps", "--target", draft, *requirements).returncode:
            pytest.skip(f"{requirements[0]} cannot be installed")
        if not folder.is_dir():
            draft.rename(folder)
    return folder
