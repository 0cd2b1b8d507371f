"""Unpacking a bucket, which has code of its own on the CPU."""

import mindspore as ms
import pytest
from mindspore import ops

from msctx.sharding import axis


@pytest.mark.parametrize("on_cpu", [True, False], ids=["the CPU's code", "a device's code"])
@pytest.mark.parametrize("shape", [(8,), (1, 8)])
def test_each_mean_has_its_parts_shape_and_type(monkeypatch, on_cpu, shape):
    monkeypatch.setattr(axis, "_on_cpu", lambda: on_cpu)
    parts = [ops.ones((2, 2)), ms.Tensor(1.0, ms.float32), ops.ones(3, ms.float16)]
    means = axis.unpacked_means(ops.arange(0.0, 32.0, 4.0).reshape(shape), parts, 4)
    assert [mean.asnumpy().tolist() for mean in means] == [[[0, 1], [2, 3]], 4, [5, 6, 7]]
    assert [mean.dtype for mean in means] == [part.dtype for part in parts]
