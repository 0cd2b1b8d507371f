"""What a dialect is, and the keys that dialects share: those of MindFormers' graph mode."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msctx.config import Config
from msctx.config.paths import MEGATRON_LOADER
from msctx.config.tree import lookup
from msctx.dialects.model import ModelReader
from msctx.dialects.parts import parts_of
from msctx.dialects.reader import Reader, default
from msctx.schema.kinds import COUNT, NATURAL, whole
from msctx.sections import (
    Batch,
    Checkpoints,
    Data,
    Device,
    Hardware,
    Optimizer,
    Own,
    Parallelism,
    Pipeline,
    Recompute,
    Setting,
    StrategyFile,
    Task,
)
from msctx.sections.part import Part, Parts

_SHARDING = "parallel.parallel_optimizer_config"
_MASK_COLUMNS = {"create_compressed_eod_mask": "actual_seq_len", "create_attention_mask": "attention_mask"}


class Dialect(Reader):
    """One way to write a job. It is chosen once for a config, and is the only code that knows its keys."""

    name: ClassVar[str]
    has_trainer: ClassVar[bool] = False  # whether MindFormers' graph-mode trainer builds the model
    derives_dp: ClassVar[bool] = False  # from the number of ranks
    model_section: ClassVar[str] = "model.model_config"
    loader_section: ClassVar[str] = "train_dataset.data_loader"
    model_defaults: ClassVar[Mapping[str, Any]] = {}
    stray_sections: ClassVar[tuple[str, ...]] = ()  # another dialect's, which nothing reads here

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.hyperparameters = ModelReader(self, self.model_section, self.model_defaults)

    @classmethod
    def describes(cls, config: Config) -> bool:
        return True

    def strays(self) -> list[Setting[Any]]:
        return [self.other(name) for name in self.stray_sections if name in self.config]

    def parts(self) -> Parts:
        model = Part("config", self.model_section, self.config, "type")
        return parts_of(self.config, model, Part("models", "model.arch", self.config, "type"))

    def task(self) -> Task:
        def switch(name: str) -> Setting[Any]:
            return self.other(self.first_given(f"context.{name}", name))

        mode, output = self.option("run_mode"), self.option("output_dir")
        return Task(mode, output, switch("train_precision_sync"), switch("infer_precision_sync"), switch("seed"))

    def device(self) -> Device:
        def option(name: str) -> Setting[Any]:
            return self.option(f"context.{name}")

        def jit(name: str) -> Setting[Any]:
            nested = f"context.jit_config.{name}"
            return self.option(self.first_given(nested, f"context.{name}", nested))

        return Device(
            target=option("device_target"),
            id=option("device_id"),
            mode=option("mode"),
            max_memory=option("max_device_memory"),
            jit_level=jit("jit_level"),
            infer_boost=jit("infer_boost"),
            speed_up_file=option("ascend_config.parallel_speed_up_json_path"),
            precision_file=option("ascend_config.op_precision_mode"),
            affinity=option("affinity_config"),
            cpu_lists=option("affinity_cpu_list"),
            save_graphs=option("save_graphs"),
            graphs_path=option("save_graphs_path"),
            dump=option("enable_dump"),
            dump_path=option("save_dump_path"),
        )

    def parallelism(self) -> Parallelism:
        return Parallelism(
            enabled=self.option("use_parallel"),
            mode=self.option("parallel.parallel_mode"),
            dp=self.option("parallel_config.data_parallel"),
            mp=self.option("parallel_config.model_parallel"),
            cp=self.option("parallel_config.context_parallel"),
            pp=self.option("parallel_config.pipeline_stage"),
            ep=self.option("parallel_config.expert_parallel"),
            mindspore_stages=self.option("parallel.pipeline_stages"),
            device_num=self.option("parallel.device_num"),
            sequence_parallel=self.option("parallel_config.use_seq_parallel"),
            whole_embedding=self.option("parallel_config.vocab_emb_dp"),
            cp_algorithm=self.option("parallel_config.context_parallel_algo"),
            ulysses_degree=self.option("parallel_config.ulysses_degree_in_cp"),
            weight_shards=default("", -1),
        )

    def pipeline(self) -> Pipeline:
        return Pipeline(
            section=self.other("parallel.pipeline_config"),
            interleaved=self.option("parallel.pipeline_config.pipeline_interleave"),
            scheduler=self.option("parallel.pipeline_config.pipeline_scheduler"),
            chunks=self.hyperparameters.setting("pp_interleave_num", whole(1, 64), 1),
            offset=self.hyperparameters.setting("offset", fallback=0),
            layer_ranges=default("", None),
            model_stages=self.hyperparameters.setting("stage_num", NATURAL, 0),
            sequence_splits=self.option("parallel_config.seq_split_num"),
            automatic=self.option("parallel.auto_pipeline"),
        )

    def batch(self) -> Batch:
        size = self.option("runner_config.batch_size")
        if size.given and size.value == -1:  # a script that scores or generates may never read it
            trains = lookup(self.config.tree, "run_mode") in ("train", "finetune", None)
            size = self.parsed(size.key, COUNT, size.value, size.origin) if trains else default(size.key, 1)
        return Batch(
            size=size,
            micro_batches=self.option("parallel_config.micro_batch_num"),
            accumulation=self.option("runner_config.gradient_accumulation_steps"),
            mindspore_accumulation=self.option("parallel.grad_accumulation_step"),
            interleaved_copies=self.option("micro_batch_interleave_num"),
            global_size=self.option("training.global_batch_size"),
            full_batch=self.option("parallel.full_batch"),
            strategy=self.option("parallel.dataset_strategy"),
            sink_mode=self.option("runner_config.sink_mode"),
            sink_size=self.option("runner_config.sink_size"),
            broadcast_level=self.option("context.dataset_broadcast_opt_level"),
            per_token_loss=self.other("calculate_per_token_loss"),
        )

    def recompute(self) -> Recompute:
        return Recompute(
            layers=self.option("recompute_config.recompute"),
            select=self.option("recompute_config.select_recompute"),
            communication=self.option("recompute_config.select_comm_recompute"),
            slice_activation=self.option("recompute_config.recompute_slice_activation"),
            regather_weights=self.other("recompute_config.parallel_optimizer_comm_recompute"),
            swap=self.other("swap_config.swap"),
        )

    def optimizer(self) -> Optimizer:
        shard_size = self.first_given(
            "parallel.optimizer_weight_shard_size", f"{_SHARDING}.optimizer_weight_shard_size"
        )
        return Optimizer(
            name=self.other("optimizer.type"),
            swap=self.other("optimizer.swap"),
            sharded=self.option("parallel.enable_parallel_optimizer"),
            level=self.option(f"{_SHARDING}.optimizer_level"),
            shard_size=self.option(shard_size),
            shard_threshold_kb=self.option(f"{_SHARDING}.parallel_optimizer_threshold"),
            shard_accumulator=self.option(f"{_SHARDING}.gradient_accumulation_shard"),
        )

    def data(self) -> Data:
        loader = self.loader_section
        sequence = self.first_given(f"{loader}.config.seq_length", f"{loader}.seq_length")
        sections = (loader, f"{loader}.config")
        masks = (column for flag, column in _MASK_COLUMNS.items() if any(self._is_on(each, flag) for each in sections))
        return Data(
            columns=self.other("train_dataset.input_columns"),
            model_inputs=self.other("train_dataset.construct_args_key"),
            dynamic_batch=self.other("train_dataset.dynamic_batch"),
            sequence=self.other(sequence, COUNT) if sequence in self.config else default(sequence, None),
            eod_pad_length=self.other(f"{loader}.config.eod_pad_length"),
            is_megatron=self.config[f"{loader}.type"] == MEGATRON_LOADER,
            mask_column=next(masks, None),
        )

    def checkpoints(self) -> Checkpoints:
        def strategy(purpose: str) -> StrategyFile:
            nested, flat = f"parallel.strategy_ckpt_config.{purpose}_file", f"parallel.strategy_ckpt_{purpose}_file"
            return StrategyFile(self.option(nested), self.option(flat))

        return Checkpoints(
            load=self.other("load_checkpoint"),
            reshard=self.option("auto_trans_ckpt"),
            source_strategy=self.other("src_strategy_path_or_dir"),
            reshard_processes=self.option("transform_process_num"),
            saved_strategy=strategy("save"),
            loaded_strategy=strategy("load"),
        )

    def hardware(self) -> Hardware:
        return Hardware(**{name: self.option(f"msctx.cluster.{name}") for name in Hardware.__annotations__})

    def own(self) -> Own:
        return Own(**{name: self.option(f"msctx.{name}") for name in Own.__annotations__})

    def _is_on(self, section: str, flag: str) -> bool:
        return bool(lookup(self.config.tree, f"{section}.{flag}"))
