"""Which sections of a graph-mode config the trainer reads, and in which role."""

from collections.abc import Iterator, Mapping

from msctx.config import Config
from msctx.config.paths import MEGATRON_LOADER
from msctx.config.tree import lookup
from msctx.sections.part import Part, Parts


def parts_of(config: Config, model: Part, architecture: Part) -> Parts:
    def part(role: str, key: str, class_key: str | None = None) -> Part:
        return Part(role, key, config, class_key)

    tuning_key = f"{model.key}.pet_config"
    named = {
        "optimizer": part("optimizer", "optimizer", "type"),
        "schedule": part("lr", "lr_schedule", "type"),
        "wrapper": part("wrapper", "runner_wrapper", "type"),
        "swap": part("swap_config", "swap_config"),
        "dataset": part("dataset_config", "train_dataset"),
        "dataset_task": part("dataset", "train_dataset_task", "type"),
        "loader": part("dataset_loader", "train_dataset.data_loader", "type"),
    }
    megatron = part("megatron_config", "train_dataset.data_loader.config")
    tuning = part("lora" if lookup(config.written, f"{tuning_key}.pet_type") == "lora" else "pet_config", tuning_key)
    top_level, evaluation = part("top_level", ""), part("dataset_config", "eval_dataset")

    used = [top_level, part("trainer", "trainer", "type"), part("model", "model"), model, architecture, tuning]
    used += [part(name, name) for name in ("runner_config", "parallel_config")]
    if model.role == "config":  # mcore passes this one over
        used.append(part("moe_config", "moe_config"))
    run_mode = lookup(config.tree, "run_mode")
    if run_mode in ("train", "finetune", None):
        used += [*named.values(), *_training_parts(config)]
        used += [megatron] if named["loader"].class_name == MEGATRON_LOADER else []
    if run_mode == "eval" or (run_mode != "predict" and top_level.get("do_eval") is True):
        used += [evaluation, part("dataset", "eval_dataset_task", "type")]
        used += [part("dataset_loader", "eval_dataset.data_loader", "type"), *_listed(config, "metric", "metric")]
    if run_mode == "predict":
        used += [part("tokenizer", "processor.tokenizer", "type")]
    given = tuple(each for each in used if each.whole.given)
    others = {"megatron": megatron, "evaluation": evaluation, "new_checkpoint": part("checkpoint", "checkpoint")}
    return Parts(given, top_level, model=model, architecture=architecture, tuning=tuning, **named, **others)


def _training_parts(config: Config) -> Iterator[Part]:
    yield from (Part(name, name, config) for name in ("recompute_config", "monitor_config"))
    if isinstance(lookup(config.written, "runner_wrapper.scale_sense"), Mapping):
        yield Part("wrapper", "runner_wrapper.scale_sense", config, "type")
    yield from _listed(config, "callback", "callbacks")


def _listed(config: Config, role: str, key: str) -> list[Part]:
    items = lookup(config.written, key)
    keys = [f"{key}.{index}" for index in range(len(items))] if isinstance(items, tuple) else [key]
    return [Part(role, each, config, "type") for each in keys]
