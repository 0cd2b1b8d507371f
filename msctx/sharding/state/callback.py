"""Saving a state from `Model.train`."""

from collections.abc import Callable
from typing import Any

from mindspore.train import Callback

from msctx.diagnostics import SetupError
from msctx.sharding.checks.passes import is_checked
from msctx.sharding.state.position import DataPosition


class SaveState(Callback):  # type: ignore[misc]
    """Saves every `every` steps, when the job is asked to stop, and at the end."""

    def __init__(
        self,
        save: Callable[[dict[str, int], DataPosition], None],
        every: int,
        *,
        should_stop: Callable[[], bool],
        compare_copies: Callable[[], None],
        loaded_position: Callable[[], DataPosition | None],
        replicas: int,
    ) -> None:
        self._save = save
        self._every = every
        self._should_stop = should_stop
        self._compare_copies = compare_copies
        self._loaded_position = loaded_position
        self._replicas = replicas
        self._steps_before: int | None = None  # MindSpore counts from 0 again in a run that resumes
        self._saved_step = 0

    def on_train_epoch_begin(self, run_context: Any) -> None:
        progress = run_context.original_args()
        if self._steps_before is None:
            self._refuse_another_sample(progress.train_dataset)
            in_earlier_epochs = (progress.cur_epoch_num - 1) * progress.batch_num
            self._saved_step = max(progress.train_dataset.get_init_step(), in_earlier_epochs)
            self._steps_before = self._saved_step - progress.cur_step_num

    def on_train_step_end(self, run_context: Any) -> None:
        progress = run_context.original_args()
        if is_checked(progress.cur_step_num):  # a compiled step shows no backward pass
            self._compare_copies()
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
        position = DataPosition.of(progress.train_dataset, self._saved_step, self._replicas)
        self._save({"step": self._saved_step, "epoch": self._saved_step // progress.batch_num}, position)

    def _refuse_another_sample(self, dataset: Any) -> None:
        """A step of the saved run is another number of samples where the global batch has changed."""
        saved = self._loaded_position()
        step = dataset.get_init_step()
        if not saved or not step:
            return
        now = DataPosition.of(dataset, step, self._replicas)
        if now.global_batch != saved.global_batch and (now.epoch, now.samples) != (saved.epoch, saved.samples):
            raise SetupError(
                f"the state was saved after sample {saved.samples} of epoch {saved.epoch + 1}, but the dataset goes on "
                f"after sample {now.samples} of epoch {now.epoch + 1}; in place of `set_init_step`, call "
                "`ctx.load_state(..., dataset=dataset)`"
            )
