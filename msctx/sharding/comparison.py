"""Whether two results differ by more than rounding."""

from typing import Any

import mindspore as ms
import numpy as np

from msctx.sharding.axis import Tensor, is_simulated


def differ(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return True
    return not is_simulated() and gap(values(one), values(other)) > tolerance(one)


def values(tensor: Tensor) -> Any:
    return tensor.astype(ms.float32).asnumpy().copy()


def gap(one: Any, other: Any) -> float:
    """The gap is a share of their size. Infinities, as in a mask, count only where they are not in both."""
    finite = np.isfinite(one)
    if (finite != np.isfinite(other)).any():
        return 1.0
    one = one[finite].astype(np.float64)
    other = other[finite]
    return float(np.linalg.norm(one - other) / max(np.linalg.norm(one), np.linalg.norm(other), 1e-30))


def tolerance(tensor: Tensor) -> float:
    """Ascend computes some float32 operators at a lower precision."""
    if tensor.dtype in (ms.float16, ms.bfloat16):
        return 3e-2
    return 1e-4 if ms.get_context("device_target") == "CPU" else 3e-3
