"""What MindFormers' trainer was seen to build, and which of it fails a rehearsal."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from msctx.diagnostics import some_of

_MUCH_PADDING = 0.5
_ALL_COUNTS = 0.95  # as in plain text, which may be cut anywhere
_USE_PREPARE = "make the data with `msctx prepare`"


@dataclass(frozen=True)
class WeightEvidence:
    """Which of the network's parameters were loaded. Counters and caches are left out."""

    loaded: int
    total: int
    missing: Sequence[str]
    new: Sequence[str]  # adapters, which no base checkpoint has
    unused: Sequence[str]  # of the checkpoint's tensors


@dataclass(frozen=True)
class DataEvidence:
    samples: int  # in one epoch
    steps: int  # in all epochs
    tokens_per_step: int | None = None
    sample: str | None = None  # what counts in the loss stands in [[double brackets]]
    batches_read: int = 0  # the figures below are of these
    tokens: int = 0
    counted_tokens: int = 0
    next_token_labels: int = 0  # the counted tokens whose label is the token that follows
    labels_two_ahead: int = 0  # the others whose label is the token after that
    padding: float | None = None  # as a share of the tokens
    cut: float | None = None  # the share of the rows that end in the middle of a sample; None for a corpus
    end_tokens: Sequence[int] = ()  # the model's, in a fine-tuning job
    learns_to_stop: bool | None = None  # whether one of them is a label; more batches are read to find one
    largest_id: int | None = None
    first_tokens: Sequence[int] = ()  # of the first sample

    @property
    def is_shifted_twice(self) -> bool:
        return self.labels_two_ahead > self.counted_tokens / 2

    def faults(self, vocabulary: int | None) -> Iterator[tuple[str, str]]:
        if not self.steps:
            yield "unusable-data", "the job has 0 steps: its samples do not fill one global batch"
        if self.tokens and not self.counted_tokens:
            yield "unusable-data", f"no token of the first {self.batches_read} batches counts in the loss"
        if vocabulary and (self.largest_id or 0) >= vocabulary:
            yield "unusable-data", f"the data has token {self.largest_id}, past a vocabulary of {vocabulary}"
        if self.is_shifted_twice:
            cause = "the labels are shifted twice, so the model learns to predict the token after the next"
            yield "labels-shifted-twice", f"{cause}; {_USE_PREPARE}"
        if self.counted_tokens and self.learns_to_stop is False:
            ends = " or ".join(map(str, self.end_tokens))
            yield "never-stops", f"no label is the model's end token, {ends}, so it unlearns to stop; {_USE_PREPARE}"

    def warnings(self) -> Iterator[str]:
        if self.next_token_labels < self.counted_tokens / 2 and not self.is_shifted_twice:
            yield "most labels are not the token that follows their input"
        if self.padding and self.padding > _MUCH_PADDING:
            yield f"{self.padding:.0%} of the tokens are padding; `msctx prepare` packs samples"
        if self.cut and self.counted_tokens < self.tokens * (1 - (self.padding or 0)) * _ALL_COUNTS:
            yield f"{self.cut:.0%} of the rows end in the middle of a sample; `msctx prepare` cuts no answer"


@dataclass(frozen=True)
class ModelEvidence:
    name: str
    parameters: int
    trainable: int
    of_one_rank: bool = False  # a prediction builds only its own slices
    vocabulary: int | None = None
    model_type: str | None = None
    is_of_its_type: bool = True
    differences: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # config.json's value, and the built one


@dataclass(frozen=True)
class ScheduleEvidence:
    total_steps: int | None
    warmup_steps: int | None
    saves: bool | None  # None: the job's callbacks were not built
    save_interval: int | None = None  # in steps
    save_seconds: float | None = None


@dataclass(frozen=True)
class TrainingEvidence:
    optimizer: str
    weight_decays: Mapping[str, int]  # the number of weights that have each
    rate_steps: Sequence[int]  # counted from 1
    learning_rates: Sequence[Sequence[float]]  # at those steps, for each schedule that could be computed
    clip_norm: float | None
    adapter_ranks: Sequence[int]
    loss_coefficients: Mapping[str, float]
    evaluation_batches: int | None = None  # None: no evaluation was built
    contradictions: Sequence[str] = ()  # of the config


@dataclass(frozen=True)
class NumberEvidence:
    """MindFormers' logits on the CPU, against those of the Hugging Face folder's own model."""

    agrees: bool
    largest_difference: float
    layers: int  # the first ones, which were computed
    tokens: int
    largest_logit: float
    of_layers: int
    vocabulary_rows: int
    experts: int | None = None  # the first ones, where not all were computed
    begins: str | None = None  # the part of the model in which the difference begins
    settings: Sequence[str] = ()  # those that could be its cause
    turned_off: Sequence[str] = ()
    not_shown: Sequence[str] = ()  # what this comparison could not have found

    def fault(self) -> str:
        size = f"logits differ by up to {self.largest_difference:.2g}, where the largest is {self.largest_logit:.3g}"
        if not isfinite(self.largest_logit):
            size = "the folder's weights give logits that are not finite"
        lines = [f"MindFormers does not compute the model of the weights' folder: {size}"]
        if self.begins:
            lines.append(f"the difference begins in {self.begins}")
        return "\n".join([*lines, *self.settings])


@dataclass(frozen=True)
class Evidence:
    """Each part is None where it was not real."""

    weights: WeightEvidence | None = None
    data: DataEvidence | None = None
    model: ModelEvidence | None = None
    schedule: ScheduleEvidence | None = None
    numbers: NumberEvidence | None = None
    training: TrainingEvidence | None = None

    def faults(self) -> Iterator[tuple[str, str]]:
        """Yields the code and the message of each."""
        weights = self.weights
        data = self.data
        model = self.model
        if model and not model.is_of_its_type:
            yield "model-class", f"the trainer built {model.name}, which is no class of `model_type` {model.model_type}"
        if weights and weights.missing:
            count = f"{len(weights.missing)} of {weights.total} parameters are not loaded"
            yield "weights-not-loaded", f"{count}, and stay random: {some_of(weights.missing)}"
        if data:
            yield from data.faults(model.vocabulary if model else None)
        if self.training:
            yield from (("contradicts-config", each) for each in self.training.contradictions)
        if self.training and self.training.evaluation_batches == 0:
            yield "unusable-data", "the evaluation's samples do not fill one batch"
        if self.numbers and not self.numbers.agrees:
            yield "different-numbers", self.numbers.fault()

    def warnings(self) -> Iterator[str]:
        weights = self.weights
        data = self.data
        schedule = self.schedule
        if weights and weights.unused:
            yield f"{len(weights.unused)} tensors of the checkpoint are not used: {some_of(weights.unused)}"
        if data:
            yield from data.warnings()
        if self.numbers and self.numbers.largest_logit == 0:
            yield "the weights give every token the logit 0, so the numbers could show no mistake"
        if self.training and any(not any(rates) for rates in self.training.learning_rates):
            yield "a learning rate is 0 at each step that was computed"
        if schedule and schedule.saves is False:
            yield "the job never saves: no callback is a CheckpointMonitor"
        if schedule and data and 0 < data.steps < (schedule.save_interval or 0):
            yield f"the job saves only when it ends: its {data.steps:,} steps are fewer than the interval"
        if schedule and schedule.warmup_steps == 0:
            yield "the learning rate has no warm-up step"


def evidence_in(report: Mapping[str, Any]) -> Evidence:
    kinds = {
        "weights": WeightEvidence,
        "data": DataEvidence,
        "model": ModelEvidence,
        "schedule": ScheduleEvidence,
        "training": TrainingEvidence,
    }
    return Evidence(**{name: kind(**report[name]) for name, kind in kinds.items() if report.get(name)})
