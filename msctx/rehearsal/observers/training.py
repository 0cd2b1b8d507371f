"""Describes how the trainer will update the model, and where that contradicts the config."""

from collections import Counter
from collections.abc import Iterator
from math import isclose
from typing import Any

from msctx.diagnostics import to_yaml
from msctx.dialects.keys.wishes import wishes_of
from msctx.job import Job
from msctx.job.setting import Setting
from msctx.rehearsal.evidence import ScheduleEvidence, TrainingEvidence
from msctx.rehearsal.observers.model import language_model
from msctx.rehearsal.observers.rates import RateCalculator

_LOSS_COEFFICIENTS = ("moe_aux_loss_coeff", "mtp_loss_scaling_factor")
_FIRST_MATRICES = ("lora_A.weight", "mindpet_delta_lora_a")


def describe_training(step: Any, network: Any, schedule: ScheduleEvidence, rates: RateCalculator) -> TrainingEvidence:
    """`step` is the cell that wraps the network and its optimizer."""
    optimizer = step.optimizer
    steps = _telling_steps(schedule)
    per_weight = optimizer.learning_rate if optimizer.is_group_lr else [optimizer.learning_rate]
    schedules = {id(each): each for each in per_weight}.values()
    computed = filter(None, (rates.rates(each, steps) for each in schedules))
    decays = optimizer.weight_decay if optimizer.is_group else [optimizer.weight_decay] * len(optimizer.parameters)
    return TrainingEvidence(
        optimizer=type(optimizer).__name__,
        weight_decays={f"{value:g}": count for value, count in Counter(map(_number, decays)).items()},
        rate_steps=[each + 1 for each in steps],
        learning_rates=list(computed),
        clip_norm=_number(step.clip_grad_norm.clip_norm) if getattr(step, "use_clip_grad", False) else None,
        adapter_ranks=sorted(set(_adapter_ranks(network))),
        loss_coefficients=dict(_loss_coefficients(language_model(network))),
    )


def _adapter_ranks(network: Any) -> Iterator[int]:
    """They are read from the layers, since a weight may be a slice by now."""
    for _, cell in network.cells_and_names():
        if hasattr(cell, "lora_rank") and any(each.name.endswith(_FIRST_MATRICES) for each in cell.get_parameters()):
            yield int(cell.lora_rank)


def _telling_steps(schedule: ScheduleEvidence) -> list[int]:
    """These are the first, the one after the warm-up, the middle and the last."""
    last = max((schedule.total_steps or 1) - 1, 0)
    return sorted({0, min(schedule.warmup_steps or 0, last), last // 2, last})


def _number(value: Any) -> float:
    """A float32 is given with the digits that it was written with."""
    return float(str(value.asnumpy().ravel()[0]) if hasattr(value, "asnumpy") else value)


def _loss_coefficients(model: Any) -> Iterator[tuple[str, float]]:
    config = getattr(model, "transformer_config", None)
    if config is None:  # a legacy model
        return
    for name, applies in zip(_LOSS_COEFFICIENTS, (config.num_moe_experts, config.mtp_num_layers), strict=True):
        if applies:
            yield name, float(getattr(config, name) or 0)


def contradictions(job: Job, step: Any, training: TrainingEvidence, schedule: ScheduleEvidence) -> Iterator[str]:
    wishes = wishes_of(job)
    peak = getattr(step.optimizer.learning_rate, "learning_rate", None)
    built: list[tuple[Setting[Any], float | None, str]] = [
        (wishes.clip_norm, training.clip_norm, "the norm at which gradients are clipped"),
        (wishes.adapter_rank, max(training.adapter_ranks, default=None), "the adapters' rank"),
        (wishes.weight_decay, max(map(float, training.weight_decays)), "the weight decay"),
    ]
    if peak is not None:
        built.append((wishes.learning_rate, _number(peak), "the learning rate"))
    if _LOSS_COEFFICIENTS[0] in training.loss_coefficients:
        built.append((wishes.aux_loss, training.loss_coefficients[_LOSS_COEFFICIENTS[0]], "the router's loss factor"))
    if schedule.saves and not schedule.save_seconds:
        built.append((wishes.save_interval, schedule.save_interval, "the interval of saves"))
    for wish, value, name in built:
        is_a_number = wish.given and isinstance(wish.value, int | float)
        if is_a_number and not isclose(wish.value, value or 0, rel_tol=1e-5):
            yield f"`{wish.key}` is {to_yaml(wish.value)}, but {name} is {'none' if value is None else f'{value:g}'}"
    is_another_kind = wishes.adapters.given and "lora" not in str(wishes.adapters.value).lower()
    if wishes.adapters.if_known() and not training.adapter_ranks and not is_another_kind:
        yield f"the config has `{wishes.adapters.key}`, but the model has no adapter, and every weight is trained"
