"""The Context: this process's place in the job."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

import mindspore as ms
from mindspore import ops
from mindspore.communication import GlobalComm, create_group

from msctx.config import Config, Mode, ParallelMode
from msctx.diagnostics import SetupError
from msctx.host.process import Launcher
from msctx.job.mesh import Mesh
from msctx.runtime import policies
from msctx.runtime.affinity import Binding
from msctx.runtime.barrier import Barrier
from msctx.runtime.plan import Plan
from msctx.runtime.stopping import StopRequest
from msctx.sharding import Policy, PolicyError, data, network
from msctx.sharding.axis import Axis, RankPosition, Tensor, is_simulated
from msctx.sharding.batch_split import split_batches
from msctx.sharding.cells import tensors_in
from msctx.sharding.checks.copies import trained_weights
from msctx.sharding.checks.passes import PassChecker
from msctx.sharding.ranks import Ranks
from msctx.sharding.state import folder as state
from msctx.sharding.state import whole_file as checkpoint
from msctx.sharding.state.callback import SaveState
from msctx.sharding.state.position import DataPosition
from msctx.sharding.state.schedulers import note_new_schedulers
from msctx.sharding.zero.gradients import accumulated, global_norm
from msctx.sharding.zero.whole import whole_weight, whole_weights
from msctx.system.headers import STATE_INDEX
from msctx.system.log import logger

Net = TypeVar("Net")


class Context:
    """What `build_context` returns. The axes are `dp`, `mp`, `cp`, `pp` and `ep`."""

    def __init__(self, plan: Plan, binding: Binding | None) -> None:
        self.plan = plan
        self.mesh: Mesh = plan.job.mesh
        self.rank_id: int = plan.rank
        self.device_num: int = self.mesh.size
        self.local_rank: int = plan.process.local_rank
        self.coordinates: Mapping[str, int] = MappingProxyType(self.mesh.coordinates(self.rank_id))
        self.binding = binding  # None where binding was not asked for
        self.output_dir: str = plan.output_dir
        self.shard_summary = ""  # of the last call of `shard`
        self._groups: dict[tuple[str, tuple[int, ...]], str] = {}
        self._rehearsed_states: dict[Path, Any] = {}
        self._stop_request: StopRequest | None = None
        leaders = tuple(self.mesh.group("dp", 0))
        self._ranks = Ranks(self.rank_id, self.coordinates["dp"], self.mesh.dp, leaders, self._has_peers)
        self._barrier = Barrier(self.rank_id) if self._has_peers else None
        self._place = RankPosition(self.mesh, self.rank_id, self._group)
        is_checked = self._has_peers and not self._compiler_shards
        self._checker = PassChecker(self._place, self._ranks) if is_checked else None
        self._loaded_position: DataPosition | None = None
        note_new_schedulers()

    def __repr__(self) -> str:
        return f"<msctx.Context: rank {self.rank_id} of {self.device_num}, {self.mesh}>"

    @property
    def config(self) -> Config:
        return self.plan.job.config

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

    def shard(
        self,
        net: Net,
        policy: Policy | str | None = None,
        *,
        weights: str | os.PathLike[str] | None = None,
        verify: Any = None,
    ) -> Net:
        """Split `net` in place, at the config's degrees, and return it. Make the optimizer afterwards.

        Without a policy it is `msctx.sharding`, and failing that the model's own plan, or plain data parallelism.
        A name picks one of `msctx.sharding.networks`. `weights` is a safetensors file or a Hugging Face folder, of
        which each rank reads its slices. `verify` holds arguments for `net`, whose output must stay the same.
        A PolicyError lists everything that is wrong, and comes before any change.
        """
        job = self.plan.job
        policy = policies.resolved(job, net, policy)
        place = RankPosition(policies.mesh_of(job, policy), self.rank_id, self._group)
        splits = place.mesh.size > place.mesh.dp or (policy.shards_state and place.mesh.size > 1)
        if self._is_eager:
            sharded = network.shard_eagerly(net, policy, place, weights, verify, self._ranks)
            if policy.split_batch is not False:
                split_batches(net, place, self.mesh.mp * self.mesh.cp)
        elif splits and not job.compiler_shards:
            raise PolicyError(
                f"graph mode cannot shard with {job.parallel_mode.name}; "
                "set `parallel_mode: SEMI_AUTO_PARALLEL`, or `mode: PYNATIVE_MODE`"
            )
        else:
            sharded = network.shard_graph(
                net, policy, place, weights, verify, self._ranks, compiler_shards=job.compiler_shards
            )
        self.shard_summary = sharded.summary
        if self._checker:
            self._checker.watch(net, place, sharded.made_by_styles)
        if not self._compiler_shards and (job.compiler_shards or splits):
            self._stand_alone()
        if self.is_main_process:
            layout = f"{place.mesh}, with {policy.state}" if policy.shards_state else place.mesh
            logger.info("%s", f"sharded {type(net).__name__} over {layout}\n{self.shard_summary}".strip())
        return net

    def policy(self, name: str) -> Policy:
        """Returns the policy of one of `msctx.sharding.networks`, to be joined with a policy written in Python."""
        return policies.configured(self.plan.job, name)

    def accumulate(
        self, loss_of: Callable[..., Tensor], parameters: Sequence[Any], micro_batches: Iterable[Any]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The mean loss and the mean gradients over the micro batches, which the ranks exchange once.

        Each micro batch is a tuple of arguments for `loss_of`, or its one argument.
        """
        self._refuse_under_the_compiler("accumulate", "mindspore.parallel.nn.GradAccumulation")
        batches = [each if isinstance(each, tuple | list) else (each,) for each in micro_batches]
        if not batches:
            raise ValueError("micro_batches is empty; expected at least one")
        return accumulated(loss_of, parameters, batches)

    def no_sync(self, enabled: bool = True) -> AbstractContextManager[None]:
        """Gradients inside the block are averaged like any others, since only your loop knows which it keeps.

        To exchange them once a step, use `accumulate`.
        """
        del enabled
        return nullcontext()

    def whole(self, parameter: Any) -> Tensor:
        """A weight's whole value, with its gradient, for a loss that reads it. Every rank must call this."""
        self._refuse_under_the_compiler("whole", "the parameter itself")
        return whole_weight(parameter)

    def clip_grad_norm(
        self, parameters: Sequence[Any], gradients: Sequence[Tensor], max_norm: float
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        """The gradients, scaled down so that the whole network's have a norm of `max_norm` at most, and that norm."""
        self._refuse_under_the_compiler("clip_grad_norm", "ops.clip_by_global_norm")
        if len(parameters) != len(gradients) or not max_norm > 0:
            raise ValueError(
                f"got {len(parameters)} parameters, {len(gradients)} gradients and a max_norm of {max_norm}; "
                "expected one gradient for each parameter, and a max_norm above 0"
            )
        norm = global_norm(parameters, gradients, self._place.world)
        scale = (float(max_norm) / norm).clamp(max=1.0)
        return tuple(gradient * scale.astype(gradient.dtype) for gradient in gradients), norm

    @property
    def data_shard(self) -> dict[str, int]:
        """Arguments for a MindSpore dataset or sampler: `GeneratorDataset(source, columns, **ctx.data_shard)`."""
        return {"num_shards": self._ranks.replicas, "shard_id": self._ranks.replica}

    def split_data(self, samples: Any, *, drop_remainder: bool = False) -> Any:
        """This rank's part of a batch or a dataset: a list, an array, a dict of them, or anything read by index."""
        return data.part_of(samples, self._ranks, drop_remainder)

    def gather(self, value: Any, *, total: int | None = None) -> Any:
        """The values of all data-parallel ranks, end to end in the order of `split_data`. Every rank must call this.

        A dict or a tuple is gathered member by member. Texts, and samples of different shapes, come back as a list.
        `total` is the size of a dataset made with `data_shard`: its padding is dropped, and its order restored.
        Inside a loss function, gradients flow back to each rank's tensors.
        """
        return data.gathered(value, self._ranks, self._data_axis, total)

    def mean(self, value: Any, *, total: int | None = None) -> Any:
        """The mean of a value over the data-parallel ranks, member by member. Every rank must call this.

        With `total`, it is the mean over the samples that `gather` would give. It carries gradients, as `gather` does.
        """
        return data.mean_of(value, self._ranks, self._data_axis, total)

    def all_finite(self, gradients: Any) -> Tensor:
        """Whether the gradients are finite on every rank. Every rank must call this, and gets the same answer."""
        flags = [ops.isfinite(each.astype(ms.float32)).all() for each in tensors_in(gradients)]
        is_finite = is_simulated() or not flags or bool(ops.stack(flags).all())
        return ms.Tensor(all(self._ranks.share(is_finite)))

    def full_parameters(self, net: Any) -> AbstractContextManager[None]:
        """Inside the block `net` has its whole weights, to decode or to change them. Every rank must enter it.

        Changes are kept, so make the same ones on every rank. Under ZeRO alone, a rank may then run `net` by itself.
        """
        self._refuse_under_the_compiler("full_parameters", "save_full_checkpoint")
        self.barrier()
        return whole_weights(net)

    def should_stop(self) -> bool:
        """Whether any rank has got SIGTERM or SIGUSR1. Every rank must call this, and gets the same answer.

        From the first call on, those signals no longer end the process: save, and leave the loop.
        """
        self._stop_request = self._stop_request or StopRequest()
        return any(self._ranks.share(self._stop_request.was_made))

    def save_state(
        self,
        folder: str | os.PathLike[str],
        net: Any,
        optimizer: Any = None,
        *,
        extra: Any = None,
        others: Mapping[str, Any] | None = None,
        trainable_only: bool = False,
    ) -> None:
        """Save weights, optimizer state, random state and rank 0's `extra`. Every rank must call this.

        `others` are more objects by name, such as a loss scaler or an average of the weights. `trainable_only` leaves
        frozen weights out. However the save ends, the folder holds the new state or the one before it.
        """
        subjects = state.TrainingObjects(net, optimizer, others or {})
        self._save_state(Path(folder), subjects, {} if extra is None else extra, trainable_only=trainable_only)

    def checkpoint_callback(
        self, folder: str | os.PathLike[str], net: Any, optimizer: Any = None, *, every: int, **options: Any
    ) -> Any:
        """Give this to `Model.train` on every rank. It saves every so many steps, at the end, and on `should_stop`.

        Its `extra` has `step`, and the number of finished epochs as `epoch`. `options` go to `save_state`.
        """
        if type(every) is not int or every < 1:
            raise ValueError(f"every is {every!r}; expected a number of steps, of at least 1")

        subjects = state.TrainingObjects(net, optimizer, options.pop("others", None) or {})
        extra = options.pop("extra", {})

        def save(progress: dict[str, int], position: DataPosition) -> None:
            self._save_state(Path(folder), subjects, {**extra, **progress}, position=position, **options)

        return SaveState(
            save,
            every,
            should_stop=self.should_stop,
            compare_copies=lambda: self._compare_copies(net, optimizer),
            loaded_position=lambda: self._loaded_position,
            replicas=self._ranks.replicas,
        )

    def has_state(self, folder: str | os.PathLike[str]) -> bool:
        """Whether a save to this folder has ever been completed."""
        return Path(folder) in self._rehearsed_states or Path(folder, STATE_INDEX).exists()

    def load_state(
        self,
        folder: str | os.PathLike[str],
        net: Any,
        optimizer: Any = None,
        *,
        others: Mapping[str, Any] | None = None,
        dataset: Any = None,
    ) -> Any:
        """Load what `save_state` wrote on any layout, and return its `extra`. Every rank must call this.

        `dataset` goes on from the sample at which `checkpoint_callback` saved, whatever the ranks and the batch.
        A state that is damaged, or is another network's, raises SetupError before any change.
        """
        self._refuse_under_the_compiler("load_state", "mindspore.load_checkpoint before `shard`")
        if Path(folder) in self._rehearsed_states:
            return self._rehearsed_states[Path(folder)]
        subjects = state.TrainingObjects(net, optimizer, others or {}, dataset)
        extra, self._loaded_position = state.load(Path(folder), subjects, self._ranks)
        return extra

    def save_full_checkpoint(self, net: object, path: str | os.PathLike[str]) -> None:
        """Write the unsharded parameters as one .safetensors or .ckpt file. Every rank must call this.

        `net` may be a list of parameters, such as a LoRA's `net.trainable_params()`.
        The file is whole, or the old one is untouched, and every rank learns which.
        """
        checkpoint.format_of(path)
        self._compare_copies(net)
        if self._compiler_shards:
            stage = self._group("stage", self.mesh.stage(self.rank_id))
            pipeline = self._place.axis("pp") if self.mesh.pp > 1 else None
            entries, tensors = checkpoint.merged_parameters(net, stage, pipeline)
        else:
            entries, tensors = checkpoint.whole_parameters(net)
        with self._ranks.together():
            try:
                if self.is_main_process:
                    checkpoint.write_checkpoint(entries, tensors, path)
            finally:
                for _ in tensors:  # each one is a collective, which the other ranks wait in
                    pass

    def _save_state(self, folder: Path, subjects: state.TrainingObjects, extra: Any, **options: Any) -> None:
        self._refuse_under_the_compiler("save_state", "save_full_checkpoint")
        if is_simulated():  # one rank of a dry run must not replace a real state
            self._rehearsed_states[folder] = state.as_json(extra)
        else:
            self._compare_copies(subjects.net, subjects.optimizer)
            state.save(folder, subjects, extra, self._ranks, **options)

    def _compare_copies(self, *holders: object) -> None:
        """A save takes one copy of each weight. `holders` are networks, optimizers or lists of weights."""
        if self._checker:
            for holder in holders:
                self._checker.copies.note_trained(trained_weights(holder))
            self._checker.copies.compare()

    def _data_axis(self) -> Axis:
        return self._place.axis("dp")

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
        key = purpose, tuple(ranks)
        if key not in self._groups:
            is_the_jobs = purpose == "stage" or ranks == self.mesh.group(purpose, self.rank_id)
            suffix = "" if is_the_jobs else f"_to_{ranks[-1]}_of_{len(ranks)}"
            create_group(f"msctx_{purpose}_{ranks[0]}{suffix}", ranks)
            self._groups[key] = f"msctx_{purpose}_{ranks[0]}{suffix}"
        return self._groups[key]

    @property
    def _compiler_shards(self) -> bool:
        return self.plan.job.compiler_shards and not self._is_eager

    def _refuse_under_the_compiler(self, method: str, instead: str) -> None:
        if self._compiler_shards:
            raise SetupError(f"{method} is for PyNative mode; where the compiler shards, use {instead}")

    def _stand_alone(self) -> None:
        """MindSpore's own reduction goes over all ranks, and its compiler would split the slices again."""
        if ms.get_auto_parallel_context("parallel_mode") != ParallelMode.STAND_ALONE.value:
            # With `full_batch`, MindSpore would also divide PyNative gradients by the number of ranks.
            ms.set_auto_parallel_context(parallel_mode=ParallelMode.STAND_ALONE.value, full_batch=False)
            logger.warning(
                "the parallel mode is now STAND_ALONE: only networks given to `shard` average their gradients"
            )
