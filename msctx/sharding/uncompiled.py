"""Beside split weights, the script's `ms.jit` functions run as ordinary Python.

The compiler would take a gathered weight for a constant, and cannot see the gradient of a split layer's collective.
Which function reaches such a weight shows only when it runs, so all are treated alike.
"""

import logging
import sys
from functools import cache
from typing import Any

import mindspore as ms


@cache
def run_jit_functions_eagerly() -> None:
    executor = sys.modules[ms.jit.__module__]._JitExecutor
    compile_and_run = executor.__call__

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.fn.__module__.startswith("mindspore."):  # such as an optimizer, which is meant to see slices
            return compile_and_run(self, *args, **kwargs)
        _warn(self.fn.__qualname__)
        return self.fn(*args, **kwargs)

    executor.__call__ = run


@cache
def _warn(name: str) -> None:
    logging.getLogger("msctx").warning("%s is not compiled, since `ms.jit` cannot compute with split weights", name)
