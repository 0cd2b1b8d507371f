"""Lets mindone's models run on a CPU, by writing with `ops` the `mint` functions that have no kernel there.

Call `install()` before mindone is imported. On Ascend it is not needed.
"""

import mindspore as ms
import numpy as np
from mindspore import mint, ops


def layer_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    deviation = x - x.mean(-1, True)
    result = deviation / ops.sqrt(deviation.square().mean(-1, True) + eps)
    if weight is not None:
        result = result * weight
    return result if bias is None else result + bias


def rms_norm(x, gamma, epsilon=1e-6):
    factor = ops.rsqrt(x.square().mean(-1, True) + epsilon)
    return x * factor * gamma, factor


def pad(x, widths, mode="constant", value=0.0):
    for number, width in enumerate(widths):
        if width:
            dim = x.ndim - 1 - number // 2
            filling = ops.full((*x.shape[:dim], width, *x.shape[dim + 1 :]), value or 0, dtype=x.dtype)
            if mode == "replicate":
                filling = ops.gather(x, ms.Tensor([(x.shape[dim] - 1) * (number % 2)] * width), dim)
            x = ops.cat([x, filling] if number % 2 else [filling, x], dim)
    return x


def convolution(self, x):
    padding = [self.padding] * (x.ndim - 2) if isinstance(self.padding, int) else self.padding
    x = pad(x, [width for width in reversed(padding) for _ in range(2)])
    convolve = ops.conv2d if x.ndim == 4 else ops.conv3d
    return convolve(x, self.weight, self.bias, tuple(self.stride), dilation=tuple(self.dilation), groups=self.groups)


def dropout(x, p=0.5, training=True, inplace=False):
    return ops.dropout(x, p, training) if p else x


def arange(start=0, end=None, step=1, *, dtype=None):
    start, end = (0, start) if end is None else (start, end)
    numbers = np.arange(*(bound.item() if isinstance(bound, ms.Tensor) else bound for bound in (start, end, step)))
    return ms.Tensor(numbers, dtype or (ms.float32 if numbers.dtype.kind == "f" else ms.int64))


def repeat_interleave(x, repeats, dim=None, output_size=None):
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim)
    return ops.gather(x, ms.Tensor(np.arange(x.shape[dim]).repeat(repeats)), dim)


def interpolate_nearest(x, scale_factor, mode="nearest"):
    factors = scale_factor if isinstance(scale_factor, tuple) else [scale_factor] * (x.ndim - 2)
    for dim, factor in enumerate(factors, 2):
        x = repeat_interleave(x, int(factor), dim)
    return x


def clone(x):
    return ops.logical_or(x, x) if x.dtype == ms.bool_ else x * 1


def flash_attention(head_num, scale_value=1.0, input_layout="BNSD", **_):
    """Without masks, and in float32."""

    def attend(*tensors):
        query, key, value = (each.float().swapaxes(1, 1 + (input_layout == "BSND")) for each in tensors[:3])
        output = ops.softmax(query @ key.swapaxes(2, 3) * scale_value) @ value
        statistics = ops.ones((*query.shape[:3], 8))
        return statistics, statistics, None, output.swapaxes(1, 1 + (input_layout == "BSND"))

    return attend


def install():
    ops.operations.nn_ops.FlashAttentionScore = flash_attention
    functional = mint.nn.functional
    functional.layer_norm = layer_norm
    functional.dropout = dropout
    functional.pad = pad
    functional.gelu = lambda x, approximate="none": ops.gelu(x, approximate)
    functional.normalize = lambda x, p=2, dim=1, eps=1e-12: x / ops.sqrt(x.square().sum(dim, keepdim=True) + eps**2)
    mint.nn.Conv2d.construct = mint.nn.Conv3d.construct = convolution
    mint.nn.Dropout.construct = lambda self, x: dropout(x, self.p, self.training)
    mint.nn.Embedding.construct = lambda self, ids: ops.gather(self.weight, ids, 0)
    mint.nn.GELU.construct = lambda self, x: ops.gelu(x)
    mint.nn.LayerNorm.construct = lambda self, x: layer_norm(x, None, self.weight, self.bias, self.eps)
    mint.addmm = lambda bias, x, weight: x @ weight + bias
    mint.baddbmm = lambda bias, left, right, beta=1, alpha=1: (left @ right) * alpha + (bias * beta if beta else 0)
    mint.bmm = ops.matmul
    mint.multinomial = lambda weights, num_samples, **_: ops.multinomial(weights, num_samples)
    mint.outer = lambda column, row: column[:, None] * row[None]
    mint.randn = lambda *shape, dtype=None, generator=None: ops.randn(*shape, dtype=dtype)
    mint.stack = lambda tensors, dim=0: ops.cat([each.unsqueeze(dim) for each in tensors], dim)
    mint.meshgrid = lambda *rows, indexing: [
        ms.Tensor(each) for each in np.meshgrid(*map(ms.Tensor.asnumpy, rows), indexing=indexing)
    ]
    mint.arange = arange
    ops.rms_norm = rms_norm
    mint.clone = ms.Tensor.clone = clone
    ms.Tensor.repeat_interleave = repeat_interleave
    ms.Tensor.masked_fill_ = lambda x, mask, value: x.copy_(ops.where(mask, ops.full_like(x, value), x))
