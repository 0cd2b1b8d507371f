"""One of two ranks: saves one state after another, each filled with its step, until one rank is killed.

killed_rank.py RANK CALL. That rank dies at its CALLth change to a file. Without arguments, it reports what is there.
"""

import json
import os
import signal
import sys
from pathlib import Path

from mindspore import nn, ops

import msctx

ctx = msctx.build_context()
net = ctx.shard(nn.Dense(4, 4), msctx.Policy(state="zero3"))
if sys.argv[1:]:
    rank, calls_left = map(int, sys.argv[1:])

    def die_in_time(event, arguments):
        global calls_left
        if event in ("open", "os.rename", "os.remove") and "state" in str(arguments[0]) and step == 2:
            calls_left -= 1
            if not calls_left and ctx.rank_id == rank:
                os.kill(os.getpid(), signal.SIGKILL)

    step = 0
    sys.addaudithook(die_in_time)
    for step in (1, 2):
        for parameter in net.get_parameters():
            parameter.set_data(ops.full(parameter.shape, float(step)))
        ctx.save_state("state", net, extra=step)
else:
    report = {"step": ctx.load_state("state", net), "values": sorted({*net.weight.asnumpy().ravel().tolist()})}
    ctx.save_state("state", net)
    Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
