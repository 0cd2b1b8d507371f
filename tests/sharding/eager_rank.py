"""One rank: trains each example sharded and whole, side by side, and reports how far they differ."""

import json
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn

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


IMAGES = {
    "first": "column",
    "second": Row(split_output=True),
    "third": Column(True, False),
    "last": Column(False, False),
}
CASES = {
    "transformer": (transformer.Transformer, transformer.POLICY, transformer.loss_of, transformer.batch),
    "autoencoder": (autoencoder.Autoencoder, autoencoder.POLICY, autoencoder.loss_of, autoencoder.batch),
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
    net = ctx.shard(net, policy)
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
