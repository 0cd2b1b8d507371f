"""One forward pass of the model that MindFormers' trainer builds and loads. This module imports MindSpore."""

import re
import sys
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindformers import MindFormerConfig, Trainer, build_context
from mindspore.dataset import GeneratorDataset

from msctx.huggingface.reference import Trace
from msctx.job import Job
from msctx.job.data import COMPRESSED_MASK_LENGTH
from msctx.rehearsal.columns import columns_of
from msctx.rehearsal.numbers import operators
from msctx.rehearsal.numbers.cut import Cut
from msctx.rehearsal.numbers.sample import LENGTH, Sample
from msctx.system.imports import replace_everywhere

# The cells of mcore, and of legacy models. Each norm's input is the state between two parts of the model.
_EMBEDDING = re.compile(r"(embedding\.word_embeddings|tok_embeddings)$")
_NORM = re.compile(
    r"(layers\.\d+\.(input_layernorm|pre_mlp_layernorm|attention_norm|ffn_norm)|final_layernorm|norm_out)$"
)
_HEAD = re.compile(r"(output_layer|lm_head)$")


class _HasLogits(BaseException):
    """The loss would need labels, which a cut vocabulary does not have."""


def mindformers_trace(job: Job, config_file: Path, cut: Cut, sample: Sample) -> Trace:
    operators.install()
    sys.path += job.registry.sources
    row = {name: _column(job, name, sample) for name in columns_of(job)}
    network = _loaded_network(config_file, row)
    _shorten(network)
    operators.run_eagerly()
    network.set_train(True)
    trace = Trace()
    _record(network, trace, cut)
    try:
        network(*(ms.Tensor(column[None]) for column in row.values()))
    except _HasLogits:
        return trace
    raise LookupError("the model has no layer called output_layer or lm_head")


def _loaded_network(config_file: Path, row: dict[str, Any]) -> Any:
    """The trainer runs up to its first step. It joins no cluster, but takes the loader that the job would."""
    config = MindFormerConfig(str(config_file))
    use_parallel = config.use_parallel
    config.use_parallel = False
    build_context(config)
    config.use_parallel = use_parallel
    ms.device_context.cpu.op_tuning.threads_num(1)  # its thread pool spins
    for name in ("compile_model", "barrier", "get_merged_dst_strategy_path"):
        replace_everywhere("mindformers", name, lambda _: _nothing)
    ms.Model.train = _nothing
    ms.nn.Optimizer.init_parameters_data = _nothing  # the moments would triple the memory
    dataset = GeneratorDataset([tuple(row.values())], list(row), shuffle=False).batch(1)
    trainer = Trainer(config, train_dataset=dataset)
    trainer.train()
    return trainer.trainer.network


def _shorten(network: Any) -> None:
    """A model with a compressed mask is built for a longer sequence, by which its experts would reshape."""
    for _, cell in network.cells_and_names():
        for part in (cell, getattr(cell, "token_dispatcher", None)):
            if getattr(part, "seq_length", None) == COMPRESSED_MASK_LENGTH:
                part.seq_length = LENGTH  # type: ignore[union-attr]


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _column(job: Job, name: str, sample: Sample) -> Any:
    """Makes the column as MindFormers' loaders do for a row of packed samples."""
    parts = np.searchsorted(sample.ends, np.arange(LENGTH), side="right")
    if name == "actual_seq_len":
        entries = job.data.loader.mask_length.value
        return np.array([*sample.ends, *[LENGTH] * entries][:entries], np.int32)
    if name == "attention_mask":
        is_visible = np.tri(LENGTH, dtype=bool) & (parts[:, None] == parts[None, :])
        return (~is_visible)[None].astype(np.int32)
    if name == "position_ids":
        return np.concatenate([np.arange(len(part), dtype=np.int32) for part in sample.parts])
    tokens = sample.tokens + sample.tokens[:1] if job.model.cuts_labels else sample.tokens
    return np.array(tokens, np.int32) if name == "input_ids" else np.ones(len(tokens), np.int32)


def _record(network: Any, trace: Trace, cut: Cut) -> None:
    def keep_state(_cell: Any, inputs: tuple[Any, ...]) -> None:
        trace.states.append(inputs[0].asnumpy().reshape(LENGTH, -1).copy())

    def keep_logits(_cell: Any, _inputs: Any, output: Any) -> None:
        logits = output[0] if isinstance(output, tuple) else output
        trace.logits = logits.asnumpy().reshape(LENGTH, -1).copy()
        raise _HasLogits

    def to_kept_rows(_cell: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Only the lookup gets other ids, so the masks still see the real ones."""
        rows = np.searchsorted(cut.vocabulary, inputs[0].asnumpy())
        return ms.Tensor(rows, inputs[0].dtype), *inputs[1:]

    for name, cell in network.cells_and_names():
        if _NORM.search(name):
            cell.register_forward_pre_hook(keep_state)
        elif _HEAD.search(name):
            cell.register_forward_hook(keep_logits)
        elif _EMBEDDING.search(name) and cut.vocabulary is not None:
            cell.register_forward_pre_hook(to_kept_rows)
