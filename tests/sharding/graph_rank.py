"""One simulated rank: compiles a training step of a sharded network.

graph_rank.py NETWORK POLICY_ARGUMENTS_AS_JSON
"""

import json
import sys
from pathlib import Path

import mindspore as ms
from mindspore import nn, ops

import msctx

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import autoencoder
import transformer


class WithLoss(nn.Cell):
    def __init__(self, net):
        super().__init__(auto_prefix=False)
        self.net = net

    def construct(self, data):
        return ops.square(self.net(data)).mean()


ctx = msctx.build_context()
name, options = sys.argv[1], json.loads(sys.argv[2])
if name == "transformer":
    net, policy = transformer.Transformer(width=256, layers=options.pop("layers", 2)), transformer.POLICY
    data = ms.Tensor(transformer.batch(0, size=32).repeat(options.pop("repeat", 1), 1))
else:
    net, policy, data = autoencoder.Autoencoder(), autoencoder.POLICY, ms.Tensor(autoencoder.batch(0, size=8))
whole = {parameter.name: list(parameter.shape) for parameter in net.get_parameters()}
net = ctx.shard(net, policy | msctx.Policy(**options))
model = WithLoss(net)
if ctx.mesh.pp > 1:
    model = nn.PipelineCell(model, 2)
ms.amp.build_train_network(model, nn.Momentum(net.trainable_params(), 0.1, 0.9)).set_train()(data)

handle = ms.parallel._auto_parallel_context.auto_parallel_context()._context_handle
report = {
    "whole": whole,
    "level": [handle.get_grad_accumulation_shard(), handle.get_zero3()],
    "units": {parameter.name: parameter.comm_fusion for parameter in net.get_parameters()},
    "stages": [getattr(block, "pipeline_stage", None) for block in getattr(net, "blocks", ())],
}
if len(sys.argv) > 3:
    ctx.save_full_checkpoint(net, sys.argv[3])
    if ctx.is_main_process:
        saved = {key: value.shape for key, value in ms.load_checkpoint(sys.argv[3]).items()}
        Path("saved.json").write_text(json.dumps(saved))
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
