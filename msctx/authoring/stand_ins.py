"""A graph-mode config in which the data, the weights or the callbacks are replaced, for a probe or a rehearsal."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from msctx.config import Config
from msctx.config.paths import model_folder
from msctx.config.tree import nested
from msctx.system.files import write_json

_SPEED_UP = "context.ascend_config.parallel_speed_up_json_path"
DATASET = "dataset"
SINK_MODE = "sink mode"
CALLBACKS = "callbacks"
CHECKPOINT = "checkpoint"
EVALUATION = "evaluation"
_KEYS_OF = {
    DATASET: ("train_dataset", "train_dataset_task"),
    EVALUATION: ("do_eval", "eval_dataset", "eval_dataset_task", "metric"),
    CALLBACKS: ("monitor_config", "tensorboard"),
    CHECKPOINT: ("load_checkpoint", "src_strategy_path_or_dir", "auto_trans_ckpt", "resume_training"),
}
# These come after the first step, or reach beyond this machine.
_NEVER = ("only_save_strategy", "data_skip_steps", "profile", "remote_save_url")


def with_stand_ins(config: Config, stored: Mapping[str, Any], folder: Path, real: Collection[str]) -> dict[str, Any]:
    """The config with only its `real` parts. `stored` is the model's config.json."""
    dropped = {*_NEVER, *(key for part, keys in _KEYS_OF.items() if part not in real for key in keys)}
    tree = {name: value for name, value in config.to_dict().items() if name not in dropped}
    changes: dict[str, Any] = {} if CALLBACKS in real else {"callbacks": [{"type": "MFLossMonitor"}]}
    if DATASET not in real:
        if config["run_mode"] != "predict":
            changes["train_dataset.data_loader.type"] = "made up"
        tree.pop("processor", None)
    if SINK_MODE not in real:  # the data is then fed step by step, and never broadcast
        changes |= {"runner_config.sink_mode": False, "context.dataset_broadcast_opt_level": None}
    if SINK_MODE not in real and (speed_up := config[_SPEED_UP]):
        settings = json.loads(Path(speed_up).read_bytes())
        settings.pop("dataset_broadcast_opt_level", None)
        write_json(changes.setdefault(_SPEED_UP, str(folder / "parallel_speed_up.json")), settings)
    if CHECKPOINT not in real:
        changes |= _without_weights(config, stored, folder, keeps_tokenizer=DATASET in real)
    return nested(changes, onto=tree)


def _without_weights(
    config: Config, stored: Mapping[str, Any], folder: Path, *, keeps_tokenizer: bool
) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if stored and (original := model_folder(config)):
        write_json(folder / "model/config.json", stored)
        beside = original.absolute().iterdir() if keeps_tokenizer else ()
        for file in beside:
            if file.name != "config.json" and "safetensors" not in file.name:
                (folder / "model" / file.name).symlink_to(file)
        changes["pretrained_model_dir"] = str(folder / "model")
    elif model_folder(config) and "model.model_config.model_type" in config:  # the class has sizes of its own
        changes["pretrained_model_dir"] = ""
    if "checkpoint" in config:  # it also says how the job saves
        changes |= {"checkpoint.load_path": "", "checkpoint.no_load_optim": True}
    if "model.model_config.checkpoint_name_or_path" in config:
        changes["model.model_config.checkpoint_name_or_path"] = ""
    return changes
