"""From a legacy model to mcore's. The rest of the config is graph mode's in both."""

from dataclasses import replace
from typing import Any

from msctx.authoring.migration.move import Move
from msctx.diagnostics import MsctxError, to_yaml
from msctx.job import Job
from msctx.job.families import BIAS_CALLBACK, FAMILIES, Family
from msctx.job.stages import offset_for

MODEL = "model.model_config"
_SAME = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "max_position_embeddings",
    "rotary_dtype",
    "router_dense_type",
    "pp_interleave_num",
    "mtp_loss_factor",
    "use_attn_mask_compression",
    "use_eod_attn_mask_compression",
    "pet_config",
    "kv_lora_rank",
    "q_lora_rank",
    "qk_rope_head_dim",
    "qk_nope_head_dim",
    "v_head_dim",
)
# Each with mcore's name, and with the legacy default where mcore has another.
_RENAMED: dict[str, tuple[str, Any]] = {
    "theta": ("rope_theta", 10000.0),
    "rms_norm_eps": ("rms_norm_eps", 1e-5),
    "param_init_type": ("params_dtype", "float16"),
    "compute_dtype": ("compute_dtype", "float16"),
    "layernorm_compute_type": ("layernorm_compute_dtype", "float32"),
    "softmax_compute_type": ("softmax_compute_dtype", "float32"),
    "use_flash_attention": ("use_flash_attention", False),
    "tie_word_embeddings": ("tie_word_embeddings", False),
    "qkv_has_bias": ("attention_bias", False),
    "use_fused_rope": ("apply_rope_fusion", None),
    "mtp_depth": ("num_nextn_predict_layers", 0),
    "hidden_dropout_prob": ("hidden_dropout", 0.0),
    "attention_dropout_prob": ("attention_dropout", 0.0),
    "init_method_std": ("initializer_range", None),
    "sigma": ("initializer_range", None),
}
_OF_EXPERTS: dict[str, tuple[str, Any]] = {
    "expert_num": ("n_routed_experts", None),
    "num_experts_chosen": ("num_experts_per_tok", 1),
    "shared_expert_num": ("n_shared_experts", 0),
    "moe_intermediate_size": ("moe_intermediate_size", None),
    "first_k_dense_replace": ("first_k_dense_replace", 0),
    "routed_scaling_factor": ("routed_scaling_factor", 1.0),
    "norm_topk_prob": ("norm_topk_prob", True),
    "n_group": ("n_group", 1),
    "topk_group": ("topk_group", 1),
    "balance_via_topk_bias": ("moe_router_enable_expert_bias", False),
    "topk_bias_update_rate": ("moe_router_bias_update_rate", None),
    "use_fused_ops_topkrouter": ("use_fused_ops_topkrouter", None),
}
_FOR_PREDICTION = ("top_k", "top_p", "do_sample", "repetition_penalty", "max_decode_length", "use_past", "batch_size")
_REASONS = {
    **{f"{MODEL}.{name}": "only a prediction reads it" for name in _FOR_PREDICTION},
    f"{MODEL}.eod_reset": "mcore gets its mask from the data: set `create_compressed_eod_mask` there",
    f"{MODEL}.fine_grain_interleave": "mcore does not overlap in this way; only the speed changes",
    f"{MODEL}.parallel_optimizer": "mcore shards the embedding with the other weights",
    f"{MODEL}.checkpoint_name_or_path": "mcore does not load it; convert it, and name it under `load_checkpoint`",
    f"{MODEL}.scaling_factor": "it had no effect without `extend_method`",
    "moe_config.capacity_factor": "mcore's grouped experts drop no token",
    "moe_config": "mcore's router has no such setting; compare the loss of the first steps",
}


def from_legacy(move: Move) -> Job:
    job = move.job
    family = _successor(move)
    for key in (f"{MODEL}.type", f"{MODEL}.auto_register", "model.arch", "use_legacy"):
        move.take(key)
    _drop_switches(move)
    for key in [each for each in move.left if not each.startswith(("model.", "moe_config."))]:
        move.carry(key)
    model = {"model_type": family.name, "architectures": [family.architecture], **family.training_keys}
    model |= _sizes(move) | _positions(move) | (_experts(move) if job.model.expert_count else {})
    if move.take(f"{MODEL}.res_dtype") == "float32":
        model["fp32_residual_connection"] = True
    model |= {"input_sliced_sig": True, "offset": _offset(move)}
    move.values |= {"use_legacy": False} | {f"{MODEL}.{name}": value for name, value in model.items()}
    for name, (new, default) in (_RENAMED | {name: (name, None) for name in _SAME}).items():
        move.carry(f"{MODEL}.{name}", f"{MODEL}.{new}", default)
    if not move.take(f"{MODEL}.input_sliced_sig"):
        move.notes.append(
            "The legacy model moved the labels on by one token itself, and mcore does not. Make the data again, with "
            "samples of `seq_length` tokens whose labels are the next tokens."
        )
    move.notes.append(
        "Legacy checkpoints have other names and another order of the attention's weights. Convert the weights to "
        "Hugging Face's form, and from there to mcore's; the optimizer's state cannot come with them."
    )
    _plain_bias_callback(move)
    return with_ranks(move, move.finish(_REASONS, "mcore's model has no such key; compare the loss of the first steps"))


def _drop_switches(move: Move) -> None:
    """Drops the switches that mcore refuses for this job. They only made the legacy model faster or smaller."""
    job = move.job
    refused = {
        "recompute_config.recompute_slice_activation": True,
        f"{MODEL}.use_fused_swiglu": True,
        f"{MODEL}.use_fused_rope": job.model.latent.enabled.value,
        job.parallelism.sequence_parallel.key: job.mesh.mp == 1,
    }
    for key, is_refused in refused.items():
        if is_refused:
            move.drop(key, "mcore refuses it for this job; only the speed or the memory changes")
    if job.model.expert_count % (job.config["moe_config.n_group"] or 1):
        for name in ("n_group", "topk_group"):
            move.drop(f"moe_config.{name}", "the experts do not form such groups, so a token now chooses among all")


def with_ranks(move: Move, new: Job) -> Job:
    """Graph mode states its data-parallel degree, so another number of ranks needs another layout."""
    old = move.job
    if move.world_size == old.world_size:
        return new
    dp, size, count = move.split_batch(old.mesh.size // old.mesh.dp)
    layout = replace(old.layout, mesh=replace(old.mesh, dp=dp), micro_batch_size=size, micro_batches=count)
    return new.changed(new.changes_for(layout))


def _successor(move: Move) -> Family:
    model = move.job.model
    has_other_layers = model.family.has_output_bias and (
        model.expert_count or move.take(f"{MODEL}.out_proj_has_bias", True)
    )
    if not model.family.in_mcore or has_other_layers:
        known = ", ".join(each.architecture for each in FAMILIES.values() if each.training_keys)
        subject = model.code.name or to_yaml(model.family.name)
        if has_other_layers:
            subject += " with these layers"
        raise MsctxError(f"mcore cannot train {subject}; it trains only {known}")
    return FAMILIES[model.family.in_mcore]


def _sizes(move: Move) -> dict[str, Any]:
    """All are written out, since each class has defaults of its own."""
    model = move.job.model
    sizes = {
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "intermediate_size": model.ffn,
        "vocab_size": model.vocab,
    }
    sizes["seq_length"] = model.sequence
    for key in (*(each.key for each in sizes.values()), f"{MODEL}.multiple_of", f"{MODEL}.ffn_dim_multiplier"):
        move.take(key)
    values = {name: each.value for name, each in sizes.items()}
    if model.latent.enabled.value:
        return values | {"multi_latent_attention": True}
    return values | {"head_dim": move.take(model.head_size.key, model.hidden.value // model.heads.value)}


def _positions(move: Move) -> dict[str, Any]:
    method = move.take(f"{MODEL}.extend_method", "None")
    if method == "None":
        return {"position_embedding_type": "rope"} | (
            {"rotary_scaling_factor": 1.0} if move.job.model.latent.enabled.value else {}
        )
    if method != "YARN":
        raise MsctxError(f"mcore has no counterpart of `extend_method: {to_yaml(method)}`; only YARN can be migrated")
    return {
        "position_embedding_type": "yarn",
        "rope_scaling": {"type": "yarn", **move.take(f"{MODEL}.scaling_factor", {})},
    }


def _experts(move: Move) -> dict[str, Any]:
    experts = {new: move.take(f"moe_config.{name}", default) for name, (new, default) in _OF_EXPERTS.items()}
    experts["moe_router_score_function"] = "sigmoid" if move.take("moe_config.use_gating_sigmoid") else "softmax"
    losses = dict(
        zip(move.take("moe_config.aux_loss_types", []), move.take("moe_config.aux_loss_factors", []), strict=False)
    )
    experts["moe_aux_loss_coeff"] = losses.pop("expert", 0.0)
    if losses:
        move.dropped["moe_config.aux_loss_types"] = f"mcore has no balancing loss for {', '.join(losses)}"
    if not move.take("moe_config.use_gmm"):
        move.notes.append("mcore has only grouped experts, which drop no token.")
    return {name: value for name, value in experts.items() if value is not None}


def _offset(move: Move) -> Any:
    """A legacy stage holds the MTP layers among its own, and mcore adds them to the last."""
    move.take(f"{MODEL}.offset")
    try:
        chunks = move.job.chunks()
    except ValueError as error:
        raise MsctxError(f"the layers do not fill the stages: {error}") from error
    chunks[-1][-1] -= move.job.model.mtp_layers.value
    return offset_for(chunks)


def _plain_bias_callback(move: Move) -> None:
    for part in move.job.components:
        if part.class_name != BIAS_CALLBACK:
            continue
        move.dropped |= {
            each.key: "with mcore, this callback takes it from the model" for each in part.arguments.values()
        }
        move.values[part.key] = {"type": BIAS_CALLBACK}
