"""One of two ranks: each layer class of MindSpore that has parameters, under each state, beside an unsharded twin."""

import inspect
import json
import logging
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops

import msctx
from msctx.sharding.cells import tensors_in
from msctx.sharding.placement import placement_of

ROWS, SERIES, IMAGE, VOLUME = (4, 4), (4, 4, 4), (4, 4, 4, 4), (4, 4, 4, 4, 4)
BY_DIMS = {"1d": SERIES, "2d": IMAGE, "3d": VOLUME}
BATCH_FIRST = {"batch_first": True}
SMALL = {"dim_feedforward": 8, "dropout": 0.0, **BATCH_FIRST}
# By class: its arguments, its keywords, and the shapes of its inputs.
LAYERS = {
    **{f"Conv{n}{end}": ((4, 4, 3), {}, [shape]) for n, shape in BY_DIMS.items() for end in ("", "Transpose")},
    **{f"{kind}Norm{n}": ((4,), {}, [shape]) for n, shape in BY_DIMS.items() for kind in ("Batch", "Instance")},
    **{name: ((4, 4), BATCH_FIRST, [SERIES]) for name in ("RNN", "GRU", "LSTM")},
    **{name: ((4, 4), {}, [ROWS, ROWS]) for name in ("RNNCell", "GRUCell", "LSTMCell")},
    **{name: ((4, 4), {}, [ROWS]) for name in ("Dense", "Linear")},
    "Embedding": ((4, 4), {}, ["ids"]),
    "EmbeddingLookup": ((4, 4), {"sparse": False, "target": "DEVICE"}, ["ids"]),
    "ConvTranspose2d": ((4, 4, 3), {}, [IMAGE]),
    "BiDense": ((4, 4, 4), {}, [ROWS, ROWS]),
    "PReLU": ((4,), {}, [ROWS]),
    "LayerNorm": (((4,),), {}, [ROWS]),
    "GroupNorm": ((2, 4), {}, [IMAGE]),
    "MultiheadAttention": ((4, 2), BATCH_FIRST, [SERIES] * 3),
    "TransformerEncoderLayer": ((4, 2), SMALL, [SERIES]),
    "TransformerDecoderLayer": ((4, 2), SMALL, [SERIES] * 2),
    "Transformer": ((4, 2, 1, 1), SMALL, [SERIES] * 2),
}


def noise(seed, shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def made(kind, seed):
    arguments, keywords, _ = LAYERS[kind.__name__.removesuffix("Ext")]
    layer = kind(*arguments, **keywords)
    for number, each in enumerate(layer.trainable_params()):
        each.set_data(ms.Tensor(noise([seed, number], each.shape) / 2, each.dtype))
    # Only these two kinds of BatchNorm take their statistics over all ranks.
    return layer.set_train(kind.__name__ != "BatchNorm3d")


def inputs_of(layer, part):
    shapes = LAYERS[type(layer).__name__.removesuffix("Ext")][2]
    arrays = [np.arange(4, dtype=np.int32) if each == "ids" else noise(n, each) for n, each in enumerate(shapes)]
    inputs = [ms.Tensor(part(each)) for each in arrays]
    if isinstance(layer, nn.LSTMCell):
        inputs[1] = (inputs[1], inputs[1])
    return inputs


def results(layer, part, count):
    inputs = inputs_of(layer, part)

    def loss_of():
        output = tensors_in(layer(*inputs))[0]
        return ops.sin(output).sum() / count, output

    weights = layer.trainable_params()
    (_, output), gradients = ms.value_and_grad(loss_of, None, weights, has_aux=True)()
    return output.asnumpy(), [placement_of(a).joined(b).asnumpy() for a, b in zip(weights, gradients, strict=True)]


def gap(kind):
    try:  # without gradients, since a failure among those spoils MindSpore's state for the layers after it
        tensors_in(made(kind, 0)(*inputs_of(made(kind, 0), lambda each: each)))[0].asnumpy()
    except RuntimeError:
        return "does not run on the CPU"
    output, gradients = results(made(kind, 0), lambda each: each, 2)
    gaps = []
    for state in ("no_shard", "zero2", "zero3", "model"):
        ctx.save_state("state", ctx.shard(made(kind, 0), msctx.Policy(state=state)))
        layer = ctx.shard(made(kind, 1), msctx.Policy(state=state))
        ctx.load_state("state", layer)
        own, averaged = results(layer, ctx.split_data, 1)
        pairs = [(own, ctx.split_data(output)), *zip(averaged, gradients, strict=True)]
        assert all(a.shape == b.shape for a, b in pairs), (kind, state, [(a.shape, b.shape) for a, b in pairs])
        gaps += [float(np.abs(a - b).max() / max(np.abs(b).max(), 1)) for a, b in pairs]
    return max(gaps)


def makes_parameters(kind):
    sources = (inspect.getsource(each) for each in kind.__mro__ if issubclass(each, nn.Cell) and each is not nn.Cell)
    return any("Parameter(" in source for source in sources)


ctx = msctx.build_context()
logging.getLogger("msctx").setLevel(logging.ERROR)
report = {}
for prefix, module in (("nn", nn.layer), ("mint.nn", mint.nn)):
    for name, kind in inspect.getmembers(module, lambda each: inspect.isclass(each) and issubclass(each, nn.Cell)):
        if name in LAYERS or makes_parameters(kind):
            report[f"{prefix}.{name}"] = gap(kind) if name.removesuffix("Ext") in LAYERS else "is not tried"
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
