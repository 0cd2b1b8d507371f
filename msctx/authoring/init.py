"""The work of `msctx init`."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msctx import rules
from msctx.authoring.init_choices import choices
from msctx.authoring.init_data import DataRequest, chosen_data
from msctx.authoring.search.ranking import Candidate
from msctx.authoring.search.start import LaidOutStarter, best_layouts, fewest_devices, start
from msctx.authoring.search.wording import failure_text
from msctx.authoring.sized_job import ClusterOptions, calibrated
from msctx.authoring.starter import Starter, folder_for
from msctx.config.commented import commented_text
from msctx.config.loading import cluster_values
from msctx.config.paths import files_at
from msctx.config.text import load
from msctx.diagnostics import Diagnostic, MsctxError, plural, raise_errors
from msctx.huggingface.data.options import DataOptions
from msctx.huggingface.data.result import PrepareResult
from msctx.job.mesh import divisors
from msctx.sizing.cluster import DEFAULT_DEVICE
from msctx.system.files import Pathlike, as_json
from msctx.system.messages import Messenger
from msctx.system.outputs import OutputFile


@dataclass(frozen=True)
class InitOptions:
    world_size: int
    output: Pathlike
    force: bool = False
    global_batch: int | None = None
    data: Sequence[str] = ()
    reading: DataOptions = field(default_factory=DataOptions)
    overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class InitResult:
    """The config that `init` has written, and what to do with it."""

    output: str
    best: Candidate
    diagnostics: tuple[Diagnostic, ...]
    left_out: tuple[str, ...]  # keys of config.json that mean nothing to transformers or to MindFormers
    next: tuple[str, ...]  # commands
    measured: tuple[str, ...] = ()
    data: PrepareResult | None = None
    steps: int | None = None
    choices: tuple[str, ...] = ()  # what it chose that the user should know of

    def to_dict(self) -> dict[str, Any]:
        return as_json(
            {
                "output": self.output,
                "set": self.best.settings,
                "diagnostics": [each.to_json() for each in self.diagnostics],
                "left_out": self.left_out,
                "next": self.next,
                "measured": self.measured,
                "data": self.data and self.data.to_dict(),
                "steps": self.steps,
                "choices": self.choices,
            }
        )


def write_starter(starter: Starter, options: InitOptions, cluster: ClusterOptions, messenger: Messenger) -> InitResult:
    world_size = options.world_size
    release = starter.release.name
    inputs = [*files_at(str(starter.folder)), *options.data, *cluster.measured]
    file = OutputFile(options.output, "init --output", options.force, inputs, becomes_the_users=True)
    starter = replace(starter, output_dir=folder_for(options.output))
    left_out = starter.unknown_keys()
    values, notes = calibrated(cluster.measured, {}, cluster_values({"device": cluster.device}), messenger)
    settings = cluster_values({"device": DEFAULT_DEVICE}) | values | dict(options.overrides)
    with chosen_data(starter, _data_request(options), messenger) as data:
        starter = data.starter
        global_batch = options.global_batch or starter.usual_batch(world_size)
        _require_a_step(starter, global_batch)
        messenger.status("searching for a layout")
        begun = start(starter, world_size, global_batch, settings)
        if not begun.ranking.candidates:
            raise MsctxError(_why_no_layout(begun, world_size, messenger))
        heading = f"For MindFormers {release}: {starter.task} on {world_size} x {begun.space.cluster.device}."
        text = commented_text(begun.tree, heading)
        _require_no_errors(text, world_size, release, has_new_data=bool(data.write or data.command))
        prepared = data.write() if data.write else None
    file.write_text(text)
    if starter.has_pynative_class and not (starter.writes_pynative or starter.graph_mode):
        messenger.note("this is written for graph mode: the PyNative trainer cannot load this job's weights or data")
    best = begun.ranking.candidates[0]
    return InitResult(
        output=str(options.output),
        best=best,
        diagnostics=rules.check(options.output, world_size=world_size, mindformers=release).diagnostics,
        left_out=tuple(left_out),
        next=tuple(filter(None, [data.command, *_next_commands(starter, options)])),
        measured=notes,
        data=prepared,
        steps=starter.steps(global_batch),
        choices=tuple(choices(starter, best, global_batch)),
    )


def _data_request(options: InitOptions) -> DataRequest:
    """Like its `output_dir`, no other config gets this file: `a.yaml` has `a.data.parquet`."""
    output = Path(options.output).parent / f"{Path(folder_for(options.output)).name}.data.parquet"
    least_batch = options.global_batch or options.world_size
    return DataRequest(options.data, options.reading, output, least_batch, options.force)


def _require_a_step(starter: Starter, global_batch: int) -> None:
    if starter.steps(global_batch) == 0:
        rows = f"{plural(starter.rows or 0, 'row')} of {starter.sequence:,} tokens"
        advice = "add data, or lower --global-batch, --world-size or --seq-length"
        raise MsctxError(f"the data fills {rows}, and one step takes {global_batch}; {advice}")


def _require_no_errors(text: str, world_size: int, release: str, *, has_new_data: bool) -> None:
    """The file that is there now may be from an earlier call, and is about to be replaced."""
    ignored = ["prepared-data", "never-stops", "data-format"] if has_new_data else []
    raise_errors(rules.check(load(text), world_size=world_size, mindformers=release, ignore=ignored).diagnostics)


def _next_commands(starter: Starter, options: InitOptions) -> Iterator[str]:
    job = shlex.quote(str(options.output))
    if starter.writes_pynative:  # such a file does not state its number of ranks
        job += f" --world-size {options.world_size}"
    yield f"msctx check {job}"
    if starter.writes_pynative:
        yield f"msctx rehearse {job}"
    else:
        yield f"msctx rehearse {job} --build-only"
        yield f"msctx rehearse {job} --quick"
    yield f"msctx launch {job} --set input_data=Hello" if starter.task == "predict" else f"msctx launch {job}"


def _why_no_layout(begun: LaidOutStarter, world_size: int, messenger: Messenger) -> str:
    space = begun.space
    ranking = begun.ranking
    if space.job.task.predicts and not ranking.nearest_miss:
        sizes = [size for size in divisors(space.shape.heads) if best_layouts(space, size, 1).candidates]
        advice = f"; use a --world-size of {' or '.join(map(str, sizes))}" if sizes else ""
        return f"this model cannot be split over {world_size} devices for a prediction{advice}"
    smallest = fewest_devices(space, world_size, messenger.status) if ranking.nearest_miss else None
    return failure_text(ranking, smallest, world_size, space.global_batch)
