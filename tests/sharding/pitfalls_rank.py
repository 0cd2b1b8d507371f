"""One of two ranks, in either layout: random numbers, misuse, damaged states and weights from files."""

import json
import logging
import shutil
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.nn.utils import no_init_parameters
from safetensors.numpy import save_file

import msctx
from msctx.host.versions import mindspore_release

X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
STYLES = {"up": "column", "down": "row"}


class Mlp(nn.Cell):
    def __init__(self, width=32):
        super().__init__()
        self.up, self.down = nn.Dense(8, width), nn.Dense(width, 8)
        self.inner, self.outer, self.norm = nn.Dropout(p=0.5), nn.Dropout(p=0.5), nn.LayerNorm((8,))
        self.masks = {}

    def construct(self, x):
        wide = self.up(self.norm(x))
        by_cell, by_function = self.inner(wide), ops.dropout(wide, 0.5, self.training)
        narrow = self.down(by_cell + by_function)
        outputs = self.outer(narrow), ops.dropout(narrow, 0.5, self.training)
        self.masks = dict(zip("abcd", (by_cell, by_function, *outputs), strict=True))
        return outputs[0] + outputs[1]


def sharded(width=32, **options):
    return ctx.shard(Mlp(width).set_train(), msctx.Policy(STYLES, **options))


def gradients(net):
    return ms.grad(lambda x: (net(x) ** 2).sum(), None, net.trainable_params())(ms.Tensor(X))


def masks(net):
    net(ms.Tensor(X))
    return {name: (each.asnumpy() != 0).tolist() for name, each in net.masks.items()}


def refusal(call):
    try:
        call()
    except (msctx.MsctxError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def random_numbers():
    report = {"seed": ms.get_seed(), "numpy": np.random.rand()}
    net = sharded()
    ctx.save_state("random", net)
    report["masks"], report["next"] = masks(net), masks(net)
    report["sampled"] = ops.multinomial(ops.ones(100) / 100, 8).asnumpy().tolist()
    ctx.load_state("random", net)
    report["resumed"] = masks(net)
    recomputed = sharded(recompute="Mlp")
    results = []
    for each in (net, recomputed):
        ctx.load_state("random", each)
        results.append(gradients(each))
    report["recomputed"] = max(float((a - b).abs().max()) for a, b in zip(*results, strict=True))
    return report


def misuse():
    early = Mlp()
    optimizer = nn.SGD(early.trainable_params())
    report = {"early": refusal(lambda: ctx.shard(early, msctx.Policy(STYLES, state="zero3")))}
    report["unchanged"] = early.up.weight is optimizer.parameters[0]
    net = sharded(state="zero3")
    optimizer = nn.Lamb(net.trainable_params(), 0.1)
    report["lamb"] = refusal(lambda: gradients(net))
    net = sharded()
    net.added = nn.Dense(2, 2)
    report["added"] = refusal(lambda: gradients(net))
    branches = ctx.shard(nn.CellList([nn.Dense(8, 8), nn.Dense(8, 8)]), msctx.Policy())
    one_branch = ms.grad(lambda x: branches[ctx.coordinates["dp"]](x).sum(), None, branches.trainable_params())
    report["branches"] = [float(each[0]) for each in one_branch(ms.Tensor(X))[1::2]]
    hooked = ctx.shard(nn.Dense(8, 8), msctx.Policy())
    hooked.bias.register_hook(ops.square)
    gradient_of = ms.grad(lambda: hooked(ms.Tensor(X)).sum() * (1 + ctx.coordinates["dp"]), None, hooked.bias)
    report["hooked"] = float(gradient_of()[0])
    added = ctx.shard(Squared(), msctx.Policy()).weight  # a sum gives both of its terms one tensor as their gradient
    scale = ops.full(X.shape, 1.0 + ctx.coordinates["dp"])
    of_input, of_weight = ms.grad(lambda x: ((x + added) * scale).sum(), 0, added)(ms.Tensor(X))
    report["aliased"] = [float(of_input[0, 0] / scale[0, 0]), float(of_weight[0, 0])]
    net = Mlp()
    net.scale = ms.Parameter(ops.ones(1), "scale", requires_grad=False)
    ctx.shard(net, msctx.Policy(STYLES)).scale.requires_grad = True
    report["unfrozen"] = refusal(lambda: gradients(net))
    outer = nn.SequentialCell(sharded()).set_train(False)
    before = outer(ms.Tensor(X))
    report["nested"] = float((ctx.shard(outer, msctx.Policy(state="zero3"))(ms.Tensor(X)) - before).abs().max()) < 1e-6
    report["uneven"] = refusal(lambda: ctx.split_data([1, 2, 3]))
    report["gathered"] = ctx.gather(ctx.split_data(np.arange(5), drop_remainder=True)).asnumpy().tolist()
    return report


def damaged(name, net, damage):
    if ctx.is_main_process:
        damage(Path(shutil.copytree("good", name)))
    ctx.barrier()
    return refusal(lambda: ctx.load_state(name, net))


def flip_a_weight(folder):
    path = next(folder.glob("rank_1-*"))
    data = bytearray(path.read_bytes())
    data[8 + int.from_bytes(data[:8], "little")] ^= 1
    path.write_bytes(data)


def edit_the_index(old, new):
    return lambda folder: (folder / "msctx_state.json").write_text(
        Path("good/msctx_state.json").read_text().replace(old, new)
    )


def states():
    net = sharded(state="zero3")
    extra = {"step": np.int64(7), "best": (0.5, float("inf")), "note": "检查点"}
    ctx.save_state("good", net, extra=extra)
    other = sharded(state="zero3")
    before = other.up.weight.asnumpy().copy()
    report = {
        "flipped": damaged("flipped", other, flip_a_weight),
        "missing": damaged("missing", other, lambda folder: next(folder.glob("rank_1-*")).unlink()),
        "edited": damaged("edited", other, edit_the_index('"step": 7', '"step": 8')),
        "newer": damaged("newer", other, edit_the_index('"version": 1', '"version": 2')),
        "absent": refusal(lambda: ctx.load_state("absent", other)),
        "wider": refusal(lambda: ctx.load_state("good", sharded(64))),
        "optimizer": refusal(lambda: ctx.load_state("good", other, nn.Momentum(other.trainable_params(), 0.1, 0.9))),
        "bad_extra": refusal(lambda: ctx.save_state("good", other, extra={1: ctx.rank_id and object()})),
        "untouched": bool((before == other.up.weight.asnumpy()).all()),
    }
    report["extra"] = ctx.load_state("good", other)
    report["loaded"] = bool((net.up.weight.asnumpy() == other.up.weight.asnumpy()).all())
    return report


def from_files():
    ms.set_seed(5)
    whole = Mlp()
    tensors = {
        name.replace("gamma", "weight").replace("beta", "bias"): each.asnumpy()
        for name, each in whole.parameters_and_names()
    }
    with ctx.main_process_first():
        if ctx.is_main_process:
            Path("model").mkdir()
            files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
            for file in set(files.values()):
                save_file({name: each for name, each in tensors.items() if files[name] == file}, f"model/{file}")
            Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with no_init_parameters():
        net = Mlp()
    lazy, policy = net.up.weight, msctx.Policy(STYLES, state="zero3")
    net = ctx.shard(net, policy, weights="model")
    half = ctx.shard(Mlp(), policy | msctx.Policy(compute_dtype="float16"), weights="model")
    expected = whole(ms.Tensor(X))
    return {
        "never_made": bool(lazy.has_init),
        "gap": float((net(ms.Tensor(X)) - expected).abs().max()),
        "wider": refusal(lambda: ctx.shard(Mlp(64), policy, weights="model")),
        "half": [str(each.dtype) for each in (half(ms.Tensor(X)), half.up.weight, gradients(half)[0])],
        "half_gap": max(
            float((a - b).abs().max() / b.abs().max()) for a, b in zip(gradients(half), gradients(net), strict=True)
        ),
    }


class Squared(nn.Cell):
    """Has no matrix product, which the CPU lacks in bfloat16."""

    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(X)

    def construct(self, x):
        return x * self.weight * self.weight


def bfloat16():
    if mindspore_release() < (2, 9):  # whose CPU cannot even multiply in it
        return None
    net = ctx.shard(Squared(), msctx.Policy(state="zero3", compute_dtype="bfloat16"))
    gradient = ms.grad(lambda x: net(x).float().sum(), None, net.weight)(ms.Tensor(X))
    expected = 2 * net.weight.asnumpy() ** 2
    gap = float(np.abs(gradient.asnumpy() / expected - 1).max())
    return {"types": [str(each.dtype) for each in (net(ms.Tensor(X)), net.weight, gradient)], "gap": gap}


ctx = msctx.build_context()
logging.getLogger("msctx").setLevel(logging.WARNING)
report = {part.__name__: part() for part in (random_numbers, states, from_files, misuse, bfloat16)}
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
