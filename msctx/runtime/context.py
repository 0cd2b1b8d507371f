"""The Context: this process's place in the job."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import TypeVar

from mindspore import set_auto_parallel_context
from mindspore.communication import GlobalComm, create_group

from msctx.config import Config, Mode, ParallelMode
from msctx.diagnostics import SetupError
from msctx.host.process import Launcher
from msctx.layout.mesh import Mesh
from msctx.plan import Plan
from msctx.runtime.affinity import Binding
from msctx.runtime.barrier import Barrier
from msctx.runtime.collectives import sum_over_ranks
from msctx.runtime.log import logger
from msctx.sharding import Axis, Policy, PolicyError, checkpoint, engines
from msctx.sharding.assignment import assign
from msctx.sharding.summary import split_shapes, summary

Net = TypeVar("Net")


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
        self.output_dir: str = plan.output_dir
        self.shard_summary = ""  # of the last call of `shard`
        self._groups: set[str] = set()
        self._barrier = Barrier(self.rank_id) if self._has_peers else None

    def __repr__(self) -> str:
        return f"<msctx.Context: rank {self.rank_id} of {self.device_num}, {self.mesh}>"

    @property
    def is_main_process(self) -> bool:
        return self.rank_id == 0 and not self.plan.process.is_scheduler

    @property
    def is_saving_rank(self) -> bool:
        """True on one of the ranks that work on the same data: in the last stage, where the output is."""
        at = self.coordinates
        return (at["mp"], at["cp"], at["pp"]) == (0, 0, self.mesh.pp - 1) and not self.plan.process.is_scheduler

    def group(self, axis: str) -> str:
        """The name of this rank's communication group along `axis`. Its members must all ask for it."""
        return self._group(axis, self.mesh.group(axis, self.rank_id))

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        if self._barrier:
            self._barrier.wait()

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """The other ranks enter the block when the main process has left it, such as to reuse its cache."""
        if not self.is_main_process:
            self.barrier()
        yield
        if self.is_main_process:
            self.barrier()

    def shard(self, net: Net, policy: Policy | str | None = None) -> Net:
        """Split `net` in place, at the config's degrees, and return it. Make the optimizer afterwards.

        Without a policy it is `msctx.sharding`; a name picks one of `msctx.sharding.networks`.
        A PolicyError lists everything that is wrong, and comes before any change.
        """
        policy = policy if isinstance(policy, Policy) else self._configured_policy(policy)
        mesh, job = self.mesh, self.plan.job
        splits = mesh.size > mesh.dp or (policy.state in engines.OPTIMIZER_LEVELS and mesh.size > 1)
        if not self._is_eager and splits and not job.compiler_shards:
            raise PolicyError(
                f"no engine shards in graph mode with {job.parallel_mode.name}; "
                "set `parallel_mode: SEMI_AUTO_PARALLEL`, or `mode: PYNATIVE_MODE`"
            )
        cell_plans = assign(net, policy, mesh, "eager" if self._is_eager else "graph")
        shapes = split_shapes(cell_plans, mesh)
        if self._is_eager:
            self._start_alike(net)
            engines.shard_eagerly(cell_plans, mesh, self._axis)
            self._arrange_gradients(net, splits)
        else:
            engines.shard_for_compiler(net, cell_plans, policy, mesh)
            if not job.compiler_shards:
                self._start_alike(net)
                self._arrange_gradients(net, splits)
        self.shard_summary = summary(cell_plans, shapes)
        if self.is_main_process:
            logger.info("sharded %s over %s\n%s", type(net).__name__, mesh, self.shard_summary)
        return net

    def save_full_checkpoint(self, net: object, path: str | os.PathLike[str]) -> None:
        """Write the unsharded parameters as one .safetensors or .ckpt file. Every rank must call this.

        The file is whole, or the old one is untouched, and every rank learns which.
        """
        checkpoint.format_of(path)
        if self._is_eager or not self.plan.job.compiler_shards:
            tensors = list(checkpoint.joined_slices(net, self._axis))
        else:
            stage = self._group("stage", self.mesh.stage(self.rank_id))
            tensors = list(checkpoint.merged_slices(net, stage, self._axis("pp") if self.mesh.pp > 1 else None))
        written = not self.is_main_process
        try:
            if self.is_main_process:
                checkpoint.write_checkpoint(tensors, path)
                written = True
        finally:
            failures = sum_over_ranks([not written])[0] if self._has_peers else 0
        if failures:
            raise SetupError(f"rank 0 could not write {path}; its log has the cause")

    @property
    def _has_peers(self) -> bool:
        return self.device_num > 1 and self.plan.process.launcher is not Launcher.DRY_RUN

    @property
    def _is_eager(self) -> bool:
        return self.plan.job.device.mode.value is Mode.PYNATIVE_MODE

    def _group(self, purpose: str, ranks: list[int]) -> str:
        if len(ranks) == self.device_num:
            return str(GlobalComm.WORLD_COMM_GROUP)
        if self.plan.process.launcher is Launcher.RANK_TABLE and (self.plan.job.mindspore or ()) >= (2, 8):
            raise SetupError(
                f"started by a rank table alone, this MindSpore would make the {purpose} group span every rank; "
                "start the job with `msctx launch --rank-table FILE`"
            )
        name = f"msctx_{purpose}_{ranks[0]}"
        if name not in self._groups:
            create_group(name, ranks)
            self._groups.add(name)
        return name

    def _axis(self, name: str) -> Axis:
        return Axis(self.mesh.degree(name), self.coordinates[name], self.group(name))

    def _start_alike(self, net: object) -> None:
        if self._has_peers:
            engines.start_alike(net)

    def _arrange_gradients(self, net: object, splits: bool) -> None:
        """MindSpore's own reduction goes over all ranks, and its compiler would split the slices again."""
        if self.mesh.dp > 1:
            engines.average_gradients(net, self._axis("dp"))
        mode = self.plan.job.parallel_mode
        if self.plan.job.compiler_shards or (splits and mode is not ParallelMode.STAND_ALONE):
            # With `full_batch`, MindSpore would also divide PyNative gradients by the number of ranks.
            set_auto_parallel_context(parallel_mode=ParallelMode.STAND_ALONE.value, full_batch=False)
            logger.warning(
                "the parallel mode is now STAND_ALONE: only networks given to `shard` average their gradients"
            )

    def _configured_policy(self, name: str | None) -> Policy:
        setting = self.plan.job.own.sharding
        section = setting.value or {}
        if name is not None:
            section = (section.get("networks") or {}).get(name) or {}
        if not section or set(section) == {"networks"}:
            key = setting.key if name is None else f"{setting.key}.networks.{name}"
            raise PolicyError(f"the config has no policy under `{key}`; add one, or pass a Policy")
        return Policy.from_mapping(section)
