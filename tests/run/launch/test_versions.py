import pytest

from msctx.host.versions import installed_versions, version_problems


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"NumPy": "2.1.0"}, "numpy<2"),
        ({"MindSpore": "2.3.0", "MindFormers": None}, "untested"),
        ({"MindSpore": None}, "not installed"),
        ({"CANN": "6.0.1"}, "is built for CANN"),
        ({"Driver": "25.0.rc1", "CANN": None}, "set_env.sh"),
    ],
)
def test_versions_that_do_not_go_together(changes, problem):
    (found,) = version_problems(installed_versions({}) | changes)
    assert problem in found


def test_canns_version_is_read_from_its_folder(tmp_path):
    (tmp_path / "compiler").mkdir()
    (tmp_path / "compiler/version.info").write_text("Version=8.2.0.0.201\n")
    assert installed_versions({"ASCEND_HOME_PATH": str(tmp_path)})["CANN"] == "8.2.0.0.201"


def test_the_cann_that_mindspore_names_is_accepted():
    (problem,) = version_problems(installed_versions({}) | {"CANN": "6.0.1"})
    named = problem.split("built for CANN ")[1].split()[0].rstrip(",")
    assert not list(version_problems(installed_versions({}) | {"CANN": f"{named}.0.201"}))
