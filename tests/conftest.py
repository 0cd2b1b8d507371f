import os
import re

import pytest
from hypothesis import settings

from msctx.rehearsal.standin import cann_variables
from tests.support import NOT_APPLICABLE, reference_environment

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


QUICK = (
    "authoring/",
    "config/",
    "host/",
    "job/",
    "rules/test_files.py",
    "rules/test_reading_faults.py",
    "rules/test_rules.py::test_each_rules_examples",
    "run/logs/",
    "runtime/plan/",
    "sizing/",
    "test_architecture.py",
)
NEEDS_MINDSPORE = re.compile("mindrecord|test_init_trains|test_migrate")


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(QUICK) and not NEEDS_MINDSPORE.search(item.nodeid):
        item.add_marker("quick")


@pytest.fixture(scope="session")
def dry_run_env():
    """The variables under which MindSpore's Ascend dry run loads."""
    return cann_variables(os.environ)


@pytest.fixture(scope="session")
def driver_env(tmp_path_factory):
    """The same for the shared reference driver, which brings a stand-in of its own."""
    return reference_environment(tmp_path_factory.mktemp("reference-standin"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI, a test that lacks a tool or a download would otherwise pass unseen."""
    report = yield
    if os.environ.get("CI") == "true" and report.skipped and NOT_APPLICABLE not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"CI may not skip this test: {report.longrepr[2]}"
    return report
