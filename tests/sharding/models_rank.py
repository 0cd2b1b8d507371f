"""One rank: other people's models, sharded and whole, side by side. models_rank.py CASE..."""

import json
import logging
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore.nn.utils import no_init_parameters

import msctx
from msctx.sharding import Column, Replace
from msctx.sharding.axis import is_simulated
from msctx.sharding.cells import tensors_in
from msctx.sharding.placement import placement_of

ctx = msctx.build_context()
logging.getLogger("msctx").setLevel(logging.WARNING)
if not is_simulated():
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    import cpu_kernels

    cpu_kernels.install()

TOKENS = {"input_ids": ms.Tensor(np.random.default_rng(0).integers(3, 60, (2, 8)), ms.int32), "use_cache": False}
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}


def noise(*shape):
    return ms.Tensor(np.random.default_rng(shape).normal(size=shape), ms.float32)


def language_model(family, heads=4, key_value_heads=2, **options):
    import transformers
    from mindone import transformers as models

    sizes = SIZES | {"num_attention_heads": heads, "num_key_value_heads": key_value_heads} | options
    config = getattr(transformers, f"{family}Config")(**sizes, attn_implementation="eager")
    return getattr(models, f"{family}ForCausalLM")(config)


def gpt2():
    from mindone.transformers import GPT2LMHeadModel
    from transformers import GPT2Config

    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=4, attn_implementation="eager"))


def vit():
    from mindcv.models.vit import VisionTransformer

    return VisionTransformer(
        image_size=8, patch_size=4, embed_dim=32, depth=2, num_heads=4, num_classes=6, qk_norm=True
    )


def vit_attention(self, x):
    """mindcv's own code reshapes to the width of its input, which stays whole."""
    query, key, value = self.qkv(x).reshape(*x.shape[:2], 3, self.num_heads, -1).transpose(2, 0, 3, 1, 4)
    weights = ops.softmax(self.q_norm(query) @ self.k_norm(key).swapaxes(2, 3) * self.scale)
    return self.proj((weights @ value).swapaxes(1, 2).reshape(*x.shape[:2], -1))


def autoencoder():
    from mindone.diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return AutoencoderKL(block_out_channels=(8, 16), norm_num_groups=4, **blocks)


def video_autoencoder():
    from mindone.diffusers import AutoencoderKLWan

    return AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1], num_res_blocks=1, temperal_downsample=[])


def hunyuan_video_autoencoder():
    from mindone.diffusers import AutoencoderKLHunyuanVideo
    from mindone.diffusers.models.attention_processor import AttnProcessor

    blocks = {"down_block_types": ("HunyuanVideoDownBlock3D",) * 2, "up_block_types": ("HunyuanVideoUpBlock3D",) * 2}
    sizes = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4, "latent_channels": 4}
    net = AutoencoderKLHunyuanVideo(**blocks, **sizes, spatial_compression_ratio=2)
    net.use_framewise_encoding = net.use_framewise_decoding = False
    for block in (net.encoder.mid_block, net.decoder.mid_block) if is_simulated() else ():
        block.attentions[0].set_processor(AttnProcessor())  # on Ascend, the default one cannot compute in float32
    return net


def wan(**options):
    from mindone.diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 4, "attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "ffn_dim": 32}
    return WanTransformer3DModel(**sizes, text_dim=16, freq_dim=16, num_layers=2, rope_max_seq_len=16, **options)


def policy(styles, prefix=""):
    return msctx.Policy(styles).under(prefix)


VIDEO = {"hidden_states": noise(1, 4, 2, 4, 4), "timestep": ms.Tensor([3.0]), "encoder_hidden_states": noise(1, 8, 16)}
PHI3 = {"self_attn": "heads", "self_attn.qkv_proj": Column(fused=[32, 16, 16]), "self_attn.o_proj": "row"}
PHI3_MLP = {"mlp.gate_up_proj": Column(fused=2), "mlp.down_proj": "row"}
GPT2 = {"attn": "heads", "attn.c_attn": Column(fused=3), "*.c_proj": "row", "mlp.c_fc": "column"}
VIT = {"attn.qkv": Column(fused=3), "attn.proj": "row", "mlp.fc1": "column", "mlp.fc2": "row"}
SHIPPED = msctx.Policy.shipped

# The network, its policy, and its arguments.
CASES = {
    "llama": (lambda: language_model("Llama", tie_word_embeddings=True), None, TOKENS),
    "llama_one_kv_head": (lambda: language_model("Llama", key_value_heads=1), None, TOKENS),
    "llama_nine_heads": (lambda: language_model("Llama", 9, 3, hidden_size=36), None, TOKENS),
    "llama_nine_heads_by_policy": (
        lambda: language_model("Llama", 9, 3, hidden_size=36),
        policy({"**.?_proj": "column"}),
        TOKENS,
    ),
    "llama_sequence": (lambda: language_model("Llama", 8, 4), policy({"model.layers.*": "sequence"}), TOKENS),
    "qwen2": (lambda: language_model("Qwen2"), None, TOKENS),
    "qwen3": (lambda: language_model("Qwen3", head_dim=8), None, TOKENS),
    "phi3": (lambda: language_model("Phi3"), None, TOKENS),
    "phi3_fused": (lambda: language_model("Phi3"), policy(PHI3 | PHI3_MLP, "model.layers.*"), TOKENS),
    "phi3_not_fused": (
        lambda: language_model("Phi3"),
        policy(PHI3_MLP | {"mlp.gate_up_proj": "column"}, "model.layers.1"),
        TOKENS,
    ),
    "gpt2": (gpt2, policy(GPT2, "transformer.h.*"), TOKENS),
    "gpt2_without_a_policy": (gpt2, None, TOKENS),
    "vit": (
        vit,
        policy(VIT | {"attn": ["heads", Replace("construct", vit_attention)]}, "blocks.*"),
        {"x": noise(2, 3, 8, 8)},
    ),
    "vit_as_it_is": (vit, policy(VIT | {"attn": "heads"}, "blocks.*"), {"x": noise(2, 3, 8, 8)}),
    "autoencoder": (autoencoder, SHIPPED("autoencoder_kl"), {"sample": noise(1, 3, 8, 8)}),
    "video_autoencoder": (video_autoencoder, SHIPPED("wan_vae"), {"sample": noise(1, 3, 5, 4, 4)}),
    "hunyuan_video": (hunyuan_video_autoencoder, SHIPPED("hunyuan_video_vae"), {"sample": noise(1, 3, 5, 4, 4)}),
    "wan": (wan, SHIPPED("wan_transformer"), VIDEO),
    "wan_attention": (wan, policy({"blocks.*.attn?": "sequence"}), VIDEO),
    "wan_per_token": (wan, SHIPPED("wan_transformer"), VIDEO | {"timestep": noise(1, 8)}),
    "wan_zero3": (wan, SHIPPED("wan_transformer") | msctx.Policy(state="zero3", recompute="blocks.*"), VIDEO),
}


def made(make):
    """Biases and norms that start at 0 or 1 would hide a mistake."""
    net, chance = make().set_train(False), np.random.default_rng(1)
    for each in net.trainable_params():
        each.set_data(ms.Tensor(chance.normal(each.ndim == 1, 0.2, each.shape), each.dtype))
    return net


def results(net, inputs):
    def loss_of():
        output = tensors_in(net(**inputs))[0]
        return (output * noise(*output.shape)).sum(), output

    (_, output), gradients = ms.value_and_grad(loss_of, None, net.trainable_params(), has_aux=True)()
    whole = (placement_of(each).joined(part) for each, part in zip(net.trainable_params(), gradients, strict=True))
    return output.asnumpy(), np.concatenate([each.asnumpy().ravel() for each in whole])


def sampled_by_smollm2():
    """Its 9 heads do not divide by 2, so the attention stays whole."""
    from huggingface_hub import snapshot_download
    from mindone.transformers import LlamaForCausalLM
    from transformers import AutoConfig, AutoTokenizer

    with ctx.main_process_first():
        folder = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
        )
    with no_init_parameters():
        net = LlamaForCausalLM(AutoConfig.from_pretrained(folder, attn_implementation="eager")).set_train(False)
    net.lm_head.weight = net.model.embed_tokens.weight
    styles = {"**.gate_proj": "column", "**.up_proj": "column", "**.down_proj": "row"}
    styles |= {"model.embed_tokens": "vocabulary", "lm_head": Column(split_output=False)}
    net, tokenizer = ctx.shard(net, msctx.Policy(styles), weights=folder), AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer("The capital of France is")["input_ids"]
    for _ in range(6):
        logits = net(ms.Tensor([tokens], ms.int32), use_cache=False)[0][0, -1]
        tokens.append(int(ops.multinomial(ops.softmax(logits.float() / 0.7), 1)))
    return tokenizer.decode(tokens)


def compare(make, policy, inputs):
    net = made(make)
    expected, size = results(net, inputs), sum(each.size for each in net.get_parameters())
    try:
        net = ctx.shard(net, policy, verify=inputs)
    except msctx.PolicyError as error:
        return {"refused": str(error)}
    if is_simulated():
        return {"shapes": [each.shape for each in results(net, inputs)] == [each.shape for each in expected]}
    gaps = [float(np.abs(a - b).max() / np.abs(b).max()) for a, b in zip(results(net, inputs), expected, strict=True)]
    share = sum(each.size for each in net.get_parameters()) / size
    return {"output": gaps[0], "gradient": gaps[1], "share": share, "splits_tokens": "sequence" in ctx.shard_summary}


report = {name: compare(*CASES[name]) if name in CASES else globals()[name]() for name in sys.argv[1:]}
Path(f"report_{ctx.rank_id}.json").write_text(json.dumps(report))
