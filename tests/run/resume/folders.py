"""Folders as a job leaves them, with small saves under MindFormers' names."""

import json
import os
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from msctx import api
from msctx.config import load_config
from msctx.dialects import make_job
from msctx.run import starts
from msctx.run.folder import JobFolder
from msctx.run.record import Ending
from msctx.run.resume.choice import StartMode, choose
from msctx.system.messages import Messenger

DP, MP = "parallel_config.data_parallel", "parallel_config.model_parallel"


def save(folder, step, ranks=range(8), run="", batch=16, prefix="job", ending=None, tensors=(), **counters):
    files = []
    for rank in ranks:
        name = f"{prefix}_rank_{rank}{run}-{ending or f'{step}_1'}.safetensors"
        files.append(folder / f"output/checkpoint/rank_{rank}/{name}")
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        numbers = {"step_num": step, "global_batch_size": batch, **counters}
        content = {name: np.array(number, np.int32) for name, number in numbers.items()}
        content |= {name: np.zeros(shape, np.float32) for name, shape in {"w": 256, **dict(tensors)}.items()}
        save_file(content, files[-1])
        (files[-1].parent / "meta.json").write_text(json.dumps({"last_ckpt_file": files[-1].name}))
        (folder / "output/strategy").mkdir(exist_ok=True)
        (folder / f"output/strategy/ckpt_strategy_rank_{rank}.ckpt").write_text(f"strategy of {rank}")
    return files


def save_iteration(folder, step, **common):
    folder = folder / f"output/checkpoint/iteration_{step:08}"
    folder.mkdir(parents=True)
    names = [f"job-{part}-{rank:07}-0000002.safetensors" for part in ("model", "opt") for rank in (0, 1)]
    for name in names:
        save_file({"w": np.ones(256, np.float32)}, folder / name)
    (folder / "metadata.json").write_text(json.dumps({"storage_data": {name: [{"file_name": name}] for name in names}}))
    (folder / "common.json").write_text(json.dumps({"global_step": step, **common}))
    return [folder / name for name in (*names, "metadata.json", "common.json")]


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def dry_run(overrides=(), **flags):
    """The JSON of the dry run, and all that it said."""
    said = []
    options = {"script": ["train.py"], "dry_run": True, "skip_host_checks": True, "progress": said.append}
    result = api.launch("job.yaml", overrides=dict(overrides), **options, **flags)
    return result.to_dict(), "\n".join(map(str, said))


def chosen(**overrides):
    return dry_run(overrides, resume=True)[0]["resume"]


def start(mode=StartMode.RESUME, **overrides):
    """What a real launch writes before it starts the ranks. Returns what it calls when they have ended."""
    job = make_job(load_config("job.yaml", overrides=overrides))
    choice = choose(job, mode, JobFolder.of(job).resume)
    starts.make_room(job, choice, Messenger())
    choice.loading.make_folders()
    starts.begin(job, choice, Path("logs"))
    return lambda status=1, is_complete=False: starts.end(job, Ending(0, status, "", is_complete), Messenger())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
