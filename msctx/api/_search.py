import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msctx.api._cluster import calibrated, cluster_settings, naming_missing_values, sized
from msctx.api._common import Overrides, as_json, listed, require_choice, require_counts
from msctx.authoring.search.comparison import compared_with_own
from msctx.authoring.search.loading import changes_to_load
from msctx.authoring.search.probes import probes_for
from msctx.authoring.search.ranking import TIME_ERROR, Candidate, Ranking
from msctx.authoring.search.space import DIMENSIONS, Space, searched_settings
from msctx.authoring.search.start import best_layouts, fewest_devices
from msctx.config import Source
from msctx.config.paths import input_files
from msctx.config.writing import Change, write_config
from msctx.diagnostics import UsageError
from msctx.dialects import make_job
from msctx.job.registry import installed_release, own_sources
from msctx.rules.engine import raise_reading_errors
from msctx.sizing.memory import MIB
from msctx.system.files import Pathlike, write_text
from msctx.system.messages import Messenger, Progress
from msctx.system.outputs import OutputFile

VERIFIED = 3


@dataclass(frozen=True)
class Searched:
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
        found: dict[str, object] = {
            "considered": ranking.considered,
            "candidates": list(map(_entry, ranking.candidates)),
        }
        found["nearest_miss"] = ranking.nearest_miss and _entry(ranking.nearest_miss)
        found["smallest_cluster"] = self.smallest_cluster and _entry(self.smallest_cluster)
        found |= {
            "error": ranking.refusal,
            "comparison": self.comparison,
            "changed": list(map(vars, self.changed)),
            "equally_fast": self.equally_fast,
            "measured": self.measured,
            "probes": self.probes,
            "next": self.next,
        }
        return as_json(found)


@naming_missing_values()
def search(
    file: Source,
    *,
    overrides: Overrides = None,
    world_size: int | None = None,
    global_batch: int | None = None,
    pin: Mapping[str, Any] | None = None,
    top: int = 10,
    write: Pathlike | None = None,
    force: bool = False,
    verify: bool = False,
    probes: Pathlike | None = None,
    probe_world_size: int = 8,
    ignore: Iterable[str] = (),
    task: str | None = None,
    seq_length: int | None = None,
    device: str | None = None,
    nodes: int | None = None,
    devices_per_node: int | None = None,
    memory_cap: str | None = None,
    detect: bool = False,
    measured: Pathlike | Iterable[Pathlike] = (),
    progress: Progress = None,
) -> Searched:
    """List the layouts that fit, best first. `pin={"pp": 2, "mp": None}` holds pp at 2, and mp as it is."""
    require_counts(top=top, probe_world_size=probe_world_size)
    for name in pin or ():
        require_choice("--pin", name, DIMENSIONS)
    messenger = Messenger(progress)
    values = cluster_settings(device, nodes, devices_per_node, detect=detect) | dict(overrides or {})
    values, notes = calibrated(measured, file, values, messenger)
    given = sized(file, values, world_size, global_batch, ignore, task, seq_length, memory_cap)
    if write and not given.config.path:
        raise UsageError("--write changes a copy of a config file; for a model folder, use `msctx init`")
    inputs = [*input_files(given.config), *listed(measured)]
    output = OutputFile(write, "search --write", force, inputs) if write else None
    written = make_job(given.config, mindformers=installed_release(), sources=own_sources())
    # Holding a dimension changes the layout, never the job that is laid out.
    layout_keys = {setting.key for setting in searched_settings(written) if setting.state != "unusable"}
    original = written.with_values({key: value for key, value in given.overrides.items() if key not in layout_keys})
    world_size = given.world_size or original.world_size
    for name in pin or ():
        if DIMENSIONS[name](written).key:
            continue
        raise UsageError(f"this config has no key for `--pin {name}`")
    held = {DIMENSIONS[name](written).key: value for name, value in (pin or {}).items()}
    values = given.overrides | {key: value for key, value in held.items() if value is not None}
    raise_reading_errors(job := written.with_values(values))

    messenger.status("searching")
    space = Space.of(job, global_batch or original.global_batch, [*values, *held])
    ranking = best_layouts(space, world_size, top)
    smallest = fewest_devices(space, world_size, messenger.status) if ranking.nearest_miss else None
    ranking = _verified(ranking, messenger) if verify and ranking.candidates else ranking
    result = Searched(world_size, space.global_batch, ranking, smallest, measured=notes)
    if probes:
        messenger.status("writing the probes")
        files = _write_probes(space, probe_world_size, Path(probes))
        again = [
            "msctx",
            "search",
            str(file),
            "--world-size",
            str(world_size),
            "--global-batch",
            str(space.global_batch),
        ]
        again += [
            word
            for flag, value in (("--task", task), ("--seq-length", seq_length))
            if value
            for word in (flag, str(value))
        ]
        again += [word for key, value in values.items() for word in ("--set", f"{key}={json.dumps(value)}")]
        result = replace(result, probes=tuple(map(str, files)), next=tuple(_commands(files, again)))
    if not ranking.candidates or given.is_folder:
        return result
    best = ranking.candidates[0]
    changed = []
    if output:
        values |= best.settings | best.job.edits(changes_to_load(original, best.job))
        changed = write_config(Path(str(given.config.path)), output, values)
    return replace(result, comparison=compared_with_own(original, best), changed=tuple(changed))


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


def _verified(ranking: Ranking, messenger: Messenger) -> Ranking:
    from msctx.api._rehearse import run_rehearsal

    passed = []
    for number, candidate in enumerate(ranking.candidates[:VERIFIED], 1):
        messenger.note(f"rehearsing layout {number} ({candidate.layout.mesh})")
        results = run_rehearsal(candidate.job, messenger, memory=candidate.job.task.trains)
        if failure := next((result for result in results if not result.passed), None):
            messenger.note(f"dropped: {failure.error}\nlog: {failure.log}")
        else:
            passed.append(candidate)
    return replace(ranking, candidates=passed, refusal=None if passed else "the best layouts failed their rehearsal")


def _entry(candidate: Candidate) -> dict[str, Any]:
    result = candidate.estimate
    return {
        "set": candidate.settings,
        "peak_mib": round(max(memory.peak for memory in result.memories) / MIB),
        "needed_mib": round(result.needed_mib),
        "most_mib": round(result.most_mib),
        "compared_with_dry_run": result.is_compared,
        "step_seconds": result.time.total,
        "world_size": candidate.job.world_size,
    }
