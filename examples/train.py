"""Fit a small network to a sine wave. Each run takes 30 more steps, on any number of ranks.

msctx launch configs/cpu.yaml -- examples/train.py
"""

from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import msctx

STEPS, BATCH = 30, 64

ctx = msctx.build_context()
net = ctx.shard(nn.SequentialCell(nn.Dense(1, 32), nn.Tanh(), nn.Dense(32, 1)))
optimizer = nn.Adam(net.trainable_params(), 0.03)
loss_and_gradients = ms.value_and_grad(lambda x: ops.mse_loss(net(x), x.sin()), None, optimizer.parameters)

state, done = Path(ctx.output_dir, "sine"), 0
if ctx.has_state(state):
    done = ctx.load_state(state, net, optimizer)["step"]

for step in range(done + 1, done + STEPS + 1):
    batch = np.random.default_rng(step).uniform(-3, 3, (BATCH, 1)).astype(np.float32)
    loss, gradients = loss_and_gradients(ms.Tensor(ctx.split_data(batch)))
    gradients, norm = ctx.clip_grad_norm(optimizer.parameters, gradients, 1.0)
    optimizer(gradients)
    if step % 10 == 0:
        loss = ctx.mean(loss)
        ctx.save_state(state, net, optimizer, extra={"step": step})
        if ctx.is_main_process:
            print(f"step {step:2}  loss {float(loss):.4f}  ({ctx.device_num} ranks)")
