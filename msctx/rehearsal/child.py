"""The process that is one simulated rank. It runs the user's script, or MindFormers' trainer, and reports.

python -m msctx.rehearsal.child REPORT DEVICE STEPS [SCRIPT ARG...]

With 0 steps it stops before the first compile.
"""

import json
import os
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from functools import wraps
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from msctx.diagnostics import SetupError
from msctx.job.weights import OPTIMIZER_STATE
from msctx.rehearsal.evidence import Evidence
from msctx.rehearsal.guard import redirect_builders
from msctx.rehearsal.rank import OBSERVED, WATCH_VARIABLE
from msctx.rehearsal.simulator import let_callback_threads_sleep, name_chip
from msctx.run.rank_script import run_as_main
from msctx.system.files import write_json
from msctx.system.imports import after_import

# What Python says when a script reads the result of a step that was only compiled.
_NEEDS_NUMBERS = re.compile("'int'|'NoneType'|'tuple'|to unpack|tuple index|to tuple|__format__")
_SUBPROCESS_ERROR = "subprocess_error.txt"


class _Enough(BaseException):
    """The script has begun to repeat itself, or has shown all that was asked."""


class Observer:
    """Watches MindSpore's compiler, and keeps the report file up to date."""

    def __init__(self, path: str, steps: int) -> None:
        self.path = path
        self.steps = steps
        self.runs: Counter[str] = Counter()
        self.compiling = False
        self.stops_at_compile = not steps
        self.compiled: dict[int, Any] = {}  # the cells, by their ids
        self.at_the_end: Callable[[], None] = lambda: None
        self.report: dict[str, Any] = {"slices": {}, "graphs": 0}

    def update(self, **facts: Any) -> None:
        self.report |= facts
        write_json(self.path, self.report)

    def attach(self) -> None:
        from mindspore.common.initializer import Initializer
        from mindspore.nn.cell import _cell_graph_executor
        from mindspore.parallel import _utils

        # No number is ever computed, so weights need no values, and their pages are never touched.
        Initializer.__call__ = lambda _initializer, _array: None
        if self.steps:
            _utils._slice_parameter = self._recording_slices(_utils._slice_parameter)
        cells = type(_cell_graph_executor)
        for executor in (cells, sys.modules[cells.__module__]._JitExecutor):
            executor.compile = self._counting_runs(executor.compile)

    def attach_to_trainer(self, real: list[str], ignored: list[str]) -> None:
        from msctx.rehearsal.observers.trainer import TrainerObserver
        from msctx.rehearsal.trainer import rehearsed_job

        def on_built(evidence: Evidence) -> None:
            if not self.steps or any(code not in ignored for code, _ in evidence.faults()):
                raise _Enough

        TrainerObserver(rehearsed_job(), real, self.update, on_built).attach(compiles=bool(self.steps))

    def attach_to_script(self, *, counts: bool) -> None:
        import mindspore

        if not hasattr(mindspore, "MsDispatchMode"):
            raise SetupError("sizing a script needs MindSpore 2.9 or later; `msctx rehearse --memory` does not")
        from msctx.rehearsal.observers.script import ScriptObserver

        def stop() -> None:
            raise _Enough

        observer = ScriptObserver(self.update, stop, counts=counts)
        observer.attach()
        self.at_the_end = observer.finish

    def _counting_runs(self, compile: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(compile)
        def counted(*args: Any, **kwargs: Any) -> Any:
            if self.stops_at_compile:
                raise _Enough
            if self.compiling or not self.steps:
                return compile(*args, **kwargs)
            self.compiling = True
            self.update(phase="compiling")
            result = compile(*args, **kwargs)  # a graph that is known already is only looked up
            self.compiling = False
            self.compiled |= {id(each): each for each in args if hasattr(each, "cells_and_names")}
            graph = str(result[0] if isinstance(result, tuple) else result)
            self.runs[graph] += 1
            self.update(phase="running", graphs=len(self.runs))
            if self.runs[graph] > self.steps:
                raise _Enough
            return result

        return counted

    def unallocated_state_bytes(self) -> int:
        """Under MindFormers' wrapper, a dry run leaves the optimizer's moments on the host."""
        from mindspore.nn import Optimizer

        cells = [cell for network in self.compiled.values() for _, cell in network.cells_and_names()]
        optimizers = [cell for cell in cells if isinstance(cell, Optimizer) and not getattr(cell, "swap", False)]
        state = {each.name: each for optimizer in optimizers for each in optimizer.get_parameters()}
        of_this_stage = self.report["slices"] or state
        return sum(
            int(parameter.size * parameter.itemsize)
            for name, parameter in state.items()
            if OPTIMIZER_STATE.search(name) and name in of_this_stage and parameter.device == "CPU"
        )

    def _recording_slices(self, slice_parameter: Callable[..., None]) -> Callable[..., None]:
        def recorded(parameter: Any, phase: str, layout: Any) -> None:
            whole = list(parameter.shape)
            slice_parameter(parameter, phase, layout)
            self.report["slices"].setdefault(parameter.name, [whole, list(parameter.shape)])

        return recorded


def _keep_errors_of_subprocesses(path: Path) -> None:
    """MindFormers converts weights in subprocesses, and then says only that they failed."""
    run = BaseProcess.run

    def kept(process: BaseProcess) -> None:
        try:
            run(process)
        except Exception as error:
            if not path.exists():
                path.write_text(f"{type(error).__name__}: {error}")
            raise

    BaseProcess.run = kept  # type: ignore[method-assign,assignment]


def _first_error(error: BaseException, of_subprocess: Path) -> str:
    """MindFormers wraps an exception at each level, and puts a class's name before its words."""
    while error.__cause__:
        error = error.__cause__
    return of_subprocess.read_text() if of_subprocess.exists() else f"{type(error).__name__}: {error}"


def _attach_to_job(observer: Observer, folder: Path) -> None:
    if (folder / OBSERVED).exists():
        observer.stops_at_compile = False
        observed = json.loads((folder / OBSERVED).read_bytes())
        after_import("mindformers", lambda _: observer.attach_to_trainer(**observed))
    if watched := os.environ.get(WATCH_VARIABLE):
        observer.attach_to_script(counts=watched == "operations")


def main(report_path: str, device: str, steps: str, *command: str) -> None:
    observer = Observer(report_path, int(steps))
    observer.update(phase="loading MindSpore")
    folder = Path(report_path).parent
    plans_memory = os.environ["MS_SIMULATION_LEVEL"] != "0"
    try:
        name_chip(device)
        let_callback_threads_sleep()
        observer.attach()
        redirect_builders()
        _keep_errors_of_subprocesses(folder / _SUBPROCESS_ERROR)
        _attach_to_job(observer, folder)
        observer.update(phase="building the model")
        if command:
            sys.argv = list(command)
            run_as_main(command[0])
        else:
            import mindformers  # noqa: F401  its observers attach before anything imports from it

            from msctx.rehearsal.trainer import run

            run(max(observer.steps, 1))
    except _Enough:
        observer.update(note=f"stopped after {observer.steps} steps" if observer.runs and observer.steps else None)
    except SystemExit as stop:
        if stop.code:
            observer.update(error=f"the script exited with {stop.code!r}", frames=[])
    except Exception as error:
        traceback.print_exc()
        frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        compiled_only = observer.runs and not observer.compiling and not plans_memory
        if compiled_only and _NEEDS_NUMBERS.search(str(error)):
            observer.update(note="stopped at the first use of a step's result, since a dry run computes no values")
        else:
            observer.update(error=_first_error(error, folder / _SUBPROCESS_ERROR), frames=frames)
    observer.at_the_end()
    if plans_memory and observer.compiled:
        observer.update(unallocated_state_bytes=observer.unallocated_state_bytes())
    observer.update(phase="done")
    if not plans_memory:  # otherwise MindSpore logs the peak as it shuts down
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
