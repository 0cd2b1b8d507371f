"""Every flag that writes a file follows one rule."""

import os
import shutil
import stat

import pytest
import yaml
from click.testing import CliRunner

from msctx.cli import main
from tests.support import ROOT, small_job, write_yaml

MODEL = ROOT / "examples/tutorial/model"
REPORT = ("report", "logs", "--config", "job.yaml")
# The words before the path, and a file that the command reads.
COMMANDS = {
    "init": (("init", "model", "--task", "lora", "--world-size", "8", "--output"), "model/config.json"),
    "migrate": (("migrate", "job.yaml", "--to", "pynative", "--output"), "job.yaml"),
    "search": (("search", "job.yaml", "--top", "1", "--write"), "job.yaml"),
    "plot": ((*REPORT, "--plot"), "logs/worker_0.log"),
    "save": ((*REPORT, "--save"), "job.yaml"),
    "topo": (("topo", "--ranks", "1", "--bind-file"), None),
    "measure": (("measure", "job.yaml", "--output"), "job.yaml"),
}
WITHOUT_RANKS = [name for name in COMMANDS if name != "measure"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copytree(MODEL, "model")
    assert write("init", "job.yaml").exit_code == 0
    os.mkdir("logs")
    lines = (f"step {step}/9 loss 2.0 step_time: 1.0 s\n" for step in range(1, 10))
    (tmp_path / "logs/worker_0.log").write_text("".join(lines))


def write(command, path, *more):
    return CliRunner().invoke(main, [*COMMANDS[command][0], str(path), *more], catch_exceptions=False)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_file_of_the_users_stays(tmp_path, command):
    (tmp_path / "precious").write_text("mine")
    result = write(command, "precious")
    assert (result.exit_code, "--force" in result.stderr) == (1, True)
    assert (tmp_path / "precious").read_text() == "mine"


@pytest.mark.parametrize("command", WITHOUT_RANKS)
def test_force_replaces_it(tmp_path, command):
    (tmp_path / "precious").write_text("mine")
    assert write(command, "precious", "--force").exit_code == 0
    assert (tmp_path / "precious").read_text() != "mine"


@pytest.mark.parametrize("command", [name for name, (_, read) in COMMANDS.items() if read])
def test_not_even_force_replaces_an_input(tmp_path, command):
    source = tmp_path / COMMANDS[command][1]
    before = source.read_bytes()
    (tmp_path / "link").symlink_to(source)
    result = write(command, "link", "--force")
    assert (result.exit_code, "is an input" in result.stderr) == (1, True)
    assert source.read_bytes() == before


@pytest.mark.parametrize("command", ["search", "plot", "save", "topo"])
def test_a_flag_replaces_its_own_file_until_somebody_edits_it(tmp_path, command):
    assert [write(command, "result").exit_code for _ in range(2)] == [0, 0]
    assert write("plot" if command == "topo" else "topo", "result").exit_code == 1
    with (tmp_path / "result").open("a") as file:
        file.write("# my note\n")
    assert write(command, "result").exit_code == 1


@pytest.mark.parametrize("command", ["migrate", "search", "save"])
def test_a_copy_of_a_private_config_is_private(tmp_path, command):
    (tmp_path / "job.yaml").chmod(0o600)
    assert write(command, "copy").exit_code == 0
    assert stat.S_IMODE((tmp_path / "copy").stat().st_mode) == 0o600


def test_each_new_config_gets_a_folder_of_its_own(tmp_path):
    names = ["a.yaml", "b.yaml", "other/a.yaml", "a.yml"]
    assert [write("init", name).exit_code for name in names] == [0] * 4
    folders = {yaml.safe_load((tmp_path / name).read_text())["output_dir"] for name in names}
    assert len(folders) == 4


@pytest.mark.parametrize(
    "words",
    [("check", "a" * 5000), ("report", "a" * 5000), (*REPORT, "--plot", "a" * 5000), (*REPORT, "--plot", "logs")],
)
def test_a_path_that_cannot_work_gets_a_message(words):
    assert CliRunner().invoke(main, words, catch_exceptions=False).exit_code == 1


@pytest.mark.parametrize("line", ["step 10/9 loss 1e+308\n" * 300, "1.2.3 samples/s/p\n"], ids=["huge", "no number"])
def test_odd_numbers_in_a_log_are_no_crash(tmp_path, line):
    with (tmp_path / "logs/worker_0.log").open("a") as file:
        file.write(line)
    assert "step time: 1 s" in CliRunner().invoke(main, REPORT, catch_exceptions=False).stdout


def test_migrate_names_a_value_that_it_cannot_translate(tmp_path):
    changes = {"parallelism.context_parallel": 2, "parallelism.context_parallel_method": "colossalai_cp"}
    write_yaml(tmp_path / "old.yaml", small_job("pynative", changes))
    words = ("migrate", "old.yaml", "--to", "mcore", "--world-size", "8", "--output", "new.yaml")
    assert "context_parallel_method: colossal" in CliRunner().invoke(main, words, catch_exceptions=False).stderr
