"""Train in float16 under ZeRO-3, with a loss scale that all ranks adjust alike and that is saved with the state.

msctx launch configs/cpu.yaml -- examples/loss_scaling.py
"""

from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import amp, nn, ops

import msctx

ctx = msctx.build_context()
net = nn.SequentialCell(nn.Dense(1, 32), nn.Tanh(), nn.Dense(32, 1))
net = ctx.shard(net, msctx.Policy(state="zero3", compute_dtype="float16"))
optimizer = nn.Momentum(net.trainable_params(), 0.01, 0.9)
scaler = amp.DynamicLossScaler(scale_value=2**18, scale_factor=2, scale_window=100)


def scaled_loss(x):
    return scaler.scale(ops.mse_loss(net(x).float(), x.sin()))


for step in range(1, 21):
    batch = np.random.default_rng(step).uniform(-3, 3, (64, 1)).astype(np.float32)
    loss, gradients = ms.value_and_grad(scaled_loss, None, optimizer.parameters)(ms.Tensor(ctx.split_data(batch)))
    loss = ctx.mean(scaler.unscale(loss))
    gradients = scaler.unscale(gradients)
    is_finite = ctx.all_finite(gradients)
    if is_finite:
        optimizer(gradients)
    scaler.adjust(is_finite)
    if ctx.is_main_process:
        print(f"step {step:2}  loss {float(loss):.4f}  scale {int(scaler.scale_value)}")
ctx.save_state(Path(ctx.output_dir, "scaled"), net, optimizer, others={"scaler": scaler})
