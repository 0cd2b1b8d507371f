"""Where in its data a job stands, counted in samples, so that any number of ranks can go on from there."""

from dataclasses import dataclass
from typing import Any

from msctx.diagnostics import SetupError


@dataclass(frozen=True)
class DataPosition:
    epoch: int  # the number of finished epochs
    samples: int  # of the next epoch, that all ranks together have seen
    global_batch: int

    @classmethod
    def of(cls, dataset: Any, step: int, replicas: int) -> "DataPosition":
        epoch, steps = divmod(step, dataset.get_dataset_size())
        global_batch = dataset.get_batch_size() * replicas
        return cls(epoch, steps * global_batch, global_batch)

    def step_in(self, dataset: Any, replicas: int) -> int:
        """Returns the step at which this dataset stands before the same sample."""
        global_batch = dataset.get_batch_size() * replicas
        steps, left_over = divmod(self.samples, global_batch)
        if left_over:
            raise SetupError(
                f"the state was saved after {self.samples} samples of its epoch, which is no whole number of steps "
                f"with a global batch of {global_batch}; choose the batch so that the global batch is "
                f"{self.global_batch} again, or divides that"
            )
        return int(self.epoch * dataset.get_dataset_size() + steps)
