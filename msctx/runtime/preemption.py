"""Lets an unmodified MindFormers job save when `msctx launch` is asked to stop it.

Its own callback saves when training ends. So all that is needed is to end the training, at one step on every rank.
Until a signal comes, that costs each step a write and a read of eight bytes.
"""

import os
from functools import wraps
from typing import Any

from msctx.runtime.channel import COMPLETED, tell_launch
from msctx.runtime.stopping import GATE_VARIABLE, StopGate, StopRequest
from msctx.system.imports import after_import
from msctx.system.log import logger

_PYNATIVE_CALLBACK = "mindformers.pynative.callback.checkpoint_callback"


def watch_trainers() -> None:
    after_import("mindformers", _watch_graph_trainer)
    after_import(_PYNATIVE_CALLBACK, _watch_pynative_trainer)


class _StoppableTrainer:
    """One rank's side of the stop."""

    def __init__(self) -> None:
        path = os.environ.get(GATE_VARIABLE)
        self._gate = StopGate(path) if path else None
        self._request: StopRequest | None = None
        self.was_stopped = False

    def ends_after(self, step: int) -> bool:
        if self._gate and not self.was_stopped:
            self._request = self._request or StopRequest()  # before the first step has ended there is nothing to save
            self.was_stopped = self._gate.is_last(int(os.environ["RANK_ID"]), step)
        return self.was_stopped


def _watch_graph_trainer(mindformers: Any) -> None:
    import mindspore

    train = mindspore.Model.train

    @wraps(train)
    def watched(*args: Any, **kwargs: Any) -> Any:
        callbacks = kwargs.get("callbacks")
        listed = callbacks if isinstance(callbacks, list) else []
        savers = [each for each in listed if isinstance(each, mindformers.CheckpointMonitor)]
        if not savers:
            return train(*args, **kwargs)
        epochs = args[1] if len(args) > 1 else kwargs.get("epoch")
        if epochs and kwargs.get("initial_epoch", 0) >= epochs:  # MindSpore would raise
            logger.info("this job is finished: its training was complete in the save that it has loaded")
            tell_launch(COMPLETED, 1)
            return None
        return train(*args, **kwargs | {"callbacks": [*listed, _graph_callback(savers)]})

    mindspore.Model.train = watched


def _graph_callback(savers: list[Any]) -> Any:
    from mindspore import Callback

    training = _StoppableTrainer()

    class StopOnRequest(Callback):  # type: ignore[misc]
        def on_train_step_end(self, run_context: Any) -> None:
            if training.ends_after(run_context.original_args().cur_step_num):
                for saver in savers:
                    _keep_earlier_saves(saver)
                run_context.request_stop()

        def on_train_end(self, run_context: Any) -> None:
            if not run_context.get_stop_requested():
                tell_launch(COMPLETED, 1)

    return StopOnRequest()


def _keep_earlier_saves(saver: Any) -> None:
    """In `rank_N` folders the oldest save goes before the new one is written, and this one may be cut off."""
    if getattr(saver, "use_legacy_format", True):
        saver._config._keep_checkpoint_max = 0


def _watch_pynative_trainer(module: Any) -> None:
    saver_class = module.CheckpointCallback
    on_step_end = saver_class.on_step_end
    training = _StoppableTrainer()

    @wraps(on_step_end)
    def watched(saver: Any, args: Any, state: Any, **kwargs: Any) -> None:
        on_step_end(saver, args, state, **kwargs)
        if training.ends_after(state.global_step):
            saver.on_train_end(args, state, **kwargs)  # while the state still has the job's own number of steps
            state.max_steps = state.global_step

    saver_class.on_step_end = watched
