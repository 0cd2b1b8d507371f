"""The work of `msctx init`."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from msctx import rules
from msctx.authoring.search.ranking import Candidate
from msctx.authoring.search.start import LaidOutStarter, best_layouts, fewest_devices, start
from msctx.authoring.search.wording import failure_text
from msctx.authoring.sized_job import ClusterOptions, calibrated
from msctx.authoring.starter import Starter, folder_for
from msctx.config.commented import commented_text
from msctx.config.loading import cluster_values
from msctx.config.paths import files_at
from msctx.config.text import load
from msctx.diagnostics import Diagnostic, MsctxError, raise_errors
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


@dataclass(frozen=True)
class InitResult:
    """The config that `init` has written, and what to do with it."""

    output: str
    best: Candidate
    diagnostics: tuple[Diagnostic, ...]
    left_out: tuple[str, ...]  # keys of config.json that mean nothing to transformers or to MindFormers
    next: tuple[str, ...]  # commands
    measured: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return as_json(
            {
                "output": self.output,
                "set": self.best.settings,
                "diagnostics": [each.to_json() for each in self.diagnostics],
                "left_out": self.left_out,
                "next": self.next,
                "measured": self.measured,
            }
        )


def write_starter(starter: Starter, options: InitOptions, cluster: ClusterOptions, messenger: Messenger) -> InitResult:
    world_size = options.world_size
    release = starter.release.name
    inputs = [*files_at(str(starter.folder)), *filter(None, [starter.data]), *cluster.measured]
    file = OutputFile(options.output, "init --output", options.force, inputs, becomes_the_users=True)
    starter = replace(starter, output_dir=folder_for(options.output))
    left_out = starter.unknown_keys()
    if starter.has_pynative_class and not (starter.writes_pynative or starter.graph_mode):
        messenger.note("this is written for graph mode: the PyNative trainer cannot load this folder's weights")
    values, notes = calibrated(cluster.measured, {}, cluster_values({"device": cluster.device}), messenger)
    messenger.status("searching for a layout")
    begun = start(starter, world_size, options.global_batch, cluster_values({"device": DEFAULT_DEVICE}) | values)
    if not begun.ranking.candidates:
        raise MsctxError(_why_no_layout(begun, world_size, messenger))
    heading = f"For MindFormers {release}: {starter.task} on {world_size} x {begun.space.cluster.device}."
    text = commented_text(begun.tree, heading)
    raise_errors(rules.check(load(text), world_size=world_size, mindformers=release).diagnostics)
    file.write_text(text)
    return InitResult(
        output=str(options.output),
        best=begun.ranking.candidates[0],
        diagnostics=rules.check(options.output, world_size=world_size, mindformers=release).diagnostics,
        left_out=tuple(left_out),
        next=tuple(_next_commands(starter, options)),
        measured=notes,
    )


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
