"""The resolved model against the TransformerConfig that MindFormers 1.9 builds."""

import json
from operator import attrgetter

import yaml

from msctx.config import read_config
from msctx.dialects import make_job
from tests.authoring.folders import MODELS, write_folder
from tests.support import SHARED, needs_mindformers, output_of, python, small_job, write_yaml

BUILD = """
import json, sys
from mindformers import MindFormerConfig
from mindformers.core.context import build_mf_context
from mindformers.models.build_config import get_model_config

built = {}
for path in sys.argv[2:]:
    config = MindFormerConfig(path)
    build_mf_context(config)
    config.model.pretrained_model_dir = config.pretrained_model_dir
    model = config.model.model_config
    model.pop("offset", None)  # it is checked against a pipeline, which is not set up here
    built[path] = vars(get_model_config(config.model).convert_to_transformer_config())
json.dump(built, open(sys.argv[1], "w"), default=str)
"""
FIELDS = {
    "layers": "num_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "vocab": "vocab_size",
    "kv_heads": "num_query_groups",
    "ffn": "ffn_hidden_size",
    "sequence": "seq_length",
    "rope.base": "rotary_base",
    "mtp_layers": "mtp_num_layers",
    "tied_embeddings": "tie_word_embeddings",
    "qkv_bias": "add_qkv_bias",
    "float32_residual": "fp32_residual_connection",
    "flash_attention": "use_flash_attention",
    "gated": "gated_linear_unit",
    "rope.share": "partial_rotary_factor",
    "cache_blocks": "num_blocks",
    "cache_block_size": "block_size",
    "latent.enabled": "multi_latent_attention",
}
OF_EXPERTS = {
    "count": "num_moe_experts",
    "per_token": "moe_router_topk",
    "ffn": "moe_ffn_hidden_size",
    "shared": "shared_expert_num",
    "groups": "moe_router_num_groups",
    "groups_per_token": "moe_router_group_topk",
    "dense_layers": "first_k_dense_replace",
    "grouped_gemm": "moe_grouped_gemm",
    "score_function": "moe_router_score_function",
    "has_bias": "moe_router_enable_expert_bias",
}
OF_LATENT = {"query_rank": "q_lora_rank", "kv_rank": "kv_lora_rank", "rotary_size": "qk_pos_emb_head_dim"}
OF_LATENT |= {"plain_size": "qk_head_dim", "value_size": "v_head_dim"}


def configs(folder):
    """Huawei's files that leave the sizes to a folder get a small one of their family."""
    folders = {family: str(write_folder(folder, family)) for family in MODELS if family != "llama"}
    own = [small_job(kind) for kind in ("dense", "moe", "latent")]
    own += [
        {"use_legacy": False, "pretrained_model_dir": path, "model": {"model_config": {"offset": 0}}}
        for path in folders.values()
    ]
    yield from own
    for path in sorted(SHARED.glob("mindformers-configs/r1.9.0/configs/*/*.yaml")):
        tree = yaml.safe_load(path.read_text())
        if tree.get("use_legacy") is False and path.parent.name != "general":
            family = path.parent.name.replace("deepseek3", "deepseek_v3")
            yield tree | {"pretrained_model_dir": folders[family] if tree.get("pretrained_model_dir") else ""}


def resolved(model):
    fields = dict(FIELDS)
    fields |= {f"experts.{name}": field for name, field in OF_EXPERTS.items() if model.expert_count}
    fields |= {f"latent.{name}": field for name, field in OF_LATENT.items() if model.latent.enabled.value}
    values = {field: attrgetter(name)(model).if_known() for name, field in fields.items()}
    return values | {"kv_channels": model.head_size.otherwise(model.hidden.value // model.heads.value)}


@needs_mindformers
def test_each_field_is_what_mindformers_builds(tmp_path):
    trees = (
        {key: tree.get(key) for key in ("use_legacy", "pretrained_model_dir", "model")} for tree in configs(tmp_path)
    )
    paths = [write_yaml(tmp_path / f"{number}.yaml", tree) for number, tree in enumerate(trees)]
    result = python("-c", BUILD, tmp_path / "built.json", *paths, cwd=tmp_path)
    assert result.returncode == 0, output_of(result)
    for path, built in json.loads((tmp_path / "built.json").read_text()).items():
        ours = resolved(make_job(read_config(path), mindformers="1.9").model)
        assert {field: value or 0 for field, value in ours.items()} == {field: built[field] or 0 for field in ours}, (
            path
        )
