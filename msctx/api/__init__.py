"""One function for each command, with the command's options as keywords.

A function prints nothing and never exits. It returns a frozen result, whose `to_dict()` is the command's JSON, and
raises only `MsctxError` for bad input. `progress` is called with each `Message` that the command would print meanwhile.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from msctx.api._check import check as check
    from msctx.api._diagnose import diagnose as diagnose
    from msctx.api._diff import diff as diff
    from msctx.api._doctor import doctor as doctor
    from msctx.api._estimate import estimate as estimate
    from msctx.api._explain import explain as explain
    from msctx.api._init import init as init
    from msctx.api._launch import launch as launch
    from msctx.api._measure import measure as measure
    from msctx.api._migrate import migrate as migrate
    from msctx.api._rehearse import rehearse as rehearse
    from msctx.api._report import report as report
    from msctx.api._schema import schema as schema
    from msctx.api._search import search as search
    from msctx.api._show import show as show
    from msctx.api._topo import topo as topo
    from msctx.system.messages import Message as Message

# By the steps of a job's life.
STEPS = {
    "start": ("init", "migrate"),
    "check": ("check", "show", "diff", "explain", "schema"),
    "size": ("estimate", "search", "measure"),
    "prove": ("rehearse",),
    "run": ("launch", "doctor", "topo"),
    "look back": ("report", "diagnose"),
}
COMMANDS = tuple(name for names in STEPS.values() for name in names)

__all__ = ["Message"]
__all__ += COMMANDS


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'msctx.api' has no attribute {name!r}")
    module = f"msctx.api._{name}" if name in COMMANDS else "msctx.system.messages"
    return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return __all__
