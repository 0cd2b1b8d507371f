"""One rank of a real CPU cluster: collectives, training and binding. It reports what it saw."""

import json
import os
import time
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import msctx
from msctx.runtime.kernel import thread_masks

ctx = msctx.build_context(os.environ.get("JOB"))
report = {"rank": ctx.rank_id, "size": ctx.device_num, "local": ctx.local_rank, "main": ctx.is_main_process}
report["same"] = msctx.build_context(os.environ.get("JOB")) is ctx
report["mindformers"] = "mindformers" in os.sys.modules
report["sum"] = float(ops.AllReduce(group=ctx.group("dp"))(ms.Tensor([ctx.rank_id + 1.0], ms.float32))[0])

with ctx.main_process_first():
    time.sleep(0.5 * ctx.is_main_process)
    report["cache_was_there"] = Path("cache").exists()
    Path("cache").touch()

inputs = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
share = inputs[ctx.rank_id :: ctx.device_num]
dataset = ms.dataset.NumpySlicesDataset((share, share.sum(1, keepdims=True)), shuffle=False).batch(len(share)).repeat(5)
net = nn.Dense(3, 1, weight_init="zeros", bias_init="zeros")
step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params(), 0.1))
for batch in dataset.create_tuple_iterator(num_epochs=1):
    step(*batch)
    report["masks"] = [sorted(mask) for mask in thread_masks().values()]
report["weight"] = net.weight.asnumpy()[0].tolist()
report["binding"] = ctx.binding and vars(ctx.binding)
ctx.barrier()
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
