"""One rank: the gradient of a weight whose true value is 1 on rank 0 and 2 on rank 1, by each way to take it."""

import json
from pathlib import Path

import mindspore as ms
from mindspore import nn

import msctx

ctx = msctx.build_context()
x = ms.Tensor([[ctx.rank_id + 1.0]])


def network():
    return nn.Dense(1, 1, weight_init="ones", has_bias=False)


def by_training_cell(net):
    nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 1.0))(x)
    return 1 - net.weight.asnumpy().item()


net = ctx.shard(ctx.shard(network(), msctx.Policy()), msctx.Policy())
report = {"grad": ms.grad(net, None, net.trainable_params())(x)[0].asnumpy().item(), "cell": by_training_cell(net)}
compiled, norm = ctx.shard(network()), ctx.shard(nn.BatchNorm1d(1).set_train())


def loss_of(x):
    return compiled(x) + 0 * norm(x)


gradient = ms.grad(loss_of, None, compiled.trainable_params() + norm.trainable_params())


@ms.jit
def step(x):
    return gradient(x)


report["jit"] = step(x)[0].asnumpy().item()
report["not_sharded"] = by_training_cell(network())
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
