"""Whole configs with one everyday slip each, and random mixes of parallel features. A seed gives the same list."""

import copy
import random

import yaml

from msctx.config.schema.guards import guards_of
from tests.support import SHARED

MODEL = "model.model_config"
LOADER = "train_dataset.data_loader"

LATENT = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "multi_latent_attention": True,
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 192,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "moe_shared_expert_intermediate_size": 128,
    "moe_router_load_balancing_type": "seq_aux_loss",
    "moe_aux_loss_coeff": 0.001,
    "scoring_func": "sigmoid",
    "position_embedding_type": "yarn",
    "scaling_factor": 40,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1,
    "mscale_all_dim": 1,
}
LLAMA = {
    "type": "LlamaConfig",
    "num_layers": 2,
    "num_heads": 4,
    "n_kv_heads": 4,
    "hidden_size": 256,
    "intermediate_size": 512,
    "vocab_size": 1024,
    "seq_length": 256,
    "rms_norm_eps": 1.0e-5,
    "use_flash_attention": True,
    "input_sliced_sig": True,
    "offset": 0,
    "param_init_type": "float32",
    "compute_dtype": "bfloat16",
    "layernorm_compute_type": "float32",
    "extend_method": "None",
}

# Settings that people add to a config, each with values that they try. Some of the values are right.
# fmt: off
ADDITIONS = {
    "optimizer.type": ["Adam", "AdamWeightDecay", "SGD", "Muon", "FusedAdamWeightDecay", "PmaAdamW", "Lion", "Came"],
    "optimizer.betas": [[0.9], [0.9, 1.0], [0.9, 0.95, 0.99], "(0.9, 0.95)", [0, 0.95]],
    "optimizer.eps": ["1e-8", 0.0, 1], "optimizer.swap": [True, "yes"], "optimizer.use_fused": [True, 1],
    "optimizer.amsgrad": [True],
    "optimizer.momentum": [0.9], "optimizer.lr": [0.001], "optimizer.weight_decay": [-0.1],
    "lr_schedule.type": ["CosineWithWarmUpLR", "LinearWithWarmUpLR", "PolynomialWithWarmUpLR", "CosineAnnealingLR",
                         "CosineWithRestartsAndWarmUpLR", "WarmUpStableDecayLR", "ConstantWithCoolDownLR",
                         "CosineWithWarmupLR", "linear", "LearningRateWiseLayer", "CosineAnnealingWarmRestarts"],
    "lr_schedule.warmup_steps": [2, -1, 0.1, 1000, "10"], "lr_schedule.warmup_ratio": [1.5, "3e-2", -0.1],
    "lr_schedule.warmup_lr_init": ["1e-7", -1.0], "lr_schedule.lr_end": ["1e-6", 1.0], "lr_schedule.min_lr": [0.0],
    "lr_schedule.warmup_epochs": [1, 0.5], "lr_schedule.total_steps": [0, 100, "auto"],
    "runner_wrapper.type": ["MFPipelineWithLossScaleCell", "TrainOneStepCell", "TrainOneStepWithLossScaleCell"],
    "runner_wrapper.scale_sense": [1, "1.0", {"type": "DynamicLossScaleUpdateCell", "loss_scale_value": 65536},
                                   {"type": "FixedLossScaleUpdateCell", "loss_scale_value": 1024},
                                   {"type": "DynamicLossScale", "loss_scale_value": 65536},
                                   {"loss_scale_value": 65536}],
    "runner_wrapper.max_grad_norm": [0, "1.0", 1], "runner_wrapper.clip_grad": [True],
    "runner_config.sink_size": [0, 2, 100], "runner_config.sink_mode": [False], "runner_config.epochs": [0.5, "2"],
    "runner_config.max_steps": [10], "runner_config.batch_size": [64], "runner_config.stop_step": [-1, "5"],
    "callbacks.1.save_checkpoint_steps": [0, -1, 1000.0], "callbacks.1.keep_checkpoint_max": [-1, 0],
    "callbacks.1.async_save": ["yes", True], "callbacks.1.prefix": ["a/b", 7], "callbacks.1.save_steps": [100],
    "callbacks.1.remove_redundancy": [True], "callbacks.0.per_print_times": [0, 2, "1"], "callbacks.0.interval": [1],
    "callbacks.2": [{"type": "ObsMonitor"}, {"type": "TrainingStateMonitor"}, {"type": "TopkBiasBalanceCallback"},
                    {"type": "ProfileMonitor"}, {"type": "EvalCallBack"}, {"type": "LossMonitor"}, {"prefix": "x"},
                    {"type": "TimeMonitor"}, {"type": "MoEDropRateCallback"}, "MFLossMonitor"],
    "monitor_config": [{"monitor_on": True, "local_loss_format": "log"}, {"monitor_on": True, "step_interval": 0},
                       {"monitor_on": True, "local_norm_format": "wandb"}, {"monitor": True},
                       {"monitor_on": True, "target": "layers", "local_norm_format": "log"}],
    "swap_config": [{"swap": True}, {"swap": True, "layer_swap": [{"layers": [0]}]}, {"enable": True},
                    {"swap": True, "op_swap": [{"op_name": "attention", "backward_prefetch": 1, "layers": [0]}]},
                    {"swap": True, "default_prefetch": 0}, {"swap": True, "layer_swap": [0, 1]}],
    "recompute_config.recompute": [[1], [3], 1, "full"], "recompute_config.select_recompute": [["mlp"], [5]],
    "recompute_config.recompute_layers": [1], "recompute_config.mp_comm_recompute": ["no"],
    "load_checkpoint": ["weights", "weights.ckpt", True], "load_ckpt_format": ["pt"], "pretrained_model_dir": ["model"],
    "resume_training": [True, "last.ckpt"], "do_eval": [True], "seed": [-1, 0.5, "42"], "run_mode": ["pretrain"],
    "lr_scale": [True], "layer_scale": [True], "data_skip_steps": [-1, "5"], "use_legacy": [True, False],
    "tensorboard": [{"tensorboard_dir": "board"}, True], "calculate_per_token_loss": [True],
    "trainer.type": ["Trainer"],
    "train_dataset.batch_size": [0], "train_dataset.prefetch_size": [0], "train_dataset.num_parallel_workers": [4096],
    "train_dataset.input_columns": [["input_ids"], ["input_ids", "labels", "mask", "position_ids"]],
    "train_dataset.construct_args_key": [["input_ids", "labels"], ["ids", "labels", "loss_mask", "position_ids"]],
    f"{LOADER}.type": ["MindDataset", "MegatronDataLoader", "HFDataLoader"], f"{LOADER}.sizes": [[16], [0, 0, 0], 16],
    f"{LOADER}.config.split": ["1,0", "0, 1, 0", [1, 0, 0], "train"],
    f"{LOADER}.config.data_path": [["data/corpus"], ["1", "data/corpus.bin"], "data/corpus", [1, "data/corpus"]],
    f"{LOADER}.config.create_compressed_eod_mask": [True], f"{LOADER}.config.seq_length": [512, 255],
    **{f"{MODEL}.{name}": values for name, values in {
        "model_type": ["qwen2", "llama", "glm4_moe", "qwen3_moe", "qwen"], "rope_theta": ["1e6", 0],
        "architectures": [["Qwen2ForCausalLM"], "Qwen3ForCausalLM", ["Qwen3Model"]], "rms_norm_eps": ["1e-6", 0],
        "hidden_act": ["gelu", "relu", "silu", "swiglu", "SiLU", "fusedswiglu"], "attention_dropout": [0.1, 1.5, 0],
        "hidden_dropout": [0.1, 1.0, 0], "position_embedding_type": ["rotary", "learned_absolute", "yarn", "none"],
        "normalization": ["rmsnorm", "LayerNorm"], "compute_dtype": ["bf16", "half", "float16", "int8"],
        "params_dtype": ["bfloat16", "auto"], "softmax_compute_dtype": ["float", "float16"], "head_dim": [63, 32],
        "num_key_value_heads": [3, 8, 2], "num_layers": [4], "add_bias_linear": [True], "add_qkv_bias": [True],
        "tie_word_embeddings": [True], "use_eod_attn_mask_compression": [True], "use_attn_mask_compression": [True],
        "use_ring_attention": [True], "rope_scaling": [{"type": "yarn", "factor": 4.0}, "yarn"], "use_past": [True],
        "gated_linear_unit": [False], "apply_rope_fusion": [True], "bias_swiglu_fusion": [True], "mtp_num_layers": [1],
        "init_method_std": ["1e-2", -1.0], "input_layout": ["TND", "bnsd", "BSH"], "pad_token_id": [-5, "0"],
        "fp32_residual_connection": [True], "sliding_window": [64], "num_experts": [8], "partial_rotary_factor": [2.0],
        "moe_token_dispatcher_type": ["allgather", "alltoall_zero_redundancy"], "moe_aux_loss_coeff": [0.01, "1e-3"],
        "moe_router_load_balancing_type": ["aux_loss", "sinkhorn", "none"], "moe_router_enable_expert_bias": [True],
        "moe_expert_capacity_factor": [1.2], "router_dense_type": ["float"], "n_shared_experts": [1, 2],
        "pet_config.pet_type": ["LoRA", "qlora"], "pet_config.r": [8], "pet_config.lora_dropout": [1.0, 0],
        "pet_config.target_modules": [["linear_qkv"], "*linear_qkv", ".*q_proj", ".*linear_fc1", ".*word_embeddings"],
    }.items()},
}
OF_HUGGING_FACE = {f"{LOADER}.{name}": values for name, values in {
    "load_func": ["load_from_disk", "load"], "path": ["parquet", "csv", "jsonl"], "split": ["test", "train[:50%]"],
    "streaming": [True], "shuffle": [True, "yes"], "use_broadcast_data": [True], "seq_length": [256],
    "create_attention_mask": [False], "create_compressed_eod_mask": [True], "packing": ["pack", True],
    "handler.0.padding": [True], "handler.0.seq_length": [128, 512], "handler.0.tokenizer.padding_side": ["Left"],
    "handler.0.type": ["CodeAlpacaInstructDataHandler", "AlpacaHandler", "map"],
    "handler.1.pack_strategy": ["truncate", "concat"], "handler.1.seq_length": [128], "handler.1.type": ["take"],
    "handler.2": [{"type": "take", "n": 32}, {"type": "take"}, {"type": "shuffle", "seed": 1}, {"n": 32}],
}.items()}
OF_DEEPSEEK = {f"{MODEL}.{name}": values for name, values in {
    "n_group": [2, 3, 0], "topk_group": [2, 0], "first_k_dense_replace": [0, 2, 5], "moe_layer_freq": [2, [0, 1], [1]],
    "num_nextn_predict_layers": [1, 2], "mtp_loss_scaling_factor": [0.3], "mla_qkv_concat": [True, False],
    "q_lora_rank": [None, 0], "v_head_dim": [256, 128], "qk_rope_head_dim": [63, 32], "num_experts_per_tok": [1, 9],
    "moe_router_score_function": ["softmax"], "moe_router_fusion": [False], "n_shared_experts": [0, 2],
    "experimental_attention_variant": ["dsa"], "multi_latent_attention": [False], "use_shared_expert_gating": [True],
    "moe_router_bias_update_rate": ["1e-3"], "norm_topk_prob": [False], "topk_method": ["greedy"],
}.items()}
# fmt: on


def put(tree, key, value):
    *sections, name = (int(part) if part.isdecimal() else part for part in key.split("."))
    for section in sections:
        tree = tree[section] if isinstance(tree, list) else tree.setdefault(section, {})
    if isinstance(tree, list):
        tree[name : name + 1] = [value]
    else:
        tree[name] = value


def bases():
    """Configs that the trainer runs. `train_dataset_task` shares its dataset with `train_dataset`, as an alias does."""
    found = {name: yaml.safe_load((SHARED / f"slips/{name}.yaml").read_text()) for name in ("moe-clean", "lora-clean")}
    found["dense"] = yaml.safe_load((SHARED / "slips/clean.yaml").read_text())
    latent = found["latent"] = copy.deepcopy(found["moe-clean"])
    for name in ("num_experts", "num_key_value_heads", "head_dim", "moe_router_pre_softmax"):
        del latent["model"]["model_config"][name]
    latent["model"]["model_config"].update(LATENT)
    found["hugging face"] = yaml.safe_load((SHARED / "feature-slips/hf-base.yaml").read_text())
    legacy = found["legacy"] = copy.deepcopy(found["dense"])
    legacy.update(use_legacy=True, model={"arch": {"type": "LlamaForCausalLM"}, "model_config": dict(LLAMA)})
    return found


def entries(tree, section=""):
    for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        key = f"{section}.{name}".lstrip(".")
        if key != "train_dataset_task.dataset_config" and key != "parallel.dataset_strategy":
            yield key, tree, name
            if isinstance(value, dict | list):
                yield from entries(value, key)


def mistyped(word, chance):
    at = chance.randrange(max(len(word) - 1, 1))
    swapped = word[:at] + word[at : at + 2][::-1] + word[at + 2 :]
    forms = [word[:at] + word[at + 1 :], swapped, word.lower(), word.upper(), word + "s"]
    return chance.choice([form for form in forms if form != word])


def wrong_value(value, chance):
    if isinstance(value, bool):
        return chance.choice([not value, not value, mistyped(str(value), chance)])
    if isinstance(value, int):
        return chance.choice([0, -1, value + 1, float(value), str(value), f"{value},", value * 64])
    if isinstance(value, float):
        return chance.choice([f"{value:.0e}", int(value), -value or -0.5, value + 1])
    if isinstance(value, str):
        return mistyped(value or "none", chance)
    if isinstance(value, list):
        return chance.choice([value[:-1], value[0], value + value[-1:]])
    return [value]


def guarded(tree):
    """For each argument that a guard in MindFormers' source looks at: the values that it names, and some near them."""
    subjects = dict.fromkeys(("model", "latent", "experts"), MODEL) if tree["use_legacy"] is False else {}
    subjects |= {
        f"optimizer {tree['optimizer']['type']}": "optimizer",
        f"lr {tree['lr_schedule']['type']}": "lr_schedule",
    }
    subjects |= {f"callback {each['type']}": f"callbacks.{number}" for number, each in enumerate(tree["callbacks"])}
    subjects |= {f"wrapper {tree['runner_wrapper']['type']}": "runner_wrapper"}
    return {
        f"{section}.{name}": [True, 0, -1, 2, 0.5, "none", *dict.fromkeys(texts_in(guard.conditions))]
        for subject, section in subjects.items()
        for guard in guards_of("1.9", subject)
        for name in guard.names()
    }


def texts_in(tree):
    if tree and tree[0] == "value":
        yield from (each for each in (tree[1] if isinstance(tree[1], list) else tree[1:]) if isinstance(each, str))
    elif tree and tree[0] != "arg":
        yield from (text for each in tree if isinstance(each, list) for text in texts_in(each))


def additions(tree, kind):
    model = tree["model"]["model_config"]
    is_hugging_face = "handler" in tree["train_dataset"]["data_loader"]
    if kind == "feature" and (is_hugging_face or "kv_lora_rank" in model):
        return OF_HUGGING_FACE if is_hugging_face else OF_DEEPSEEK
    if kind != "add":
        return guarded(tree)
    unfit = ["pet_config"] * ("pet_config" not in model) + [f"{LOADER}.config", f"{LOADER}.sizes"] * is_hugging_face
    return {key: values for key, values in ADDITIONS.items() if not any(part in key for part in unfit)}


def slip(tree, chance):
    """Changes `tree`, and says how."""
    kind = chance.choices(["add", "guarded", "feature", "value", "key", "delete"], [6, 3, 5, 4, 1, 1])[0]
    if kind in ("add", "guarded", "feature"):
        key, value = chance.choice([(k, v) for k, values in additions(tree, kind).items() for v in values])
        put(tree, key, copy.deepcopy(value))
        return f"{key} = {value!r}"
    key, parent, name = chance.choice([each for each in entries(tree) if kind == "value" or isinstance(each[2], str)])
    if kind == "value":
        parent[name] = wrong_value(parent[name], chance)
        return f"{key} = {parent[name]!r}"[:200]
    value = parent.pop(name)
    if kind == "key":
        parent[new_name := mistyped(name, chance)] = value
        return f"{key} is called {new_name}"
    return f"{key} is left out"


def mix(tree, chance):
    """Degrees that multiply to the world, and features on top. Returns the world size."""
    world = chance.choice([8, 8, 16])
    pick = chance.choice
    while (dp := world // ((mp := pick([1, 2, 2, 4])) * (cp := pick([1, 1, 2])) * (pp := pick([1, 2, 2])))) < 1:
        continue
    model = tree["model"]["model_config"]
    has_experts = "moe_grouped_gemm" in model
    changes = {
        "parallel_config": {
            "data_parallel": dp,
            "model_parallel": mp,
            "context_parallel": cp,
            "pipeline_stage": pp,
            "micro_batch_num": pick([2, 3, 4]) if pp > 1 else 1,
            "use_seq_parallel": mp > 1 and (has_experts or pick([True, False])),
            "expert_parallel": pick([1, 2, 4]) if has_experts else 1,
            "vocab_emb_dp": pick([True, False]),
        },
        "parallel.dataset_strategy": [[dp, 1] for _ in range(4)],
        f"{LOADER}.sizes": [256, 0, 0],
        "runner_config.batch_size": pick([1, 2]),
        "runner_config.gradient_accumulation_steps": pick([1, 2]),
        "context.jit_config.jit_level": pick(["O0", "O1"]),
    }
    scheduler = {"pipeline_interleave": True, "pipeline_scheduler": pick(["1f1b", "gpipe", "seqpipe", "zero_bubble_v"])}
    layers = "num_layers" if "num_layers" in model else "num_hidden_layers"
    sharding = {"optimizer_level": pick(["level1", "level2", "level3"]), "parallel_optimizer_threshold": pick([0, 64])}
    features = [
        (0.5, {"parallel.enable_parallel_optimizer": True, "parallel.parallel_optimizer_config": sharding}),
        (0.2, {"parallel.parallel_optimizer_config.optimizer_weight_shard_size": pick([2, 4])}),
        (
            0.4 * (pp > 1),
            {"parallel.pipeline_config": scheduler, f"{MODEL}.pp_interleave_num": 2, f"{MODEL}.{layers}": 4},
        ),
        (0.5 * (cp > 1), {"parallel_config.context_parallel_algo": pick(["ulysses_cp", "hybrid_cp"])}),
        (0.3 * (cp > 1), {"parallel_config.ulysses_degree_in_cp": 2}),
        (0.3, {f"{MODEL}.tie_word_embeddings": True}),
        (0.3, {"recompute_config.recompute": pick([True, [1] * pp])}),
        (0.2, {f"recompute_config.{pick(['select_recompute', 'select_comm_recompute'])}": True}),
        (0.1, {"recompute_config.recompute_slice_activation": True}),
        (0.15, {f"{MODEL}.use_flash_attention": False}),
        (0.1, {"parallel.enable_alltoall": False}),
        (0.1, {"optimizer.swap": True}),
        (0.1, {"calculate_per_token_loss": True}),
        (0.25 * has_experts, {f"{MODEL}.moe_token_dispatcher_type": "alltoall_deredundency"}),
        (0.3 * ("kv_lora_rank" in model), {f"{MODEL}.num_nextn_predict_layers": 1}),
    ]
    for likelihood, feature in features:
        if chance.random() < likelihood:
            changes |= feature
    for key, value in changes.items():
        put(tree, key, value)
    return world


def case(seed, number):
    """A description, the config, the world size and the rank to compile."""
    chance = random.Random(f"{seed}-{number}")
    name = chance.choice(["dense", "dense", "moe-clean", "lora-clean", "latent", "latent", "legacy", "hugging face"])
    tree = bases()[name]
    if chance.random() < 0.12 and name != "hugging face":
        world = mix(tree, chance)
        return f"{name}: a mix", tree, world, chance.choice([0, world - 1])
    return f"{name}: {slip(tree, chance)}", tree, 8, 0
