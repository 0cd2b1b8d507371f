"""PyNative training: memory while loading and saving, memory under ZeRO, and the time of a data-parallel step."""

import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.sharding.cluster import reports_of
from tests.support import rehearse, write_yaml

RANK = Path(__file__).with_name("training_rank.py")


def files():
    with tempfile.TemporaryDirectory() as folder:
        shapes = {"weight": (2048, 2048), "bias": (2048,)}
        tensors = {f"{n}.{name}": np.ones(shape, np.float32) for n in range(16) for name, shape in shapes.items()}
        save_file(tensors, f"{folder}/whole.safetensors")
        ranks = reports_of(Path(folder), RANK, "files", dp=4)
    share = ranks[0].pop("share")
    layer = ranks[0].pop("layer")
    for name in ranks[0]:
        peak = max(rank[name] for rank in ranks)
        print(f"{name}: {peak:.0f} MiB at most, for a share of {share:.0f}: {(peak - layer) / share:.2f} and one layer")


def zero():
    job = {"use_parallel": True, "context": {"mode": 1}, "parallel_config": {"data_parallel": 4}}
    unsharded = 16 * 32 * 2048 * 2049 / 2**20  # a weight, its gradient and two moments
    with tempfile.TemporaryDirectory() as folder:
        path = write_yaml(Path(folder, "job.yaml"), job | {"parallel": {"parallel_mode": "STAND_ALONE"}})
        for state in ("no_shard", "zero2", "zero3"):
            (rank,) = rehearse(folder, path, "--memory", "--", RANK, "peak", state)
            assert rank["passed"], rank
            peak = rank["peak_mib"]
            print(f"{state} on 4 ranks: a peak of {peak} MiB, {peak / unsharded:.2f} of {unsharded:.0f}")


def step():
    options = {"dp": 2, "jit": True, "settings": ["parallel.parallel_mode=DATA_PARALLEL"]}
    for blocking in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = reports_of(Path(folder), RANK, "step", blocking=blocking, **options)[0].values()
        print(f"pynative_synchronize: {blocking}")
        print(f"  a step: {ours:.3f} s, and {theirs:.3f} s with DistributedGradReducer: {ours / theirs:.2f}")


def checks():
    with tempfile.TemporaryDirectory() as folder:
        usual, checked, unchecked, share = reports_of(Path(folder), RANK, "checks", dp=2)[0].values()
    mean = usual * (1 - share) + checked * share
    print(f"a ZeRO-3 step: {usual:.4f} s, {checked:.4f} s when its copies are compared, {unchecked:.4f} s unchecked")
    print(f"over the first 1,000 steps: {mean / unchecked - 1:+.1%}")
