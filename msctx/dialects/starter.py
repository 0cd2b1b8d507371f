"""A whole config for a Hugging Face folder and a task, still without its layout."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msctx.config.document import read_document
from msctx.config.paths import MEGATRON_LOADER, placeholder
from msctx.config.tree import Tree, thaw
from msctx.diagnostics import MsctxError, spell
from msctx.models import AS_LEGACY_LLAMA, FAMILIES, Family, family_called
from msctx.schema.releases import MindFormers

TASKS = ("pretrain", "finetune", "lora", "predict")
PRETRAINING_STEPS = 1000

_COLUMNS = ["input_ids", "labels", "loss_mask", "position_ids"]
_LEARNING_RATES = {"pretrain": 1e-4, "finetune": 1e-5, "lora": 1e-4}
_LORA = {"pet_type": "lora", "lora_rank": 16, "lora_alpha": 32, "lora_dropout": 0.0}
_LEGACY_NAMES = {
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "n_kv_heads",
    "rope_theta": "theta",
    "max_position_embeddings": "max_position_embedding",
    **{name: name for name in ("hidden_size", "intermediate_size", "vocab_size", "rms_norm_eps")},
    **{name: name for name in ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")},
}
_LLAMA3_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Starter:
    folder: Path
    task: str
    release: MindFormers
    seq_length: int | None = None
    data: str | None = None

    def tree(self, global_batch: int) -> Tree:
        """Raises MsctxError for a model or a task that this release cannot run."""
        predicts, is_mcore = self.task == "predict", self._is_mcore
        tree: Tree = {
            "run_mode": {"pretrain": "train", "predict": "predict"}.get(self.task, "finetune"),
            "seed": 42,
            "output_dir": "./output",
            "use_legacy": not is_mcore,
            "use_parallel": True,
            **self._weights(),
            "trainer": {"type": "CausalLanguageModelingTrainer", "model_name": self._family.name},
            "model": {"model_config": self._mcore_model()} if is_mcore else self._legacy_model(),
            "context": {"mode": 0, "device_target": "Ascend", "max_device_memory": "58GB"},
        }
        if not predicts:
            return tree | self._training(global_batch)
        if is_mcore:
            return tree | {"parallel": {"parallel_mode": "MANUAL_PARALLEL"}}
        return tree | {"parallel": {"parallel_mode": 1, "full_batch": True}, "processor": self._legacy_processor()}

    @cached_property
    def _stored(self) -> Mapping[str, Any]:
        if not (self.folder / "config.json").is_file():
            raise MsctxError(f"{self.folder} holds no config.json; name the folder of a Hugging Face model")
        stored: Mapping[str, Any] = thaw(read_document(self.folder / "config.json", strict_json=True).tree)
        return stored

    @property
    def _family(self) -> Family:
        return family_called(self._stored.get("model_type"))

    @cached_property
    def _architecture(self) -> str:
        names = self.release.names("mcore_models")
        own = self._stored.get("architectures") or [self._family.architecture]
        name = str(own[0] if isinstance(own, list) else own)
        return next((each for each in names if each.lower() == name.lower()), name)

    @cached_property
    def _is_mcore(self) -> bool:
        family, name, release = self._family, self._architecture, self.release
        exists = release.has("mcore_models", name) and release.has("mcore_config", family.name)
        if exists and self.task == "predict" and not family.predicts:
            raise MsctxError(f"MindFormers {release.name} can only train {name}, not predict with it")
        if exists and (self.task == "predict" or release.model_inputs("mcore", name) is not None):
            return True
        if family.name in AS_LEGACY_LLAMA and name == family.architecture:
            return False
        if exists:
            raise MsctxError(f"MindFormers {release.name} can only predict with {name}; use --task predict")
        known = (each for each in FAMILIES if release.has("mcore_config", each) or each in AS_LEGACY_LLAMA)
        raise MsctxError(
            f"MindFormers {release.name} has no {name or 'model'} with the model_type {spell(family.name)}; "
            f"init writes configs for the language models of {', '.join(known)}"
        )

    @property
    def _sequence(self) -> int:
        positions = self._stored.get("max_position_embeddings")
        return self.seq_length or min(4096, positions if type(positions) is int else 4096)

    def _weights(self) -> Tree:
        """mcore would load the weights of `pretrained_model_dir` in pre-training too, so there it is left out."""
        if self.task == "pretrain":
            return {}
        if self._stored.get("quantization_config"):
            raise MsctxError(f"the weights in {self.folder} are quantised; convert them to bfloat16 first")
        loading = {"load_ckpt_format": "safetensors", "auto_trans_ckpt": self.task != "predict" or not self._is_mcore}
        if self._is_mcore:
            remote_code = {"trust_remote_code": True} if "auto_map" in self._stored else {}
            return {"pretrained_model_dir": os.path.abspath(self.folder), **remote_code, **loading}
        has_weights = any(self.folder.glob("*.safetensors"))
        folder = os.path.abspath(self.folder) if has_weights else placeholder("the folder with the .safetensors files")
        return {"load_checkpoint": folder, **loading}

    def _mcore_model(self) -> Tree:
        family, stored = self._family, self._stored
        model: Tree = {"model_type": family.name, "architectures": [self._architecture]}
        if self.task == "pretrain":
            read = self.release.signature("mcore_config", family.name).defaults
            model |= {name: value for name, value in stored.items() if read.get(name) is not None and value is not None}
            model.pop("use_cache", None)
        model |= {"seq_length": self._sequence, "compute_dtype": "bfloat16"}
        model["params_dtype"] = "bfloat16" if self.task in ("lora", "predict") else "float32"
        model |= dict.fromkeys(("layernorm_compute_dtype", "softmax_compute_dtype"), "float32")
        model["rotary_dtype"] = "bfloat16" if self.task == "predict" else "float32"
        if self.task == "predict":
            model |= {} if "tie_word_embeddings" in stored else {"tie_word_embeddings": False}  # not all have a default
            return model | {"block_size": 32, "num_blocks": 1024}
        model |= {"use_flash_attention": True, "input_sliced_sig": True, "hidden_dropout": 0.0, "offset": 0}
        model |= family.training_keys
        if self.task != "pretrain":
            model["qkv_concat"] = True
        if self.task == "lora":
            frozen = {"freeze_include": ["*"], "freeze_exclude": ["*lora*"]}
            model["pet_config"] = _LORA | {"target_modules": ".*linear_qkv|.*linear_proj"} | frozen
            if "kv_lora_rank" in stored:
                model["pet_config"]["target_modules"] = ".*linear_q_up_proj|.*linear_kv_up_proj|.*linear_proj"
        return model

    def _legacy_model(self) -> Tree:
        stored, predicts = self._stored, self.task == "predict"
        self._refuse_what_legacy_llama_lacks()
        model: Tree = {"type": "LlamaConfig"}
        model |= {ours: stored[theirs] for theirs, ours in _LEGACY_NAMES.items() if stored.get(theirs) is not None}
        model |= AS_LEGACY_LLAMA[self._family.name]
        if scaling := stored.get("rope_scaling"):
            model |= {
                "extend_method": "LLAMA3",
                "scaling_factor": {name: scaling.get(name) for name in _LLAMA3_SCALING},
            }
        model |= {"seq_length": self._sequence, "compute_dtype": "bfloat16", "use_flash_attention": True}
        model["param_init_type"] = "bfloat16" if self.task in ("lora", "predict") else "float32"
        model |= dict.fromkeys(("layernorm_compute_type", "softmax_compute_type", "rotary_dtype"), "float32")
        if predicts:
            model |= {"use_past": True, "is_dynamic": True, "batch_size": 1, "block_size": 32, "num_blocks": 1024}
        else:
            model |= {"input_sliced_sig": True, "parallel_optimizer": True, "offset": 0}
        if self.task == "lora":
            model["pet_config"] = _LORA | {"target_modules": ".*wq|.*wk|.*wv|.*wo"}
        return {"arch": {"type": "LlamaForCausalLM"}, "model_config": model}

    def _refuse_what_legacy_llama_lacks(self) -> None:
        stored = self._stored
        scaling, heads = stored.get("rope_scaling"), stored.get("num_attention_heads")
        head_size = stored.get("hidden_size", 0) // heads if type(heads) is int and heads else None
        unsupported = {
            "rope_scaling": scaling and (not isinstance(scaling, dict) or "llama3" not in scaling.values()),
            "head_dim": stored.get("head_dim") not in (None, head_size),
            "hidden_act": stored.get("hidden_act", "silu") != "silu",
            **{name: stored.get(name) for name in ("attention_bias", "mlp_bias", "use_sliding_window")},
        }
        for name in (name for name, is_used in unsupported.items() if is_used):
            raise MsctxError(f"this model has `{name}: {spell(stored[name])}`, which init cannot give to legacy Llama")

    def _legacy_processor(self) -> Tree:
        """Without its special tokens, this tokenizer would add Llama 2's to the vocabulary."""
        tokenizer: Tree = {"type": "LlamaTokenizerFast", "tokenizer_file": placeholder("the model's tokenizer.json")}
        file, settings_file = self.folder / "tokenizer.json", self.folder / "tokenizer_config.json"
        if file.is_file() and settings_file.is_file():
            settings = read_document(settings_file, strict_json=True).tree
            tokens = {
                name: settings.get(name) or settings.get("eos_token")
                for name in ("bos_token", "eos_token", "unk_token")
            }
            tokenizer["tokenizer_file"] = os.path.abspath(file)
            tokenizer |= {
                name: token["content"] if isinstance(token, Mapping) else token for name, token in tokens.items()
            }
            tokenizer["add_bos_token"] = settings.get("add_bos_token", b'"SpecialToken"' in file.read_bytes())
        return {"type": "LlamaProcessor", "tokenizer": tokenizer}

    def _training(self, global_batch: int) -> Tree:
        dataset: Tree = {"data_loader": self._loader(global_batch), "input_columns": _COLUMNS}
        dataset |= {"construct_args_key": _COLUMNS, "drop_remainder": True, "num_parallel_workers": 1}
        dataset |= {"python_multiprocessing": False, "numa_enable": False, "prefetch_size": 1, "seed": 42}
        rate = _LEARNING_RATES[self.task]
        saving = {"prefix": self.task, "save_checkpoint_steps": 500, "keep_checkpoint_max": 2}
        saving |= {"integrated_save": False, "checkpoint_format": "safetensors"}
        return {
            "parallel": {
                "parallel_mode": 1,
                "enable_alltoall": True,
                "full_batch": False,
                "dataset_strategy": [[1, 1]] * 4,
            },
            "train_dataset": dataset,
            "train_dataset_task": {"type": "CausalLanguageModelDataset"},
            "runner_config": {"epochs": 1},
            "optimizer": {
                "type": "AdamW",
                "betas": [0.9, 0.95],
                "eps": 1e-8,
                "weight_decay": 0.1 * (self.task == "pretrain"),
            },
            "lr_schedule": {
                "type": "CosineWithWarmUpLR",
                "learning_rate": rate,
                "warmup_ratio": 0.03,
                "total_steps": -1,
            },
            "runner_wrapper": {"type": "MFTrainOneStepCell", "scale_sense": 1.0, "use_clip_grad": True},
            "callbacks": [{"type": "MFLossMonitor"}, {"type": "CheckpointMonitor", **saving}],
        }

    def _loader(self, global_batch: int) -> Tree:
        takes_json = self._is_mcore and self.task != "pretrain"
        is_json = self.data.endswith((".json", ".jsonl")) if self.data else takes_json
        if is_json and not takes_json:
            raise MsctxError("for this model and task, --data is a corpus in Megatron's format: its .bin or .idx file")
        masks = dict.fromkeys(("create_attention_mask", "create_compressed_eod_mask"), False)
        if is_json:
            tokenizer = {"trust_remote_code": "auto_map" in self._stored, "padding_side": "right"}
            handlers = [
                {
                    "type": "AlpacaInstructDataHandler",
                    "seq_length": self._sequence,
                    "padding": False,
                    "tokenizer": tokenizer,
                },
                {"type": "PackingHandler", "seq_length": self._sequence, "pack_strategy": "pack"},
            ]
            file = os.path.abspath(self.data) if self.data else placeholder("your data, as Alpaca's JSON")
            source = {"load_func": "load_dataset", "path": "json", "data_files": file, "split": "train"}
            return {"type": "HFDataLoader", **source, "shuffle": True, **masks, "handler": handlers}
        corpus = placeholder("your corpus in Megatron's format, without .bin")
        if self.data:
            corpus = os.path.abspath(self.data.removesuffix(".bin").removesuffix(".idx"))
        end = self._stored.get("eos_token_id") or 0
        settings = {"data_path": ["1", corpus], "seq_length": self._sequence, "split": "1, 0, 0", "seed": 42, **masks}
        settings |= {"eod": end[0] if isinstance(end, list) else end, "pad": -1}
        sizes = [PRETRAINING_STEPS * global_batch, 0, 0]
        return {"type": MEGATRON_LOADER, "datasets_type": "GPTDataset", "sizes": sizes, "config": settings}
