"""What `init` writes is the user's model: MindFormers' real trainer builds it, loads it, and gets the right labels."""

import json
import os
from math import prod
from pathlib import Path

import pytest
import yaml

from msctx import api
from msctx.config.tree import leaves
from msctx.system import headers
from tests.authoring.folders import MODELS, OFFERED, smollm2, write_folder, write_weights
from tests.rules.files import write_corpus
from tests.support import ROOT, SHARED, msctx, needs_mindformers, needs_shared, output_of, python, rehearse

pytestmark = needs_mindformers

IN_CI = [("qwen3", "lora", 8, 5), ("llama", "lora", 1, 4)]
# One device for a folder of transformers 4, several for one of 5, and the other way round in turn.
CASES = [(*pair, ranks, 4 + (n + (ranks > 1)) % 2) for n, pair in enumerate(OFFERED) for ranks in (1, 4)]
# By the key in config.json: the field of mcore's TransformerConfig, and of legacy Llama's config.
FIELDS = {
    "num_hidden_layers": ("num_layers", "num_layers"),
    "n_layer": ("num_layers", None),
    "num_attention_heads": ("num_attention_heads", "num_heads"),
    "n_head": ("num_attention_heads", None),
    "num_key_value_heads": ("num_query_groups", "n_kv_heads"),
    "head_dim": ("kv_channels", None),
    "intermediate_size": ("ffn_hidden_size", "intermediate_size"),
    "rms_norm_eps": ("layernorm_epsilon", "rms_norm_eps"),
    "rope_theta": ("rotary_base", "theta"),
    "initializer_range": ("init_method_std", "init_method_std"),
    "max_position_embeddings": ("max_position_embeddings", "max_position_embedding"),
    "num_experts": ("num_moe_experts", None),
    "n_routed_experts": ("num_moe_experts", None),
    "n_shared_experts": ("shared_expert_num", None),
    "num_experts_per_tok": ("moe_router_topk", None),
    "moe_intermediate_size": ("moe_ffn_hidden_size", None),
    "n_group": ("moe_router_num_groups", None),
    "topk_group": ("moe_router_group_topk", None),
    "routed_scaling_factor": ("moe_router_topk_scaling_factor", None),
    "scoring_func": ("moe_router_score_function", None),
    "num_nextn_predict_layers": ("mtp_num_layers", None),
    "qk_nope_head_dim": ("qk_head_dim", None),
    "qk_rope_head_dim": ("qk_pos_emb_head_dim", None),
}
NOT_OF_THE_MODEL = {"torch_dtype", "transformers_version", "use_cache", "bos_token_id", "eos_token_id"}
PLAIN = {"use_sliding_window", "sliding_window", "mlp_only_layers"}
COUNTERS = ("fi_accu", "expert_load", "max_logits_val")  # which a run fills, and no checkpoint has


def run_trainer(config, ranks, dry_run_env):
    report = config.with_name("report.json")
    script = Path(__file__).with_name("trainer_rank.py")
    result = python(script, config, ranks, report, cwd=config.parent, env=dry_run_env, errors="replace")
    assert report.exists(), output_of(result)
    return json.loads(report.read_text()), result.stdout + result.stderr


def expected_fields(stored, built):
    is_legacy = "theta" in built
    for name, value in stored.items():
        if name == "rope_scaling" and is_legacy:
            yield "extend_method", value["rope_type"].upper()
            yield "scaling_factor", {key: each for key, each in value.items() if key != "rope_type"}
        elif name == "rope_scaling":
            yield from (("position_embedding_type", value["type"]), ("rotary_scaling_factor", value["factor"]))
            yield from ((key, value[key]) for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim"))
        elif name not in NOT_OF_THE_MODEL | PLAIN and (name != "hidden_act" or not is_legacy):
            yield FIELDS.get(name, (name, name))[is_legacy], value


@pytest.mark.parametrize(
    ("family", "task", "ranks", "transformers"),
    [*IN_CI, *(pytest.param(*each, marks=pytest.mark.slow) for each in CASES)],
)
def test_the_real_trainer_gets_the_model_its_weights_and_its_labels(
    tmp_path, dry_run_env, family, task, ranks, transformers
):
    folder = write_folder(tmp_path, family, transformers)
    numbers, options = write_weights(folder), {}
    if task == "pretrain":
        options = {"data": write_corpus(tmp_path / "data/corpus"), "global_batch": 16}
    elif task != "predict":
        record = {"instruction": "a", "output": "b c d"} if ranks == 1 else {"prompt": "a", "completion": "b c d"}
        options = {"data": tmp_path / "data.json"}
        options["data"].write_text(json.dumps([record] * 400))
    api.init(folder, task=task, world_size=ranks, output=tmp_path / "job.yaml", mindformers="1.9", **options)
    report, log = run_trainer(tmp_path / "job.yaml", ranks, dry_run_env)

    expected = dict(expected_fields(MODELS[family][1], report["model"]))
    if task == "predict":
        expected.pop("mtp_num_layers", None)
    assert {field: report["model"][field] for field in expected} == expected
    if task != "predict":
        tokens, labels = report["sample"]["input_ids"], report["sample"]["labels"]
        counted = [place for place, label in enumerate(labels[:-1]) if label >= 0]
        assert [labels[place] for place in counted] == [tokens[place + 1] for place in counted] != []
        assert len(tokens) == report["model"]["seq_length"]
    if task == "predict" and family != "llama":  # it slices some weights on the device, which gives zeros here
        assert "not loaded in the network: set()" in log
        assert ranks > 1 or report["size"] == sum(prod(each.shape) for each in headers.tensors_in(folder).values())
    elif task != "pretrain":
        base = {name: values for name, values in report["parameters"].items() if "lora" not in name}
        base = {name: values for name, values in base.items() if not name.endswith((*COUNTERS, "_cache"))}
        assert [name for name, values in base.items() if not set(values) <= set(numbers.values())] == []
        assert ranks > 1 or {value for values in base.values() for value in values} == set(numbers.values())
        assert all("lora" in name for name in report["trainable"]) == (task == "lora")


def test_the_tutorials_lora_job_loads_smollm2(tmp_path, dry_run_env):
    import numpy as np

    published = smollm2()
    folder = tmp_path / "model"
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        os.symlink(published / name, folder / name)
    stored = json.loads((published / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"num_hidden_layers": 2}))

    data = ROOT / "examples/tutorial/data.json"
    words = ("--task", "lora", "--world-size", 8, "--seq-length", 256, "--data", data, "--output", "job.yaml")
    assert msctx("init", "model", *words, cwd=tmp_path).returncode == 0
    assert msctx("check", "--strict", "job.yaml", cwd=tmp_path).returncode == 0
    (rank,) = rehearse(tmp_path, "job.yaml")
    assert (rank["passed"], rank["made_up"], rank["numbers"]["agrees"]) == (True, {}, True)

    report, _ = run_trainer(tmp_path / "job.yaml", 8, dry_run_env)
    tensors = headers.safetensors(folder / "model.safetensors").values()
    firsts = (np.fromfile(folder / "model.safetensors", np.uint16, 8, offset=each.start) for each in tensors)
    starts = [(first.astype(np.uint32) << 16).view(np.float32).tolist() for first in firsts]
    base = {name: start for name, start in report["starts"].items() if "lora" not in name}
    assert (len(base), [name for name, start in base.items() if start not in starts]) == (20, [])


# Why `init` leaves out what Huawei's configs set. A key stands for all that begin with it, and M for the model.
LEFT_OUT = {
    "it is the default, or the same as ours under another name": """
        load_checkpoint load_ckpt_format src_strategy_path_or_dir auto_trans_ckpt only_save_strategy resume_training
        transform_process_num remote_save_url micro_batch_interleave_num layer_scale layer_decay lr_scale_factor
        print_separate_loss context.device_id context.max_call_depth context.affinity_cpu_list parallel.gradients_mean
        parallel.search_mode parallel.strategy_ckpt_ parallel.full_batch parallel.enable_alltoall runner_config.sink_
        runner_wrapper.max_grad_norm optimizer.learning_rate M.add_bias_linear M.gated_linear_unit M.use_cache
        M.ignore_token_id M.checkpoint_name_or_path M.use_past M.extend_method M.scaling_factor M.rotary_emb_base
        M.rotary_pct M.emb_dropout_prob M.untie_embeddings M.moe_token_d M.moe_z_loss M.moe_router_force M.npu_nums
        M.moe_router_enable_expert_bias M.moe_router_fusion M.moe_shared_expert_intermediate_size M.use_fused_mla
        M.embedding_init_type M.batch_size M.offset M.position_embedding_type M.qk_layernorm M.qkv_concat
    """,
    "it comes from config.json, where that has it": """
        M.attention_bias M.attention_dropout M.bos_token_id M.eos_token_id M.pad_token_id M.router_aux_loss_coef
        M.scoring_func M.beta_ M.mscale M.rotary_scaling_factor
    """,
    "it belongs to the layout, which `search` chooses": """
        parallel_config. recompute_config. parallel.parallel_optimizer_config parallel.pipeline_config optimizer.swap
        parallel.enable_parallel_optimizer runner_config.batch_size M.fine_grain_interleave
    """,
    "it tunes the speed or the memory of their cluster": """
        context.jit_config context.memory_optimize_level context.mempool_block_size context.ascend_config
        context.enable_graph_kernel remove_redundancy M.apply_rope_fusion M.bias_swiglu_fusion M.use_pad_tokens
        M.use_attn_mask_compression M.use_fused_ops_topkrouter
    """,
    "it is a choice of their recipe, which the model does not need": """
        lr_schedule. grouped_lr_schedule runner_config.epochs runner_wrapper.scale_sense train_precision_sync
        M.fp32_residual_connection M.moe_router_bias_update_rate
    """,
    "it is for their data and their tokenizer": """
        train_dataset.data_loader train_dataset_task.dataset_config eval_ metric processor M.auto_map
    """,
    "it is for sampling, which the folder's generation_config.json and the user decide": """
        generation_config M.do_sample M.top_ M.repetition_penalty M.max_decode_length
    """,
    "it only observes the job": """
        profile init_start_profile monitor_config context.save_graphs auto_tune autotune_per_step filepath_prefix
    """,
}


@needs_shared
@pytest.mark.parametrize(
    ("family", "task", "published"),
    [
        ("qwen3", "pretrain", "configs/qwen3/pretrain_qwen3_32b_4k"),
        ("qwen3", "finetune", "configs/qwen3/finetune_qwen3"),
        ("qwen3", "predict", "configs/qwen3/predict_qwen3"),
        ("qwen3_moe", "pretrain", "configs/qwen3_moe/pretrain_qwen3_30b_a3b_4k"),
        ("qwen3_moe", "predict", "configs/qwen3_moe/predict_qwen3_moe"),
        ("deepseek_v3", "pretrain", "configs/deepseek3/pretrain_deepseek3_671b"),
        ("deepseek_v3", "predict", "configs/deepseek3/predict_deepseek3_671b"),
        ("telechat3", "pretrain", "configs/telechat3/pretrain_telechat3_36b"),
        ("telechat3", "predict", "configs/telechat3/predict_telechat3_36b"),
        ("telechat3_moe", "pretrain", "configs/telechat3_moe/pretrain_telechat3_105b_a4b_4k"),
        ("qwen2", "predict", "configs/qwen2/predict_qwen2"),
        ("glm4", "predict", "configs/glm4/predict_glm4"),
        ("glm4_moe", "predict", "configs/glm4_moe/predict_glm4_moe"),
        ("llama", "finetune", "research/llama3_1/llama3_1_8b/finetune_llama3_1_8b"),
        ("llama", "predict", "research/llama3_1/llama3_1_8b/predict_llama3_1_8b"),
        ("qwen2", "finetune", "research/qwen2_5/finetune_qwen2_5_7b_8k"),
    ],
)
def test_each_key_of_huaweis_config_is_accounted_for(tmp_path, family, task, published):
    api.init(write_folder(tmp_path, family), task=task, world_size=4, output=tmp_path / "job.yaml", mindformers="1.9")
    ours = dict(leaves(yaml.safe_load((tmp_path / "job.yaml").read_text())))
    theirs = dict(leaves(yaml.safe_load((SHARED / f"mindformers-configs/r1.9.0/{published}.yaml").read_text())))
    reasons = tuple(key.replace("M.", "model.model_config.") for keys in LEFT_OUT.values() for key in keys.split())
    assert {key: value for key, value in theirs.items() if key not in ours and not key.startswith(reasons)} == {}
