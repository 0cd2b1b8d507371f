"""The configs of MindFormers' graph mode: for its legacy models, its mcore models, or a network of one's own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Literal

from msctx.config import Config
from msctx.config.paths import MEGATRON_LOADER
from msctx.config.schema import kinds
from msctx.config.schema.kinds import ANYTHING, BOOLEAN, COUNT, DEGREE, DEGREE_OR_AUTO, FLAG, NATURAL, TEXT, WHOLE
from msctx.config.tree import lookup
from msctx.dialects import graph_layout, loaders
from msctx.dialects.base import Dialect
from msctx.dialects.model import LegacyModel, McoreModel, ModelReader
from msctx.job import Job
from msctx.job.data import NamedPath
from msctx.job.layout import Layout
from msctx.job.sections import (
    Batch,
    Changes,
    Checkpoints,
    Component,
    Data,
    Model,
    Optimizer,
    Parallelism,
    Pipeline,
    Recompute,
    Saving,
    Schedule,
    Setting,
    Task,
)
from msctx.job.setting import absent, fixed

_MODEL = "model.model_config"
_GROUPED = "grouped_lr_schedule"
_HEALTH = "monitor_config.health_checkpoint"


class Graph(Dialect):
    dp_is: ClassVar[Literal["fixed", "the rest"]] = "fixed"

    @cached_property
    def model_classes(self) -> tuple[Component, Component]:
        return self.component("config", _MODEL, "type"), self.component("models", "model.arch", "type")

    @cached_property
    def model_reader(self) -> ModelReader:
        return LegacyModel(self, self.registry, *self.model_classes)

    def model(self) -> Model:
        return self.model_reader.model()

    def layout(self, job: Job) -> Layout:
        return graph_layout.layout_of(job)

    def changes_for(self, job: Job, layout: Layout) -> Changes:
        return graph_layout.changes_for(job, layout)

    @property
    def trains(self) -> bool:
        return lookup(self.config.tree, "run_mode") in ("train", "finetune", None)

    @cached_property
    def components(self) -> tuple[Component, ...]:
        named = (self.component(*each) for each in self._roles())
        return tuple(each for each in (next(named), *self.model_classes, *named) if each.whole.given)

    def _roles(self) -> Iterator[tuple[str, str, str | None]]:
        """The role, the key and the key of the class, of each section that this run mode reads."""
        run_mode = lookup(self.config.tree, "run_mode")
        tuning = f"{_MODEL}.pet_config"
        yield from (("top_level", "", None), ("trainer", "trainer", "type"))
        yield "lora" if self.written(f"{tuning}.pet_type") == "lora" else "pet_config", tuning, None
        plain = ["model", "runner_config", "parallel_config"]
        if self.model_classes[0].role == "config":
            plain.append("moe_config")  # for mcore, its keys are the model's own
        if self.trains:
            plain += ["swap_config", "recompute_config", "monitor_config", "checkpoint", _GROUPED]
        yield from ((name, name, None) for name in plain)
        if self.trains:
            yield from (("optimizer", "optimizer", "type"), ("lr", "lr_schedule", "type"))
            yield from (("lr", f"{_GROUPED}.default", "type"), *self._listed("lr", f"{_GROUPED}.grouped"))
            yield "wrapper", "runner_wrapper", "type"
            if isinstance(self.written("runner_wrapper.scale_sense"), Mapping):
                yield "wrapper", "runner_wrapper.scale_sense", "type"
            yield from (*self._dataset_roles("train"), *self._listed("callback", "callbacks"))
        if run_mode == "eval" or (run_mode != "predict" and self.written("do_eval") is True):
            yield from (*self._dataset_roles("eval"), *self._listed("metric", "metric"))
        if run_mode == "predict":
            yield "tokenizer", "processor.tokenizer", "type"

    def _dataset_roles(self, use: str) -> Iterator[tuple[str, str, str | None]]:
        yield "dataset_config", f"{use}_dataset", None
        yield "dataset", f"{use}_dataset_task", "type"
        yield "dataset_loader", f"{use}_dataset.data_loader", "type"
        if self.written(f"{use}_dataset.data_loader.type") == MEGATRON_LOADER:
            yield "megatron_config", f"{use}_dataset.data_loader.config", None

    def _listed(self, role: str, key: str) -> list[tuple[str, str, str | None]]:
        items = self.written(key)
        keys = [f"{key}.{index}" for index in range(len(items))] if isinstance(items, tuple) else [key]
        return [(role, each, "type") for each in keys]

    def paths(self) -> Iterator[NamedPath]:
        yield from super().paths()
        if not self.has_trainer:
            return
        yield self.read("load_checkpoint", ANYTHING), "weights"
        if self.written("load_checkpoint") and lookup(self.config.tree, "auto_trans_ckpt"):
            yield self.read("src_strategy_path_or_dir", ANYTHING), "strategy"
        for component in self.components:
            if component.role == "tokenizer":
                yield from loaders.tokenizer_paths(self, component.key)
            elif component.role == "dataset_loader" and self.registry.is_built_in(component):
                yield from loaders.paths(self, component)

    def task(self) -> Task:
        trainer = self.read("trainer", ANYTHING)
        return replace(
            super().task(),
            trainer=trainer,
            use_legacy=self.read("use_legacy", FLAG),
            evaluates=self.read("do_eval", BOOLEAN, False),
            epochs=self.read("runner_config.epochs", COUNT, 1),
            skips_spikes=self.read("use_skip_data_by_global_norm", BOOLEAN, False),
            stops_at_spikes=self.read("monitor_config.check_for_global_norm", BOOLEAN, False),
            trainer_seeds=self.has_trainer,
            is_whole=trainer.given,
        )

    def parallelism(self) -> Parallelism:
        return Parallelism(
            enabled=self.read("use_parallel", FLAG),
            mode=self.read("parallel.parallel_mode", kinds.PARALLEL_MODE),
            dp=self.read("parallel_config.data_parallel", DEGREE),
            mp=self.read("parallel_config.model_parallel", DEGREE_OR_AUTO),
            cp=self.read("parallel_config.context_parallel", DEGREE_OR_AUTO),
            pp=self.read("parallel_config.pipeline_stage", DEGREE),
            ep=self.read("parallel_config.expert_parallel", DEGREE),
            sequence_parallel=self.read("parallel_config.use_seq_parallel", FLAG),
            cp_algorithm=self.read("parallel_config.context_parallel_algo", TEXT),
            dp_is=self.dp_is,
            mindspore_stages=self.optional("parallel.pipeline_stages", DEGREE),
            device_num=self.optional("parallel.device_num", COUNT),
            averages_gradients=self.optional("parallel.gradients_mean", FLAG),
            whole_embedding=self.read("parallel_config.vocab_emb_dp", FLAG),
            ulysses_degree=self.read("parallel_config.ulysses_degree_in_cp", DEGREE),
        )

    def pipeline(self) -> Pipeline:
        return replace(
            super().pipeline(),
            chunks=self.model_reader.own_key("pp_interleave_num", kinds.whole(1, 64), 1),
            offset=self.model_reader.own_key("offset", ANYTHING, 0),
            model_stages=self.model_reader.own_key("stage_num", NATURAL, 0),
            sequence_splits=self.read("parallel_config.seq_split_num", COUNT),
        )

    def micro_batch_size(self) -> Setting[int]:
        size = self.read("runner_config.batch_size", WHOLE)
        if size.if_known() != -1:
            return size
        # A script that scores or generates may never read it.
        return self.parsed(size.key, COUNT, size.value, size.origin) if self.trains else fixed(1, size.key)

    def batch(self) -> Batch:
        return replace(
            super().batch(),
            micro_batches=self.read("parallel_config.micro_batch_num", COUNT),
            accumulation=self.read("runner_config.gradient_accumulation_steps", COUNT),
            interleaved_copies=self.read("micro_batch_interleave_num", COUNT),
            sink_mode=self.read("runner_config.sink_mode", FLAG),
            sink_size=self.read("runner_config.sink_size", WHOLE),
            broadcast_level=self.optional("context.dataset_broadcast_opt_level", NATURAL),
            per_token_loss=self.read("calculate_per_token_loss", FLAG, False),
        )

    def recompute(self) -> Recompute:
        return Recompute(
            layers=self.read("recompute_config.recompute", kinds.RECOMPUTE),
            select=self.read("recompute_config.select_recompute", kinds.SELECT_RECOMPUTE),
            communication=self.read("recompute_config.select_comm_recompute", kinds.SELECT_RECOMPUTE),
            slice_activation=self.read("recompute_config.recompute_slice_activation", FLAG),
            regather_weights=self.read("recompute_config.parallel_optimizer_comm_recompute", FLAG, False),
            swap=self.read("swap_config.swap", FLAG, False),
            swapped_layers=self.read("swap_config.layer_swap", ANYTHING),
            swapped_operators=self.read("swap_config.op_swap", ANYTHING),
        )

    def optimizer(self) -> Optimizer:
        fused_only = tuple(self.read(f"optimizer.{name}", ANYTHING) for name in ("amsgrad", "maximize"))
        return replace(super().optimizer(), fused=self.read("optimizer.use_fused", FLAG, False), fused_only=fused_only)

    def schedule(self) -> Schedule:
        schedule = next((each for each in self.components if each.role == "lr"), None)
        groups = tuple(each for each in self.components if each.key.startswith(f"{_GROUPED}.grouped"))
        return self._schedule_of(schedule, groups)

    def data(self) -> Data:
        names = kinds.list_of(TEXT)
        datasets = (each for each in self.components if each.role == "dataset_config")
        return Data(
            loader=loaders.training_loader(self, is_legacy=self.model_classes[0].role == "config"),
            columns=self.read("train_dataset.input_columns", names),
            model_inputs=self.read("train_dataset.construct_args_key", names),
            dynamic_batch=self.read("train_dataset.dynamic_batch", FLAG, False),
            workers=tuple(self.read(f"{each.key}.num_parallel_workers", WHOLE) for each in datasets),
            section=self.read("train_dataset", ANYTHING),
            task_class=self.read("train_dataset_task.type", ANYTHING),
            evaluation=self.read("eval_dataset", ANYTHING),
            evaluation_loader=self.component("dataset_loader", "eval_dataset.data_loader", "type"),
            processor=self.read("processor", ANYTHING),
        )

    def checkpoints(self) -> Checkpoints:
        newer = super().checkpoints()
        has_section = bool(self.written("checkpoint"))  # which belongs to the newer format, and turns it on
        checkpoints = replace(newer, saving=self._saving(newer.saving), remote_url=self.read("remote_save_url", TEXT))
        if newer.load.if_known() or newer.resume.given or (has_section and not self.written("load_checkpoint")):
            return checkpoints
        resume = self.read("resume_training", ANYTHING)
        loads_rank_folders = self.read("ckpt_use_legacy_format", FLAG, True) if self._is_release_1_7 else absent()
        return replace(
            checkpoints,
            load=self.read("load_checkpoint", TEXT),
            resume=resume,
            resumes=self.has_trainer and bool(resume.if_known()),
            fresh_start=False,
            format=self.read("load_ckpt_format", TEXT, "ckpt"),
            in_rank_folders=not self._has_newer_format and loads_rank_folders.if_known() is not False,
            loads_rank_folders=loads_rank_folders,
            resumes_without_meta=self.read("resume_by_last_timestamp_ckpt", FLAG, False),
            of_model=self.read(f"{_MODEL}.checkpoint_name_or_path", TEXT),
            reshard=self.read("auto_trans_ckpt", FLAG),
            source_strategy=self.read("src_strategy_path_or_dir", TEXT),
            reshard_processes=self.read("transform_process_num", WHOLE),
        )

    @property
    def _is_release_1_7(self) -> bool:
        return self.registry.release.name == "1.7"

    @property
    def _has_newer_format(self) -> bool:
        """Releases before 1.8 read neither of these keys."""
        is_asked_for = bool(self.written("checkpoint")) or self.written("use_legacy_format") is False
        return is_asked_for and self.mindformers not in ("1.6", "1.7")

    def _saving(self, newer: Saving) -> Saving:
        """A key of the `checkpoint` section beats the callback's."""
        saving = replace(
            newer,
            saves=any(each.role == "callback" and "Checkpoint" in each.class_name for each in self.components),
            in_rank_folders=not self._has_newer_format,
            loads_without_copies=self.read("remove_redundancy", FLAG, False),
            data_skips=tuple(self.read(name, ANYTHING) for name in ("data_skip_steps", "ignore_data_skip")),
        )
        monitors = [each for each in self.components if each.class_name == "CheckpointMonitor"]
        if not monitors:
            return saving
        monitor = monitors[0 if self._has_newer_format else -1]  # the first fills `checkpoint` in, and the last is kept
        saving = replace(
            saving,
            prefix=newer.prefix or self.read(f"{monitor.key}.prefix", TEXT).if_known(),
            drops_copies=bool(monitor["remove_redundancy"].otherwise(False)),
        )
        if not newer.interval.given:
            saving = replace(saving, interval=self.read(f"{monitor.key}.save_checkpoint_steps", COUNT, 1))
        if self._is_release_1_7 and monitor["use_legacy_format"].otherwise(True) is False:
            return replace(saving, in_rank_folders=False, folder=str(monitor["save_checkpoint_path"].otherwise("")))
        directory = str(monitor["directory"].otherwise(""))
        if self._has_newer_format:
            health_keys = ("use_checkpoint_health_monitor", f"{_HEALTH}.embedding_local_norm_threshold")
            return replace(saving, folder=newer.folder or directory, checks_health=any(map(self.written, health_keys)))
        return replace(
            saving,
            folder=directory and f"{directory}/checkpoint",
            prefix=saving.prefix or "CKP",
            kept=self.read(f"{monitor.key}.keep_checkpoint_max", NATURAL, 5),
        )


class Custom(Graph):
    """A network of the user's own, which MindFormers' rules do not bind."""

    name = "custom"
    dp_is = "the rest"

    @classmethod
    def describes(cls, config: Config) -> bool:
        return not any(key in config for key in (_MODEL, "pretrained_model_dir", "trainer.type"))

    def parallelism(self) -> Parallelism:
        """Where the config is silent, the ranks work together, and their step is that of one rank."""
        parallelism = super().parallelism()
        enabled = parallelism.enabled
        if enabled.key not in self.config and enabled.state != "unusable" and (self.ranks or 1) > 1:
            parallelism = replace(parallelism, enabled=fixed(True, enabled.key))
        averages = parallelism.averages_gradients
        if averages.key not in self.config and parallelism.mode.if_known() in kinds.MODES_THAT_COPY_THE_MODEL:
            parallelism = replace(parallelism, averages_gradients=fixed(True, averages.key))
        return parallelism


class Legacy(Graph):
    """MindFormers' older models, each with code of its own: `use_legacy: true`, which is the default."""

    name = "legacy"
    has_trainer = True

    @classmethod
    def describes(cls, config: Config) -> bool:
        return True


class Mcore(Graph):
    """MindFormers' models that are built from its Megatron-like core: `use_legacy: false`."""

    name = "mcore"
    is_mcore = True
    has_trainer = True

    @classmethod
    def describes(cls, config: Config) -> bool:
        return lookup(config.tree, "use_legacy") is False

    @cached_property
    def model_classes(self) -> tuple[Component, Component]:
        config = self.component("mcore_config", _MODEL, "model_type")
        return config, self.component("mcore_models", _MODEL, "architectures")

    @cached_property
    def model_reader(self) -> ModelReader:
        return McoreModel(self, self.registry, *self.model_classes)
