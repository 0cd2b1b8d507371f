"""Stands in for the compile that MindFormers needs before it loads the weights of a sharded job.

The loader asks the compiler which parameters to fill. So MindSpore compiles a graph that only reads each parameter,
and writes its strategy by its own rules, such as `only_trainable_params`. That takes seconds for any model.
"""

from collections.abc import Sequence
from typing import Any

import mindspore
from mindspore import ParameterTuple, Tensor, nn, ops


class _ReadsParameters(nn.Cell):  # type: ignore[misc]
    def __init__(self, parameters: Sequence[Any]) -> None:
        super().__init__(auto_prefix=False)
        self.weights = ParameterTuple(parameters)
        self.negate = ops.Neg()
        self.hyper_map = ops.HyperMap()

    def construct(self, _batch: Any) -> Any:
        return self.hyper_map(self.negate, self.weights)

    def init_parameters_data(self, auto_parallel_mode: bool = False) -> dict[Any, Any]:
        return {}


def compile_probe(network: Any) -> None:
    """Every parameter stays whole and in one stage, so that one rank counts the whole model."""
    mindspore.set_auto_parallel_context(pipeline_stages=1, enable_parallel_optimizer=False, dataset_strategy=((1,),))
    probe = _ReadsParameters(list(network.get_parameters()))
    probe.set_train()
    probe.compile(Tensor([0.0]))
    network.compile_phase = probe.compile_phase  # by which the newer format's loader finds the layouts
