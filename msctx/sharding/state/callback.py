"""Saving a state from `Model.train`."""

from collections.abc import Callable
from typing import Any

from mindspore.train import Callback


class SaveState(Callback):  # type: ignore[misc]
    """Saves every `every` steps, when the job is asked to stop, and at the end."""

    def __init__(self, save: Callable[[dict[str, int]], None], every: int, should_stop: Callable[[], bool]) -> None:
        self._save = save
        self._every = every
        self._should_stop = should_stop
        self._steps_before: int | None = None  # MindSpore counts from 0 again in a run that resumes
        self._saved_step = 0

    def on_train_epoch_begin(self, run_context: Any) -> None:
        progress = run_context.original_args()
        if self._steps_before is None:
            in_earlier_epochs = (progress.cur_epoch_num - 1) * progress.batch_num
            self._saved_step = max(progress.train_dataset.get_init_step(), in_earlier_epochs)
            self._steps_before = self._saved_step - progress.cur_step_num

    def on_train_step_end(self, run_context: Any) -> None:
        progress = run_context.original_args()
        stops = self._should_stop()
        if stops or self._step(progress) // self._every > self._saved_step // self._every:
            self._save_at(progress)
        if stops:
            run_context.request_stop()

    def on_train_end(self, run_context: Any) -> None:
        progress = run_context.original_args()
        if self._step(progress) != self._saved_step:
            self._save_at(progress)
        self._steps_before = None
        self._saved_step = 0

    def _step(self, progress: Any) -> int:
        return int(progress.cur_step_num + (self._steps_before or 0))

    def _save_at(self, progress: Any) -> None:
        self._saved_step = self._step(progress)
        self._save({"step": self._saved_step, "epoch": self._saved_step // progress.batch_num})
