"""What all ranks decide together. They exchange float32, the one type that every backend can reduce."""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore.communication import GlobalComm

from msctx.diagnostics import MsctxError, SetupError
from msctx.sharding import randomness
from msctx.sharding.axis import uncast
from msctx.sharding.roll_call import roll_call


@dataclass(frozen=True)
class Ranks:
    """A replica is the ranks that work on the same data. In a dry run there are no peers to ask."""

    rank: int
    replica: int
    replicas: int
    leaders: tuple[int, ...]  # one rank of each replica
    has_peers: bool

    def share(self, value: Any) -> list[Any]:
        """Returns each rank's value, which JSON must be able to hold."""
        data = json.dumps(value).encode()
        return [json.loads(each) for each in (gather_bytes(data) if self.has_peers else [data])]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on one rank it fails on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.share(str(error) if isinstance(error, MsctxError) else f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.share(None)):
            if failure is not None:
                raise SetupError(f"{failure} (found by rank {rank})")

    def align_random_numbers(self) -> None:
        """Makes one stream for each replica, all of which follow from rank 0's."""
        state = randomness.state()
        if state["mindspore"][0] is None:  # with no seed, each operator would seed itself
            state["mindspore"][0] = random.SystemRandom().randrange(1, 2**31 - 1)
        states = self.share(state)
        leader = states[self.leaders[self.replica] if self.has_peers else 0]
        randomness.set_state(leader | {"mindspore": states[0]["mindspore"]})
        if self.replica:
            randomness.branch(self.replica, states[0]["mindspore"])


def sum_over_ranks(values: Sequence[float]) -> list[float]:
    total = ops.AllReduce(group=GlobalComm.WORLD_COMM_GROUP)(ms.Tensor(values, ms.float32))
    return list(total.asnumpy().tolist())


def gather_bytes(data: bytes) -> list[bytes]:
    """Returns each rank's bytes, in the order of the ranks."""
    lengths = roll_call(len(data))
    padded = np.frombuffer(data.ljust(max(*lengths, 1)), np.uint8)
    with uncast():
        gathered = ops.AllGather(group=GlobalComm.WORLD_COMM_GROUP)(ms.Tensor(padded, ms.float32))
    rows = gathered.asnumpy().astype(np.uint8).reshape(len(lengths), -1)
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
