"""One of two ranks in graph mode: what it draws, and a step with BatchNorm beside NumPy's."""

import json
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import msctx


class Drawing(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dropout, self.normal = nn.Dropout(p=0.5), ops.StandardNormal(seed=3)

    def construct(self, x):
        return self.dropout(x), self.normal((4,)), ops.standard_normal((4,))


def one_step(net, x):
    """SGD on the mean square, through MindSpore's own training cell."""
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params(), 1.0))
    step.set_train()(ms.Tensor(x), ops.ones(x.shape))


ctx = msctx.build_context()
drawn = ctx.shard(Drawing()).set_train()(ops.ones((1, 64)))
report = {name: each.asnumpy().tolist() for name, each in zip(("mask", "operator", "function"), drawn, strict=True)}

batch = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
norm = ctx.shard(nn.BatchNorm1d(4))
one_step(norm, ctx.split_data(batch))
unsharded = nn.Dense(4, 4, weight_init="zeros", bias_init="zeros")  # MindSpore's own reducer averages its gradients
one_step(unsharded, ctx.split_data(batch))
normal = (batch - batch.mean(0)) / np.sqrt(batch.var(0) + norm.eps)
expected = {
    "moving mean": (norm.moving_mean, 0.1 * batch.mean(0)),
    "gamma": (norm.gamma, 1 - (2 * (normal - 1) * normal).sum(0) / batch.size),
    "bias without shard": (unsharded.bias, 2 / 4),
}
report["gaps"] = {name: float(np.abs(ours.asnumpy() - theirs).max()) for name, (ours, theirs) in expected.items()}
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
