import os
import shutil

import pytest

from tests.run.launch.jobs import SCRIPT, processes_in
from tests.support import does_not_apply, run


@pytest.fixture
def job(tmp_path):
    """A folder with the script. No process may still work in it when the test ends."""
    (tmp_path / "train.py").write_text(SCRIPT)
    yield tmp_path
    survivors = processes_in(tmp_path)
    for process in survivors:
        process.kill()
    assert survivors == []


@pytest.fixture
def hosts():
    """Two network namespaces joined by a cable, as command prefixes."""
    names = [f"msctx{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or run("ip", "netns", "add", names[0]).returncode:
        pytest.skip(does_not_apply("network namespaces cannot be made here"))
    try:
        cable = ("link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", names[1])
        if run("ip", "netns", "add", names[1]).returncode or run("ip", "-n", names[0], *cable).returncode:
            pytest.skip(does_not_apply("network namespaces cannot be joined here"))
        for number, name in enumerate(names, 1):
            for words in (f"addr add 192.0.2.{number}/24 dev eth0", "link set eth0 up", "link set lo up"):
                run("ip", "-n", name, *words.split(), check=True)
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            run("ip", "netns", "delete", name)
