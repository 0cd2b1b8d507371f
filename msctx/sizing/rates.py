"""How much of the data sheet a job gets. `python -m benchmarks fit` fits these to published runs."""

from dataclasses import dataclass

MEMORY_BANDWIDTH = 1.6e12  # bytes a second
EFFICIENCY = 0.7  # of the network between hosts, and of memory in a prediction, as in Huawei's own model


@dataclass(frozen=True)
class Rates:
    matrix: float = 0.77  # of the chip's peak
    attention: float = 0.26
    experts: float = 0.47
    node_links: float = 0.89
    touches: float = 1.5  # times that a kept tensor is read or written in a forward pass
    exposed: float = 0.68  # the share of the weights' and gradients' traffic that no computing hides
    layer_seconds: float = 1.2e-3  # for a layer's kernels in a forward pass, however small they are
    hand_over_seconds: float = 1.7e-3  # that a stage waits whenever it passes a micro batch on
    step_seconds: float = 0.048  # for the data, the norm, the overflow check and the callbacks


RATES = Rates()
