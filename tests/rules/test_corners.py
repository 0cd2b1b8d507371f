"""Mistakes that a rule finds beyond its own example, each beside its nearest neighbour that runs."""

import pytest

import msctx
from benchmarks.differential import oracle
from msctx.rules.topics import examples as keys
from tests.support import MODEL, needs_mindformers, needs_shared, small_job

SCALING, DENSE_LAYERS = f"{MODEL}.rope_scaling", f"{MODEL}.first_k_dense_replace"
SOFTMAX = {f"{MODEL}.moe_router_score_function": "softmax"}
SHARED_EMBEDDING = {**keys.TWO_STAGES, keys.TIED: True, keys.SHARD_OPTIMIZER: True}
LORA = {**SHARED_EMBEDDING, f"{MODEL}.pet_config": keys.LORA | keys.FROZEN}
COPIES = {keys.PARALLEL_MODE: "DATA_PARALLEL", keys.DP: 8, keys.MP: 1}
CHUNKED = {**keys.TWO_STAGES, keys.MICRO_BATCHES: 4, keys.INTERLEAVE: True, keys.CHUNKS: 2, f"{MODEL}.num_layers": 4}

# The kind of job, its changes, the rule that refuses it, and the trainer's own words.
CORNERS = [
    ("dense", COPIES, "mcore-parallel-mode", "not equal to world_size"),
    ("legacy", COPIES, None, ""),
    ("legacy", {**COPIES, keys.DATASET_STRATEGY: "data_parallel"}, "dataset-strategy", "should be list or tuple"),
    ("dense", {SCALING: 2}, "model-unsupported", "not iterable"),
    ("dense", {SCALING: "yarn"}, None, ""),
    ("latent", {SCALING: {"type": "yarn"}}, "model-unsupported", "'factor'"),
    ("dense", {f"{MODEL}.rotary_interleaved": True}, "model-unsupported", "no attribute 'cat'"),
    ("dense", {f"{MODEL}.rotary_interleaved": True, f"{MODEL}.position_embedding_type": "none"}, None, ""),
    ("latent", SOFTMAX, "model-unsupported", "only supports sigmoid"),
    ("latent", {**SOFTMAX, f"{MODEL}.moe_router_enable_expert_bias": False}, None, ""),
    ("moe", {DENSE_LAYERS: -1}, "expert-layers", "Invalid length of moe_layer_pattern"),
    ("dense", {DENSE_LAYERS: -1}, None, ""),
    ("legacy", {**CHUNKED, keys.SCHEDULER: "zero_bubble_v"}, "zero-bubble", "ascending order"),
    ("legacy", {**CHUNKED, keys.SCHEDULER: "1f1b"}, None, ""),
    ("dense", LORA, "tied-embeddings-in-pipeline", "need to broadcast"),
    ("dense", {**LORA, keys.SHARD_OPTIMIZER: False}, None, ""),
    ("dense", {**LORA, f"{MODEL}.pet_config.freeze_exclude": ["*lora*", "*embedding*"]}, None, ""),
]


@pytest.mark.parametrize(("kind", "changes", "code"), [corner[:3] for corner in CORNERS])
def test_what_check_says(kind, changes, code):
    errors = msctx.check(small_job(kind, changes), mindformers="1.9").errors
    assert [each.code for each in errors] == ([code] if code else [])


@pytest.mark.slow
@needs_shared
@needs_mindformers
def test_the_last_rank_of_the_real_trainer_agrees(tmp_path):
    with oracle.trainer(tmp_path) as judge:
        for number, (kind, changes, _, words) in enumerate(CORNERS):
            error = judge(str(number), small_job(kind, changes), 8, 7)[1]["error"]
            assert words in error if words else not error, (changes, error)
