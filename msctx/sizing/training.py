"""What is trained, and where the optimizer's state and the activations are kept."""

import re
from dataclasses import dataclass

from msctx.diagnostics import to_yaml
from msctx.job import Job
from msctx.sizing.errors import NotUnderstood


@dataclass(frozen=True)
class Training:
    lora_rank: int = 0  # 0: every weight is trained
    adapted: frozenset[str] = frozenset()  # the roles of the layers that LoRA names
    lora_dropout: bool = False
    muon: bool = False
    swaps_optimizer: bool = False
    swaps_activations: bool = False
    keeps_gathered: bool | None = None  # until the backward pass, under FSDP; None: only in a pipeline

    @property
    def kinds(self) -> set[str]:
        present = {
            "Muon" if self.muon else "AdamW": True,
            "LoRA": self.lora_rank,
            "optimizer swap": self.swaps_optimizer,
            "activation swap": self.swaps_activations,
        }
        return {kind for kind, is_present in present.items() if is_present}


def training_of(job: Job) -> Training:
    name = job.optimizer.name.value
    if "Adam" not in name and name != "Muon":
        raise NotUnderstood.because(f"the optimizer is {to_yaml(name)}, and only Adam and Muon are modelled", job)
    rank, adapted = _lora(job) if job.model.tuning.section.if_known() else (0, frozenset())
    return Training(
        lora_rank=rank,
        adapted=adapted,
        lora_dropout=bool(rank and job.model.tuning.dropout.if_known()),
        muon=name == "Muon",
        swaps_optimizer=bool(job.optimizer.swap.if_known()),
        swaps_activations=bool(job.recompute.swap.if_known()),
        keeps_gathered={"never": True, "always": False}.get(job.optimizer.reshards.value),
    )


def _lora(job: Job) -> tuple[int, frozenset[str]]:
    tuning = job.model.tuning
    rank = tuning.rank.if_known()
    pattern = tuning.targets.if_known()
    if not tuning.is_lora or rank is None or pattern is None:
        raise NotUnderstood.because("of parameter-efficient tuning, only LoRA with `target_modules` is modelled", job)
    if not tuning.freezes_by_itself and tuning.frozen.otherwise(("*",)) != ("*",):
        raise NotUnderstood.because("LoRA is modelled only with every other weight frozen", job)
    try:
        return rank, frozenset(role for role, name in tuning.layers if re.match(pattern, name))
    except (re.error, RecursionError, OverflowError):
        raise NotUnderstood.because(f"{to_yaml(pattern)} is not a regular expression", job) from None
