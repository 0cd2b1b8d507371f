"""Changes one setting of the model or of the loading at a time, and asks whether `check` speaks where logits move."""

import json
import tempfile
from collections import Counter
from pathlib import Path

from msctx import check
from msctx.config import read_config
from msctx.config.schema.releases import RELEASES
from msctx.config.tree import nested
from msctx.job.registry import installed_release
from tests.cpu.forks import import_mindformers, numbers
from tests.cpu.jobs import write_init_job
from tests.support import MODEL, write_yaml

FAMILIES = ("qwen3", "qwen3_moe", "llama")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
# For keys whose default does not suggest another value.
VALUES = {
    "rope_scaling": [YARN, {"rope_type": "linear", "factor": 2.0}],
    "position_embedding_type": ["yarn", "none", "learned_absolute", "partial_rope"],
    "hidden_act": ["gelu", "swiglu", "fusedswiglu"],
    "activation_func": ["silu"],
    "normalization": ["LayerNorm"],
    "rotary_cos_format": ["interleaved"],
    "mask_func_type": ["attn_mask_add"],
    "input_layout": ["BSH"],
    "sparse_mode": [1, 2],
    "softmax_scale": [0.5],
    "rotary_seq_len_interpolation_factor": [2.0],
    "partial_rotary_factor": [0.5],
    "nope_layer_interval": [2],
    "window_size": [[8, 0]],
    "pad_token_id": [0, 2, 7],
    "add_mlp_fc1_bias_linear": [True],
    "add_mlp_fc2_bias_linear": [True],
    "mtp_num_layers": [1],
    "first_k_dense_replace": [1],
    "moe_router_score_function": ["sigmoid"],
    "moe_router_load_balancing_type": ["seq_aux_loss", "sub_seq_aux_loss"],
    "moe_token_drop_policy": ["position"],
    "moe_expert_capacity_factor": [0.5],
    "moe_z_loss_coeff": [0.1],
    "moe_router_num_groups": [2],
    "moe_router_group_topk": [1],
    "topk_method": ["noaux_tc"],
    "shared_expert_num": [1],
    "model_architecture": ["yoco"],
    "num_hidden_layers": [1, 3],
    "num_layers": [1, 3],
    "extend_method": ["None", "PI", "NTK", "YARN", "LINEAR"],
    "scaling_factor": [2.0],
    "residual_dtype": ["float32"],
    "max_position_embedding": [64],
    "qkv_concat": [True, False],
}
LOADING = {"use_legacy_format": False, "use_parallel": False, "auto_trans_ckpt": False, "remove_redundancy": True}
# The newer format has a loader of its own, so each layout of weights is tried under it too.
LAYOUTS = ("use_contiguous_weight_layout_attention", "use_interleaved_weight_layout_mlp", "qkv_concat")


def other_values(name, value):
    if name in VALUES:
        return [each for each in VALUES[name] if each != value]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float) and value:
        return [value * 2]
    return []


def changes_for(tree, stored):
    release = RELEASES[installed_release()]
    own = tree["model"]["model_config"]
    if tree["use_legacy"]:
        defaults = dict(release.signature("config", "LlamaConfig").defaults)
    else:
        conversion = release.conversion(stored["model_type"])
        by_field = {name: conversion.defaults.get(field) for name, field in conversion.fields.items()}
        defaults = by_field | dict(release.signature("mcore_config", stored["model_type"]).defaults) | stored
    values = {"qkv_concat": False} | defaults | own
    for name, value in values.items():
        for other in other_values(name, value):
            yield {f"{MODEL}.{name}": other}
    for key, value in LOADING.items():
        yield {key: value}
    for name in LAYOUTS:
        for other in other_values(name, values.get(name)):
            yield {f"{MODEL}.{name}": other, "use_legacy_format": False}
            yield {f"{MODEL}.{name}": other, "use_parallel": False}


def codes_of(config):
    return {each.code: each.severity for each in check(config).diagnostics if each.severity != "note"}


def hunt(family, folder):
    job = write_init_job(folder, family)
    tree = read_config(job).to_dict()
    usual = codes_of(job)
    for changes in changes_for(tree, json.loads((folder / family / "config.json").read_text())):
        config = write_yaml(folder / "changed.yaml", nested(changes, onto=tree))
        codes = {code: severity for code, severity in codes_of(config).items() if code not in usual}
        found = numbers(config, folder / family)
        if "unproven" in found:
            outcome = "does not run"
        else:
            outcome = "same logits" if found["numbers"]["agrees"] else "other logits"
        if outcome == "other logits" or (outcome == "does not run" and "error" not in codes.values()):
            print(family, outcome, changes, list(codes) or "SILENT", found.get("unproven", ""), sep=" | ", flush=True)
        if outcome == "same logits" and {"model-differs", "weights-scrambled", "token-hidden"} & set(codes):
            print(family, outcome, changes, list(codes), "FALSE ALARM", sep=" | ", flush=True)
        yield outcome, bool(codes)


def hunt_all():
    import_mindformers()
    counts = Counter()
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            counts.update(hunt(family, Path(scratch)))
    for (outcome, speaks), count in sorted(counts.items()):
        print(f"{outcome}, and check {'speaks' if speaks else 'is silent'}: {count}")
