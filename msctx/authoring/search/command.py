"""The work of `msctx search`."""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msctx.authoring.search.comparison import compared_with_own
from msctx.authoring.search.loading import changes_to_load
from msctx.authoring.search.probes import probes_for
from msctx.authoring.search.ranking import TIME_ERROR, Candidate, Ranking
from msctx.authoring.search.space import DIMENSIONS, Space, searched_settings
from msctx.authoring.search.start import best_layouts, fewest_devices
from msctx.authoring.sized_job import (
    ClusterOptions,
    SizedJob,
    SizingOptions,
    sized_job,
)
from msctx.config import Source
from msctx.config.paths import input_files
from msctx.config.writing import Change, write_config
from msctx.diagnostics import UsageError
from msctx.dialects import make_job
from msctx.job import Job
from msctx.job.registry import installed_release, own_sources
from msctx.rules.engine import raise_reading_errors
from msctx.sizing.memory import MIB
from msctx.system.files import Pathlike, as_json, write_text
from msctx.system.messages import Messenger
from msctx.system.outputs import OutputFile

VERIFIED = 3  # layouts that `--verify` rehearses


@dataclass(frozen=True)
class SearchOptions:
    pin: Mapping[str, Any]  # by dimension: the value that it keeps; None is the config's
    top: int = 10
    write: Pathlike | None = None
    force: bool = False
    probes: Pathlike | None = None  # the folder for them
    probe_world_size: int = 8
    why_it_fails: Callable[[Job], str | None] | None = None  # rehearses a layout


@dataclass(frozen=True)
class SearchResult:
    """The layouts that fit, or how near the search came."""

    world_size: int
    global_batch: int
    ranking: Ranking
    smallest_cluster: Candidate | None = None  # where nothing fits
    comparison: str | None = None  # with the config's own layout
    changed: tuple[Change, ...] = ()  # in the file that was written
    measured: tuple[str, ...] = ()
    probes: tuple[str, ...] = ()  # the files
    next: tuple[str, ...] = ()  # the commands that run them, and feed them back

    @property
    def equally_fast(self) -> int:
        """How many of the candidates the time model cannot tell apart."""
        times = [each.estimate.time.total for each in self.ranking.candidates]
        return sum(each <= min(times) * (1 + TIME_ERROR) for each in times)

    def to_dict(self) -> dict[str, Any]:
        ranking = self.ranking
        return as_json(
            {
                "considered": ranking.considered,
                "candidates": list(map(_entry, ranking.candidates)),
                "tight": list(map(_entry, ranking.tight)),
                "nearest_miss": ranking.nearest_miss and _entry(ranking.nearest_miss),
                "smallest_cluster": self.smallest_cluster and _entry(self.smallest_cluster),
                "error": ranking.refusal,
                "comparison": self.comparison,
                "changed": list(map(vars, self.changed)),
                "equally_fast": self.equally_fast,
                "measured": self.measured,
                "probes": self.probes,
                "next": self.next,
            }
        )


def search_layouts(
    source: Source, options: SizingOptions, cluster: ClusterOptions, search: SearchOptions, messenger: Messenger
) -> SearchResult:
    given = sized_job(source, options, cluster, messenger)
    output = output_file(given, cluster, search)
    written = make_job(given.config, mindformers=installed_release(), sources=own_sources())
    # Holding a dimension changes the layout, never the job that is laid out.
    layout_keys = {setting.key for setting in searched_settings(written) if setting.state != "unusable"}
    original = written.with_values({key: value for key, value in given.overrides.items() if key not in layout_keys})
    world_size = given.world_size or original.world_size
    held = _pinned_keys(written, search.pin)
    values = given.overrides | {key: value for key, value in held.items() if value is not None}
    job = written.with_values(values)
    raise_reading_errors(job)

    messenger.status("searching")
    space = Space.of(job, options.global_batch or original.global_batch, [*values, *held])
    ranking = best_layouts(space, world_size, search.top)
    smallest = fewest_devices(space, world_size, messenger.status) if ranking.nearest_miss else None
    if search.why_it_fails and ranking.candidates:
        ranking = _verified(ranking, search.why_it_fails, messenger)
    result = SearchResult(world_size, space.global_batch, ranking, smallest, measured=given.measured)
    if search.probes:
        messenger.status("writing the probes")
        files = _write_probes(space, search.probe_world_size, Path(search.probes))
        again = _search_command(
            source, replace(options, world_size=world_size, global_batch=space.global_batch), values
        )
        result = replace(result, probes=tuple(map(str, files)), next=tuple(_commands(files, again)))
    if not ranking.candidates or given.is_folder:
        return result
    best = ranking.candidates[0]
    changed = []
    if output:
        values |= best.settings | best.job.edits(changes_to_load(original, best.job))
        changed = write_config(Path(str(given.config.path)), output, values)
    return replace(result, comparison=compared_with_own(original, best), changed=tuple(changed))


def output_file(given: SizedJob, cluster: ClusterOptions, search: SearchOptions) -> OutputFile | None:
    if not search.write:
        return None
    if not given.config.path:
        raise UsageError("--write changes a copy of a config file; for a model folder, use `msctx init`")
    return OutputFile(search.write, "search --write", search.force, [*input_files(given.config), *cluster.measured])


def _pinned_keys(job: Job, pin: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in pin.items():
        key = DIMENSIONS[name](job).key
        if not key:
            raise UsageError(f"this config has no key for `--pin {name}`")
        values[key] = value
    return values


def _search_command(source: Source, options: SizingOptions, values: Mapping[str, Any]) -> list[str]:
    flags = {
        "--world-size": options.world_size,
        "--global-batch": options.global_batch,
        "--task": options.task,
        "--seq-length": options.seq_length,
    }
    words = ["msctx", "search", str(source)]
    for flag, given in flags.items():
        if given:
            words += [flag, str(given)]
    for key, value in values.items():
        words += ["--set", f"{key}={json.dumps(value)}"]
    return words


def _write_probes(space: Space, world_size: int, folder: Path) -> list[Path]:
    files = {folder / f"probe_{n}.yaml": job for n, job in enumerate(probes_for(space, world_size, folder), 1)}
    for file, job in files.items():
        own_folder = {job.task.output_dir: str(file.absolute().with_suffix(""))}  # so that all can run at once
        write_text(file, job.changed(own_folder).config.to_yaml(), copy_of=space.job.config.files)
    return list(files)


def _commands(probes: list[Path], search_again: list[str]) -> Iterator[str]:
    for file in probes:
        logs = str(file.with_suffix(""))
        run = str(file.with_suffix(".json"))
        yield shlex.join(["msctx", "launch", str(file), "--log-dir", logs])
        yield shlex.join(["msctx", "report", logs, "--config", str(file), "--save", run])
        search_again = [*search_again, "--measured", run]
    yield shlex.join(search_again)


def _verified(ranking: Ranking, why_it_fails: Callable[[Job], str | None], messenger: Messenger) -> Ranking:
    passed = []
    for number, candidate in enumerate(ranking.candidates[:VERIFIED], 1):
        messenger.note(f"rehearsing layout {number} ({candidate.layout.mesh})")
        if failure := why_it_fails(candidate.job):
            messenger.note(f"dropped: {failure}")
        else:
            passed.append(candidate)
    return replace(ranking, candidates=passed, refusal=None if passed else "the best layouts failed their rehearsal")


def _entry(candidate: Candidate) -> dict[str, Any]:
    result = candidate.estimate
    return {
        "set": candidate.settings,
        "verdict": result.verdict,
        "peak_mib": round(max(memory.peak for memory in result.memories) / MIB),
        "needed_mib": round(result.needed_mib),
        "most_mib": round(result.most_mib),
        "compared_with_dry_run": result.is_compared,
        "step_seconds": result.time.total,
        "world_size": candidate.job.world_size,
    }
