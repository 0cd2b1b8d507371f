"""One rank of a benchmark of PyNative training: training_rank.py files | step | checks | peak STATE."""

import json
import re
import sys
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import mindspore as ms
from mindspore import nn, ops
from mindspore.nn.utils import no_init_parameters

import msctx
from msctx.sharding import eager
from msctx.sharding.checks import passes
from msctx.sharding.zero import gathering
from msctx.sharding.zero.tags import Tags

MIB = 2**20


def network(width, layers):
    return nn.SequentialCell([nn.Dense(width, width) for _ in range(layers)])


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def files():
    """The highest resident memory during each call, above that of the process before it had any weights."""
    policy = msctx.Policy(state="zero3")
    report = {}
    small = ctx.shard(network(8, 1), policy)
    ctx.save_state("small", small)
    ctx.load_state("small", small)
    with no_init_parameters():
        net = network(2048, 16)
    base = resident_mib("VmRSS")
    for name, call in {
        "shard(weights=...)": lambda: ctx.shard(net, policy, weights="whole.safetensors"),
        "save_state": lambda: ctx.save_state("state", net),
        "load_state": lambda: ctx.load_state("state", net),
    }.items():
        Path("/proc/self/clear_refs").write_text("5")
        call()
        report[name] = resident_mib("VmHWM") - base
    return report | {"share": sum(each.nbytes for each in net.get_parameters()) / MIB, "layer": 2048**2 * 4 / MIB}


def seconds_of(step):
    started = time.perf_counter()
    for gradient in step():
        gradient.asnumpy()
    return time.perf_counter() - started


def step():
    x = ops.ones((8, 256))
    theirs = network(256, 24)
    ours = ctx.shard(network(256, 24))
    reducer = nn.DistributedGradReducer(theirs.trainable_params(), mean=True)
    gradients = [ms.grad(net, None, net.trainable_params()) for net in (ours, theirs)]
    steps = {"msctx": lambda: gradients[0](x), "peer": lambda: reducer(gradients[1](x))}
    seconds = {name: [] for name in steps}
    for _ in range(8):
        for name, call in steps.items():
            seconds[name] += [seconds_of(call) for _ in range(8)][1:]  # the other's threads still spin in the first
    return {name: median(times) for name, times in seconds.items()}


def checks():
    """A ZeRO-3 step: as most are, as one whose copies and slices are checked, and without any check."""
    x = ops.ones((8, 256))
    net, bare = (network(256, 24) for _ in range(2))
    ctx.shard(net, msctx.Policy(state="zero3"))
    with patch.object(eager, "add_hook", lambda *_: None):
        ctx.shard(bare, msctx.Policy(state="zero3"))
    gradients = {each: ms.grad(each, None, each.trainable_params()) for each in (net, bare)}

    def step(is_checked):
        with patch.object(passes, "is_checked", lambda _: is_checked):
            return gradients[net](x)

    def unchecked():
        with (
            patch.object(gathering, "roll_call", lambda _: None),
            patch.object(Tags, "joined", lambda tags, parts, _, cast: tags._axis.join(cast(ops.cat(parts, 1)), 0)),
            patch.object(passes.PassChecker, "_checked", lambda _, backward, *__: backward()),
        ):
            return gradients[bare](x)

    steps = {"usual": lambda: step(False), "checked": lambda: step(True), "unchecked": unchecked}
    seconds = {name: [] for name in steps}
    for name in ("usual", "unchecked", "checked", "unchecked", "usual") * 20:
        seconds[name].append(seconds_of(steps[name]))
    share = sum(map(passes.is_checked, range(1, 1001))) / 1000
    return {name: median(times) for name, times in seconds.items()} | {"share": share}


def peak(state):
    net = ctx.shard(network(2048, 32), msctx.Policy(state=state))
    optimizer = ms.mint.optim.AdamW(net.trainable_params())
    for _ in range(2):
        optimizer(ms.grad(net, None, optimizer.parameters)(ops.ones((8, 2048))))
    return {}


ctx = msctx.build_context()
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
