"""One function for each command, with the command's options as keywords.

A function prints nothing and never exits. It returns a frozen result, whose `to_dict()` is the command's JSON, and
raises only `MsctxError` for bad input. `progress` is called with each `Message` that the command would print meanwhile.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from msctx.api._check import CheckResult as CheckResult
    from msctx.api._check import check as check
    from msctx.api._diagnose import DiagnoseResult as DiagnoseResult
    from msctx.api._diagnose import diagnose as diagnose
    from msctx.api._diff import DiffResult as DiffResult
    from msctx.api._diff import diff as diff
    from msctx.api._doctor import DoctorResult as DoctorResult
    from msctx.api._doctor import doctor as doctor
    from msctx.api._estimate import EstimateResult as EstimateResult
    from msctx.api._estimate import ScriptEstimateResult as ScriptEstimateResult
    from msctx.api._estimate import estimate as estimate
    from msctx.api._explain import ExplainResult as ExplainResult
    from msctx.api._explain import explain as explain
    from msctx.api._export import ExportResult as ExportResult
    from msctx.api._export import export as export
    from msctx.api._init import InitResult as InitResult
    from msctx.api._init import init as init
    from msctx.api._launch import LaunchResult as LaunchResult
    from msctx.api._launch import launch as launch
    from msctx.api._measure import measure as measure
    from msctx.api._migrate import MigrateResult as MigrateResult
    from msctx.api._migrate import migrate as migrate
    from msctx.api._prepare import PrepareResult as PrepareResult
    from msctx.api._prepare import prepare as prepare
    from msctx.api._rehearse import RehearseResult as RehearseResult
    from msctx.api._rehearse import rehearse as rehearse
    from msctx.api._report import ReportResult as ReportResult
    from msctx.api._report import report as report
    from msctx.api._schema import SchemaResult as SchemaResult
    from msctx.api._schema import schema as schema
    from msctx.api._search import ScriptSearchResult as ScriptSearchResult
    from msctx.api._search import SearchResult as SearchResult
    from msctx.api._search import search as search
    from msctx.api._show import ShowResult as ShowResult
    from msctx.api._show import show as show
    from msctx.api._topo import TopoResult as TopoResult
    from msctx.api._topo import topo as topo
    from msctx.run.measure.command import MeasureResult as MeasureResult
    from msctx.system.messages import Message as Message

# By the steps of a job's life.
STEPS = {
    "start": ("init", "prepare", "migrate"),
    "check": ("check", "show", "diff", "explain", "schema"),
    "size": ("estimate", "search", "measure"),
    "prove": ("rehearse",),
    "run": ("launch", "doctor", "topo"),
    "look back": ("report", "diagnose", "export"),
}
COMMANDS = tuple(name for names in STEPS.values() for name in names)

_HOME_OF = {
    **{name: f"msctx.api._{name}" for name in COMMANDS},
    **{f"{name.capitalize()}Result": f"msctx.api._{name}" for name in COMMANDS},
    "ScriptEstimateResult": "msctx.api._estimate",
    "ScriptSearchResult": "msctx.api._search",
    "Message": "msctx.system.messages",
}

__all__ = list(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'msctx.api' has no attribute {name!r}")
    return getattr(import_module(_HOME_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
