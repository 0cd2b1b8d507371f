"""The order of the steps that shard one network. Whatever can refuse comes before the first change."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msctx.sharding import compiler, eager, misuse, slices
from msctx.sharding.assignment import DONE, CellPlan, assign
from msctx.sharding.axis import RankPosition, overwrite
from msctx.sharding.cells import Cell, override, stored_buffers
from msctx.sharding.placement import Parameter
from msctx.sharding.policy import Policy, PolicyError
from msctx.sharding.ranks import Ranks
from msctx.sharding.state import pretrained, tensor_files
from msctx.sharding.summary import split_shapes, summary
from msctx.sharding.uncompiled import run_jit_functions_eagerly
from msctx.sharding.verification import Reference
from msctx.sharding.zero.gathering import gatherer_of

Source = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Sharded:
    summary: str  # a table of what was done
    made_by_styles: tuple[Parameter, ...] = ()


def shard_eagerly(net: Cell, policy: Policy, place: RankPosition, source: Source, inputs: Any, ranks: Ranks) -> Sharded:
    plans = assign(net, policy, place.mesh, "eager")
    shapes = split_shapes(plans, place.mesh)
    eager.take_over_recomputation(plans, policy, place)
    weights = eager.decide(plans, policy, place)
    eager.warn_of_whole_frozen_weights(weights)
    misuse.refuse_earlier_optimizers(each.parameter for each in weights if each.cuts)
    misuse.refuse_other_holders(net, (each.parameter for each in weights if each.cuts))
    _find_stored(net, plans, weights, source)
    _send_buffers(plans, place)
    reference = None
    if inputs is not None:
        eager.fill(weights, place, sliced=False)
        reference = Reference(net, plans, inputs, place)
    eager.fill(weights, place)
    before = list(net.get_parameters())
    eager.apply_styles(plans, place)
    made = eager.made_by_styles(net, before, place)
    weights += made
    eager.gather_on_use(plans, weights, policy, place)
    eager.reduce_gradients(net, weights, place)
    eager.recompute_cells(plans)
    if any(each.cuts or each.summed_over for each in weights):
        eager.announce_calls(net, place)
        slices.watch_for_misuse(net)
    if any(each.cuts or each.summed_over or each.is_gathered for each in weights):
        run_jit_functions_eagerly()
    _mark_done(plans)
    _refuse_copies(plans, place)
    if reference:
        reference.compare()
    ranks.align_random_numbers()
    return Sharded(summary(plans, shapes, place.mesh), tuple(each.parameter for each in made))


def shard_graph(
    net: Cell, policy: Policy, place: RankPosition, source: Source, inputs: Any, ranks: Ranks, *, compiler_shards: bool
) -> Sharded:
    """Unless the compiler shards, this is data parallelism alone."""
    if inputs is not None or (source is not None and compiler_shards):
        raise PolicyError(f"`{'weights' if inputs is None else 'verify'}` needs `mode: PYNATIVE_MODE`")
    plans = assign(net, policy, place.mesh, "graph")
    shapes = split_shapes(plans, place.mesh)
    weights = [] if compiler_shards else eager.decide(plans, Policy(), place)
    _find_stored(net, plans, weights, source)
    compiler.shard_for_compiler(net, plans, policy, place.mesh)
    eager.fill(weights, place)
    eager.reduce_gradients(net, weights, place)
    if not compiler_shards and place.mesh.dp > 1:
        ranks.align_random_numbers()
        eager.prepare_for_compiling(plans, place)
    _mark_done(plans)
    return Sharded(summary(plans, shapes, place.mesh))


def _find_stored(net: Cell, plans: Mapping[str, CellPlan], weights: list[eager.ParameterPlan], source: Source) -> None:
    """Buffers are never split, so they are read at once."""
    if source is None:
        return
    if len(weights) < len(list(net.get_parameters())):
        raise PolicyError("a part of the network is sharded already; give `weights` to the first call of `shard`")
    stored = pretrained.find_weights(net, Path(source))
    for weight in weights:
        weight.stored = stored.get(id(weight.parameter))
    for plan in plans.values():
        for buffer in plan.cell._buffers.values():
            if piece := stored.get(id(buffer)):
                overwrite(buffer, tensor_files.read([piece], piece.held, buffer.dtype))


def _send_buffers(plans: Mapping[str, CellPlan], place: RankPosition) -> None:
    for plan in plans.values():
        for buffer in stored_buffers(plan.cell).values():
            if (first := eager.from_rank_0(buffer, place)) is not buffer:
                overwrite(buffer, first)


def _refuse_copies(plans: Mapping[str, CellPlan], place: RankPosition) -> None:
    for plan in plans.values():
        is_split = any(place.mesh.degree(style.axis) > 1 for style in plan.styles)
        if is_split or plan.recomputed or gatherer_of(plan.cell):
            misuse.refuse_copying(plan.cell)


def _mark_done(plans: Mapping[str, CellPlan]) -> None:
    for plan in plans.values():
        if plan.styles:
            override(plan.cell, DONE, True)
