"""The installed software, found without importing it."""

import platform
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from msctx.config.schema.options import RELEASES, Release
from msctx.diagnostics import SetupError


def package_version(*names: str) -> str | None:
    for name in names:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def _numbers(version: str | None) -> Release:
    try:
        return Version(version or "").release
    except InvalidVersion:  # CANN's have forms such as 8.2.RC1.alpha001
        return _numbers(version.rpartition(".")[0]) if version else ()


def _series(version: str | None) -> Release:
    return _numbers(version)[:2]


def own_version() -> str | None:
    return package_version("msctx", "msctx-light")


def mindspore_version() -> str | None:
    return package_version("mindspore", "mindspore-ascend", "mindspore-dev")


def mindspore_release() -> Release | None:
    return _numbers(mindspore_version())[:3] or None


def judge_mindspore(version: str | None) -> str | None:
    """Raises SetupError for a release that is too old. Returns a warning for one that is newer than the tested."""
    series = _series(version)
    tested = f"{next(iter(RELEASES))} to {list(RELEASES)[-1]}"
    if series and series < min(RELEASES.values()):
        raise SetupError(
            f"msctx runs jobs on MindSpore {tested}, and {version} is installed. MindSpore must match CANN, "
            "so use a newer image rather than upgrading it alone; `msctx check` works with any"
        )
    if series > max(RELEASES.values()):
        return f"MindSpore {version} is newer than the releases that msctx was tested on, {tested}"
    return None


def installed_versions(environ: Mapping[str, str]) -> dict[str, str | None]:
    cann = Path(environ.get("ASCEND_HOME_PATH") or "/usr/local/Ascend/ascend-toolkit/latest")
    return {
        "msctx": own_version(),
        "System": platform.platform(),
        "Python": platform.python_version(),
        "MindSpore": mindspore_version(),
        "NumPy": package_version("numpy"),
        "MindFormers": package_version("mindformers"),
        "CANN": _stated_version(cann / "compiler/version.info"),
        "Driver": _stated_version(Path("/usr/local/Ascend/driver/version.info")),
    }


def version_problems(versions: Mapping[str, str | None]) -> Iterator[str]:
    """Which of these do not go together, by the tested range and by what the packages themselves declare."""
    mindspore = _series(versions["MindSpore"])
    if not mindspore:
        yield "MindSpore is not installed: configs can be written, checked and sized here, but jobs cannot run"
        return
    if mindspore not in RELEASES.values():
        yield f"MindSpore {versions['MindSpore']} is untested; msctx knows {', '.join(RELEASES)}"
    if _series(versions["NumPy"]) >= (2, 0):
        yield f"MindSpore fails on the first tensor with NumPy {versions['NumPy']}; pip install 'numpy<2'"
    if versions["MindFormers"]:
        needed = (each for each in map(Requirement, metadata.requires("mindformers") or ()) if each.name == "mindspore")
        pins = (clause.version for each in needed for clause in each.specifier if clause.operator in ("==", "~="))
        if (wanted := next(pins, None)) and _series(wanted) != mindspore:
            yield f"MindFormers {versions['MindFormers']} needs MindSpore {wanted}, not {versions['MindSpore']}"
    if versions["CANN"] and (known := _cann_releases()) and _series(versions["CANN"]) not in map(_series, known):
        yield f"MindSpore {versions['MindSpore']} is built for CANN {' or '.join(known)}, not {versions['CANN']}"
    if versions["Driver"] and not versions["CANN"]:
        yield "the Ascend driver is installed, but CANN was not found; source its set_env.sh"


def _stated_version(file: Path) -> str | None:
    with suppress(OSError):
        if match := re.search(r"(?im)^version=(\S+)", file.read_text(errors="replace")):
            return match[1]
    return None


def _cann_releases() -> list[str]:
    """The list that MindSpore's own version check holds."""
    spec = find_spec("mindspore")
    with suppress(OSError):
        source = Path(str(spec and spec.origin)).with_name("run_check").joinpath("_check_version.py").read_text()
        if match := re.search(r"class AscendEnvChecker.*?self\.version = \[(.*?)\]", source, re.DOTALL):
            return re.findall(r"[\d.]+", match[1])
    return []
