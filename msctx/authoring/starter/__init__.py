"""A whole config for a Hugging Face folder and a task, still without its layout."""

import os
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from pathlib import Path

from msctx.authoring.starter import data as datasets
from msctx.authoring.starter import model as models
from msctx.authoring.starter.data import Corpus, PreparedFile
from msctx.config.document import read_document
from msctx.config.paths import placeholder
from msctx.config.schema.releases import MindFormers
from msctx.config.tree import Tree, thaw
from msctx.diagnostics import MsctxError, to_yaml
from msctx.huggingface.tokens import special_tokens, usual_length
from msctx.job.config_json import Stored, in_older_form
from msctx.job.data import COMPRESSED_MASK_LENGTH
from msctx.job.families import AS_LEGACY_LLAMA, BIAS_CALLBACK, FAMILIES, Family, family_called
from msctx.system import headers

TASKS = ("pretrain", "finetune", "lora", "predict")
FLAG_FOR_KEY = {"model.model_config.seq_length": "--seq-length", "runner_config.epochs": "--epochs"}

_LEARNING_RATES = {"pretrain": 1e-4, "finetune": 1e-5, "lora": 1e-4}
_USUAL_SAMPLES_IN_A_STEP = {"pretrain": 256, "finetune": 32, "lora": 32, "predict": 1}
_FEWEST_STEPS = 10  # in an epoch; the default batch shrinks for them
_STEPS_WITHOUT_CORPUS = 1000
_SAVES = 5
_MOST_STEPS_BETWEEN_SAVES = 500


def folder_for(config: str | os.PathLike[str]) -> str:
    """The `output_dir` of a new config, which no other config gets: `jobs/a.yaml` has `./jobs/output/a`."""
    path = Path(config)
    name = path.stem if path.suffix == ".yaml" else path.name
    return os.path.join(".", path.parent / "output" / name)


@dataclass(frozen=True)
class Starter:
    folder: Path
    task: str
    release: MindFormers
    seq_length: int | None = None
    data: Corpus | PreparedFile | None = None
    graph_mode: bool = False
    output_dir: str = "./output"
    epochs: int = 1

    @property
    def has_pynative_class(self) -> bool:
        return self.release.since("2.0") and self._family.in_pynative

    @property
    def writes_pynative(self) -> bool:
        """Only pre-training qualifies, since any other task loads the folder's weights. The tree is migrated later."""
        is_corpus = isinstance(self._data, Corpus)
        return self.has_pynative_class and self.task == "pretrain" and is_corpus and not self.graph_mode

    @property
    def sequence(self) -> int:
        return self.seq_length or usual_length(self.folder)

    @property
    def rows(self) -> int | None:
        """The number of sequences in one epoch, if the data is here."""
        data = self._data
        return data.rows if isinstance(data, PreparedFile) else data.tokens and (data.tokens - 1) // self.sequence

    def usual_batch(self, world_size: int) -> int:
        """A packed row holds many samples, so that few rows make a step."""
        data = self._data
        rows: float = _USUAL_SAMPLES_IN_A_STEP[self.task]
        if isinstance(data, PreparedFile) and data.rows and data.samples and self.task != "pretrain":
            rows *= data.rows / data.samples
        for_each_rank = ceil(rows / world_size)
        if self.rows is not None:
            for_each_rank = min(for_each_rank, self.rows // (_FEWEST_STEPS * world_size))
        return max(for_each_rank, 1) * world_size

    def steps(self, global_batch: int) -> int | None:
        """Megatron's loader runs from one epoch into the next, and Hugging Face's drops the rest of each."""
        if self.rows is None:
            return None
        if isinstance(self._data, Corpus):
            return self.epochs * self.rows // global_batch
        return self.epochs * (self.rows // global_batch)

    def save_interval(self, global_batch: int) -> int:
        steps = self.steps(global_batch)
        return min(ceil(steps / _SAVES), _MOST_STEPS_BETWEEN_SAVES) if steps else _MOST_STEPS_BETWEEN_SAVES

    def tree(self, global_batch: int) -> Tree:
        """Raises MsctxError for a model or a task that this release cannot run."""
        predicts = self.task == "predict"
        is_mcore = self._is_mcore
        tree: Tree = {
            "run_mode": {"pretrain": "train", "predict": "predict"}.get(self.task, "finetune"),
            "seed": 42,
            "output_dir": self.output_dir,
            "use_legacy": not is_mcore,
            "use_parallel": True,
            **self._weights(),
            "trainer": {"type": "CausalLanguageModelingTrainer", "model_name": self._family.name},
            "model": self._model(),
            "context": {"mode": 0, "device_target": "Ascend", "max_device_memory": "58GB"},
        }
        if self.task == "pretrain":  # no key of MindFormers' can name the folder without loading its weights
            tree["msctx"] = {"model_dir": os.path.abspath(self.folder)}
        if not predicts:
            return tree | self._training(global_batch)
        if is_mcore:
            return tree | {"parallel": {"parallel_mode": "MANUAL_PARALLEL"}}
        processor = {"type": "LlamaProcessor", "tokenizer": datasets.legacy_tokenizer(self.folder)}
        return tree | {"parallel": {"parallel_mode": 1, "full_batch": True}, "processor": processor}

    def unknown_keys(self) -> list[str]:
        """Lists the keys of config.json that are left out. Raises MsctxError where the job would get another model."""
        stored = self._stored
        family = self._family
        if stored.get("quantization_config") and self.task != "pretrain":
            raise MsctxError(f"the weights in {self.folder} are quantised; convert them to bfloat16 first")
        if not self._is_mcore:
            return models.unknown_keys(stored, models.legacy_keys(stored), "legacy Llama")
        converts = self.release.conversion(family.name).converts_weights
        if self.task in ("finetune", "lora") and not converts and not self._has_converted_weights:
            raise MsctxError(
                f"MindFormers {self.release.name} cannot load Hugging Face's weights to train {self._architecture}; "
                "convert them with its `toolkit/weight_convert`, and name a folder that has the result and config.json"
            )
        carried = set(models.mcore_keys(stored, family, self.release))
        if not family.has_only_qkv_bias:
            carried.discard("attention_bias")  # which the output layer has too
        if self.task != "predict":
            carried.discard("partial_rotary_factor")
        return models.unknown_keys(stored, list(carried), self._architecture)

    @cached_property
    def _as_saved(self) -> Stored:
        if not (self.folder / "config.json").is_file():
            raise MsctxError(f"{self.folder} holds no config.json; name the folder of a Hugging Face model")
        stored: Stored = thaw(read_document(self.folder / "config.json", strict_json=True).tree)
        return stored

    @cached_property
    def _stored(self) -> Stored:
        return in_older_form(self._as_saved)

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
        family = self._family
        name = self._architecture
        release = self.release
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
            f"MindFormers {release.name} has no {name or 'model'} with the model_type {to_yaml(family.name)}; "
            f"init writes configs for the language models of {', '.join(known)}"
        )

    @property
    def _data(self) -> Corpus | PreparedFile:
        return self.data or (PreparedFile() if self.task != "pretrain" and self.release.since("1.7") else Corpus())

    @property
    def _hides_token_0(self) -> bool:
        """MindFormers 1.7's mcore does so, whatever `pad_token_id` says, unless it gets or compresses the mask."""
        return self._is_mcore and not self.release.since("1.8") and self.task != "predict"

    @cached_property
    def _has_converted_weights(self) -> bool:
        return any(name.startswith("decoder.layers.") for name in headers.tensors_in(self.folder))

    @cached_property
    def _reads_folder(self) -> bool:
        """Whether the config can name the folder as `pretrained_model_dir`, and leave the model's sizes to it.

        Pre-training cannot, since mcore would load the weights too. A prediction must, for its tokenizer.
        """
        if not self._is_mcore or self.task in ("pretrain", "predict"):
            return self._is_mcore and self.task == "predict"
        return not self.release.refused_keys(self._family.name, self._as_saved, trains=True)

    def _weights(self) -> Tree:
        if self.task == "pretrain":
            return {}
        loading = {"load_ckpt_format": "safetensors", "auto_trans_ckpt": self.task != "predict" or not self._is_mcore}
        if self._reads_folder:
            remote_code = {"trust_remote_code": True} if "auto_map" in self._stored else {}
            return {"pretrained_model_dir": os.path.abspath(self.folder), **remote_code, **loading}
        has_weights = any(self.folder.glob("*.safetensors"))
        folder = os.path.abspath(self.folder) if has_weights else placeholder("the folder with the .safetensors files")
        return {"load_checkpoint": folder, **loading}

    def _model(self) -> Tree:
        stored = self._stored
        family = self._family
        if not self._is_mcore:
            return models.legacy_model({**stored, **self._end_tokens}, family, self.task, self.sequence)
        own = models.mcore_keys(stored, family, self.release)
        if self._reads_folder:  # only what it has under another name
            own = {name: value for name, value in own.items() if value != self._as_saved.get(name)}
        model = {"model_type": family.name, "architectures": [self._architecture]} | own
        model |= models.mcore_model(stored, family, self.task, self.sequence)
        if self.task in ("finetune", "lora") and not self._has_converted_weights:
            model["qkv_concat"] = True
        if self._hides_token_0 and not self._is_packed and self.sequence >= COMPRESSED_MASK_LENGTH:
            model["use_attn_mask_compression"] = True
        return {"model_config": model}

    @property
    def _is_packed(self) -> bool:
        return isinstance(self._data, PreparedFile) and self._data.is_packed

    @property
    def _end_tokens(self) -> Tree:
        """A legacy model reads no generation_config.json, which may name more of them than config.json."""
        ends = sorted(special_tokens(self.folder).ends)
        return {"eos_token_id": ends} if self.task == "predict" and len(ends) > 1 else {}

    def _training(self, global_batch: int) -> Tree:
        loader, columns = self._loader(global_batch)
        parallel: Tree = {"parallel_mode": 1, "enable_alltoall": True, "full_batch": False}
        parallel["dataset_strategy"] = datasets.dataset_strategy(columns)
        if self.task == "lora":
            parallel["strategy_ckpt_config"] = {"only_trainable_params": False}
        optimizer = {
            "type": "AdamW",
            "betas": [0.9, 0.95],
            "eps": 1e-8,
            "weight_decay": 0.1 if self.task == "pretrain" else 0.0,
        }
        schedule = {"type": "CosineWithWarmUpLR", "learning_rate": _LEARNING_RATES[self.task], "warmup_ratio": 0.03}
        saving = {
            "prefix": self.task,
            "save_checkpoint_steps": self.save_interval(global_batch),
            "keep_checkpoint_max": 2,
            "integrated_save": False,
            "checkpoint_format": "safetensors",
        }
        has_bias = self.release.signature("mcore_config", self._family.name).defaults.get(
            "moe_router_enable_expert_bias"
        )
        balancing = [{"type": BIAS_CALLBACK}] if has_bias and self.task != "lora" else []
        return {
            "parallel": parallel,
            **datasets.sections(loader, columns),
            "runner_config": {"epochs": 1 if isinstance(self._data, Corpus) else self.epochs},
            "optimizer": optimizer,
            "lr_schedule": schedule | {"total_steps": -1},
            "runner_wrapper": {"type": "MFTrainOneStepCell", "scale_sense": 1.0, "use_clip_grad": True},
            "callbacks": [{"type": "MFLossMonitor"}, *balancing, {"type": "CheckpointMonitor", **saving}],
        }

    def _loader(self, global_batch: int) -> tuple[Tree, list[str]]:
        data = self._data
        if isinstance(data, PreparedFile):
            return datasets.prepared_loader(data, self.sequence, self.release)
        samples = (self.steps(global_batch) or _STEPS_WITHOUT_CORPUS) * global_batch
        end = self._stored.get("eos_token_id")
        with_mask = self._hides_token_0 and self.sequence < COMPRESSED_MASK_LENGTH
        return datasets.megatron_loader(data.prefix, self.sequence, end, samples, with_mask=with_mask)
