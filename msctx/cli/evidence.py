"""Prints what a rehearsal saw the trainer build."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from msctx.cli.progress import headed
from msctx.diagnostics import plural, printable, some_of, to_yaml
from msctx.rehearsal.evidence import (
    DataEvidence,
    ModelEvidence,
    NumberEvidence,
    ScheduleEvidence,
    TrainingEvidence,
    WeightEvidence,
)

if TYPE_CHECKING:
    from msctx.api import RehearseResult


def echo_evidence(rehearsed: "RehearseResult") -> None:
    """The ranks agree on it, unless one has failed on its own weights."""
    result = next((each for each in rehearsed.ranks if not each.passed), rehearsed.ranks[0])
    parts = {
        "model": result.model and _model(result.model),
        "weights": result.weights and _weights(result.weights),
        "data": result.data and _data(result.data),
        "schedule": result.schedule and _schedule(result.schedule, result.data),
        "training": result.training and _training(result.training),
        "numbers": result.numbers and number_lines(result.numbers),
    }
    click.echo()
    for name, lines in parts.items():
        for number, line in enumerate(lines or ()):
            click.echo(f"{'' if number else name:<10}{printable(line)}")
    for warning in result.warnings:
        click.echo(headed("warning", printable(warning)))
    if not rehearsed.passed:
        click.echo("The rehearsal failed.")
    elif result.numbers:
        unproven = ", ".join([*rehearsed.unproven, "the numbers of sharding and of Ascend's kernels"])
        click.echo(f"The rehearsal passed, but these are unproven: {unproven}.")
    elif rehearsed.unproven:
        click.echo(f"The rehearsal passed, but these are unproven: {', '.join(rehearsed.unproven)}.")
    else:
        click.echo("The rehearsal passed.")


def _model(model: ModelEvidence) -> Iterator[str]:
    where = " on this rank" if model.of_one_rank else ""
    yield f"{model.name}, with {model.parameters:,} parameters{where}, of which {model.trainable:,} are trainable"
    for name, (stored, built) in model.differences.items():
        yield f"`{name}` is {to_yaml(built)}, and {to_yaml(stored)} in config.json"


def _weights(weights: WeightEvidence) -> Iterator[str]:
    yield f"{weights.loaded:,} of {weights.total:,} tensors loaded"
    for kind, names in (("missing", weights.missing), ("new", weights.new), ("unused", weights.unused)):
        if names:
            yield f"{len(names):,} {kind}: {some_of(names)}"


def _data(data: DataEvidence) -> Iterator[str]:
    tokens = f", {data.tokens_per_step:,} tokens a step" if data.tokens_per_step else ""
    yield f"{data.samples:,} samples, {data.steps:,} steps{tokens}"
    if data.padding is not None:
        cut = "" if data.cut is None else f", and {data.cut:.0%} of the rows end in the middle of a sample"
        yield f"{data.padding:.0%} of the first tokens are padding{cut}"
    if data.tokens:
        yield f"{data.counted_tokens:,} of the first {data.tokens:,} tokens count in the loss, marked [[like this]]:"
        yield (data.sample or "").replace("\n", "\\n")


def _schedule(schedule: ScheduleEvidence, data: DataEvidence | None) -> Iterator[str]:
    if schedule.warmup_steps is not None:
        total = f" of {schedule.total_steps:,}" if schedule.total_steps else ""
        yield f"warm-up for {schedule.warmup_steps:,}{total} steps"
    if interval := schedule.save_interval:
        steps = [f"{step:,}" for step in range(interval, data.steps, interval)[:3]] if data else []
        more = ["..."] if data and data.steps > 4 * interval else []
        listed = f": at {', '.join([*steps, *more, f'{data.steps:,}'])}" if data else ""
        yield f"saves every {plural(interval, 'step')}, and at the end{listed}"
    elif schedule.save_seconds:
        yield f"saves every {schedule.save_seconds:,g} seconds, and at the end"


def _training(training: TrainingEvidence) -> Iterator[str]:
    decays = " and ".join(f"{decay} for {plural(count, 'weight')}" for decay, count in training.weight_decays.items())
    yield f"{training.optimizer}, with a weight decay of {decays}"
    for rates in training.learning_rates:
        at_steps = (f"{rate:.3g} at step {step:,}" for step, rate in zip(training.rate_steps, rates, strict=True))
        yield f"the learning rate is {', '.join(at_steps)}"
    if not training.learning_rates:
        yield "the learning rate could not be computed here"
    yield (
        f"gradients are clipped to the norm {training.clip_norm:g}" if training.clip_norm else "no gradient is clipped"
    )
    if training.adapter_ranks:
        yield f"the adapters have rank {' and '.join(map(str, training.adapter_ranks))}"
    yield from (f"`{name}` is {value:g}" for name, value in training.loss_coefficients.items())
    if training.evaluation_batches is not None:
        yield f"the evaluation has {training.evaluation_batches:,} batches"


def number_lines(numbers: NumberEvidence) -> Iterator[str]:
    verdict = "agree with" if numbers.agrees else "differ from"
    sizes = f"by at most {numbers.largest_difference:.1e}, where the largest is {numbers.largest_logit:.3g}"
    yield f"the logits {verdict} those of the folder's own model: they are apart {sizes}"
    parts = [f"{numbers.tokens} tokens", f"{numbers.layers} of {numbers.of_layers} layers"]
    if numbers.experts:
        parts.append(f"the first {numbers.experts} experts")
    parts.append(f"{numbers.vocabulary_rows:,} rows of the vocabulary")
    yield f"computed on the CPU in float32: {', '.join(parts)}"
    if numbers.turned_off:
        yield f"turned off for this: {', '.join(numbers.turned_off)}"
