"""One rank: networks, states and habits drawn at random, beside one rank's run. random_habits_rank.py FIRST LAST"""

import json
import logging
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import mindspore as ms
import numpy as np
from habits_rank import STATES, STYLES, WIDTH, FeedForward, gap, noise, seeded
from mindspore import nn, ops

import msctx

BATCH = 8
STEPS = 3


class Normed(FeedForward):
    def __init__(self):
        super().__init__()
        self.scale = ms.Parameter(ops.ones(WIDTH))
        self.odd = ms.Parameter(ops.ones(1))  # ZeRO cannot split it

    def construct(self, x):
        return super().construct(x * self.scale / (1 + x.square().mean(-1, True)).sqrt()) * self.odd


class Twice(FeedForward):
    def construct(self, x):
        return super().construct(super().construct(x))


class Compiled(FeedForward):
    @ms.jit
    def construct(self, x):
        return x + self.down(ops.tanh(self.up(x)))


class Frozen(FeedForward):
    def __init__(self):
        super().__init__()
        self.up.weight.requires_grad = False


class Network(nn.Cell):
    def __init__(self, kinds):
        super().__init__()
        self.layers = nn.CellList([kind() for kind in kinds])
        self.head = nn.Dense(WIDTH, WIDTH)

    def construct(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class OneRank:
    """What a script without msctx does in the Context's place."""

    split_data = gather = mean = whole = staticmethod(lambda value: value)

    @staticmethod
    def clip_grad_norm(_, gradients, limit):
        norm = float(np.sqrt(sum(float(each.square().sum()) for each in gradients)))
        return tuple(each * min(1.0, limit / norm) for each in gradients), norm

    @staticmethod
    def accumulate(loss_of, weights, batches):
        results = [ms.grad(loss_of, None, weights)(each) for each in batches]
        return None, tuple(sum(each) / len(batches) for each in zip(*results, strict=True))


@dataclass
class Script:
    context: object
    net: nn.Cell
    temperature: ms.Parameter  # no cell holds it
    weights: list

    def batch(self, seed):
        return ms.Tensor(self.context.split_data(noise(seed, BATCH, WIDTH)))


def contrastive(script, x):
    first, second = script.context.gather((script.net(x), script.net(x * 0.5)))
    return (ops.log_softmax(first @ second.T / 8) * ops.eye(BATCH)).sum() / -BATCH


def centred(script, x):
    outputs = script.net(x)
    return (outputs - script.context.mean(outputs.mean(0))).square().mean()


def gradient_penalty(script, x):
    slope = ms.grad(lambda inputs: script.net(inputs).sum())(x)
    return (slope.square().sum(1).sqrt() - 1).square().mean() / 8


def own_target(script, x):
    with ms._no_grad():
        target = script.net(x * 2)
    return (script.net(x) - target).square().mean()


def whole_norms(script, _):
    return sum(script.context.whole(each).square().sum().sqrt() for each in script.weights) / 8


def slice_norms(script, _):
    return sum(each.square().sum().sqrt() for each in script.weights) / 8


def learned_temperature(script, x):
    return (script.net(x) * script.temperature).square().mean()


def gradient_norm(script, x):
    gradients = ms.grad(lambda: script.net(x).square().mean(), None, script.net.trainable_params()[-1:])()
    return gradients[0].square().sum()


def one_batch(script, loss_of, step):
    return ms.grad(loss_of, None, script.weights)(script.batch(step))


def accumulated(script, loss_of, step):
    return script.context.accumulate(loss_of, script.weights, [script.batch(step), script.batch(step + 50)])[1]


def weighted_and_dropped(script, loss_of, step):
    """Of three micro batches the first is thrown away, and the second counts half."""
    found = []
    for number in range(3):
        with ctx.no_sync(number < 2):
            found.append(one_batch(script, loss_of, step + 10 * number))
    return tuple(second / 2 + third for _, second, third in zip(*found, strict=True))


def clipped(script, loss_of, step):
    return script.context.clip_grad_norm(script.weights, one_batch(script, loss_of, step), 0.5)[0]


RIGHT_TERMS = (contrastive, centred, gradient_penalty, own_target, whole_norms)
MISTAKEN_TERMS = (slice_norms, learned_temperature, gradient_norm)
LOOPS = (one_batch, accumulated, weighted_and_dropped, clipped)


def train(context, net, terms, loop):
    temperature = ms.Parameter(ops.ones(1), "temperature")
    weights = [*net.trainable_params(), *([temperature] if learned_temperature in terms else [])]
    script = Script(context, net, temperature, weights)

    def loss_of(x):
        return (net(x) - 1).square().mean() + sum(term(script, x) for term in terms)

    for step in range(STEPS):
        for weight, gradient in zip(weights, loop(script, loss_of, step), strict=True):
            ops.assign(weight, weight - 0.01 * gradient)
    return weights


def trial(seed):
    draw = random.Random(seed)
    kinds = draw.choices((FeedForward, Normed, Twice, Compiled, Frozen), k=draw.randint(1, 2))
    terms = draw.sample(RIGHT_TERMS, draw.randint(0, 2)) + draw.sample(MISTAKEN_TERMS, draw.random() < 0.25)
    loop = draw.choice(LOOPS)
    state = draw.choice(STATES)
    recomputation = draw.choice(("none", "none", "policy", "own"))
    styles = STYLES | ({"head": {"style": "column", "split_output": False}} if draw.random() < 0.5 else {})
    habits = [each.__name__ for each in (*kinds, *terms, loop)]
    # A recomputed cell has no second derivative in MindSpore itself.
    may_refuse = any(each in MISTAKEN_TERMS for each in terms) or (
        recomputation != "none" and gradient_penalty in terms
    )
    result = {"habits": [*habits, state, recomputation], "may_refuse": may_refuse}

    plain = [FeedForward if kind is Compiled else kind for kind in kinds]
    expected = train(OneRank, seeded(Network(plain)), terms, loop)
    net = seeded(Network(kinds))
    if recomputation == "own":
        net.layers[0].recompute()
    recomputed = ["layers.0"] if recomputation == "policy" else []
    try:
        ctx.shard(net, msctx.Policy(styles if ctx.mesh.mp > 1 else {}, state=state, recompute=recomputed))
        return result | {"gap": gap(train(ctx, net, terms, loop), expected)}
    except msctx.MsctxError as error:
        return result | {"refusal": str(error)}


if __name__ == "__main__":
    ctx = msctx.build_context()
    logging.getLogger("msctx").setLevel(logging.ERROR)
    report = {seed: trial(seed) for seed in range(*map(int, sys.argv[1:]))}
    Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
