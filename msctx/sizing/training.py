"""What is trained, and where the optimizer's state and the activations are kept."""

import re
from dataclasses import dataclass

from msctx.diagnostics import MsctxError, spell
from msctx.layout.job import Job
from msctx.models import MCORE_LATENT_LAYERS, MCORE_LAYERS


class NotUnderstood(MsctxError):
    """No number is better than a wrong one."""

    @classmethod
    def because(cls, obstacle: str, job: Job) -> "NotUnderstood":
        # A dry run cannot plan memory for the dynamic shapes of inference.
        advice = "; `msctx rehearse --memory` measures it" if job.task.trains and job.is_mindformers else ""
        return cls(f"no estimate: {obstacle}{advice}")


@dataclass(frozen=True)
class Training:
    lora_rank: int = 0  # 0: every weight is trained
    adapted: frozenset[str] = frozenset()  # the roles of the layers that LoRA names
    lora_dropout: bool = False
    muon: bool = False
    swaps_optimizer: bool = False
    swaps_activations: bool = False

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
    name = str(job.optimizer.name.value or "Adam")
    if "Adam" not in name and name != "Muon":
        raise NotUnderstood.because(f"the optimizer is {spell(name)}, and only Adam and Muon are modelled", job)
    rank, adapted = _lora(job) if job.model.tuning.otherwise(None) else (0, frozenset())
    return Training(
        lora_rank=rank,
        adapted=adapted,
        lora_dropout=bool(rank and job.parts.tuning.get("lora_dropout", 0.01)),
        muon=name == "Muon",
        swaps_optimizer=bool(job.optimizer.swap.value),
        swaps_activations=bool(job.recompute.swap.value),
    )


def _lora(job: Job) -> tuple[int, frozenset[str]]:
    tuning = job.parts.tuning
    rank, pattern = tuning.get("lora_rank", 8), tuning.get("target_modules")
    if tuning.role != "lora" or type(rank) is not int or rank < 1 or not isinstance(pattern, str):
        raise NotUnderstood.because("of parameter-efficient tuning, only LoRA with `target_modules` is modelled", job)
    if job.is_mcore and tuning.get("freeze_include", ("*",)) != ("*",):
        raise NotUnderstood.because("LoRA is modelled only with every other weight frozen", job)
    layers = (
        [*MCORE_LAYERS.items(), *MCORE_LATENT_LAYERS.items()]
        if job.is_mcore
        else job.model.family.legacy_layers.items()
    )
    try:
        return rank, frozenset(role for role, name in layers if re.match(pattern, name))
    except (re.error, RecursionError, OverflowError):
        raise NotUnderstood.because(f"{spell(pattern)} is not a regular expression", job) from None
