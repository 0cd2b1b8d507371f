"""Makes sure that ranks which gather weights together gather the same ones.

Each rank sends two more numbers with its slices, which say whose they are. So the check needs no exchange of its own.
"""

from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import ops

from msctx.diagnostics import SetupError
from msctx.sharding.axis import Axis, Tensor, is_simulated, on_cpu
from msctx.sharding.placement import Parameter
from msctx.sharding.state.tensor_files import to_array

_BASE = 256  # bfloat16 holds the whole numbers up to it
_REMEDY = (
    "Under ZeRO all ranks must run the same units. Name the cell that chooses among them as one unit, as in "
    "`Policy(state='zero3', units=[Encoder])`, or let it choose with NumPy's random numbers, which all ranks share"
)


class Tags:
    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._numbers: dict[int, int] = {}
        self._paths: list[str] = []
        self._tensors: dict[tuple[int, Any], Tensor] = {}
        self._unread: list[Tensor] = []

    def name(self, parameter: Parameter, path: str) -> None:
        if id(parameter) not in self._numbers:
            self._numbers[id(parameter)] = len(self._paths)
            self._paths.append(path or "the network")

    def joined(self, parts: list[Tensor], first: Parameter, cast: Callable[[Tensor], Tensor]) -> Tensor:
        """Every rank's parts, in one row each. `first` is the parameter that the first part is of."""
        number = self._numbers[id(first)]
        key = number, first.dtype
        if key not in self._tensors:
            self._tensors[key] = ms.Tensor([divmod(number % _BASE**2, _BASE)], first.dtype)
        try:
            rows = self._axis.join(cast(ops.cat([*parts, self._tensors[key]], 1)), 0)
            if on_cpu():  # where nothing is gained by running ahead
                self._refuse_if_mixed(to_array(rows)[:, -2:])
            elif not is_simulated():
                self._unread.append(rows[:, -2:].astype(ms.float32) * 1)
        except RuntimeError as error:
            if "AllGather" not in str(error) and "AllReduce" not in str(error):
                raise
            cause = "another rank has ended, or gathers weights of another size"
            raise SetupError(f"cannot gather the weights of {self._paths[number]}: {cause}. {_REMEDY}") from error
        return rows

    def compare(self) -> None:
        """Reading waits for the device, so it is done once for each call of the network."""
        unread = self._unread
        self._unread = []
        if unread:
            for tags in ops.stack(unread).asnumpy():
                self._refuse_if_mixed(tags)

    def _refuse_if_mixed(self, tags: Any) -> None:
        numbers = dict.fromkeys(high * _BASE + low for high, low in tags.astype(float).tolist())
        if len(numbers) > 1:
            paths = (self._paths[int(each)] if each in range(len(self._paths)) else "another cell" for each in numbers)
            raise SetupError(
                f"the ranks have parted ways: at the same moment they ran {' and '.join(paths)}. {_REMEDY}"
            )
