"""A graph-mode job's config as one CPU can run it, with the same model and the same loading code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msctx.authoring.stand_ins import CHECKPOINT, DATASET, with_stand_ins
from msctx.config.tree import Tree, lookup, nested
from msctx.job import Job
from msctx.job.data import COMPRESSED_MASK_LENGTH
from msctx.rehearsal.numbers.cut import Cut
from msctx.rehearsal.numbers.sample import LENGTH

_MODEL = "model.model_config"
_HALF_TYPES = ("bfloat16", "bf16", "float16", "fp16")
_MCORE_TYPES = ("params_dtype", "compute_dtype")
_LEGACY_TYPES = ("param_init_type", "compute_dtype")
# The CPU cannot run these, or their result is random. None should change what the weights compute.
_TURNED_OFF: dict[str, Any] = {
    "recompute_config.recompute": False,
    "recompute_config.select_recompute": False,
    "recompute_config.select_comm_recompute": False,
    "swap_config.swap": False,
    f"{_MODEL}.apply_rope_fusion": False,
    f"{_MODEL}.use_fused_rope": False,
    f"{_MODEL}.moe_permute_fusion": False,
    f"{_MODEL}.moe_router_fusion": False,
    f"{_MODEL}.use_fused_ops_topkrouter": False,
    f"{_MODEL}.use_ring_attention": False,
    f"{_MODEL}.fine_grain_interleave": 1,
    f"{_MODEL}.hidden_dropout": 0.0,
    f"{_MODEL}.attention_dropout": 0.0,
    f"{_MODEL}.pet_config.lora_dropout": 0.0,
}
# These say only how the job is laid out, or how it steps.
_WITHOUT_LAYOUT = (
    "parallel_config",
    "recompute_config",
    "swap_config",
    "micro_batch_interleave_num",
    "grouped_lr_schedule",
)
_MODEL_LAYOUT = ("offset", "pp_interleave_num", "pipeline_stage", "moe_token_dispatcher_type", "use_3d_tensor_parallel")


@dataclass(frozen=True)
class CpuConfig:
    tree: Tree
    turned_off: list[str]  # the keys


def on_cpu(job: Job, cut: Cut, loading: Tree, folder: Path) -> CpuConfig:
    """`weights` is the folder that takes the place of the job's own."""
    tree = with_stand_ins(job.config, job.model.config_json, folder, real=[DATASET, CHECKPOINT])
    turned_off = {key: value for key, value in _TURNED_OFF.items() if lookup(tree, key) not in (None, value)}
    for dropout in job.model.dropouts:
        if dropout.if_known():
            turned_off[dropout.key] = 0.0
    changes = {
        **turned_off,
        **_in_float32(job, tree),
        **_sizes(job, cut),
        **loading,
        "output_dir": str(folder / "output"),
        "context": {"mode": int(job.device.mode.value), "device_target": "CPU"},
        "parallel": {"parallel_mode": 0},
        "runner_config": {"batch_size": 1, "epochs": 1, "sink_mode": False},
        "runner_wrapper": {"type": "MFTrainOneStepCell"},
        "optimizer": {"type": "AdamW"},
        "lr_schedule": {"type": "ConstantWarmUpLR", "learning_rate": 0.0, "warmup_steps": 0, "total_steps": -1},
    }
    tree = {name: value for name, value in nested(changes, onto=tree).items() if name not in _WITHOUT_LAYOUT}
    for name in _MODEL_LAYOUT:
        tree["model"]["model_config"].pop(name, None)
    return CpuConfig(tree, list(turned_off))


def loading_whole_save(folder: Path) -> Tree:
    """Returns the settings that load only the weights, from one file under MindFormers' own names."""
    loading = {"load_checkpoint": str(folder), "load_ckpt_format": "safetensors", "use_legacy_format": True}
    return loading | dict.fromkeys(("use_parallel", "auto_trans_ckpt", "resume_training", "remove_redundancy"), False)


def _in_float32(job: Job, tree: Tree) -> dict[str, str]:
    names = _MCORE_TYPES if job.is_mcore else _LEGACY_TYPES
    keys = [f"{_MODEL}.{name}" for name in names]
    if job.model.tuning.is_lora and not job.is_mcore:
        keys += [f"{_MODEL}.pet_config.{name}" for name in _LEGACY_TYPES]
    for section in (_MODEL, f"{_MODEL}.pet_config", "moe_config"):
        values = lookup(tree, section) or {}
        keys += [f"{section}.{name}" for name, value in values.items() if value in _HALF_TYPES]
    return dict.fromkeys(keys, "float32")


def _sizes(job: Job, cut: Cut) -> dict[str, Any]:
    model = job.model
    layers = len(cut.model.layers)
    masks = (*model.compressed_masks[1:], job.data.loader.compressed_mask)
    is_compressed = any(each.if_known() for each in masks)
    sizes: dict[str, Any] = {
        model.layers.key: layers,
        model.sequence.key: COMPRESSED_MASK_LENGTH if is_compressed else LENGTH,
    }
    if not job.is_mcore:  # its table of positions would otherwise follow the shorter sequence
        sizes[model.rope.positions.key] = max(model.rope.positions.if_known() or 0, model.sequence.value)
    if cut.vocabulary is not None:
        sizes[model.vocab.key] = cut.rows
    if cut.model.experts and model.experts.count.value > cut.model.experts:
        sizes[model.experts.count.key] = cut.model.experts
    for setting in model.layer_patterns:
        if isinstance(setting.if_known(), tuple):
            sizes[setting.key] = list(job.written(setting))[:layers]
    return sizes
