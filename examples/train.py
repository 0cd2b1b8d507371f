"""Fit a small network to a sine wave, on any number of ranks. However it is cut off, the same command goes on.

msctx launch configs/cpu.yaml --max-restarts 3 -- examples/train.py [STEPS]
"""

import sys
import time
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import msctx

BATCH = 64
SAVE_EVERY = 10
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 30

ctx = msctx.build_context()
net = ctx.shard(nn.SequentialCell(nn.Dense(1, 32), nn.Tanh(), nn.Dense(32, 1)))
optimizer = nn.Adam(net.trainable_params(), 0.03)
loss_and_gradients = ms.value_and_grad(lambda x: ops.mse_loss(net(x), x.sin()), None, optimizer.parameters)

state = Path(ctx.output_dir, "sine")
done = 0
if ctx.has_state(state):
    done = ctx.load_state(state, net, optimizer)["step"]

for step in range(done + 1, steps + 1):
    # The data follows from the step, so a job that resumes sees what it would have seen.
    batch = np.random.default_rng(step).uniform(-3, 3, (BATCH, 1)).astype(np.float32)
    loss, gradients = loss_and_gradients(ms.Tensor(ctx.split_data(batch)))
    gradients, norm = ctx.clip_grad_norm(optimizer.parameters, gradients, 1.0)
    optimizer(gradients)
    is_preempted = ctx.should_stop()
    if step % SAVE_EVERY == 0 or step == steps or is_preempted:
        loss = float(ctx.mean(loss))
        if ctx.is_main_process:  # `msctx report` reads these lines
            print(
                f"{time.strftime('%Y-%m-%d %H:%M:%S')} step {step}/{steps}  loss {loss:.4f}  ({ctx.device_num} ranks)"
            )
        ctx.save_state(state, net, optimizer, extra={"step": step})
    if is_preempted:
        break
