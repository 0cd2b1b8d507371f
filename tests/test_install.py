"""The two installs, the pre-commit hook, and what a terminal gets."""

import os
import pty
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from packaging.requirements import Requirement

from msctx import SetupError
from msctx.host.versions import judge_mindspore
from tests.authoring.folders import write_folder, write_sparse_weights
from tests.support import ROOT, msctx, output_of, python, run

# The light install is tested on these too: "python3.10 python3.14"
PYTHONS = [sys.executable, *os.environ.get("LIGHT_PYTHONS", "").split()]


def project(folder):
    return pytest.importorskip("tomllib").loads((ROOT / folder / "pyproject.toml").read_text())


def test_the_light_install_is_the_plain_one_without_mindspore():
    plain, light = project("."), project("light")
    requirements = {Requirement(each).name: each for each in plain["project"]["dependencies"]}
    assert not Requirement(requirements.pop("mindspore")).specifier  # a container's own must stay
    del requirements["numpy"]
    assert light["project"]["dependencies"] == list(requirements.values())
    for key in ("version", "requires-python", "scripts"):
        assert light["project"][key] == plain["project"][key]
    assert light["tool"]["setuptools"]["package-data"] == plain["tool"]["setuptools"]["package-data"]
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert set(requirements.values()) < set(hook["additional_dependencies"])


def test_mindspores_release_is_judged_when_a_job_starts():
    assert [judge_mindspore(version) for version in ("2.7.0", "2.10.1", "2.9.0rc1")] == [None] * 3
    assert "newer than the releases that msctx was tested on, 2.7 to 2.10" in judge_mindspore("2.11.0")
    with pytest.raises(SetupError, match=r"2\.6\.0 is installed"):
        judge_mindspore("2.6.0")


@pytest.fixture
def repository(tmp_path):
    """A git repository of the working tree as it is."""
    folder = tmp_path / "msctx"
    folder.mkdir()
    for name in ("msctx", "light"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "build"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".pre-commit-hooks.yaml"):
        shutil.copy(ROOT / name, folder)
    commit(folder)
    return folder


def commit(folder):
    for words in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.org commit -qm files"):
        run("git", *words.split(), cwd=folder, check=True)


def megabytes(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*")) / 1e6


@pytest.mark.parametrize("interpreter", PYTHONS)
def test_the_light_install_runs_every_command_that_needs_no_mindspore(tmp_path, repository, interpreter):
    scripts, work = tmp_path / "venv/bin", tmp_path / "work"
    work.mkdir()
    run(interpreter, "-m", "venv", scripts.parent, check=True)
    run(scripts / "pip", "install", f"git+{repository.as_uri()}#subdirectory=light", check=True)
    assert run(scripts / "pip", "check").returncode == 0
    assert megabytes(scripts.parent) < 100
    write_sparse_weights(write_folder(work, "qwen3"), 1)
    (work / "worker_0.log").write_text("step 1 loss 2.0\n")
    commands = ["--version", "init qwen3 --task lora --world-size 8 --output job.yaml", "explain world-size", "schema"]
    commands += [f"{name} job.yaml" for name in ("check --strict", "show", "estimate", "search")]
    for words in (*commands, "topo --ranks 1", "diagnose .", "report . --plot page.html"):
        result = run(scripts / "msctx", *words.split(), cwd=work)
        assert (result.returncode, "None" in result.stdout[:30]) == (0, False), output_of(result)
    for words in ("doctor", "rehearse job.yaml", f"launch {ROOT}/configs/cpu.yaml -- {ROOT}/examples/train.py"):
        result = run(scripts / "msctx", *words.split(), cwd=work)
        assert result.returncode == 1, output_of(result)
        assert "MindSpore" in output_of(result) and "Traceback" not in output_of(result)


def test_the_demo_trains_and_resumes(tmp_path):
    for name in ("scripts", "configs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    # It finds its environment installed already: this one.
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/bin").symlink_to(os.path.dirname(sys.executable))
    (tmp_path / ".venv/installed").write_text(f"--editable . {run('cksum', 'pyproject.toml', cwd=tmp_path).stdout}")
    result = run(tmp_path / "scripts/demo.sh", env={"PYTHON": "false"})
    assert result.returncode == 0, output_of(result)
    steps = re.findall(r"step (\d+)/\d+  loss ([\d.]+)", result.stdout + result.stderr)
    assert [int(step) for step, _ in steps] == [10, 20, 30, 40, 50, 60]
    assert float(steps[-1][1]) < float(steps[0][1])


@pytest.mark.slow
def test_the_hook_stops_a_commit_with_a_mistake(tmp_path, repository):
    user, environment = tmp_path / "user", {"PRE_COMMIT_HOME": str(tmp_path / "hooks")}
    shutil.copytree(ROOT / "configs", user / "configs")
    revision = run("git", "rev-parse", "HEAD", cwd=repository).stdout.strip()
    hooks = [{"repo": str(repository), "rev": revision, "hooks": [{"id": "msctx-check", "files": "^configs/"}]}]
    (user / ".pre-commit-config.yaml").write_text(yaml.safe_dump({"repos": hooks}))
    commit(user)
    result = python("-m", "pre_commit", "run", "--all-files", cwd=user, env=environment)
    assert result.returncode == 0, output_of(result)
    assert megabytes(tmp_path / "hooks") < 100
    (user / "configs/cpu.yaml").write_text("context: {devcie_id: 0}\n")
    result = python("-m", "pre_commit", "run", "--all-files", cwd=user, env=environment)
    assert (result.returncode, "did you mean `device_id`" in result.stdout) == (1, True), output_of(result)


@pytest.mark.parametrize(
    ("line", "completion"),
    [("msctx est", "plain,estimate"), ("msctx check con", "file,con"), ("msctx init . --task l", "plain,lora")],
)
def test_the_shell_completes(line, completion):
    variables = {"_MSCTX_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    assert msctx(env=variables).stdout.split() == [completion]


def test_a_terminal_gets_colour_and_progress():
    code = "import time; from msctx.cli.progress import Message, working\n"
    code += "with working() as terminal: terminal(Message('status', 'searching')); time.sleep(2.5)"
    bad = ["-m", "msctx", "check", ROOT / "configs/ascend_8.yaml", "--world-size", "3"]
    for arguments, expected in ((["-c", code], b"2 s  searching"), (bad, b"\x1b[31m")):
        ours, theirs = pty.openpty()
        subprocess.run([sys.executable, *arguments], stdout=theirs, stderr=theirs, check=False)
        os.set_blocking(ours, False)
        assert expected in os.read(ours, 1 << 16)
        os.close(ours)
        os.close(theirs)
    assert "\x1b" not in python(*bad).stdout + python("-c", code).stderr
