"""What changes in a graph-mode config for a rehearsal."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msctx.config import Config
from msctx.config.paths import redirections
from msctx.config.tree import nested
from msctx.files import write_json

_SPEED_UP = "context.ascend_config.parallel_speed_up_json_path"
_DROPPED = (
    *("load_checkpoint", "src_strategy_path_or_dir", "auto_trans_ckpt", "resume_training", "only_save_strategy"),
    *("checkpoint", "data_skip_steps", "do_eval", "eval_dataset", "eval_dataset_task", "metric", "processor"),
    *("train_dataset", "train_dataset_task", "profile", "tensorboard", "monitor_config", "remote_save_url"),
)


def rehearsal_overrides(config: Config, folder: str, *, plans_memory: bool, ignore: tuple[str, ...]) -> dict[str, Any]:
    """Whichever config a rehearsed script brings, it writes to the rehearsal's folder and obeys its flags."""
    overrides: dict[str, Any] = {**redirections(config.tree, folder), "context.device_target": "Ascend"}
    overrides |= {f"context.{name}": f"{folder}/debug" for name in ("save_graphs_path", "save_dump_path")}
    if plans_memory:  # with room to spare, a job that is too large still shows by how much
        overrides["context.max_device_memory"] = "1000GB"
    return {
        **overrides,
        "msctx.ignore": sorted({*config.ignored, *ignore, "missing-path", "memory-limit", "will-not-fit"}),
    }


def without_real_data(config: Config, stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The config with everything that reads or writes real data taken out. `stored` is the model's config.json."""
    tree = {name: value for name, value in config.to_dict().items() if name not in _DROPPED}
    # A dry run has no device queue, so the data is fed step by step and never broadcast.
    changes: dict[str, Any] = {"runner_config.sink_mode": False, "runner_config.epochs": 1}
    changes |= {"context.dataset_broadcast_opt_level": None, "train_dataset.data_loader.type": "made up"}
    if speed_up := config[_SPEED_UP]:
        settings = json.loads(Path(speed_up).read_bytes())
        settings.pop("dataset_broadcast_opt_level", None)
        write_json(changes.setdefault(_SPEED_UP, str(folder / "parallel_speed_up.json")), settings)
    if stored:  # the folder's weights and tokenizer stay out of reach
        write_json(folder / "model/config.json", stored)
        changes["pretrained_model_dir"] = str(folder / "model")
    if "model.model_config.checkpoint_name_or_path" in config:
        changes["model.model_config.checkpoint_name_or_path"] = ""
    return nested(changes, onto=tree)
