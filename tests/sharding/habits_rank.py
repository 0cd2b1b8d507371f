"""One of two ranks: ordinary habits, beside the whole network on the whole batch. habits_rank.py CASE..."""

import copy
import gc
import json
import logging
import sys
import weakref
import zlib
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import amp, nn, ops
from mindspore.experimental import optim

import msctx
from msctx.sharding.placement import placement_of
from msctx.sharding.zero import gradients

WIDTH = 8
STATES = ("no_shard", "zero2", "zero3", "model")
STYLES = {"**.up": "column", "**.down": "row"}


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def seeded(net, salt=0):
    for name, each in net.parameters_and_names():
        if "moving" not in name:
            each.set_data(ms.Tensor(noise(zlib.crc32(name.encode()) + salt, *each.shape) / 4 + ("gamma" in name)))
    return net


def sharded(net, state="zero3", **options):
    return ctx.shard(seeded(net), msctx.Policy(STYLES if ctx.mesh.mp > 1 else {}, state=state, **options))


def gap(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return max(float(np.abs(placement_of(a).joined(a).asnumpy() - b.asnumpy()).max()) for a, b in pairs)


def weights_gap(net, whole):
    return gap(net.get_parameters(), whole.get_parameters())


def refusal(call):
    try:
        call()
    except (msctx.MsctxError, RuntimeError) as error:
        return str(error)
    return "nothing was raised"


def fit(net, optimizer, steps, shape=(8, WIDTH), after=None, **arguments):
    """The whole network gets the whole batch."""
    is_whole = not hasattr(optimizer.parameters[0], "msctx_placement")
    part = (lambda each: each) if is_whole else ctx.split_data
    for step in steps:
        x, more = ms.Tensor(part(noise(step, *shape))), {name: part(each) for name, each in arguments.items()}
        optimizer(ms.grad(lambda x=x, more=more: (net(x, **more) - 1).square().mean(), None, optimizer.parameters)())
        if after:
            after()


def trained(net, steps=range(2), **options):
    fit(net.set_train(), nn.Momentum(net.trainable_params(), 0.1, 0.9), steps, **options)
    return net


class FeedForward(nn.Cell):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Dense(WIDTH, 16), nn.Dense(16, WIDTH)

    def construct(self, x):
        return x + self.down(ops.tanh(self.up(x)))


class Stack(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layers = nn.CellList([FeedForward(), FeedForward()])

    def construct(self, x, skipped=(None,)):
        for number, layer in enumerate(self.layers):
            x = x if number == skipped[0] else layer(x)
        return x

    def scores(self, x):
        return self(x) @ self.layers[0].up.weight.T


class ConformerBlock(nn.Cell):
    def __init__(self):
        super().__init__()
        self.feed_forward, self.norm = FeedForward(), nn.LayerNorm((WIDTH,))
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.convolution, self.batch_norm = nn.Conv1d(WIDTH, WIDTH, 3, group=WIDTH), nn.BatchNorm1d(WIDTH)

    def construct(self, x):
        normal = self.norm(self.feed_forward(x))
        x = x + self.attention(normal, normal, normal)[0]
        return x + self.batch_norm(self.convolution(x.swapaxes(1, 2))).swapaxes(1, 2)


class Speech(nn.Cell):
    def __init__(self):
        super().__init__()
        self.encoder = nn.SequentialCell(ConformerBlock())
        self.decoder = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def construct(self, x):
        return self.decoder(self.encoder(x))[0]


def speech():
    whole, report = trained(seeded(Speech()), shape=(4, 5, WIDTH)), {}
    for state in STATES:
        layers = [ConformerBlock, "BranchformerBlock", nn.GRU]  # of which it has only the first
        options = {"units": layers} if state == "zero3" else {}
        net = ctx.shard(seeded(Speech()), msctx.Policy(state=state, **options), verify=ops.ones((2, 5, WIDTH)).tril())
        report[state] = weights_gap(trained(net, shape=(4, 5, WIDTH)), whole)
    none = refusal(lambda: sharded(Stack(), units=[nn.GRU, nn.LSTM]))
    return {"gaps": report, "refusals": {"GRU matches no cell": none}}


class Holder(FeedForward):
    def __init__(self, keep):
        super().__init__()
        self.own = ms.ParameterTuple([ms.Parameter(ops.zeros((WIDTH, WIDTH)), "own")])
        self.kept = keep(self.own[0])

    def construct(self, x):
        return super().construct(x @ self.own[0] @ self.kept["of"][0])


def references():
    def in_a_dict():
        return Holder(lambda each: {"of": [each]})

    outside, stale = FeedForward(), FeedForward()
    other, listed = nn.Dense(WIDTH, 16), stale.trainable_params()
    other.weight = outside.up.weight
    unlisted = FeedForward()
    unlisted.more = {"scale": ms.Parameter(ops.ones(2), "scale")}
    refusals = {
        "outside this network also holds": refusal(lambda: sharded(outside)),
        "inside its `kept`": refusal(lambda: sharded(Holder(lambda each: lambda: each))),
        "use nn.Embedding": refusal(lambda: sharded(nn.EmbeddingLookup(4, 4))),
        "put it in a ParameterTuple": refusal(lambda: sharded(unlisted)),
        "list the parameters afterwards": refusal(lambda: ms.grad(sharded(stale), None, listed)(ops.ones((2, WIDTH)))),
        "copy it before `shard`": refusal(lambda: copy.deepcopy(stale)),
    }
    return {
        "gaps": {"held": weights_gap(trained(sharded(in_a_dict())), trained(seeded(in_a_dict())))},
        "refusals": refusals,
    }


class Mixture(nn.Cell):
    def __init__(self):
        super().__init__()
        self.experts = nn.CellList([FeedForward(), FeedForward()])

    def construct(self, x, route):
        rows = [np.nonzero(route == number)[0] for number in range(2)]
        return ops.cat([expert(x[ms.Tensor(own)]) for expert, own in zip(self.experts, rows, strict=True) if len(own)])


def branches():
    route = np.array([0, 0, 0, 0, 1, 1, 1, 1])
    gaps = {"experts": weights_gap(trained(sharded(Mixture()), route=route), trained(seeded(Mixture()), route=route))}
    dropping, x = Stack(), ms.Tensor(noise(0, 2, WIDTH))
    dropping.layerdrop = 0.5
    skipped = [ctx.rank_id]
    gaps["layer drop"] = gap([sharded(dropping)(x, skipped)], [seeded(Stack())(x, skipped)])
    net = sharded(Stack())
    refusals = {
        "they ran layers.1.up and layers.0.up": refusal(lambda: net(x, skipped)),
        "rank 0 runs the network, while rank 1 gathers": refusal(lambda: ctx.mean(1) if ctx.rank_id else net(x)),
    }
    plain = sharded(Stack(), "no_shard")
    step = ms.grad(plain, None, plain.trainable_params())
    refusals["rank 0 computes gradients"] = refusal(lambda: ctx.barrier() if ctx.rank_id else step(x))
    return {"gaps": gaps, "refusals": refusals}


def overflow():
    """Only one rank's slice of one gradient overflows."""
    net, scaler = sharded(FeedForward()), amp.DynamicLossScaler(8.0, 2, 1000)
    spike = np.zeros((16, WIDTH), np.float32)
    spike[-1, -1] = 3e38

    def loss_of(x):
        return scaler.scale(net(x).sum() + (ctx.whole(net.trainable_params()[0]) * ms.Tensor(spike)).sum())

    found = ms.grad(loss_of, None, net.trainable_params())(ops.ones((2, WIDTH)))
    scaler.adjust(amp.all_finite(found))
    mine = ops.ones(2) / ctx.rank_id
    answers = [bool(ctx.all_finite(each)) for each in (found, [mine], [ops.ones(2)])]
    return {"equal": [([int(scaler.scale_value), *answers], [4, False, False, True])]}


class Average(nn.Cell):
    def __init__(self, net):
        super().__init__()
        self.shadow = ms.ParameterTuple(net.trainable_params()).clone("average")
        self.updates = 0


class Run:
    """All that a loop keeps."""

    def __init__(self, net):
        self.net, weights = net, net.trainable_params()
        self.optimizer = optim.SGD(weights, 0.1, 0.9)
        self.scheduler = optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: min(1.0, (float(step) + 1) / 4))
        self.average, self.copies = Average(net), [each * 1 for each in weights]
        self.scaler = amp.DynamicLossScaler(64.0, 2, 1000)
        self.others = {"average": self.average, "copies": self.copies, "scaler": self.scaler}

    def fit(self, steps):
        fit(self.net, self.optimizer, steps, after=self.after_step)

    def after_step(self):
        self.scheduler.step()
        self.scaler.adjust(ms.Tensor(False))
        self.average.updates += 1
        for shadow, kept, weight in zip(self.average.shadow, self.copies, self.net.trainable_params(), strict=True):
            shadow.set_data((shadow + weight) / 2)
            kept.assign_value(kept + weight)


def resuming():
    whole, first = Run(seeded(FeedForward())), Run(sharded(FeedForward()))
    whole.fit(range(4))
    first.fit(range(2))
    ctx.save_state("run", first.net, first.optimizer, others=first.others)
    gaps, equal = {}, []
    for name, net in {"sharded": sharded(FeedForward()), "whole": seeded(FeedForward(), 1)}.items():
        run = Run(net)
        ctx.load_state("run", run.net, run.optimizer, others=run.others)
        run.fit(range(2, 4))
        weights = [placement_of(each) for each in net.trainable_params()]
        for part, ours, theirs in (
            ("average", run.average.shadow, whole.average.shadow),
            ("copies", run.copies, whole.copies),
        ):
            gaps[f"{name} {part}"] = gap(
                [each.joined(own) * 1 for each, own in zip(weights, ours, strict=True)], theirs
            )
        gaps[name] = weights_gap(net, whole.net)
        equal.append(([run.average.updates, int(run.scaler.scale_value)], [4, 4]))
    nameless = {"slices": {"first": first.net.trainable_params()[0] * 1}}
    refusals = {
        "cannot tell how": refusal(lambda: ctx.save_state("bad", FeedForward(), others=nameless)),
        "others/absent/scale_value was not saved": refusal(
            lambda: ctx.load_state("run", first.net, others={"absent": first.scaler})
        ),
        "would save only this rank's slice": refusal(lambda: ms.save_checkpoint(first.net, "half.ckpt")),
        "use `ctx.clip_grad_norm`": refusal(lambda: ops.clip_by_global_norm(tuple(first.copies))),
    }
    named = Run(sharded(FeedForward()))
    ctx.load_state("run", named.net, named.optimizer, others={"scheduler": named.scheduler})
    equal.append((int(named.scheduler.last_epoch), 2))
    ms.save_checkpoint(first.net, f"rank_{ctx.rank_id}.ckpt")
    return {"gaps": gaps, "equal": equal, "refusals": refusals}


def whole_weights():
    net, whole, x = sharded(Stack()), seeded(Stack()), ms.Tensor(noise(0, 2, WIDTH))
    gaps = {"method": gap([net.scores(x)], [whole.scores(x)])} if ctx.mesh.mp == 1 else {}
    with ctx.full_parameters(net):
        for each in (net, whole):
            up = each.layers[0].up
            up.weight.set_data(up.weight + ms.Tensor(noise(1, 16, WIDTH)))
        if ctx.mesh.mp > 1 or ctx.rank_id == 0:
            gaps["inside"] = gap([net.scores(x)], [whole.scores(x)])
    gaps["after"] = weights_gap(trained(net), trained(whole))
    return {"gaps": gaps}


class Adapted(FeedForward):
    def __init__(self, shift=0):
        super().__init__()
        self.up.weight.requires_grad = self.up.bias.requires_grad = False
        self.register_buffer("shift", ms.Tensor([2**40 + 1 + shift] * WIDTH))  # as long as a slice of a bias


def adapters_and_buffers():
    net = sharded(Adapted(ctx.rank_id))
    ctx.save_full_checkpoint(net.trainable_params(), "adapters.safetensors")
    ctx.save_full_checkpoint(net, "all.safetensors")
    ctx.save_state("adapters", trained(net), trainable_only=True)
    other = sharded(Adapted(7))
    ctx.load_state("adapters", other)
    names = [sorted(ms.load_checkpoint(f"{name}.safetensors", format="safetensors")) for name in ("adapters", "all")]
    saved = sorted(json.loads(Path("adapters/msctx_state.json").read_text())["tensors"])[:3]
    equal = [(names, [["down.bias", "down.weight"], ["down.bias", "down.weight", "shift", "up.bias", "up.weight"]])]
    equal += [
        (saved, ["model/down.bias", "model/down.weight", "model/shift"]),
        (int(other.shift.asnumpy()[0]), 2**40 + 1),
    ]
    return {"gaps": {"adapters": weights_gap(other, trained(seeded(Adapted())))}, "equal": equal}


def metrics():
    dataset = ms.dataset.NumpySlicesDataset(np.arange(7), ["n"], shuffle=False, **ctx.data_shard)
    mine = np.array([int(row[0]) for row in dataset.create_tuple_iterator(num_epochs=1, output_numpy=True)])
    both = ctx.gather({"n": ms.Tensor(mine), "more": (["x" * n for n in mine], [np.ones(n) for n in mine])}, total=7)
    texts, ragged = both["more"]
    means = ctx.mean({"rank": ctx.rank_id, "pair": (1.0, ops.ones(2) * ctx.rank_id)})
    equal = [
        (both["n"].asnumpy().tolist(), list(range(7))),
        ([*map(len, texts), *map(len, ragged)], [*range(7)] * 2),
        (float(ctx.mean(mine, total=7)), 3),
        ([float(means["rank"]), means["pair"][1].asnumpy().tolist()], [0.5, [0.5, 0.5]]),
    ]
    refusals = {
        "gather once": refusal(lambda: ctx.gather(mine[:2], total=7)),
        "different members": refusal(lambda: ctx.gather({ctx.rank_id: 1})),
        "numbers of one shape": refusal(lambda: ctx.mean(np.ones(1 + ctx.rank_id))),
    }
    return {"equal": equal, "refusals": refusals}


class Interrupt(ms.train.Callback):
    def on_train_step_end(self, run_context):
        if run_context.original_args().cur_step_num == 4:
            run_context.request_stop()


def model_train():
    """Three steps an epoch, shuffled. The run is cut off after step 4, in the middle of its second epoch."""

    def run(folder, *callbacks):
        net = sharded(Stack())
        optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
        done = ctx.load_state(folder, net, optimizer) if ctx.has_state(folder) else {"step": 0, "epoch": 0}
        columns = noise(1, 24, WIDTH), noise(2, 24, WIDTH)
        dataset = ms.dataset.NumpySlicesDataset(columns, ["x", "y"], shuffle=True, **ctx.data_shard).batch(4)
        dataset.set_init_step(done["step"])
        callbacks = [ctx.checkpoint_callback(folder, net, optimizer, every=2), *callbacks]
        ms.Model(net, nn.MSELoss(), optimizer).train(3, dataset, callbacks, False, initial_epoch=done["epoch"])
        return net, ctx.load_state(folder, net)

    straight, cut, resumed = run("straight"), run("cut", Interrupt()), run("cut")
    ends = [each[1] for each in (cut, resumed)]
    wholes = [placement_of(each).joined(each) for each in straight[0].get_parameters()]
    equal = [(ends, [{"step": 4, "epoch": 1}, {"step": 9, "epoch": 3}])]
    return {"gaps": {"resumed": gap(resumed[0].get_parameters(), wholes)}, "equal": equal}


def early_buckets():
    """It must be the first case: a bucket starts early only where the process has no other sharded network."""
    gradients.BUCKET_ELEMENTS, started = 150, []
    start = gradients.Reducer._start
    gradients.Reducer._start = lambda *args: started.append(1) or start(*args)
    route = np.array([0, 0, 0, 0, 1, 1, 1, 1])
    found = weights_gap(trained(sharded(Mixture(), "no_shard"), route=route), trained(seeded(Mixture()), route=route))
    return {"gaps": {"experts": found}, "equal": [(len(started), 2 * 3)]}


class Attention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.heads, self.norm = 1, nn.GroupNorm(2, WIDTH)
        self.query, self.key, self.value, self.out = (nn.Dense(WIDTH, WIDTH) for _ in range(4))

    def construct(self, x):
        normal = self.norm(x.swapaxes(1, 2)).swapaxes(1, 2)
        weights = ops.softmax(self.query(normal) @ self.key(normal).swapaxes(1, 2))
        self.queries = weights.shape[1]
        return x + self.out(weights @ self.value(normal))


class Gated(FeedForward):
    """Its gate meets split channels, so each rank sees only a part of its gradient."""

    def __init__(self):
        super().__init__()
        self.gate = ms.Parameter(ops.ones(1))

    def construct(self, x):
        return self.down(self.up(x) * self.gate)


def one_head():
    def make():
        return seeded(nn.SequentialCell(FeedForward(), Attention()))

    net = ctx.shard(make(), msctx.Policy(STYLES | {"1": "sequence"}), verify=ms.Tensor(noise(0, 1, 6, WIDTH)))
    equal, whole = [("sequence" in ctx.shard_summary, True)], make()
    for tokens, queries in ((6, 3), (5, 5)):
        trained(net, shape=(2, tokens, WIDTH)), trained(whole, shape=(2, tokens, WIDTH))
        equal.append((net[1].queries, queries))
    ctx.shard(make(), msctx.Policy(STYLES | {"": "sequence"}))
    equal.append(("sequence" in ctx.shard_summary, False))
    wrong = refusal(lambda: ctx.shard(seeded(Gated()), msctx.Policy(STYLES), verify=ops.ones((2, WIDTH))))
    return {
        "gaps": {"trained": weights_gap(net, whole)},
        "equal": equal,
        "refusals": {"gate got another gradient": wrong},
    }


class Pair(nn.Cell):
    def __init__(self):
        super().__init__()
        self.vision, self.projector, self.language = FeedForward(), nn.Dense(WIDTH, WIDTH), FeedForward()

    def construct(self, x):
        return self.language(self.projector(self.vision(x)))


def towers(*, frozen=False):
    pair = seeded(Pair())
    for tower in (pair.vision, pair.language):
        for each in tower.get_parameters():
            each.requires_grad = not frozen
        ctx.shard(tower, msctx.Policy(state="no_shard"))
    return pair


def copies():
    def step_on_own_data(pair):
        weights = pair.trainable_params()
        nn.SGD(weights)(ms.grad(pair, None, weights)(ms.Tensor(noise(ctx.rank_id, 2, WIDTH))))
        return pair

    def frozen_after_shard():
        pair = towers()
        for each in (*pair.vision.get_parameters(), *pair.language.get_parameters()):
            each.requires_grad = False
        return pair

    def written_by_one_rank_later():
        net = trained(sharded(FeedForward(), "no_shard"), range(4))
        net.down.bias.set_data(net.down.bias + 1e-3 * ctx.rank_id)
        trained(net, range(4))

    def with_own_projectors():
        pair = towers()
        for each in pair.projector.get_parameters():
            each.layerwise_parallel = True
        step_on_own_data(step_on_own_data(pair))

    def probe_on_one_rank():
        kept = sharded(FeedForward(), "no_shard")
        if ctx.rank_id == 0:
            step_on_own_data(nn.Dense(WIDTH, 1))
        trained(kept)

    named = "copies of projector.bias, projector.weight differ. No call of `shard` covers it"
    results = [
        refusal(lambda: step_on_own_data(step_on_own_data(towers(frozen=True)))),  # while no trained network is sharded
        refusal(lambda: step_on_own_data(step_on_own_data(frozen_after_shard()))),
        refusal(lambda: step_on_own_data(step_on_own_data(towers()))),
        refusal(lambda: ctx.save_state("apart", step_on_own_data(towers()))),
        refusal(lambda: ctx.save_full_checkpoint(step_on_own_data(towers()), "apart.safetensors")),
    ]
    allowed = [refusal(with_own_projectors), refusal(probe_on_one_rank)]
    return {
        "gaps": {"remedy": weights_gap(trained(ctx.shard(towers(), msctx.Policy())), trained(seeded(Pair())))},
        "equal": [
            ([named in each for each in results], [True] * 5),
            (allowed, ["nothing was raised"] * 2),
            (list(map(str, Path().glob("apart*"))), []),
        ],
        "refusals": {"copies of down.bias differ. Some rank has changed it": refusal(written_by_one_rank_later)},
    }


def dropped_network():
    """Only rank 0 has freed the sharded network, when both train another one."""
    gc.disable()
    weight = weakref.ref(sharded(FeedForward(), "no_shard").down.bias)
    if ctx.rank_id == 0:
        gc.collect()
    is_freed = weight() is None
    trained(seeded(FeedForward()))
    gc.enable()
    return {"equal": [(ctx.gather([str(is_freed)]), ["True", "False"])]}


def slices_in_the_loss():
    net, x = sharded(FeedForward()), ms.Tensor(noise(0, 2, WIDTH))
    weights = net.trainable_params()
    own_data = ms.Tensor(noise(ctx.rank_id, 2, WIDTH))
    refusals = {
        "use `ctx.whole(weight)`": refusal(ms.grad(lambda: net(x).mean() + weights[0].abs().mean(), None, weights)),
        "inside another gradient": refusal(ms.grad(lambda: ms.grad(net, None, weights)(x)[0].sum(), None, weights)),
    }
    if ctx.mesh.mp > 1:
        refusals["Give them the same data"] = refusal(ms.grad(lambda: net(own_data).mean(), None, weights))
    return {"refusals": refusals}


def cast_after_shard():
    net, whole = (amp.auto_mixed_precision(each, "O2") for each in (sharded(Stack()), seeded(Stack())))
    found = weights_gap(trained(net, range(1)), trained(whole, range(1)))
    return {"equal": [(found < 1e-3, True)]}


def unequal_batches():
    """Rank 0 has one sample, and rank 1 has three."""
    whole = ms.Tensor(noise(0, 4, WIDTH))
    own = whole[1:] if ctx.rank_id else whole[:1]

    def loss_of(rows):
        return (rows @ rows.T).tanh().sum()

    expected = ms.grad(loss_of)(whole)
    found = ms.grad(lambda rows: loss_of(ctx.gather({"rows": rows, "name": "text"})["rows"]))(own * 1)
    return {"gaps": {"gathered": gap([found / 2], [expected[1:] if ctx.rank_id else expected[:1]])}}


def other_batch():
    """Three steps of 2 x 2 samples are saved. The job goes on with steps of 2 x 1, and of 2 x 4."""

    def dataset(batch):
        rows = np.arange(16, dtype=np.float32)[:, None].repeat(WIDTH, 1) / 16
        return ms.dataset.NumpySlicesDataset((rows, rows), ["x", "y"], shuffle=True, **ctx.data_shard).batch(batch)

    class Samples(ms.train.Callback):
        def on_train_step_end(self, run_context):
            progress = run_context.original_args()
            seen.extend(round(16 * each) for each in progress.train_dataset_element[0].asnumpy()[:, 0].tolist())
            if len(seen) == 6:
                run_context.request_stop()

    def run(folder, data):
        callbacks = [ctx.checkpoint_callback(folder, net, optimizer, every=100), Samples()]
        ms.Model(net, nn.MSELoss(), optimizer).train(1, data, callbacks, False)

    net, seen = sharded(FeedForward()), []
    optimizer = nn.SGD(net.trainable_params())
    run("three steps", dataset(2))
    smaller, by_step = dataset(1), dataset(1)
    by_step.set_init_step(ctx.load_state("three steps", net, optimizer, dataset=smaller)["step"])
    refusals = {
        "dataset=dataset": refusal(lambda: run("by step", by_step)),
        "no whole number of steps": refusal(lambda: ctx.load_state("three steps", net, dataset=dataset(4))),
    }
    run("the rest", smaller)
    return {"equal": [(sorted(ctx.gather(seen).asnumpy().tolist()), list(range(16)))], "refusals": refusals}


if __name__ == "__main__":
    ctx = msctx.build_context()
    logging.getLogger("msctx").setLevel(logging.WARNING)
    report = {name: globals()[name]() for name in sys.argv[1:]}
    Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
