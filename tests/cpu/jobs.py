"""Tiny jobs that MindFormers' real trainer runs on the CPU."""

import json
import os
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from msctx import api
from msctx.authoring.search.probe_config import write_corpus
from msctx.config import load_config
from msctx.config.tree import nested
from tests.authoring.folders import WORDS, shapes_of, write_folder
from tests.support import MODEL, ROOT, output_of, python, write_yaml

ON_THE_CPU = {
    "PYTHONPATH": f"{ROOT / 'tests/cpu/site'}:{ROOT}:{os.environ.get('PYTHONPATH', ROOT)}",
    "OMP_NUM_THREADS": "1",
}
TINY = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 32, "num_attention_heads": 4, "head_dim": 16}
TINY |= {"num_key_value_heads": 2}


def write_model(parent, family="qwen3", **changes):
    """With weights that are large enough for a mistake to show in the logits."""
    experts = {"moe_intermediate_size": 32} if family == "qwen3_moe" else {}
    folder = write_folder(parent, family, **TINY | experts | changes)
    draw = np.random.default_rng(0)
    tensors = {}
    for name, shape in shapes_of(json.loads((folder / "config.json").read_text())):
        around = 1 if "norm" in name else 0
        tensors[name] = draw.normal(around, 0.15, shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_init_job(folder, family="qwen3", task="finetune", *, name="job.yaml", steps=12, length=64, **sizes):
    """What `init` writes for a tiny model on one card."""
    model = write_model(folder, family, **sizes)
    data = _write_corpus(folder) if task == "pretrain" else write_records(folder, 2 * steps)
    options = {"task": task, "world_size": 1, "global_batch": 2, "seq_length": length, "graph_mode": True}
    api.init(model, output=folder / name, data=data, force=True, **options)
    return folder / name


def write_job(folder, name="job.yaml", *, family="qwen3", task="finetune", steps=12, ranks=1, changes=(), **sizes):
    """What `init` writes, with the few changes that the CPU needs."""
    path = write_init_job(folder, family, task, name=name, steps=steps, **sizes)
    samples = {"train_dataset.data_loader.sizes": [2 * steps, 0, 0]} if task == "pretrain" else {}
    return move_to_the_cpu(path, ranks, samples | dict(changes))


def move_to_the_cpu(path, ranks=1, changes=()):
    tree = load_config(path).to_dict()
    on_cpu = {
        "use_parallel": ranks > 1,
        "auto_trans_ckpt": False,
        "context.device_target": "CPU",
        "parallel": {"parallel_mode": 0, "gradients_mean": True},
        "parallel_config.data_parallel": ranks,
        "runner_config.sink_mode": False,
        "runner_config.batch_size": 2 // ranks,
        "runner_config.gradient_accumulation_steps": 1,
        "lr_schedule.learning_rate": 0.001,
    }
    on_cpu |= {
        f"{MODEL}.{key}": "float32" for key, value in tree["model"]["model_config"].items() if value == "bfloat16"
    }
    return write_yaml(path, nested(on_cpu | dict(changes), onto=tree))


def write_records(folder, count):
    draw = np.random.default_rng(1)
    words = (" ".join(draw.choice(WORDS[:7], size)) for _ in range(count) for size in (4, 8, 6, 7, 8, 4))
    records = [{"instruction": prompt, "output": next(words)} for prompt in words]
    (folder / "data.json").write_text(json.dumps(records))
    return folder / "data.json"


def _write_corpus(folder):
    write_corpus(folder, TINY["vocab_size"])
    return folder / "corpus.bin"


def numbers_of(*jobs):
    """Takes pairs of a config and its model's folder."""
    _in_forks("numbers", *(word for job in jobs for word in job), cwd=jobs[0][0].parent)
    return [json.loads(Path(f"{config}.numbers.json").read_text()) for config, _ in jobs]


def trained(*configs):
    """Returns what MindFormers' trainer recorded of each job's steps."""
    _in_forks("train", *configs, cwd=configs[0].parent)
    for config in configs:
        assert Path(f"{config}.steps.npz").exists(), Path(f"{config}.log").read_text()[-3000:]
    return [np.load(f"{config}.steps.npz") for config in configs]


def _in_forks(*words, cwd):
    result = python("-m", "tests.cpu.forks", *words, cwd=cwd, env=ON_THE_CPU, timeout=1500)
    assert result.returncode == 0, output_of(result)
