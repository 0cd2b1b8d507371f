"""Text to video with mindone's models, tiny and untrained. Each network has its own layout in the config.

msctx launch configs/cpu_video.yaml -- examples/video_pipeline.py

For real models, build each with its published config and pass its folder: `ctx.shard(net, name, weights=folder)`.
"""

import os

import cpu_kernels
import mindspore as ms
import numpy as np
from mindspore import ops

import msctx

STEPS = 2

ctx = msctx.build_context()
if ms.get_context("device_target") == "CPU":
    cpu_kernels.install()

from mindone.diffusers import AutoencoderKLWan, WanTransformer3DModel  # noqa: E402
from mindone.transformers import Qwen2Model  # noqa: E402
from transformers import Qwen2Config  # noqa: E402

text_sizes = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "attn_implementation": "eager"}
video_sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32, "num_layers": 2}

text_encoder = ctx.shard(Qwen2Model(Qwen2Config(**text_sizes, **heads)), "text_encoder")
transformer = ctx.shard(
    WanTransformer3DModel(num_attention_heads=2, attention_head_dim=12, **video_sizes), "transformer"
)
vae = ctx.shard(AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1], num_res_blocks=1, temperal_downsample=[]), "vae")

prompt = text_encoder(ms.Tensor([list(b"a red kite")], ms.int32), use_cache=False)[0]
latents = ops.randn(1, 4, 2, 4, 4)  # the same on both ranks
for step in range(STEPS):
    velocity = transformer(latents, ms.Tensor([1000 * (1 - step / STEPS)]), prompt)[0]
    latents = latents - velocity / STEPS
video = vae.decode(latents)[0].asnumpy()

if ctx.is_saving_rank:
    os.makedirs(ctx.output_dir, exist_ok=True)
    np.save(f"{ctx.output_dir}/video.npy", video)
    print(f"saved a video of the shape {video.shape}")
