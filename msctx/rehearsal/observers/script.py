"""Watches the steps of a user's script: what each network holds, and what a step computes and sends.

Counting operators keeps their results alive, so the first and the third step are counted, and the second is weighed.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial, wraps
from math import prod
from typing import Any

import mindspore as ms
from mindspore import nn
from mindspore.common.api import _pynative_executor
from mindspore.experimental import optim

from msctx.job.mesh import Mesh
from msctx.rehearsal.observers.operations import OperationCounter
from msctx.runtime import policies
from msctx.runtime.context import Context
from msctx.sharding import Policy, model_plan
from msctx.sharding.cells import Cell, around, tensors_in, walk
from msctx.sharding.placement import Parameter, placement_of
from msctx.sharding.state.folder import parameters_of_optimizer
from msctx.sharding.uncompiled import run_jit_functions_eagerly
from msctx.sizing.script import OUTSIDE, Exchange, NetworkDetail, NetworkUse, StepMemory, StepProfile

_WEIGHED_STEP = 2
_LAST_STEP = 3


@dataclass
class _Network:
    name: str
    mesh: Mesh = field(default_factory=Mesh)
    state: str = "no_shard"
    recomputed_cells: int = 0
    weights: list[Parameter] = field(default_factory=list)
    detail: NetworkDetail = field(default_factory=NetworkDetail)
    compute_bytes: int | None = None
    samples: int = 0  # in this step
    forward_operations: float = 0
    kept: int = 0  # since the last backward pass
    most_kept: int = 0


class ScriptObserver:
    """A step ends with each call of the first optimizer; in a script without one, with each backward pass."""

    def __init__(self, update: Callable[..., None], stop: Callable[[], None], *, counts: bool) -> None:
        self._update = update
        self._stop = stop
        self._counts = counts
        self._networks: list[_Network] = []
        self._running: list[_Network] = []
        self._optimizers: list[Any] = []
        self._first_called: Any = None
        self._trained: dict[int, Parameter] = {}
        self._groups: dict[tuple[str, tuple[int, ...]], str] = {}
        self._world_size = 1
        self._step = 1
        self._counter = OperationCounter()
        self._counting = ExitStack()
        self._backward_depth = 0
        self._passes = 0
        self._memory = StepMemory()
        self._uses: list[NetworkUse] = []

    def attach(self) -> None:
        _replace(Context, "__init__", self._on_context)
        _replace(Context, "shard", self._on_shard)
        for kind in (nn.Optimizer, optim.Optimizer):
            _replace(kind, "__init__", self._on_new_optimizer)
            _replace(kind, "__call__", self._on_optimizer)
        _replace(type(_pynative_executor), "grad", self._on_backward)

    def finish(self) -> None:
        """A script that never ends a step, such as one that only predicts, counts as one step."""
        self._counting.close()
        if self._counts and self._step == 1:
            self._report()

    def _on_context(self, construct: Callable[..., None], context: Context, *args: Any) -> None:
        construct(context, *args)
        self._groups = context._groups
        self._world_size = context.device_num
        self._update(mesh=str(context.mesh), is_eager=context._is_eager)
        if self._counts and context._is_eager:
            run_jit_functions_eagerly()  # or their operators would not be seen
            self._counting.enter_context(self._counter)

    def _on_shard(self, shard: Callable[..., Any], context: Context, net: Cell, policy: Any = None, **more: Any) -> Any:
        chosen = policies.resolved(context.plan.job, net, policy)
        with self._paused():
            shard(context, net, policy, **more)
        taken = {id(each) for network in self._networks for each in network.weights}
        network = _Network(
            chosen.network or type(net).__name__,
            policies.mesh_of(context.plan.job, chosen),
            chosen.state or "no_shard",
            sum(cell._recompute_cell is not None for _, cell in walk(net)),
            [each for each in net.get_parameters() if id(each) not in taken],
            NetworkDetail(chosen.network, _has_styles(net, chosen), _layer_patterns(net)),
            compute_bytes=2 if chosen.compute_dtype else None,
        )
        self._networks.append(network)
        if self._counts and context._is_eager:
            around(net, partial(self._on_call, network))
        return net

    def _on_call(self, network: _Network, construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = _allocated()
        operations = self._counter.matrix_operations
        if self._step == _WEIGHED_STEP and not self._memory.resident:
            self._memory = replace(self._memory, resident=before)
        first = next(iter(tensors_in((args, kwargs))), None)
        if first is not None and first.ndim and not self._backward_depth:
            network.samples += first.shape[0]
        self._running.append(network)
        try:
            return construct(*args, **kwargs)
        finally:
            self._running.pop()
            network.forward_operations += self._counter.matrix_operations - operations
            if _pynative_executor.grad_flag() and not self._backward_depth:
                kept = _allocated() - before
                network.kept += kept
                if self._running:  # an outer network will count it too
                    self._running[-1].kept -= kept

    def _on_new_optimizer(self, construct: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        with self._paused():
            construct(optimizer, *args, **kwargs)
        self._optimizers.append(optimizer)

    def _on_optimizer(self, call: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_peak("passes")
        result = call(optimizer, *args, **kwargs)
        self._note_peak("update")
        if self._first_called is None:
            self._first_called = optimizer
        if optimizer is self._first_called:
            self._end_step()
        return result

    def _on_backward(self, run: Callable[..., Any], executor: Any, function: Any, operation: Any, *args: Any) -> Any:
        weights = [each for each in tensors_in(args[0]) if isinstance(each, ms.Parameter)]
        self._backward_depth += 1
        try:
            result = run(executor, function, operation, *args)
        finally:
            self._backward_depth -= 1
        if weights and not self._backward_depth:
            self._passes += 1
            self._trained |= {id(each): each for each in weights}
            for network in self._networks:
                network.most_kept = max(network.most_kept, network.kept)
                network.kept = 0
            if not self._optimizers:
                self._end_step()
        return result

    def _note_peak(self, phase: str) -> None:
        if self._counts and self._step == _WEIGHED_STEP:
            _pynative_executor.sync()
            peak = max(getattr(self._memory, phase), ms.runtime.max_memory_allocated())
            self._memory = replace(self._memory, **{phase: peak})
            ms.runtime.reset_peak_memory_stats()

    def _end_step(self) -> None:
        self._counting.close()
        self._note_peak("passes")
        if self._counts:
            self._report()
        if self._step == _LAST_STEP:
            self._stop()
        self._step += 1
        self._passes = 0
        for network in self._networks:
            network.most_kept = 0
            network.samples = 0
        if self._step == _WEIGHED_STEP and self._counts:
            gc.collect()
            _pynative_executor.sync()
            ms.runtime.reset_peak_memory_stats()
        elif self._counts:
            self._counter = OperationCounter()
            self._counting.enter_context(self._counter)

    def _report(self) -> None:
        if self._step <= _WEIGHED_STEP:
            self._uses = list(self._network_uses())
        counter = self._counter
        members = {name: ranks for (_, ranks), name in self._groups.items()}
        groups = {name: members.get(name, range(self._world_size)) for name in counter.exchanged}
        exchanges = [Exchange(len(ranks), _span(ranks), counter.exchanged[name]) for name, ranks in groups.items()]
        counts = counter.matrix_operations, counter.attention_operations, counter.moved_bytes
        profile = StepProfile(self._uses, *counts, exchanges, self._passes, self._memory)
        self._update(profile=asdict(profile), steps=self._step)

    def _network_uses(self) -> Iterator[NetworkUse]:
        taken = {id(each) for network in self._networks for each in network.weights}
        outside = _Network(OUTSIDE, weights=[each for key, each in self._trained.items() if key not in taken])
        state_bytes = self._state_bytes()
        for network in (*self._networks, *([outside] if outside.weights else [])):
            yield NetworkUse(
                network.name,
                parameters=sum(prod(placement_of(each).shape) for each in network.weights),
                model_parallel=network.mesh.mp,
                context_parallel=network.mesh.cp,
                state=network.state,
                recomputed_cells=network.recomputed_cells,
                weights=sum(map(_bytes, network.weights)),
                gradients=sum(_bytes(each) for each in network.weights if id(each) in self._trained),
                optimizer=round(sum(state_bytes[id(each)] for each in network.weights)),
                activations=max(network.most_kept, 0),
                detail=self._detail(network),
            )

    def _detail(self, network: _Network) -> NetworkDetail:
        values = {id(each): prod(placement_of(each).without_state_sharding().local_shape) for each in network.weights}
        whole = {id(each): values[id(each)] * each.itemsize for each in network.weights}
        split = [each for each in network.weights if values[id(each)] > each.size]
        return replace(
            network.detail,
            samples=network.samples,
            forward_operations=network.forward_operations,
            weights_without_zero=sum(whole.values()),
            gradients_without_zero=sum(size for key, size in whole.items() if key in self._trained),
            gathered=sum(values[id(each)] * (network.compute_bytes or each.itemsize) for each in split),
        )

    def _state_bytes(self) -> Counter[int]:
        """Each optimizer's state is dealt out to its weights by their sizes."""
        shares: Counter[int] = Counter()
        for optimizer in self._optimizers:
            weights = {id(each): each for each in optimizer.parameters}
            state = {id(each): each for each in parameters_of_optimizer(optimizer) if id(each) not in weights}
            per_value = sum(map(_bytes, state.values())) / sum(each.size for each in weights.values())
            shares.update({key: per_value * each.size for key, each in weights.items()})
        return shares

    @contextmanager
    def _paused(self) -> Iterator[None]:
        before = self._counter.is_paused
        self._counter.is_paused = True
        try:
            yield
        finally:
            self._counter.is_paused = before


def _replace(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    """The method becomes `replacement(method, ...)`."""
    method = getattr(owner, name)

    @wraps(method)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        return replacement(method, *args, **kwargs)

    setattr(owner, name, replaced)


def _has_styles(net: Cell, policy: Policy) -> bool:
    return bool(policy.styles) or model_plan.carries_a_plan(net)


def _layer_patterns(net: Cell) -> list[str]:
    """Names the members of each outermost list of layers that are alike."""
    lists: list[str] = []
    for path, cell in walk(net):
        members = list(cell._cells.values()) if isinstance(cell, nn.CellList | nn.SequentialCell) else []
        are_layers = len(set(map(type, members))) == 1 and all(each._cells for each in members)
        if are_layers and not any(path.startswith(f"{outer}.") or not outer for outer in lists):
            lists.append(path)
    return [f"{path}.*".lstrip(".") for path in lists]


def _allocated() -> int:
    _pynative_executor.sync()
    return int(ms.runtime.memory_allocated())


def _bytes(tensor: Parameter) -> int:
    return int(tensor.size * tensor.itemsize)


def _span(ranks: Any) -> int:
    """Ranks that are `stride` apart lie among `stride` times as many devices."""
    return len(ranks) * (ranks[1] - ranks[0]) if len(ranks) > 1 else 1
