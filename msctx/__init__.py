"""Set up MindSpore jobs on Ascend from one config.

Importing this package is cheap: each name loads its module, and MindSpore, only when it is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from msctx.config import Config as Config
    from msctx.config import Mode as Mode
    from msctx.config import ParallelMode as ParallelMode
    from msctx.config import load_config as load_config
    from msctx.diagnostics import ConfigError as ConfigError
    from msctx.diagnostics import Diagnostic as Diagnostic
    from msctx.diagnostics import MsctxError as MsctxError
    from msctx.diagnostics import SetupError as SetupError
    from msctx.rules import check as check
    from msctx.runtime.affinity import cpu_affinity as cpu_affinity
    from msctx.runtime.build import build_context as build_context
    from msctx.runtime.build import init_context as init_context
    from msctx.runtime.context import Context as Context
    from msctx.sharding import Policy as Policy
    from msctx.sharding import PolicyError as PolicyError

    __version__: str

_HOMES = {
    "config": ("Config", "Mode", "ParallelMode", "load_config"),
    "diagnostics": ("ConfigError", "Diagnostic", "MsctxError", "SetupError"),
    "rules": ("check",),
    "runtime.affinity": ("cpu_affinity",),
    "runtime.build": ("build_context", "init_context"),
    "runtime.context": ("Context",),
    "sharding": ("Policy", "PolicyError"),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

__all__ = sorted(_HOME_OF)


def _load(name: str) -> Any:
    if name == "__version__":
        from msctx.host.versions import own_version

        return own_version() or "unknown"
    if name not in _HOME_OF:
        raise AttributeError(f"module 'msctx' has no attribute {name!r}")
    return getattr(import_module(f"msctx.{_HOME_OF[name]}"), name)


if not TYPE_CHECKING:  # a type checker that saw it would accept any name
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
