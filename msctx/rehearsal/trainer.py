"""MindFormers' own trainer on a rehearsal's config, and on made-up tokens where that has no dataset."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from mindformers import MindFormerConfig, Trainer
from mindspore.dataset import GeneratorDataset

from msctx.config import load_config
from msctx.dialects import make_job
from msctx.host.process import CONFIG_VARIABLE, REHEARSAL_VARIABLE
from msctx.job import Job
from msctx.job.inputs import has_tokenizer
from msctx.job.registry import installed_release, own_sources
from msctx.rehearsal.columns import columns_of
from msctx.rehearsal.rank import TRAINER_CONFIG
from msctx.runtime.build import build_context

_PROMPT = "Hello, who are you?"
_PROMPT_TOKENS = 8


def rehearsed_job() -> Job:
    config = load_config(os.environ[CONFIG_VARIABLE])
    return make_job(config, int(os.environ["RANK_SIZE"]), mindformers=installed_release(), sources=own_sources())


def run(steps: int) -> None:
    real = rehearsed_job()
    config = MindFormerConfig(str(Path(os.environ[REHEARSAL_VARIABLE], TRAINER_CONFIG)))
    sys.path += own_sources()
    build_context(config)
    if real.task.run_mode.value == "predict":
        if has_tokenizer(real.inputs):
            _predict(config, steps)
        else:
            _generate(config, steps)
        return
    if os.environ["MS_SIMULATION_LEVEL"] != "0":
        config.callbacks = []
    is_made_up = config.train_dataset.data_loader.type == "made up"
    Trainer(config, train_dataset=_made_up_dataset(real, config, steps) if is_made_up else None).train()


def _predict(config: Any, steps: int) -> None:
    """Predicts as run_mindformer.py does. The pipeline writes its answer to a file."""
    config.save_file = str(Path(os.environ[REHEARSAL_VARIABLE], "prediction.txt"))
    Trainer(config).predict(predict_checkpoint=config.load_checkpoint, input_data=_PROMPT, max_new_tokens=steps)


def _generate(config: Any, steps: int) -> None:
    """Generates as `Trainer.predict` does, but from token ids, which need no tokenizer."""
    trainer = Trainer(config).trainer
    trainer.set_config(config)
    defaults = {"parallel_config": config.parallel_config, "moe_config": config.moe_config}
    network = trainer.create_network(default_args=defaults)
    network.set_train(False)
    network.init_parameters_data()
    network.generate(np.ones((1, _PROMPT_TOKENS), np.int32), max_new_tokens=steps, do_sample=False)


def _made_up_dataset(real: Job, config: Any, steps: int) -> Any:
    columns = columns_of(real)
    sample = {name: _made_up(real, name) for name in columns}
    if real.compiler_shards and not config.parallel.dataset_strategy and real.data.loader.splits_batch:
        config.parallel.dataset_strategy = [[real.mesh.dp, *[1] * column.ndim] for column in sample.values()]
    whole = real.compiler_shards and not isinstance(config.parallel.dataset_strategy, list)
    batch = real.global_batch // (1 if whole else real.mesh.dp)
    rows = [tuple(sample.values())] * (batch * steps)
    dataset = GeneratorDataset(rows, columns, shuffle=False).batch(batch)
    config.train_dataset = MindFormerConfig(input_columns=columns, data_loader={"type": "made up"})
    config.train_dataset.construct_args_key = list(real.data.model_inputs.if_known() or columns)
    return dataset


def _made_up(job: Job, column: str) -> Any:
    length = job.model.sequence.value
    strategy = job.batch.strategy.value
    if column == "actual_seq_len":
        return np.full(job.data.loader.mask_length.value, length, np.int32)
    is_square = job.data.loader.mask_column == column or (isinstance(strategy, tuple) and len(strategy[-1]) == 4)
    if column == "attention_mask" and is_square:
        return np.zeros((1, length, length), np.uint8)
    is_longer = job.model.cuts_labels and column in ("input_ids", "labels", "target_ids")
    tokens = length + 1 if is_longer else length
    return np.arange(tokens, dtype=np.int32) if column == "position_ids" else np.ones(tokens, np.int32)
