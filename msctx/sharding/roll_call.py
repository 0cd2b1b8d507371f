"""Before a step that needs every rank, the ranks tell each other which step that is.

All these exchanges are alike, so ranks that have parted ways still meet in one, and each raises the same error.
"""

from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum

import mindspore as ms
from mindspore import ops
from mindspore.communication import GlobalComm

from msctx.diagnostics import SetupError
from msctx.host.cpulist import format_list
from msctx.sharding.axis import is_simulated, uncast

ON_WAITING: list[Callable[[], None]] = []  # each is told that this rank is about to wait for all the others


class Collective(IntEnum):
    """A number that is not negative stands for EXCHANGE, and is the length of what the rank will send."""

    EXCHANGE = 0
    BARRIER = -1
    FORWARD = -2
    BACKWARD = -3


_DOING = {
    Collective.EXCHANGE: "gathers a value or saves",
    Collective.BARRIER: "waits in a barrier",
    Collective.FORWARD: "runs the network",
    Collective.BACKWARD: "computes gradients",
}


def announce_waiting() -> None:
    for listener in ON_WAITING:
        listener()


def roll_call(number: int) -> list[int]:
    """Returns each rank's number. It goes as float32, the one type that every backend can exchange."""
    if is_simulated():
        return [number]
    announce_waiting()
    with ms._no_grad(), uncast():
        gathered = ops.AllGather(group=GlobalComm.WORLD_COMM_GROUP)(ms.Tensor([divmod(number, 2**16)], ms.float32))
    numbers = [int(high) * 2**16 + int(low) for high, low in gathered.asnumpy().tolist()]
    ranks = defaultdict(list)
    for rank, each in enumerate(numbers):
        ranks[Collective(min(each, 0))].append(rank)
    if len(ranks) > 1:
        doing = ", while ".join(f"rank {format_list(those)} {_DOING[step]}" for step, those in ranks.items())
        raise SetupError(
            f"the ranks have parted ways: {doing}. Give each the same number of batches, as `ctx.data_shard` does, "
            "and drop its padding with `ctx.gather(..., total=)`. To run the network on some ranks only, let all "
            "enter `with ctx.full_parameters(net)` first"
        )
    return numbers
