"""MindFormers' own trainer on made-up tokens, with everything that reads or writes real data taken out."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from mindformers import MindFormerConfig, Trainer
from mindspore.dataset import GeneratorDataset

from msctx.config import load_config
from msctx.dialects.rehearsal import without_real_data
from msctx.files import write_text
from msctx.host.process import CONFIG_VARIABLE, REHEARSAL_VARIABLE
from msctx.layout.job import Job
from msctx.runtime.build import build_context

_TOKEN_COLUMNS = ["input_ids", "labels", "loss_mask", "position_ids"]


def train(steps: int) -> None:
    real = Job(load_config(os.environ[CONFIG_VARIABLE]), int(os.environ["RANK_SIZE"]))
    path = Path(os.environ[REHEARSAL_VARIABLE], "trainer.yaml")
    write_text(path, load_config(without_real_data(real.config, real.model.stored, path.parent)).to_yaml())
    config = MindFormerConfig(str(path))
    build_context(config)

    columns = _columns(real)
    sample = {name: _made_up(real, name) for name in columns}
    if real.compiler_shards and not config.parallel.dataset_strategy and real.data.loader_splits_batch:
        config.parallel.dataset_strategy = [[real.mesh.dp, *[1] * column.ndim] for column in sample.values()]
    whole = real.compiler_shards and not isinstance(config.parallel.dataset_strategy, list)
    batch = real.global_batch // (1 if whole else real.mesh.dp)
    rows = [tuple(sample.values())] * (batch * steps)
    dataset = GeneratorDataset(rows, columns, shuffle=False).batch(batch)
    config.train_dataset = MindFormerConfig(input_columns=columns, data_loader={"type": "made up"})
    config.train_dataset.construct_args_key = list(real.data.model_inputs.value or columns)
    config.callbacks = []
    Trainer(config, train_dataset=dataset).train()


def _columns(job: Job) -> list[str]:
    if named := job.data.columns.value or job.data.model_inputs.value:
        return list(named)
    if job.data.mask_column:
        return [*_TOKEN_COLUMNS, job.data.mask_column]
    return _TOKEN_COLUMNS if job.is_mcore or job.model.sliced_inputs.value else _TOKEN_COLUMNS[:2]


def _made_up(job: Job, column: str) -> Any:
    length, strategy = job.model.sequence.value, job.batch.strategy.value
    if column == "actual_seq_len":
        return np.full(job.data.eod_pad_length.value or 128, length, np.int32)
    is_square = job.data.mask_column == column or (isinstance(strategy, tuple) and len(strategy[-1]) == 4)
    if column == "attention_mask" and is_square:
        return np.zeros((1, length, length), np.uint8)
    # Most legacy models cut the labels from one more token, unless the loader has done it.
    shifts = not job.is_mcore and not job.model.sliced_inputs.value and job.model.family.shifts_labels
    tokens = length + (shifts and column in ("input_ids", "labels", "target_ids"))
    return np.arange(tokens, dtype=np.int32) if column == "position_ids" else np.ones(tokens, np.int32)
