"""A new config as YAML, with a comment on each key that a reader may want to change."""

from collections.abc import Iterator, Mapping
from typing import Any

from msctx.config.text import flow
from msctx.config.tree import join

_MODEL = "model.model_config"
_LOADER = "train_dataset.data_loader"
_COMMENTS = {
    "use_legacy": "true: a legacy model; false: an mcore model",
    "pretrained_model_dir": "the model's sizes, weights and tokenizer",
    "trust_remote_code": "runs the tokenizer code in the model's folder",
    "auto_trans_ckpt": "split the weights for this layout as they are loaded; false to resume",
    f"{_MODEL}.seq_length": "keep it equal to the dataset's, if there is one",
    f"{_MODEL}.offset": "layers that each pipeline stage has above an even share",
    f"{_MODEL}.num_blocks": "the KV cache holds num_blocks x block_size tokens",
    f"{_MODEL}.pet_config": "LoRA",
    "context.max_device_memory": "the rest of the card is for CANN and HCCL",
    "parallel.strategy_ckpt_config.only_trainable_params": "otherwise the frozen weights are not loaded",
    f"{_LOADER}.create_attention_mask": "keeps the samples of a row apart",
    "parallel_config": "`msctx search` lists other layouts that fit",
    "parallel.dataset_strategy": "the first number of each pair is data_parallel",
    "runner_config.batch_size": "samples in one micro batch, on one data-parallel rank",
    "recompute_config.recompute": "less memory for more time",
    f"{_LOADER}.sizes": "sequences to train on: steps x global batch",
    f"{_LOADER}.config.data_path": "a weight, and then a path, for each corpus",
    f"{_LOADER}.data_files": "from `msctx prepare`",
    "lr_schedule.learning_rate": "a usual value; tune it for your data",
    "lr_schedule.total_steps": "-1: as many as the dataset gives",
    "training.steps": "the learning rate's schedule spans these",
    "training.local_batch_size": "samples in one micro batch, on one data-parallel rank",
    "parallelism": "the data-parallel degree takes the other ranks; `msctx search` lists other layouts",
    "checkpoint.no_load_optim": "false to resume",
    "msctx": "read by msctx alone",
}


def commented_text(tree: Mapping[str, Any], heading: str) -> str:
    lines = [f"# {heading}"]
    for name, value in tree.items():
        section = list(_lines({name: value}, ""))
        lines += ["", *section] if len(section) > 1 else section
    return "\n".join(lines) + "\n"


def _lines(tree: Mapping[str, Any], section: str) -> Iterator[str]:
    for name, value in tree.items():
        key = join(section, name)
        comment = f"  # {_COMMENTS[key]}" if key in _COMMENTS else ""
        if isinstance(value, Mapping) and value:
            yield f"{flow(name)}:{comment}"
            yield from (f"  {line}" for line in _lines(value, key))
        elif isinstance(value, list) and value and all(isinstance(item, Mapping) and item for item in value):
            yield f"{flow(name)}:{comment}"
            for item in value:
                yield from (f"  {'  ' if number else '- '}{line}" for number, line in enumerate(_lines(item, key)))
        else:
            yield f"{flow(name)}: {flow(value)}{comment}"
