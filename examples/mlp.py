"""A network that MindSpore's compiler shards, by the policy in its config. It needs Ascend, or a rehearsal.

msctx rehearse configs/auto_parallel.yaml --memory -- examples/mlp.py
"""

import mindspore as ms
import numpy as np
from mindspore import nn

import msctx

WIDTH = 1024


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.up = nn.Dense(WIDTH, 4 * WIDTH)
        self.act = nn.ReLU()
        self.down = nn.Dense(4 * WIDTH, WIDTH)

    def construct(self, x):
        return x + self.down(self.act(self.up(x)))


class Mlp(nn.Cell):
    def __init__(self):
        super().__init__()
        self.blocks = nn.SequentialCell(Block(), Block())

    def construct(self, x):
        return self.blocks(x)


ctx = msctx.build_context()
net = ctx.shard(Mlp())
train_step = ms.amp.build_train_network(net, nn.Adam(net.trainable_params()), nn.MSELoss()).set_train()
for batch in np.random.default_rng(0).normal(size=(20, 64, WIDTH)).astype(np.float32):
    print(train_step(ms.Tensor(batch), ms.Tensor(np.sin(batch))))
