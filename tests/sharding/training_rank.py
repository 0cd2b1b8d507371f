"""One rank: the ordinary loop under random policies, beside the whole network on the whole batch.

training_rank.py LEG. Each leg of a run resumes what the leg before it saved, on whatever layout that had.
"""

import json
import random
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops

import msctx
from msctx.sharding import Column
from msctx.sharding.placement import placement_of

STEPS_A_LEG, BATCH, MAX_NORM = 2, 8, 0.3
STATES = ("no_shard", "zero2", "zero3", "model")


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm((12,))
        self.gate_up, self.down = nn.Dense(12, 32), mint.nn.Linear(16, 12)

    def construct(self, x, scale_and_shift):
        gate, up = ops.chunk(self.gate_up(self.norm(x)), 2, -1)
        return x + self.down(ops.tanh(gate) * up) * scale_and_shift[0] + scale_and_shift[1], None


class Net(nn.Cell):
    """With a tied head, a parameter that no degree divides, one that is never used, and tensors in a tuple."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 12)
        self.batch_norm = nn.BatchNorm1d(12)
        self.blocks = nn.CellList([Block(), Block()])
        self.head = nn.Dense(12, 20, has_bias=False)
        self.head.weight = self.table.embedding_table
        self.odd = ms.Parameter(np.array([1.0, 0.1, 0.2], np.float32), name="odd")
        self.unused = nn.Dense(4, 4)

    def construct(self, tokens):
        x = self.batch_norm(self.table(tokens).sum(1) * 30)
        for block in self.blocks:
            x, _ = block(x, (self.odd[0], self.odd[1] + self.blocks[0].norm.gamma))
        return self.head(x)


STYLES = {
    "blocks.*.gate_up": Column(fused=2),
    "blocks.*.down": "row",
    "table": "vocabulary",
    "head": Column(split_output=False),
}


def random_policy(state, chance):
    units = chance.choice([(), "Block", "blocks.0"]) if state == "zero3" else ()
    return msctx.Policy(STYLES, state=state, units=units, recompute=chance.choice([(), "Block", "blocks.*.down"]))


def made(seed):
    ms.set_seed(seed)
    net = Net().set_train()
    net.blocks[1].down.weight.requires_grad = False
    return net


def optimizer_of(net):
    net.blocks[1].down.weight.requires_grad = True  # unfrozen after `shard`
    return nn.Adam(net.trainable_params(), [0.02 / (1 + step) for step in range(40)], eps=1e-3)


def micro_batches(step):
    return np.random.default_rng(step).integers(0, 20, (1 + step % 2, BATCH, 3)).astype(np.int32)


def gradients_of(net, optimizer, tokens):
    def loss_of(tokens):
        return ops.cross_entropy(net(tokens), tokens[:, 0])

    return ms.value_and_grad(loss_of, None, optimizer.parameters)(ms.Tensor(tokens))


def whole_step(net, optimizer, step):
    results = [gradients_of(net, optimizer, tokens) for tokens in micro_batches(step)]
    total = [sum(each) for each in zip(*(gradients for _, gradients in results), strict=True)]
    norm = float(np.sqrt(sum((each.asnumpy() ** 2).sum() for each in total)))
    optimizer(tuple(each * min(1, MAX_NORM / norm) for each in total))
    return float(results[-1][0]), norm


def sharded_step(net, optimizer, step):
    total, batches = [0] * len(optimizer.parameters), micro_batches(step)
    for number, tokens in enumerate(batches, 1):
        with ctx.no_sync(number < len(batches)):
            loss, gradients = gradients_of(net, optimizer, ctx.split_data(tokens))
        total = [a + b for a, b in zip(total, gradients, strict=True)]
    total, norm = ctx.clip_grad_norm(optimizer.parameters, total, MAX_NORM)
    optimizer(total)
    return float(ctx.mean(loss)), float(norm)


def compare(number, state):
    whole, net = made(number), made(number if ctx.rank_id == 0 and not leg else 100 + ctx.rank_id)
    net = ctx.shard(net, random_policy(state, random.Random(f"{leg}-{number}")))
    whole_optimizer, optimizer = optimizer_of(whole), optimizer_of(net)
    start = ctx.load_state(f"state-{number}", net, optimizer)["step"] if leg else 0
    steps = range(start, start + STEPS_A_LEG)
    expected = [whole_step(whole, whole_optimizer, step) for step in range(steps.stop)][start:]
    found = [sharded_step(net, optimizer, step) for step in steps]
    ctx.save_state(f"state-{number}", net, optimizer, extra={"step": steps.stop})
    ctx.save_full_checkpoint(nn.TrainOneStepCell(net, optimizer), "full.safetensors")
    saved = ms.load_checkpoint("full.safetensors", format="safetensors")
    parameters = list(nn.TrainOneStepCell(whole, whole_optimizer).get_parameters())
    ctx.barrier()
    return {
        "steps": [steps.start, steps.stop],
        "expected": expected,
        "found": found,
        "weights": max(float(np.abs(saved[each.name].asnumpy() - each.asnumpy()).max()) for each in parameters),
        "share": net.blocks[0].down.weight.size / np.prod(placement_of(net.blocks[0].down.weight).shape),
    }


ctx, leg = msctx.build_context(), int(sys.argv[1])
states = STATES[leg % 4 :] + STATES[: leg % 4]  # each network goes through the states too
report = {state: compare(number, state) for number, state in enumerate(states)}
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
