"""The Context: this process's place in the job."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType

from mindspore.communication import GlobalComm, create_group

from msctx.config import Config
from msctx.host.process import Launcher
from msctx.layout.mesh import Mesh
from msctx.plan import Plan
from msctx.runtime.affinity import Binding
from msctx.runtime.collectives import sum_over_ranks


class Context:
    """What `build_context` returns. The axes are `dp`, `mp`, `cp`, `pp` and `ep`."""

    def __init__(self, plan: Plan, binding: Binding | None) -> None:
        self.plan = plan
        self.config: Config = plan.job.config
        self.mesh: Mesh = plan.job.mesh
        self.rank_id: int = plan.rank
        self.device_num: int = self.mesh.size
        self.local_rank: int = plan.process.local_rank
        self.coordinates: Mapping[str, int] = MappingProxyType(self.mesh.coordinates(self.rank_id))
        self.binding = binding  # None where binding was not asked for
        self._groups: set[str] = set()

    def __repr__(self) -> str:
        return f"<msctx.Context: rank {self.rank_id} of {self.device_num}, {self.mesh}>"

    @property
    def is_main_process(self) -> bool:
        return self.rank_id == 0 and not self.plan.process.is_scheduler

    def group(self, axis: str) -> str:
        """The name of this rank's communication group along `axis`. Its members must all ask for it."""
        ranks = self.mesh.group(axis, self.rank_id)
        if len(ranks) == self.device_num:
            return str(GlobalComm.WORLD_COMM_GROUP)
        name = f"msctx_{axis}_{ranks[0]}"
        if name not in self._groups:
            create_group(name, ranks)
            self._groups.add(name)
        return name

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        if self.device_num > 1 and self.plan.process.launcher is not Launcher.DRY_RUN:
            sum_over_ranks([0])

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """The other ranks enter the block when the main process has left it, such as to reuse its cache."""
        if not self.is_main_process:
            self.barrier()
        yield
        if self.is_main_process:
            self.barrier()
