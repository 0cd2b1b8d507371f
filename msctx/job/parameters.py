"""What a parameter is for, by its name."""

import re

ADAPTER = re.compile(r"lora_|mindpet|prefix_encoder|prompt_encoder")
COUNTER = re.compile(r"accu_grads|fi_accu|fi_parameter|zeros_|_cache|_device_local_|expert_load|max_logits_val")
OPTIMIZER_STATE = re.compile(r"adam_[mv]|exp_avg|moment|muon_m|^accum\.|optimizer")
TRAINING_STATE = re.compile(
    rf"{OPTIMIZER_STATE.pattern}|global_|_num$|_scale$|scale_sense|_step$|learning_rate|random_op|inv_freq"
)

# Each of Adam's two moments is as large as its weight, and has its name after one of these.
ADAM_MOMENTS = ("adam_m.", "adam_v.")
