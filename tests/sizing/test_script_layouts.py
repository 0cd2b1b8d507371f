"""The arithmetic that turns a few profiles of a script into its other layouts."""

from msctx.sizing.cluster import CLUSTERS
from msctx.sizing.script import NetworkDetail, NetworkUse, StepMemory, StepProfile
from msctx.sizing.script_layouts import LayoutModel

WHOLE, KEPT, WORKING, RANKS = 8000, 5000, 100, 8


def profile(state, share):
    """The script holds the last step's gradients, beside the weights and Adam's two moments."""
    detail = NetworkDetail("body", False, (), 4, 1e9, WHOLE, WHOLE, WHOLE)
    network = NetworkUse("body", WHOLE // 4, 1, 1, state, 0, share, share, 2 * share, KEPT, detail)
    return StepProfile([network], 3e9, 0, 0, [], 1, StepMemory(4 * share, 4 * share + KEPT + WORKING, 4 * share))


def test_each_state_holds_what_zero_says():
    probes = {(1, False): profile("zero3", WHOLE // RANKS)}
    model = LayoutModel(profile("no_shard", WHOLE), probes, RANKS, CLUSTERS["910B3"])
    layouts = {each.choices[0].state: each for each in model.layouts()}
    assert {state: each.peak - WORKING for state, each in layouts.items()} == {
        "no_shard": 4 * WHOLE + WHOLE,  # the new gradients outweigh the activations
        "zero2": 4 * WHOLE / RANKS + KEPT + WHOLE,
        "zero3": 4 * WHOLE / RANKS + KEPT,
    }
    assert layouts["no_shard"].step_seconds == layouts["zero2"].step_seconds < layouts["zero3"].step_seconds
    assert {each.global_batch for each in layouts.values()} == {4 * RANKS}
