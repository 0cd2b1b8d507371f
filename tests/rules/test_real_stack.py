"""Severity is earned: MindFormers itself must fail each error rule's bad example, and pass its good one."""

import os
from pathlib import Path

import pytest

from msctx.config import read_config
from msctx.layout.job import Job
from msctx.rules import RULES
from tests.support import SHARED, needs_mindformers, needs_shared, output_of, python, small_job, write_yaml

pytestmark = [pytest.mark.slow, needs_shared, needs_mindformers]

BEYOND_THE_DRIVER = {
    "not-in-release": "MindFormers drops the option before MindSpore sees it; see tests/runtime/test_options.py",
    "memory-limit": "a simulated card grows to any limit, which a real one cannot",
}
ERRORS = [code for code, rule in RULES.items() if rule.severity == "error" and code not in BEYOND_THE_DRIVER]


@pytest.mark.parametrize("mended", [False, True], ids=["bad", "good"])
@pytest.mark.parametrize("code", ERRORS)
def test_real_stack_agrees(code, mended, tmp_path, driver_env):
    rule = RULES[code]
    path = write_yaml(tmp_path / "job.yaml", small_job(rule.example, rule.bad, rule.good if mended else {}))
    job = Job(read_config(path), rule.facts.get("ranks"))
    env = dict(driver_env)
    if job.config.is_pynative_file:
        if "MINDFORMERS_2" not in os.environ:
            pytest.skip("MINDFORMERS_2 does not name a folder that holds MindFormers 2.1")
        env["PYTHONPATH"] += os.pathsep + os.environ["MINDFORMERS_2"]
    if job.task.trains and not job.config.is_pynative_file:
        command = [SHARED / "tools/mindformers_dry_run.py", path, job.world_size, 0, 0]
    else:
        command = [Path(__file__).with_name("real_stack.py"), path, job.world_size]
    result = python(*command, env=env, cwd=tmp_path, timeout=900)
    (tmp_path / "log").write_text(result.stdout + result.stderr)
    assert ("DRY RUN: passed" in result.stdout) == mended, output_of(result)
