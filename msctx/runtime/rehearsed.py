"""What `build_context` changes in a config while `msctx rehearse` runs the script."""

from typing import Any

from msctx.config import Config
from msctx.config.paths import redirections


def rehearsal_overrides(config: Config, folder: str, *, plans_memory: bool, ignore: tuple[str, ...]) -> dict[str, Any]:
    """Whichever config a rehearsed script brings, it writes to the rehearsal's folder and obeys its flags."""
    overrides: dict[str, Any] = {**redirections(config.tree, folder), "context.device_target": "Ascend"}
    overrides["context.save_graphs_path"] = f"{folder}/debug"
    if "context.enable_dump" in config:  # there are no values to dump, and MindSpore may refuse the folder's name
        overrides["context.enable_dump"] = False
    if plans_memory:  # with room to spare, a job that is too large still shows by how much
        overrides["context.max_device_memory"] = "1000GB"
    return {
        **overrides,
        "msctx.ignore": sorted({*config.ignored, *ignore, "missing-path", "memory-limit", "will-not-fit"}),
    }
