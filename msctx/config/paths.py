"""The files and folders that a config names."""

import os
from collections.abc import Iterator, Mapping
from glob import escape, glob
from pathlib import Path
from typing import Any

from msctx.config.config import Config
from msctx.config.tree import entries, lookup

# Where a job writes, apart from `output_dir`. `*` stands for any one level.
WRITTEN = (
    "context.save_graphs_path",
    "context.save_dump_path",
    "context.compile_cache_path",
    "context.print_file_path",
    "parallel.strategy_ckpt_save_file",
    "parallel.strategy_ckpt_config.save_file",
    "parallel.group_ckpt_save_file",
    "parallel.dump_local_norm_path",
    "callbacks.*.directory",
    "callbacks.*.output_path",
    "callbacks.*.summary_dir",
    "tensorboard.tensorboard_dir",
    "monitor_config.dump_path",
    "profile_output",
    "checkpoint.save_path",
    "save_file",
    "*.data_loader.config.path_to_cache",
    "*.dataloader.config.path_to_cache",
    "*.data_loader.cache_dir",
    "monitor.tensorboard.output_dir",
    "monitor.tensorboard.tensorboard_dir",
    "profiler.output_path",
    "inference.output",
    "*.dataset_config.data_loader.config.path_to_cache",
    "*.dataset_config.data_loader.cache_dir",
)
# What a job reads, by the end of the key's name.
_READ = (
    "load_checkpoint",
    "checkpoint_name_or_path",
    "src_strategy_path_or_dir",
    "pretrained_model_dir",
    "load_path",
    "data_path",
    "dataset_dir",
    "dataset_files",
    "data_files",
    "data_dir",
    "dataset_path",
    "path",
    "load_file",
    "vocab_file",
    "merges_file",
    "tokenizer_file",
    "op_precision_mode",
    "affinity_config",
)
MEGATRON_LOADER = "BlendedMegatronDatasetDataLoader"


def matches(key: str, pattern: str) -> bool:
    names = key.split(".")
    wanted = pattern.split(".")
    return len(names) == len(wanted) and all(want in ("*", name) for name, want in zip(names, wanted, strict=True))


def written_paths(tree: Mapping[Any, Any]) -> dict[str, str]:
    return {key: path for key, path in _texts(tree) if any(matches(key, pattern) for pattern in WRITTEN)}


def read_paths(tree: Mapping[Any, Any]) -> dict[str, str]:
    found = {key: path for key, path in _texts(tree) if key.rstrip(".0123456789").endswith(_READ)}
    # A Megatron blend lists a weight before each corpus.
    paths = {key: path for key, path in found.items() if not path.replace(".", "", 1).isdecimal()}
    return {key: path for key, path in paths.items() if key not in written_paths(tree)}


def owned_paths(tree: Mapping[Any, Any]) -> list[str]:
    """Every place that the job reads or writes. A Megatron corpus is named without its two endings."""
    read = read_paths(tree)
    corpora = [path + ending for key, path in read.items() if "data_path" in key for ending in (".bin", ".idx")]
    paths = [str(tree.get("output_dir") or "./output"), *read.values(), *corpora, *written_paths(tree).values()]
    return [os.path.abspath(os.path.expanduser(path)) for path in paths]


def redirections(tree: Mapping[Any, Any], folder: str) -> dict[str, str]:
    """The values under which the job writes into `folder` alone."""
    paths = written_paths(tree)
    moved = {key: os.path.join(folder, "redirected", key, os.path.basename(path)) for key, path in paths.items()}
    moved = {key: path for key, path in moved.items() if not paths[key].startswith(folder)}
    for key, value in entries(tree):
        if key.endswith("loader.type") and value == MEGATRON_LOADER:  # by default its cache lies beside the data
            moved[key.removesuffix("type") + "config.path_to_cache"] = os.path.join(folder, "index_cache")
    return {**moved, "output_dir": folder}


def model_folder(config: Config) -> Path | None:
    """`pretrained_model_dir`: from the working folder, as MindFormers reads it; failing that, beside the config."""
    if not (name := lookup(config.tree, "pretrained_model_dir")):
        return None
    return Path(located(name, config.path) or name)


def input_files(config: Config) -> list[str]:
    """The config's own file, its bases, and the files that it names."""
    named = [*read_paths(config.tree).values(), *moved_paths(config).values()]
    return [*config.files, *(file for path in named for file in files_at(path))]


def files_at(path: str) -> list[str]:
    """A file, the two of a Megatron corpus, or those of a folder. A YAML file there is taken to be a job's config."""
    if os.path.isdir(path):
        return [file for file in glob(os.path.join(escape(path), "*")) if not file.endswith((".yaml", ".yml"))]
    return [path, f"{path}.bin", f"{path}.idx"]


def located(name: str, config_path: str | None) -> str | None:
    return next(filter(os.path.exists, (name, os.path.join(os.path.dirname(config_path or ""), name))), None)


def moved_paths(config: Config) -> dict[str, str]:
    """The values that a copy of the config needs in another folder: paths that are found only beside the original."""
    folder = os.path.dirname(config.path or "")
    return {
        key: os.path.join(os.path.realpath(folder), path)
        for key, path in read_paths(config.tree).items()
        if not _exists(path) and _exists(os.path.join(folder, path))
    }


def _exists(path: str) -> bool:
    return os.path.exists(path) or os.path.exists(f"{path}.idx")


def _texts(tree: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
    for key, value in entries(tree):
        if isinstance(value, str) and value.isprintable() and value not in ("", "None"):
            yield key, value


def placeholder(what: str) -> str:
    """Stands in a new config for a path that only the user knows."""
    return f"<{what}>"


def is_placeholder(path: str) -> bool:
    return path.startswith("<") and path.endswith(">")
