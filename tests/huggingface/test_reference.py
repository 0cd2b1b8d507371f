"""The NumPy reference, held against transformers itself."""

import json

import numpy as np
import pytest

from msctx.huggingface.architecture import NotCovered, architecture_of, read_architecture
from msctx.huggingface.names import shapes_of
from msctx.huggingface.reference import ReferenceModel
from msctx.huggingface.tensors import TensorFiles
from tests.authoring.folders import as_transformers_5_saves

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 50,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
ORIGINAL = {"original_max_position_embeddings": 16}
LONG = {"short_factor": [1 + n / 4 for n in range(6)], "long_factor": [2.0 + n for n in range(6)]}
CASES = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 20}),
    "llama3": (
        "llama",
        {
            "rope_theta": 500.0,
            "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | ORIGINAL,
        },
    ),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 3.0}, "max_position_embeddings": 16}),
    "longrope, short": ("llama", {"rope_scaling": {"rope_type": "longrope", "factor": 2.0, **LONG}}),
    "longrope, long": (
        "llama",
        {"rope_scaling": {"rope_type": "longrope", "factor": 2.0, **LONG}, "max_position_embeddings": 16},
    ),
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {"rms_norm_eps": 1e-2}),
    "windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "attention_bias": True}),
    "yarn": ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}}),
    "yarn with all its keys": (
        "qwen3",
        {
            "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 2.0, "beta_slow": 0.1, "truncate": False}
            | {"mscale": 2.0, "mscale_all_dim": 0.5, **ORIGINAL}
        },
    ),
    "experts": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "some dense layers": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0], "head_dim": 8}),
    "every second layer": ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2}),
}
TOKENS = np.random.default_rng(0).integers(0, 50, 40).tolist()


def saved_model(folder, family, changes, dtype=torch.float32):
    """transformers starts biases at 0 and norms at 1, which would hide a mistake in them."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size="40KB")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_logits_of_transformers(tmp_path, case):
    model = saved_model(tmp_path, *CASES[case])
    architecture = read_architecture(tmp_path)
    trace = ReferenceModel(TensorFiles.of_folder(tmp_path), architecture).forward([TOKENS])
    np.testing.assert_allclose(trace.logits, logits_of(model, TOKENS), atol=3e-5)
    assert shapes_of(architecture) == {name: tuple(each.shape) for name, each in model.named_parameters()}
    # transformers 5 describes the same model with other keys.
    stored = json.loads((tmp_path / "config.json").read_text())
    newer = architecture_of(as_transformers_5_saves(stored))
    assert (ReferenceModel(TensorFiles.of_folder(tmp_path), newer).forward([TOKENS]).logits == trace.logits).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_reads_16_bit_weights_some_rows_and_packed_samples(tmp_path, dtype):
    model = saved_model(tmp_path, "qwen3", {}, dtype)
    rows = [3, 7, 49]
    trace = ReferenceModel(TensorFiles.of_folder(tmp_path), read_architecture(tmp_path)).forward(
        [TOKENS[:15], TOKENS[15:]], rows
    )
    alone = np.concatenate([logits_of(model, TOKENS[:15]), logits_of(model, TOKENS[15:])])
    np.testing.assert_allclose(trace.logits, alone[:, rows], atol=3e-5)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_a_key_that_is_left_out_has_the_default_of_transformers(family):
    every_key = json.loads(transformers.AutoConfig.for_model(family).to_json_string())
    assert architecture_of({"model_type": family}) == architecture_of(every_key)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attention_multiplier": 0.1}, "attention_multiplier"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"rope_type": "mrope"}}, "mrope"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "alpha": 3}}, "alpha"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"model_type": "gemma"}, "gemma"),
        ({"num_attention_heads": "many"}, "many"),
    ],
)
def test_what_it_does_not_know_is_named(changes, named):
    with pytest.raises(NotCovered, match=named):
        architecture_of({"model_type": "llama", **changes})
