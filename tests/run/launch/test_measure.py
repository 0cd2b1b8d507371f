import json

import pytest

from tests.run.launch.test_schedulers import MASTER
from tests.sizing.test_measured import NAMES, start_measuring


@pytest.mark.slow
def test_two_hosts_measure_the_links_within_and_between_them(job, hosts):
    flags = ("--nodes", 2, "--master-addr", MASTER)
    commands = [
        start_measuring(job, *flags, "--node-rank", node, "--output", f"{node}.json", prefix=host)
        for node, host in enumerate(hosts)
    ]
    outputs = [each.communicate(timeout=280)[0] for each in commands]
    assert all("wrote" in each for each in outputs), outputs
    first, second = (json.loads((job / f"{node}.json").read_text()) for node in (0, 1))
    assert first == second
    assert [each["node"] for each in first["ranks"]] == [0, 0, 1, 1]
    lines = [(each["name"], each["ranks"], each["correct"]) for each in first["collectives"]]
    assert lines == [(name, ranks, True) for ranks in ([0, 1], [0, 2]) for name in NAMES]
