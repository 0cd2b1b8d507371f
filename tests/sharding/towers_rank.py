"""One rank: networks with fewer model-parallel ranks than the job, beside the whole ones on the whole batch."""

import json
import sys
from pathlib import Path

import mindspore as ms
from habits_rank import WIDTH, FeedForward, gap, noise, seeded
from mindspore import nn, ops

import msctx

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import vision_language as example


def gradients_gap(net, whole, inputs):
    """It covers the gradient of the first input too, which is this replica's own."""
    ours = ms.grad(net, 0, net.trainable_params())(*(ms.Tensor(ctx.split_data(each)) for each in inputs))
    theirs = ms.grad(whole, 0, whole.trainable_params())(*map(ms.Tensor, inputs))
    for weight, gradient in zip(net.trainable_params(), ours[1], strict=True):
        weight.set_data(gradient)
    return max(gap(net.trainable_params(), theirs[1]), gap([ours[0] / ctx.mesh.dp], [ctx.split_data(theirs[0])]))


def note_batches(cell):
    batches = []
    cell.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].shape[0]))
    return batches


def pair():
    sizes = example.Sizes()
    model = example.shard(ctx, seeded(example.VisionLanguage(sizes)))
    batches = note_batches(model.vision.patches)
    found = gradients_gap(model, seeded(example.VisionLanguage(sizes)), example.batch(0, sizes))
    return {"gap": found, "batch": batches[-1]}


class AcrossTheFirstDim(FeedForward):
    def construct(self, x):
        return super().construct(x).cumsum(0)


class WithLoss(nn.Cell):
    def __init__(self, tower):
        super().__init__()
        self.tower = tower

    def construct(self, x):
        return ops.tanh(self.tower(x)).mean()


def tower(kind, **options):
    net = seeded(WithLoss(kind()))
    ctx.shard(net.tower, msctx.Policy(model_parallel=1, **options))
    batches = note_batches(net.tower.up)
    return {"gap": gradients_gap(net, seeded(WithLoss(kind())), [noise(0, 8, WIDTH)]), "batch": batches[-1]}


ctx = msctx.build_context()
report = {"pair": pair(), "zero3": tower(FeedForward, state="zero3"), "off": tower(FeedForward, split_batch=False)}
if ctx.mesh.dp == 1:
    report["no batch"] = tower(AcrossTheFirstDim)
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
