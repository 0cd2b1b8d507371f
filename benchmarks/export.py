"""`export` of a save of some GiB, beside `cp` of the same file."""

import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.speed import MSCTX, compare, measure
from msctx import api
from msctx.config import load_config
from msctx.dialects import make_job
from msctx.huggingface.architecture import architecture_of
from msctx.huggingface.layouts import saved_weights
from msctx.huggingface.tensors import rounded
from msctx.huggingface.tokens import read_json
from msctx.system import headers
from tests.authoring.folders import write_folder
from tests.rules.files import write_safetensors

QWEN3_1_7B = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151936}
QWEN3_1_7B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}


def write_save(config, model, dtype):
    """One rank's, with no optimizer state, so that `cp` copies the weights alone."""
    job = make_job(load_config(config))
    weights = saved_weights(job, architecture_of(read_json(model / "config.json"), strict=False))
    prefix = job.config["callbacks"][-1]["prefix"]
    path = config.parent / f"output/checkpoint/rank_0/{prefix}_rank_0-100_1.safetensors"
    write_safetensors(path, {each.name: each.shape for each in weights}, dtype)
    values = np.random.default_rng(0).standard_normal(2**22, np.float32)
    with path.open("r+b") as file:
        for header in headers.safetensors(path).values():
            file.seek(header.start)
            np.resize(rounded(values, dtype), header.shape).tofile(file)
    os.sync()
    return path


def speed():
    for dtype in ("BF16", "F32"):
        with tempfile.TemporaryDirectory() as scratch:
            config = Path(scratch, "job.yaml")
            model = write_folder(config.parent, "qwen3", **QWEN3_1_7B)
            saves = {"output_dir": str(config.parent / "output")}
            api.init(model, task="finetune", world_size=1, output=config, overrides=saves)
            save = write_save(config, model, dtype)
            largest = max(header.size for header in headers.safetensors(save).values())
            print(f"{save.stat().st_size / 2**30:.1f} GiB in {dtype}; the largest tensor has {largest / 2**20:.0f} MiB")
            ours = measure(*MSCTX, "export", config, "--output", "out", "--dtype", "bfloat16", "--no-prove", runs=3)
            compare(ours, measure("cp", "--reflink=never", save, "copy", runs=3), "cp")
