"""One rank: trains each example sharded and whole, side by side, and reports how far they differ."""

import json
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops

import msctx
from msctx.sharding import Column, Row

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import autoencoder
import transformer


class Images(nn.Cell):
    """The styles and options that the examples leave out."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3, stride=2, pad_mode="pad", padding=1, has_bias=True)
        self.second = nn.Conv2d(8, 8, 3, has_bias=True)
        self.third = nn.Conv2d(8, 4, 1)
        self.last = nn.Dense(4, 4, activation="softmax")

    def construct(self, video):
        return self.last(self.third(self.second(self.first(video[:, :, 0]))).mean((2, 3)))


class Attention(nn.Cell):
    """As other libraries write it: mint layers, a norm across the heads, positions, and a mask of its own."""

    def __init__(self):
        super().__init__()
        self.heads = 4
        self.to_q, self.to_k, self.to_v = (mint.nn.Linear(16, 16) for _ in range(3))
        self.norm_q, self.to_out = nn.LayerNorm((16,)), nn.CellList([mint.nn.Linear(16, 16)])

    def construct(self, x, rotary):
        batch, length, _ = x.shape
        projected = (self.norm_q(self.to_q(x)), self.to_k(x), self.to_v(x))
        query, key, value = (each.reshape(batch, length, self.heads, -1).swapaxes(1, 2) for each in projected)
        mask = ms.Tensor(np.triu(np.full((length, length), -1e9, np.float32), 1))
        weights = ops.softmax((query * rotary) @ (key * rotary).swapaxes(2, 3) + mask)
        return self.to_out[0]((weights @ value).swapaxes(1, 2).reshape(batch, length, -1))


class Diffusion(nn.Cell):
    def __init__(self):
        super().__init__()
        self.attention = Attention()

    def construct(self, video):
        return self.attention(video.reshape(-1, 6, 16)[:, :4], ops.cos(ops.arange(16.0)).reshape(4, 4))


DIFFUSION = {"attention": ["sequence", "heads"], "*.to_?": "column", "*.norm_q": "norm", "*.to_out.0": "row"}
IMAGES = {
    "first": "column",
    "second": Row(split_output=True),
    "third": Column(True, False),
    "last": Column(False, False),
}
CASES = {
    "transformer": (transformer.Transformer, transformer.POLICY, transformer.loss_of, transformer.batch),
    "autoencoder": (autoencoder.Autoencoder, autoencoder.POLICY, autoencoder.loss_of, autoencoder.batch),
    "diffusion": (Diffusion, msctx.Policy(DIFFUSION), lambda net, x: (net(x) ** 2).mean(), autoencoder.batch),
    "images": (Images, msctx.Policy(IMAGES), lambda net, x: (net(x) ** 2).mean(), autoencoder.batch),
}


def gap(mine, whole):
    mine, whole = mine.asnumpy(), whole.asnumpy()
    for dim, (part, size) in enumerate(zip(mine.shape, whole.shape, strict=True)):
        if part != size:
            whole = np.split(whole, size // part, dim)[ctx.coordinates["mp"]]
    return float(np.abs(mine - whole).max())


def compare(name, make, policy, loss_of, batch):
    ms.set_seed(0)
    whole = make()
    whole.init_parameters_data()
    ms.set_seed(1 + ctx.rank_id)
    net = make()
    if ctx.rank_id == 0:  # `shard` must spread rank 0's weights
        for mine, theirs in zip(net.get_parameters(), whole.get_parameters(), strict=True):
            mine.set_data(ms.Tensor(theirs.asnumpy().copy()))
    net = ctx.shard(net, policy, verify=(ms.Tensor(batch(0)),))
    report = {"output": gap(net(ms.Tensor(batch(0))), whole(ms.Tensor(batch(0)))), "gradient": 0}
    optimizers = [nn.SGD(each.trainable_params(), 0.05) for each in (net, whole)]
    for step in range(3):
        data = batch(step)
        share = data[ctx.coordinates["dp"] :: ctx.mesh.dp]
        _, mine = ms.value_and_grad(lambda x: loss_of(net, x), None, net.trainable_params())(ms.Tensor(share))
        _, theirs = ms.value_and_grad(lambda x: loss_of(whole, x), None, whole.trainable_params())(ms.Tensor(data))
        report["gradient"] = max(report["gradient"], *map(gap, mine, theirs))
        for optimizer, gradients in zip(optimizers, (mine, theirs), strict=True):
            optimizer(gradients)
    report["largest_gradient"] = max(float(each.abs().max()) for each in theirs)
    report["share"] = sum(each.size for each in net.get_parameters()) / sum(
        each.size for each in whole.get_parameters()
    )

    path = f"{name}.safetensors"
    ctx.save_full_checkpoint(net, path)
    loaded = make()
    report["not_loaded"] = ms.load_param_into_net(loaded, ms.load_checkpoint(path, format="safetensors"))[0]
    report["weight"] = max(map(gap, loaded.get_parameters(), whole.get_parameters()))
    return report


ctx = msctx.build_context()
report = {name: compare(name, *case) for name, case in CASES.items()}
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps({"networks": report, "saves": ctx.is_saving_rank}))
