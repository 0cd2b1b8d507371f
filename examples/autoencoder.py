"""A small video autoencoder, whose residual block's policy is used in both halves.

msctx launch configs/cpu_sharded.yaml -- examples/autoencoder.py
"""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import msctx
from msctx.sharding import Column

CHANNELS = 16


class Residual(nn.Cell):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv3d(CHANNELS, CHANNELS, 3, has_bias=True)
        self.norm = nn.GroupNorm(4, CHANNELS)
        self.conv2 = nn.Conv3d(CHANNELS, CHANNELS, 3, has_bias=True)

    def construct(self, x):
        return x + self.conv2(ops.silu(self.norm(self.conv1(x))))


class CrossAttention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Dense(CHANNELS, CHANNELS) for _ in range(3))

    def construct(self, tokens, context):
        scores = ops.matmul(self.query(tokens), self.key(context).swapaxes(1, 2)) / CHANNELS**0.5
        return ops.matmul(ops.softmax(scores, -1), self.value(context))


class Autoencoder(nn.Cell):
    def __init__(self):
        super().__init__()
        self.encoder = nn.SequentialCell(nn.Conv3d(3, CHANNELS, 3), Residual())
        self.attention = CrossAttention()
        self.decoder = nn.SequentialCell(Residual(), nn.Conv3d(CHANNELS, 3, 3))

    def construct(self, video):
        latent = self.encoder(video)
        tokens = latent.reshape(latent.shape[0], CHANNELS, -1).swapaxes(1, 2)
        return self.decoder(latent + self.attention(tokens, tokens).swapaxes(1, 2).reshape(latent.shape))


RESIDUAL = msctx.Policy({"conv1": "column", "norm": "group_norm", "conv2": "row"})
POLICY = RESIDUAL.under("encoder[1]", "decoder[0]") | msctx.Policy(
    {
        "encoder[0]": Column(split_output=False),
        "decoder[1]": {"style": "row", "split_input": False},
        "attention.*": Column(split_output=False),
        CrossAttention: "sequence",
    },
    recompute=Residual,
)


def loss_of(net, video):
    return ((net(video) - video) ** 2).mean()


def batch(seed, size=4):
    return np.random.default_rng(seed).normal(size=(size, 3, 2, 4, 4)).astype(np.float32)


if __name__ == "__main__":
    ctx = msctx.build_context()
    net = ctx.shard(Autoencoder(), POLICY)
    optimizer = nn.Adam(net.trainable_params(), 0.003)
    gradient = ms.value_and_grad(lambda video: loss_of(net, video), None, optimizer.parameters)
    for step in range(1, 31):
        loss, gradients = gradient(ms.Tensor(batch(step)[ctx.coordinates["dp"] :: ctx.mesh.dp]))
        optimizer(gradients)
        if ctx.is_main_process and step % 10 == 0:
            print(f"step {step}  loss {float(loss):.3f}")
