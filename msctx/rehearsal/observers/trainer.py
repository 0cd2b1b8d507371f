"""Watches MindFormers' trainer up to its first step, and gathers the evidence."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, wraps
from typing import Any

import mindspore
from mindformers import CheckpointMonitor
from mindformers.core.callback.callback import EvalCallBack
from mindformers.generation.text_generator import GenerationMixin
from mindformers.trainer.base_trainer import BaseTrainer
from tokenizers import Tokenizer

from msctx.authoring.stand_ins import CALLBACKS, CHECKPOINT, DATASET
from msctx.huggingface.tokens import special_tokens
from msctx.job import Job
from msctx.job.prepared import prepared_inputs
from msctx.rehearsal.evidence import DataEvidence, Evidence, ScheduleEvidence, TrainingEvidence, WeightEvidence
from msctx.rehearsal.observers.data import Reading, with_first_batches
from msctx.rehearsal.observers.model import describe, language_model
from msctx.rehearsal.observers.probe import compile_probe
from msctx.rehearsal.observers.rates import RateCalculator
from msctx.rehearsal.observers.training import contradictions, describe_training
from msctx.rehearsal.observers.weights import WeightRecorder
from msctx.system.imports import replace_everywhere


class TrainerObserver:
    """`report` gets each part of the evidence as it is seen, and `on_built` all of it before the first step."""

    def __init__(
        self, job: Job, real: Collection[str], report: Callable[..., None], on_built: Callable[[Evidence], None]
    ) -> None:
        self.job = job
        self.real = real
        self.report = report
        self.on_built = on_built
        self.evidence = Evidence()
        self.loading = WeightRecorder()
        self.trainer: Any = None
        self.rates: RateCalculator | None = None
        self.evaluation_batches: int | None = None
        self.tokenizers: list[Any] = []

    def attach(self, *, compiles: bool) -> None:
        self.rates = RateCalculator() if self.job.task.trains else None
        self.loading.attach()
        _before(EvalCallBack, "__init__", self._see_evaluation)
        if self.job.registry.release.since("1.7"):
            from msctx.rehearsal.observers.broadcast import answer_broadcast_of_sizes

            answer_broadcast_of_sizes()
        replace_everywhere("mindformers", "build_tokenizer", self._keeping_tokenizer)
        _before(BaseTrainer, "set_train_dataset", self._see_steps)
        _before(BaseTrainer, "count_parameters", self._see_model)
        _before(mindspore.Model, "train", self._see_training)
        _before(GenerationMixin, "generate", self._see_prediction)
        if not compiles:
            mindspore.Model.build = mindspore.Model.infer_predict_layout = self._instead_of_compiling
            mindspore.nn.Cell.init_parameters_data = lambda *_, **__: {}

    def _add(self, **parts: Any) -> None:
        self.evidence = replace(self.evidence, **parts)
        self.report(evidence=asdict(self.evidence))

    def _see_steps(self, trainer: Any, dataset: Any) -> None:
        if DATASET not in self.real or self.evidence.data:
            return
        batches = dataset.get_dataset_size()
        batch = trainer.global_batch_size
        length = self.job.model.sequence.if_known()
        steps = int(batches * trainer.config.runner_config.epochs)
        self._add(data=DataEvidence(batches * batch, steps, length and batch * length))
        if not steps:
            self.on_built(self.evidence)

    def _see_model(self, trainer: Any) -> None:
        self.trainer = trainer
        self._add(model=describe(trainer.network, self.job))
        self.report(phase="building the optimizer, and loading the weights")

    def _instead_of_compiling(self, *_: Any, **__: Any) -> None:
        if self._loads_own_slices:
            for parameter in self.trainer.network.get_parameters():
                parameter.awaits_slicing = True
        else:
            compile_probe(self.trainer.network)

    @property
    def _loads_own_slices(self) -> bool:
        """Whether each rank loads a file that a rank like it has saved."""
        return self.job.checkpoints.in_rank_folders and not self.job.checkpoints.reshard.value

    def _see_training(self, model: Any, _epochs: int, dataset: Any, **options: Any) -> None:
        if self.trainer is None:
            return
        self.report(phase="reading the data")
        if (data := self.evidence.data) and not self._gets_placeholders():
            self._add(data=with_first_batches(data, dataset, self._reading()))
        schedule = self._schedule(model, options.get("callbacks") or ())
        self._add(weights=self._weights(), schedule=schedule, training=self._training(model._network, schedule))
        self.on_built(self.evidence)

    def _see_evaluation(self, _callback: Any, evaluate: Any, **_intervals: Any) -> None:
        if (dataset := getattr(evaluate, "keywords", {}).get("eval_dataset")) is not None:
            self.evaluation_batches = dataset.get_dataset_size()

    def _training(self, step: Any, schedule: ScheduleEvidence) -> TrainingEvidence | None:
        if not self.rates or not hasattr(step, "optimizer"):
            return None
        training = describe_training(step, self.trainer.network, schedule, self.rates)
        found = list(contradictions(self.job, step, training, schedule))
        return replace(training, evaluation_batches=self.evaluation_batches, contradictions=found)

    def _gets_placeholders(self) -> bool:
        """The loader of a rank that gets its batches by broadcast yields made-up ones."""
        if not self.job.registry.release.since("1.7"):
            return False
        from mindformers.dataset.dataloader.utils import is_dataset_built_on_rank

        return not is_dataset_built_on_rank()

    def _see_prediction(self, network: Any, *_: Any, **__: Any) -> None:
        self._add(model=self.evidence.model or describe(network, self.job), weights=self._weights())
        self.on_built(self.evidence)

    def _weights(self) -> WeightEvidence | None:
        if CHECKPOINT not in self.real:
            return None
        network = self.trainer.network
        job = self.job
        parameters = list(network.get_parameters())
        if self._loads_own_slices and job.mesh.pp > 1:
            stage = job.mesh.index("pp", mindspore.communication.get_rank())
            elsewhere = set(_of_other_stages(network, stage)) - self.loading.filled
            parameters = [each for each in parameters if id(each) not in elsewhere]
        return self.loading.weights(parameters, freezes=job.model.tuning.section.given or not job.task.trains)

    def _schedule(self, model: Any, callbacks: Collection[Any]) -> ScheduleEvidence:
        rate = getattr(getattr(model._network, "optimizer", None), "learning_rate", None)
        total = getattr(rate, "total_steps", None)
        warmup = getattr(rate, "warmup_steps", None)
        total = total if total is not None or not self.evidence.data else self.evidence.data.steps
        schedule = ScheduleEvidence(_whole(total), _whole(warmup), saves=None)
        if DATASET not in self.real:  # the trainer worked these out from the made-up data's size
            schedule = ScheduleEvidence(None, _whole(self.job.schedule.warmup_steps.if_known()), saves=None)
        if CALLBACKS not in self.real:
            return schedule
        saver = next((each._config for each in callbacks if isinstance(each, CheckpointMonitor)), None)
        if saver is None:
            has_own = any(not type(each).__module__.startswith(("mindformers", "mindspore")) for each in callbacks)
            return replace(schedule, saves=None if has_own else False)
        interval = saver.save_checkpoint_steps
        seconds = saver.save_checkpoint_seconds
        return replace(schedule, saves=True, save_interval=interval or None, save_seconds=seconds or None)

    def _reading(self) -> Reading:
        config = language_model(self.trainer.network).config
        return Reading(
            inputs=self.job.data.model_inputs.if_known() or (),
            shifts_labels=self.job.model.cuts_labels,
            pad_id=getattr(config, "pad_token_id", None),
            decode=self._decode,
            end_tokens=self._end_tokens(),
            must_learn_to_stop=self.job.fine_tunes,
            may_cut=not self.job.data.loader.is_megatron,
        )

    def _end_tokens(self) -> set[int]:
        """The model's folder knows them. Without one, they are those of the config and of the job's tokenizer."""
        job = self.job
        prepared = {token for _, record in prepared_inputs(job.inputs) for token in record.end_tokens}
        if job.pretrained_folder and (ends := special_tokens(job.pretrained_folder).ends):
            return prepared | ends
        stated = job.model.end_tokens.value if job.model.end_tokens.given else None
        tokens = [*(stated if isinstance(stated, tuple) else [stated])]
        tokens += [getattr(tokenizer, "eos_token_id", None) for tokenizer in self.tokenizers]
        return prepared | {token for token in tokens if type(token) is int}

    def _decode(self, tokens: list[int]) -> str:
        if not self._decoder or min(tokens) < 0:
            return " ".join(map(str, tokens))
        return str(self._decoder.decode(tokens, skip_special_tokens=False))

    @cached_property
    def _decoder(self) -> Any:
        """The model's own tokenizer shows what the model reads, also where the data was made with another."""
        folder = self.job.pretrained_folder
        if folder and (folder / "tokenizer.json").is_file():
            with suppress(Exception):  # which tokenizers raises for a damaged file
                return Tokenizer.from_file(str(folder / "tokenizer.json"))
        return next(iter(self.tokenizers), None)

    def _keeping_tokenizer(self, build: Callable[..., Any]) -> Callable[..., Any]:
        def built(*args: Any, **kwargs: Any) -> Any:
            tokenizer = build(*args, **kwargs)
            if hasattr(tokenizer, "decode"):
                self.tokenizers.append(tokenizer)
            return tokenizer

        return built


def _before(owner: type, name: str, observe: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def observed(*args: Any, **kwargs: Any) -> Any:
        observe(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, observed)


def _of_other_stages(network: Any, stage: int) -> Iterator[int]:
    for _, cell in network.cells_and_names():
        if cell.pipeline_stage not in (None, stage):
            yield from map(id, cell.get_parameters())


def _whole(number: Any) -> int | None:
    return None if number is None else int(number)
