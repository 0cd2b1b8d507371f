"""The work of `msctx search FILE -- SCRIPT`: a few rehearsals, predictions from them, and a proof of the first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msctx.authoring.search.command import SearchOptions, output_file
from msctx.authoring.search.ranking import TIME_ERROR
from msctx.authoring.sized_job import ClusterOptions, SizingOptions, sized_job
from msctx.config import Source
from msctx.config.tree import thaw
from msctx.config.writing import Change, write_config
from msctx.diagnostics import MsctxError, UsageError
from msctx.job import Job
from msctx.rehearsal.script_estimate import profile_of, script_job, weigh
from msctx.rules.target import checked
from msctx.sizing.cluster import cluster_of, memory_cap_mib
from msctx.sizing.memory import MIB
from msctx.sizing.script import OUTSIDE, NetworkUse, StepProfile
from msctx.sizing.script_layouts import Choice, LayoutModel, ScriptLayout
from msctx.system.files import as_json
from msctx.system.messages import Messenger

MOST_REHEARSALS = 12

_DEGREES = (1, 2, 4, 8)


@dataclass(frozen=True)
class ScriptCandidate:
    layout: ScriptLayout
    networks: dict[str, Choice]
    settings: dict[str, Any]
    is_rehearsed: bool = False  # then its memory is the dry run's

    def to_dict(self) -> dict[str, Any]:
        return {
            "set": self.settings,
            "peak_mib": round(self.layout.peak / MIB),
            "needed_mib": round(self.layout.needed / MIB),
            "step_seconds": self.layout.step_seconds,
            "global_batch": self.layout.global_batch,
            "rehearsed": self.is_rehearsed,
            "networks": {name: vars(choice) for name, choice in self.networks.items()},
        }


@dataclass(frozen=True)
class ScriptSearchResult:
    """The layouts of a script's networks that fit, by samples a second. The first has been rehearsed."""

    world_size: int
    cap_mib: float
    considered: int
    rehearsals: int
    candidates: tuple[ScriptCandidate, ...]
    nearest_miss: ScriptCandidate | None = None
    changed: tuple[Change, ...] = ()  # in the file that was written
    measured: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        size = {"world_size": self.world_size}
        return as_json(
            {
                "considered": self.considered,
                "rehearsals": self.rehearsals,
                "candidates": [each.to_dict() | size for each in self.candidates],
                "nearest_miss": self.nearest_miss and self.nearest_miss.to_dict() | size,
                "changed": list(map(vars, self.changed)),
                "measured": self.measured,
            }
        )


def search_script(
    source: Source,
    script: Sequence[str],
    options: SizingOptions,
    cluster: ClusterOptions,
    search: SearchOptions,
    messenger: Messenger,
) -> ScriptSearchResult:
    if search.pin or search.probes:
        raise UsageError("--pin and --probes are for MindFormers' jobs; to hold a choice, make it in the script")
    given = sized_job(source, options, cluster, messenger)
    output = output_file(given, cluster, search)
    searcher = Searcher(script_job(given, script, options, messenger), script, messenger)
    every = searcher.predicted()
    fitting = searcher.proven(every)[: search.top]
    nearest = None if fitting else min(every, key=lambda each: each.layout.needed, default=None)
    changed = []
    if output and fitting:
        changed = write_config(Path(str(given.config.path)), output, given.overrides | fitting[0].settings)
    job = searcher.job
    counts = len(every), searcher.rehearsals
    return ScriptSearchResult(
        job.world_size, memory_cap_mib(job), *counts, tuple(fitting), nearest, tuple(changed), given.measured
    )


class Searcher:
    def __init__(self, job: Job, script: Sequence[str], messenger: Messenger) -> None:
        self.job = replace(job, ranks=job.world_size)
        self.rehearsals = 0
        self._script = script
        self._messenger = messenger
        self._networks: Sequence[NetworkUse] = ()

    def predicted(self) -> list[ScriptCandidate]:
        """Returns every layout, the fastest first."""
        plain = self._profile(self._without_zero(), "without ZeRO")
        self._networks = plain.networks
        if all(each.name == OUTSIDE for each in plain.networks):
            raise MsctxError("there is nothing to lay out: the script gives no network to `ctx.shard`")
        if not plain.memory.passes:
            raise MsctxError("a search needs the memory of a second step; let the script run at least two")
        probes = dict(self._probes())
        if not probes:
            raise MsctxError("no layout can be predicted: the script fails in every rehearsal under ZeRO")
        model = LayoutModel(plain, probes, self.job.world_size, cluster_of(self.job))
        layouts = sorted(model.layouts(), key=lambda each: (_seconds_a_sample(each), each.features))
        return list(map(self._candidate, layouts))

    def proven(self, candidates: list[ScriptCandidate]) -> list[ScriptCandidate]:
        """Returns those that fit, after the best that a rehearsal has shown to fit."""
        cap = memory_cap_mib(self.job) * MIB
        fitting = [each for each in candidates if each.layout.needed <= cap]
        while fitting and self.rehearsals < MOST_REHEARSALS:
            limit = _seconds_a_sample(fitting[0].layout) * (1 + TIME_ERROR)
            near = [each for each in fitting if _seconds_a_sample(each.layout) <= limit]
            best = min(near, key=lambda each: each.layout.features)
            self._announce("the best layout")
            result = weigh(self.job.with_values(best.settings), self._script, self._messenger)
            layout = replace(best.layout, peak=(result.peak_mib or 0) * MIB, needed=(result.needed_mib or 0) * MIB)
            fitting.remove(best)
            if layout.needed <= cap:
                return [replace(best, layout=layout, is_rehearsed=True), *fitting]
            self._messenger.note(f"dropped: it needs {layout.needed / 2**30:.1f} GiB")
            excess = layout.needed / best.layout.needed
            fitting = [each for each in fitting if each.layout.needed * excess <= cap]
        return []

    def _probes(self) -> Iterator[tuple[tuple[int, bool], StepProfile]]:
        can_split = any(each.detail.has_styles for each in self._networks)
        can_recompute = any(map(self._recomputed_cells, self._networks))
        most = cluster_of(self.job).devices_per_node if can_split else 1
        for degree in (each for each in _DEGREES if each <= most and self.job.world_size % each == 0):
            for recomputes in (False, True) if can_recompute else (False,):
                choices = [
                    Choice(degree if each.detail.has_styles else 1, "zero3", recomputes) for each in self._networks
                ]
                about = f"model_parallel {degree}" + (", recomputed" if recomputes else "")
                try:
                    yield (degree, recomputes), self._profile(self._settings(degree, choices), about)
                except MsctxError as error:  # such as heads that do not divide
                    self._messenger.note(f"left out {about}: {error}")
                    break

    def _profile(self, settings: dict[str, Any], about: str) -> StepProfile:
        self._announce(about)
        return profile_of(checked(self.job.with_values(settings), Messenger(None)), self._script, self._messenger)

    def _announce(self, about: str) -> None:
        self.rehearsals += 1
        self._messenger.note(f"rehearsal {self.rehearsals}: {about}")

    def _candidate(self, layout: ScriptLayout) -> ScriptCandidate:
        pairs = zip(self._networks, layout.choices, strict=True)
        networks = {use.name: choice for use, choice in pairs if use.name != OUTSIDE}
        return ScriptCandidate(layout, networks, self._settings(layout.model_parallel, layout.choices))

    def _without_zero(self) -> dict[str, Any]:
        sharding = self.job.own.sharding
        entries = (sharding.value or {}).get("networks") or {}
        states = {f"{self._key(entry)}.state": "no_shard" for entry in (None, *entries)}
        return self.job.edits({self.job.parallelism.dp: None}) | states

    def _settings(self, degree: int, choices: Sequence[Choice]) -> dict[str, Any]:
        parallelism = self.job.parallelism
        dp = self.job.world_size // degree // self.job.degrees.cp
        settings = self.job.edits({parallelism.dp: dp, parallelism.mp: degree})
        for use, choice in zip(self._networks, choices, strict=True):
            if use.name == OUTSIDE:
                continue
            key = self._key(use.detail.entry)
            settings[f"{key}.state"] = choice.state
            if cells := self._recomputed_cells(use):
                settings[f"{key}.recompute"] = cells if choice.recomputes else None
            if use.detail.entry:
                settings[f"{key}.model_parallel"] = choice.model_parallel
        return settings

    def _recomputed_cells(self, use: NetworkUse) -> Any:
        """The config's own choice comes first. Networks that share one policy have no cells in common."""
        unnamed = [each for each in self._networks if not each.detail.entry and each.name != OUTSIDE]
        if not use.detail.entry and len(unnamed) > 1:
            return None
        own = self.job.field(f"{self._key(use.detail.entry)}.recompute").if_known()
        return thaw(own) or list(use.detail.layers)

    def _key(self, entry: str | None) -> str:
        key = self.job.own.sharding.key
        return f"{key}.networks.{entry}" if entry else key


def _seconds_a_sample(layout: ScriptLayout) -> float:
    return layout.step_seconds / max(layout.global_batch, 1)
