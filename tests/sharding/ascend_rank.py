"""One simulated rank: a PyNative training step with every kind of collective, and which of them it called."""

import json
import sys
from pathlib import Path

import mindspore as ms
from mindspore import nn, ops

import msctx
from msctx.sharding import Axis

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import transformer

called = set()


def noted(name):
    """The real operator, which also notes that it was used."""
    real = getattr(ops, name)
    setattr(ops, name, lambda *args, **kwargs: called.add(name) or real(*args, **kwargs))


for name in ("AllGather", "AllReduce", "AlltoAll", "ReduceScatter"):
    noted(name)
ctx = msctx.build_context()
styles = {"query": "column", "key": "column", "value": "column", "out": "row", "": ["heads", "sequence"]}
policy = msctx.Policy(styles).under("blocks.*") | msctx.Policy(state="zero3", compute_dtype="bfloat16")
net = ctx.shard(transformer.Transformer(), policy)
optimizer, tokens = nn.SGD(net.trainable_params()), ms.Tensor(transformer.batch(0))
output, gradients = ms.value_and_grad(net, None, optimizer.parameters)(tokens)
optimizer(ctx.clip_grad_norm(optimizer.parameters, gradients, 1.0)[0])
assert ctx.all_finite(gradients)
with ctx.full_parameters(net):
    net(tokens)
for dtype in (ms.float64, ms.uint8, ms.bool_):
    assert Axis(ctx.device_num, 0, ms.communication.GlobalComm.WORLD_COMM_GROUP).sum(ops.ones(2, dtype)).dtype == dtype
ctx.save_state("state", net, optimizer, extra={"step": 1})
assert ctx.load_state("state", net, optimizer) == {"step": 1}
assert not Path("state").exists()
report = {
    "called": sorted(called),
    "dtypes": [str(output.dtype), str(gradients[0].dtype)],
}
Path("report_0.json").write_text(json.dumps(report))
