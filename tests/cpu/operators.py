"""The operators that MindFormers' models use and that MindSpore has only for Ascend, written with the CPU's."""

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore.ops import auto_generate as primitives

_native_cast = ops.Cast.__call__
_native_batch_matmul = primitives.BatchMatMul.__call__


def rms_norm(operator, x, weight):
    scale = ops.rsqrt(ops.ReduceMean(keep_dims=True)(x * x, -1) + operator.epsilon)
    return x * scale * weight, scale


def attention(
    operator, query, key, value, real_shift=None, drop_mask=None, padding_mask=None, attn_mask=None, *_, **__
):
    group = query.shape[1] // key.shape[1]
    heads = ms.Tensor(np.arange(query.shape[1]) // group)
    key, value = ops.gather(key, heads, 1), ops.gather(value, heads, 1)
    scores = ops.BatchMatMul(transpose_b=True)(query, key) * operator.scale_value
    if attn_mask is not None:
        scores = scores - 1e30 * attn_mask.astype(scores.dtype)
    return None, None, None, ops.BatchMatMul()(ops.softmax(scores, -1), value)


def batch_matmul(operator, left, right):
    if right.ndim < left.ndim:
        right = right.broadcast_to(left.shape[:-2] + right.shape[-2:])
    return _native_batch_matmul(operator, left, right)


def cast(operator, x, dtype):
    return _native_cast(operator, x, ms.float32 if dtype in (ms.float16, ms.bfloat16) else dtype)


def split_with_size(_, x, sizes, dim=0):
    starts = np.cumsum([0, *sizes]).tolist()
    return tuple(x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False))


def overflow_status(_cell, _status, gradients):
    return ms.Tensor(any(not np.isfinite(each.asnumpy()).all() for each in gradients))


REPLACEMENTS = {
    primitives.RmsNorm: rms_norm,
    primitives.FlashAttentionScore: attention,
    primitives.BatchMatMul: batch_matmul,
    ops.Cast: cast,
    primitives.SplitWithSize: split_with_size,
    ops.Morph: lambda operator, *inputs: operator.__morph_fn__(*inputs),
    ops.MoveTo: lambda _, x, *__: x,
    primitives.Outer: lambda _, column, row: column[:, None] * row[None, :],
    primitives.IndexSelect: lambda _, x, dim, index: ops.gather(x, index, dim),
    primitives.ZerosLikeExt: lambda _, x, dtype=None: ops.zeros(x.shape, dtype or x.dtype),
    primitives.OneHotExt: lambda operator, x, depth, on, off: ops.one_hot(
        x, depth, on.float(), off.float(), operator.axis
    ),
}


def install():
    """The job is built in graph mode, which chooses the model's class, and is then run eagerly."""
    for primitive, replacement in REPLACEMENTS.items():
        primitive.__call__ = replacement
    ms.mint.nn.functional.embedding = lambda ids, table: ops.gather(table, ids, 0)
    ms.nn.TrainOneStepWithLossScaleCell.get_overflow_status = overflow_status
    train = ms.Model.train

    def train_eagerly(*args, **kwargs):
        ms.set_context(mode=ms.PYNATIVE_MODE)
        ms.runtime.launch_blocking()
        return train(*args, **kwargs)

    ms.Model.train = train_eagerly
