"""Unpacking a bucket, which has code of its own on the CPU. It runs apart, since it starts MindSpore's runtime."""

from tests.support import output_of, python

CODE = """
from itertools import product
import mindspore as ms
from mindspore import ops
from msctx.sharding import axis

parts = [ops.ones((2, 2)), ms.Tensor(1.0, ms.float32), ops.ones(3, ms.float16)]
for on_cpu, shape in product([True, False], [(8,), (1, 8)]):
    axis._on_cpu = lambda: on_cpu
    means = axis.unpacked_means(ops.arange(0.0, 32.0, 4.0).reshape(shape), parts, 4)
    assert [mean.asnumpy().tolist() for mean in means] == [[[0, 1], [2, 3]], 4, [5, 6, 7]]
    assert [mean.dtype for mean in means] == [part.dtype for part in parts]
"""


def test_each_mean_has_its_parts_shape_and_type_with_the_cpus_code_and_a_devices():
    result = python("-c", CODE)
    assert result.returncode == 0, output_of(result)
