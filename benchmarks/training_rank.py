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
    """A ZeRO-3 step, and the same without the checks that the ranks run the same units and batches."""
    x = ops.ones((8, 256))
    net = ctx.shard(network(256, 24), msctx.Policy(state="zero3"))
    gradient = ms.grad(net, None, net.trainable_params())

    def unchecked():
        with (
            patch.object(gathering, "roll_call", lambda _: None),
            patch.object(Tags, "joined", lambda tags, parts, _, cast: tags._axis.join(cast(ops.cat(parts, 1)), 0)),
        ):
            return gradient(x)

    steps = {"checked": lambda: gradient(x), "unchecked": unchecked}
    seconds = {"checked": [], "unchecked": []}
    for name in ("checked", "unchecked", "unchecked", "checked") * 20:
        seconds[name].append(seconds_of(steps[name]))
    return {name: median(times) for name, times in seconds.items()}


def peak(state):
    net = ctx.shard(network(2048, 32), msctx.Policy(state=state))
    optimizer = ms.mint.optim.AdamW(net.trainable_params())
    for _ in range(2):
        optimizer(ms.grad(net, None, optimizer.parameters)(ops.ones((8, 2048))))
    return {}


ctx = msctx.build_context()
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
