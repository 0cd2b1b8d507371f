"""Which job a config describes. Two configs with one identity may go on from each other's saves."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msctx.authoring.facts import Difference, Fact, compare, facts_of
from msctx.config import UnknownValue
from msctx.job import Job
from msctx.system import headers

_DATA = ("corpus", "mindrecord", "data")
_SAMPLE_BYTES = 2**16


@dataclass(frozen=True)
class JobIdentity:
    task: str
    model: dict[str, Any]  # what decides the names and the shapes of its weights
    adapters: dict[str, Any]
    prefix: str | None
    base_weights: str | None  # None where the job starts from random weights, or from a save
    base_fingerprint: str | None
    data: dict[str, Any]  # the fingerprint of each file
    settings: dict[str, Any] = field(default_factory=dict)  # as `diff` names them; each with whether it is stated

    @classmethod
    def of(cls, job: Job) -> "JobIdentity":
        base = _base_weights(job)
        settings = {name: fact for name, fact in facts_of(job).items() if not name.startswith("msctx.")}
        return cls(
            task=job.task.run_mode.if_known() or "train",
            model=_model(job),
            adapters=_adapters(job),
            prefix=job.checkpoints.saving.prefix,
            base_weights=str(base) if base else None,
            base_fingerprint=_fingerprint(_weight_files(base)),
            data={each.name: _fingerprint(_data_files(each.path)) for each in job.inputs if each.content in _DATA},
            settings=json.loads(json.dumps(settings, default=str)),
        )

    def why_another_job_than(self, earlier: "JobIdentity") -> list[Difference]:
        """What is known of only one of the two makes no difference."""
        old = earlier._defining()
        new = self._defining()
        differences = [
            Difference(name, old[name], value)
            for name, value in new.items()
            if None not in (value, old.get(name)) and value != old[name]
        ]
        if self._has_other_base_than(earlier):
            is_in_place = self.base_weights == earlier.base_weights
            now = "other weights in the same place" if is_in_place else self.base_weights
            differences.append(Difference("base weights", earlier.base_weights, now))
        return differences

    def changes_since(self, earlier: "JobIdentity") -> list[str]:
        """Lists what has changed in the data and the hyperparameters."""
        changes = [str(each) for each in self.settings_changed_since(earlier)]
        for name, fingerprint in self.data.items():
            if fingerprint and earlier.data.get(name) not in (None, fingerprint):
                changes.append(f"the content of {name}")
        return changes

    def settings_changed_since(self, earlier: "JobIdentity") -> tuple[Difference, ...]:
        return compare(earlier._facts(), self._facts())

    def _defining(self) -> dict[str, Any]:
        adapters = {f"adapters.{name}": value for name, value in self.adapters.items()}
        return {"run_mode": self.task, **self.model, **adapters, "prefix": self.prefix}

    def _has_other_base_than(self, earlier: "JobIdentity") -> bool:
        if self.base_fingerprint and earlier.base_fingerprint:  # then the weights may have been moved
            return self.base_fingerprint != earlier.base_fingerprint
        return self.base_weights not in (None, earlier.base_weights)

    def _facts(self) -> dict[str, Fact]:
        return {name: Fact(*pair) for name, pair in self.settings.items()}


def _model(job: Job) -> dict[str, Any]:
    model = job.model
    sizes = {
        "layers": model.layers,
        "hidden_size": model.hidden,
        "heads": model.heads,
        "kv_heads": model.kv_heads,
        "ffn_size": model.ffn,
        "vocab_size": model.vocab,
        "mtp_layers": model.mtp_layers,
        "tied_embeddings": model.tied_embeddings,
        "experts": model.experts.count,
        "expert_ffn_size": model.experts.ffn,
        "shared_experts": model.experts.shared,
        "dense_layers": model.experts.dense_layers,
        "q_lora_rank": model.latent.query_rank,
        "kv_lora_rank": model.latent.kv_rank,
    }
    facts: dict[str, Any] = {"family": model.family.name, "architecture": model.code.name or None}
    facts |= {name: size.if_known() for name, size in sizes.items()}
    with suppress(UnknownValue):
        facts["head_size"] = model.values_per_head
    return facts


def _adapters(job: Job) -> dict[str, Any]:
    tuning = job.model.tuning
    if not tuning.is_lora:
        return {"type": "other" if tuning.section.if_known() else "none"}
    return {
        "type": "lora",
        "lora_rank": tuning.rank.if_known(),
        "lora_alpha": tuning.alpha.if_known(),
        "target_modules": tuning.targets.if_known(),
    }


def _base_weights(job: Job) -> Path | None:
    checkpoints = job.checkpoints
    for each in job.inputs:
        is_a_save = checkpoints.resumes and each.setting.key != checkpoints.base.key
        is_replaced = each.content == "model" and each != job.weights
        holds_weights = each.content == "weights" or (each.content == "model" and _weight_files(each.path))
        if each.path and holds_weights and not is_a_save and not is_replaced:
            return Path(os.path.realpath(each.path))
    return None


def _weight_files(path: Path | None) -> list[Path]:
    """A folder into which another job may still save gives no files."""
    if path is None:
        return []
    return [path] if path.is_file() else headers.whole_files(path)


def _data_files(path: Path | None) -> list[Path]:
    """A folder gives no files, since loaders write their caches there."""
    if path is None or not path.is_file():
        return []
    return [path, path.with_suffix(".bin")] if path.suffix == ".idx" else [path]


def _fingerprint(files: list[Path]) -> str | None:
    """Hashes the sizes, and a few pieces of the first and the last file, so large files cost no time."""
    digest = hashlib.sha256()
    try:
        digest.update(str([file.stat().st_size for file in files]).encode())
        for file in files[:1] + files[-1:]:
            for piece in _pieces_of(file):
                digest.update(piece)
    except OSError:
        return None
    return digest.hexdigest()[:16] if files else None


def _pieces_of(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        room = max(stream.seek(0, os.SEEK_END) - _SAMPLE_BYTES, 0)
        for eighths in range(9):
            stream.seek(room * eighths // 8)
            yield stream.read(_SAMPLE_BYTES)
