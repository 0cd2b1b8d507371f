"""Small exchanges among all ranks. They use float32, the one type that every backend can reduce."""

from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore.communication import GlobalComm

from msctx.sharding.roll_call import roll_call


def sum_over_ranks(values: Sequence[float]) -> list[float]:
    total = ops.AllReduce(group=GlobalComm.WORLD_COMM_GROUP)(ms.Tensor(values, ms.float32))
    return list(total.asnumpy().tolist())


def gather_bytes(data: bytes) -> list[bytes]:
    """Each rank's bytes, in the order of the ranks."""
    lengths = roll_call(len(data))
    padded = np.frombuffer(data.ljust(max(*lengths, 1)), np.uint8)
    gathered = ops.AllGather(group=GlobalComm.WORLD_COMM_GROUP)(ms.Tensor(padded, ms.float32))
    rows = gathered.asnumpy().astype(np.uint8).reshape(len(lengths), -1)
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
