"""A small transformer, sharded by a policy. The model's code knows nothing of ranks.

msctx launch configs/cpu_sharded.yaml -- examples/transformer.py
"""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import msctx
from msctx.sharding import Column, Divide

VOCABULARY = 64
WIDTH = 32
HEADS = 4


class Scores(nn.Cell):
    def construct(self, query, key, value, mask):
        scores = ops.matmul(query, key.swapaxes(-1, -2)) / query.shape[-1] ** 0.5
        return ops.matmul(ops.softmax(scores + mask.astype(scores.dtype), -1), value)


class Block(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.heads = HEADS
        self.norm1 = nn.LayerNorm((width,))
        self.norm2 = nn.LayerNorm((width,))
        self.query, self.key, self.value = (nn.Dense(width, width) for _ in range(3))
        self.scores = Scores()
        self.out = nn.Dense(width, width)
        self.up = nn.Dense(width, 4 * width)
        self.down = nn.Dense(4 * width, width)

    def by_head(self, x):
        return x.reshape(x.shape[0], x.shape[1], self.heads, -1).swapaxes(1, 2)

    def construct(self, x, mask):
        h = self.norm1(x)
        h = self.scores(self.by_head(self.query(h)), self.by_head(self.key(h)), self.by_head(self.value(h)), mask)
        x = x + self.out(h.swapaxes(1, 2).reshape(x.shape[0], x.shape[1], -1))
        return x + self.down(ops.relu(self.up(self.norm2(x))))


class Transformer(nn.Cell):
    def __init__(self, width=WIDTH, layers=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.CellList([Block(width) for _ in range(layers)])
        self.head = nn.Dense(width, VOCABULARY)

    def construct(self, tokens):
        length = tokens.shape[1]
        mask = ms.Tensor(np.triu(np.full((length, length), -1e9, np.float32), 1))
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


BLOCK = msctx.Policy(
    {
        **dict.fromkeys(["query", "key", "value", "up"], "column"),
        **dict.fromkeys(["out", "down"], "row"),
        "scores": "sequence",
        Block: Divide("heads"),
    }
)
POLICY = BLOCK.under("blocks.*") | msctx.Policy({"embedding": "vocabulary", "head": Column(split_output=False)})


def loss_of(net, tokens):
    logits = net(tokens)
    return ops.cross_entropy(logits.reshape(-1, VOCABULARY), ((tokens + 1) % VOCABULARY).reshape(-1))


def batch(seed, size=8):
    starts = np.random.default_rng(seed).integers(0, VOCABULARY, (size, 1))
    return ((starts + np.arange(8)) % VOCABULARY).astype(np.int32)


if __name__ == "__main__":
    ctx = msctx.build_context()
    net = ctx.shard(Transformer(), POLICY)
    optimizer = nn.Adam(net.trainable_params(), 0.01)
    gradient = ms.value_and_grad(lambda tokens: loss_of(net, tokens), None, optimizer.parameters)
    for step in range(1, 31):
        loss, gradients = gradient(ms.Tensor(batch(step)[ctx.coordinates["dp"] :: ctx.mesh.dp]))
        optimizer(gradients)
        if ctx.is_main_process and step % 10 == 0:
            print(f"step {step}  loss {float(loss):.3f}")
    ctx.save_full_checkpoint(net, f"{ctx.output_dir}/transformer.safetensors")
