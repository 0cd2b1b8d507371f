"""MindFormers' own trainer on made-up tokens, with everything that reads or writes real data taken out."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from mindformers import MindFormerConfig, Trainer
from mindspore.dataset import GeneratorDataset

from msctx.config import load_config
from msctx.config.tree import nested
from msctx.files import write_json, write_text
from msctx.host.process import CONFIG_VARIABLE, REHEARSAL_VARIABLE
from msctx.layout.job import Job
from msctx.layout.settings import loader_splits_batch, mask_column
from msctx.runtime.build import build_context

_TOKEN_COLUMNS = ["input_ids", "labels", "loss_mask", "position_ids"]
_SPEED_UP = "context.ascend_config.parallel_speed_up_json_path"
_DROPPED = (
    *("load_checkpoint", "src_strategy_path_or_dir", "auto_trans_ckpt", "resume_training", "only_save_strategy"),
    *("checkpoint", "data_skip_steps", "do_eval", "eval_dataset", "eval_dataset_task", "metric", "processor"),
    *("train_dataset", "train_dataset_task", "profile", "tensorboard", "monitor_config", "remote_save_url"),
)


def train(steps: int) -> None:
    real = Job(load_config(os.environ[CONFIG_VARIABLE]), int(os.environ["RANK_SIZE"]))
    path = Path(os.environ[REHEARSAL_VARIABLE], "trainer.yaml")
    write_text(path, load_config(_harmless(real, path.parent)).to_yaml())
    config = MindFormerConfig(str(path))
    build_context(config)

    columns = _columns(real)
    sample = {name: _made_up(real, name) for name in columns}
    if real.compiler_shards and not config.parallel.dataset_strategy and loader_splits_batch(real):
        config.parallel.dataset_strategy = [[real.mesh.dp, *[1] * column.ndim] for column in sample.values()]
    whole = real.compiler_shards and not isinstance(config.parallel.dataset_strategy, list)
    batch = real.global_batch // (1 if whole else real.mesh.dp)
    rows = [tuple(sample.values())] * (batch * steps)
    dataset = GeneratorDataset(rows, columns, shuffle=False).batch(batch)
    config.train_dataset = MindFormerConfig(input_columns=columns, data_loader={"type": "made up"})
    config.train_dataset.construct_args_key = list(real.config["train_dataset.construct_args_key"] or columns)
    config.callbacks = []
    Trainer(config, train_dataset=dataset).train()


def _harmless(job: Job, folder: Path) -> dict[str, Any]:
    tree = {name: value for name, value in job.config.to_dict().items() if name not in _DROPPED}
    # A dry run has no device queue, so the data is fed step by step and never broadcast.
    changes: dict[str, Any] = {"runner_config.sink_mode": False, "runner_config.epochs": 1}
    changes |= {"context.dataset_broadcast_opt_level": None, "train_dataset.data_loader.type": "made up"}
    if speed_up := job.config[_SPEED_UP]:
        settings = json.loads(Path(speed_up).read_bytes())
        settings.pop("dataset_broadcast_opt_level", None)
        write_json(changes.setdefault(_SPEED_UP, str(folder / "parallel_speed_up.json")), settings)
    if job.model.stored:  # the folder's weights and tokenizer stay out of reach
        write_json(folder / "model/config.json", job.model.stored)
        changes["pretrained_model_dir"] = str(folder / "model")
    if "model.model_config.checkpoint_name_or_path" in job.config:
        changes["model.model_config.checkpoint_name_or_path"] = ""
    return nested(changes, onto=tree)


def _columns(job: Job) -> list[str]:
    if named := job.config["train_dataset.input_columns"] or job.config["train_dataset.construct_args_key"]:
        return list(named)
    if mask := mask_column(job):
        return [*_TOKEN_COLUMNS, mask]
    if job.is_mcore or job.model.flag("input_sliced_sig"):
        return _TOKEN_COLUMNS
    return _TOKEN_COLUMNS[:2]


def _made_up(job: Job, column: str) -> Any:
    length = job.model.sequence()
    if column == "actual_seq_len":
        return np.full(job.config["train_dataset.data_loader.config.eod_pad_length"] or 128, length, np.int32)
    strategy = job.config["parallel.dataset_strategy"]
    is_square = mask_column(job) == column or (isinstance(strategy, tuple) and len(strategy[-1]) == 4)
    if column == "attention_mask" and is_square:
        return np.zeros((1, length, length), np.uint8)
    # Legacy models but GLM cut the labels from one more token, unless the loader has done it.
    shifts = not (job.is_mcore or job.model.flag("input_sliced_sig") or job.model.family == "chatglm2")
    tokens = length + (shifts and column in ("input_ids", "labels", "target_ids"))
    return np.arange(tokens, dtype=np.int32) if column == "position_ids" else np.ones(tokens, np.int32)
