"""What `msctx.sharding` may hold. The styles themselves need MindSpore; a test keeps this table equal to them."""

STATE_MODES = ("no_shard", "zero2", "zero3", "model")
POLICY_ARGUMENTS = ("styles", "recompute", "stages", "offset", "state", "units")

STYLE_OPTIONS = {
    "column": ("split_input", "split_output"),
    "row": ("split_input", "split_output"),
    "group_norm": (),
    "vocabulary": (),
    "sequence": ("dim", "masks"),
    "divide": ("attributes",),
    "replace": ("method", "function"),
}
