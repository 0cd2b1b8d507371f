"""What `msctx.sharding` may hold. The styles themselves need MindSpore; a test keeps this table equal to them."""

from typing import Any, Literal, get_args

StateMode = Literal["no_shard", "zero2", "zero3", "model"]
ComputeDtype = Literal["bfloat16", "float16"]

STATE_MODES: tuple[str, ...] = get_args(StateMode)
COMPUTE_DTYPES: tuple[str, ...] = get_args(ComputeDtype)
DEGREES = ("model_parallel", "context_parallel")
POLICY_ARGUMENTS = (
    "styles",
    "recompute",
    "stages",
    "offset",
    "state",
    "units",
    "compute_dtype",
    "split_batch",
    *DEGREES,
)
SHIPPED_POLICY = "shipped_policy"

STYLE_OPTIONS = {
    "column": ("split_input", "split_output", "fused", "heads"),
    "row": ("split_input", "split_output"),
    "heads": (),
    "norm": ("dim",),
    "per_head": (),
    "group_norm": (),
    "vocabulary": (),
    "sequence": ("dim", "masks", "per_token", "projections"),
    "divide": ("attributes",),
    "replace": ("method", "function"),
}

# For mindone's models: the styles of the cells that each has, and of those that only some variants have.
SHIPPED_POLICIES: dict[str, tuple[dict[Any, Any], dict[Any, Any]]] = {
    "autoencoder_kl": ({"**.conv1": "column", "**.norm2": "group_norm", "**.conv2": "row"}, {}),
    "hunyuan_video_vae": (
        {"**.conv1.conv": "column", "**.norm2": "group_norm", "**.conv2.conv": "row"},
        {"**.mid_block.attentions.*": "sequence"},
    ),
    "wan_vae": ({"**.conv1": "column", "**.norm2": {"style": "norm", "dim": 1}, "**.conv2": "row"}, {}),
    "wan_transformer": (
        {
            "blocks.*": {"style": "sequence", "per_token": ("temb",)},
            "blocks.*.attn?": "heads",
            "blocks.*.attn?.to_?": "column",
            "blocks.*.attn?.norm_*": "norm",
            "blocks.*.attn?.to_out.0": "row",
            "blocks.*.ffn.net.0.proj": "column",
            "blocks.*.ffn.net.2": "row",
        },
        {"blocks.*.attn2.add_?_proj": "column"},
    ),
}
