"""Fit a small network to a sine wave, each rank on its share of every batch.

msctx launch configs/cpu.yaml -- examples/train.py
"""

import mindspore as ms
import numpy as np
from mindspore import nn

import msctx

STEPS, BATCH = 60, 64

ctx = msctx.build_context()

ms.set_seed(0)  # every rank starts from the same weights
net = nn.SequentialCell(nn.Dense(1, 32), nn.Tanh(), nn.Dense(32, 1))
train_step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params(), 0.03))

batches = np.random.default_rng(0).uniform(-3, 3, (STEPS, BATCH, 1)).astype(np.float32)
for step, batch in enumerate(batches, 1):
    share = batch[ctx.coordinates["dp"] :: ctx.mesh.dp]
    loss = train_step(ms.Tensor(share), ms.Tensor(np.sin(share)))
    if ctx.is_main_process and step % 10 == 0:
        print(f"step {step:2}  loss {float(loss):.4f}  ({ctx.device_num} ranks)")
