import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from msctx import rules
from msctx.api._cluster import calibrated, naming_missing_values, starter_of
from msctx.api._common import as_json, listed, require_counts
from msctx.authoring.search.ranking import Candidate
from msctx.authoring.search.start import Start, best_layouts, fewest_devices, start
from msctx.authoring.search.wording import failure_text
from msctx.authoring.starter import folder_for
from msctx.config.commented import commented_text
from msctx.config.loading import cluster_values
from msctx.config.paths import files_at
from msctx.config.text import load
from msctx.diagnostics import Diagnostic, MsctxError, UsageError, raise_errors
from msctx.job.mesh import divisors
from msctx.sizing.cluster import DEFAULT_DEVICE
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress
from msctx.system.outputs import OutputFile


@dataclass(frozen=True)
class Started:
    output: str
    best: Candidate
    diagnostics: tuple[Diagnostic, ...]
    left_out: tuple[str, ...]  # keys of config.json that mean nothing to transformers or to MindFormers
    next: tuple[str, ...]  # commands
    measured: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        found = {"diagnostics": [each.to_json() for each in self.diagnostics], "left_out": self.left_out}
        return as_json(
            {"output": self.output, "set": self.best.settings, **found, "next": self.next, "measured": self.measured}
        )


@naming_missing_values()
def init(
    model_dir: Pathlike,
    *,
    task: str,
    world_size: int,
    output: Pathlike,
    seq_length: int | None = None,
    device: str | None = None,
    global_batch: int | None = None,
    data: Pathlike | None = None,
    mindformers: str | None = None,
    force: bool = False,
    graph_mode: bool = False,
    measured: Pathlike | Iterable[Pathlike] = (),
    progress: Progress = None,
) -> Started:
    """Write a config for a Hugging Face model folder, with the fastest layout that fits."""
    require_counts(world_size=world_size, global_batch=global_batch)
    if task == "predict" and (data or global_batch):
        raise UsageError("--data and --global-batch are for training; a prediction takes neither")
    inputs = [*files_at(os.fspath(model_dir)), *listed(data or ()), *listed(measured)]
    file = OutputFile(output, "init --output", force, inputs, becomes_the_users=True)
    starter = starter_of(model_dir, task, seq_length, os.fspath(data) if data else None, mindformers)
    starter = replace(starter, graph_mode=graph_mode, output_dir=folder_for(output))
    left_out = starter.unknown_keys()
    messenger = Messenger(progress)
    if starter.has_pynative_class and not (starter.writes_pynative or graph_mode):
        messenger.note("this is written for graph mode: the PyNative trainer cannot load this folder's weights")
    cluster, notes = calibrated(measured, {}, cluster_values({"device": device}), messenger)
    messenger.status("searching for a layout")
    begun = start(starter, world_size, global_batch, cluster_values({"device": DEFAULT_DEVICE}) | cluster)
    if not begun.ranking.candidates:
        raise MsctxError(_why_no_layout(begun, world_size, messenger))
    heading = f"For MindFormers {starter.release.name}: {task} on {world_size} x {begun.space.cluster.device}."
    text = commented_text(begun.tree, heading)
    raise_errors(rules.check(load(text), world_size=world_size, mindformers=starter.release.name).diagnostics)
    file.write_text(text)

    name = shlex.quote(str(output))
    report = rules.check(output, world_size=world_size, mindformers=starter.release.name)
    # A PyNative file does not state its number of ranks.
    job = f"{name} --world-size {world_size}" if starter.writes_pynative else name
    depths = [""] if starter.writes_pynative else [" --build-only", " --quick"]
    prompt = " --set input_data=Hello" if task == "predict" else ""
    commands = (
        f"msctx check {job}",
        *(f"msctx rehearse {job}{depth}" for depth in depths),
        f"msctx launch {job}{prompt}",
    )
    return Started(str(output), begun.ranking.candidates[0], report.diagnostics, tuple(left_out), commands, notes)


def _why_no_layout(begun: Start, world_size: int, messenger: Messenger) -> str:
    space = begun.space
    ranking = begun.ranking
    if space.job.task.predicts and not ranking.nearest_miss:
        sizes = [size for size in divisors(space.shape.heads) if best_layouts(space, size, 1).candidates]
        advice = f"; use a --world-size of {' or '.join(map(str, sizes))}" if sizes else ""
        return f"this model cannot be split over {world_size} devices for a prediction{advice}"
    smallest = fewest_devices(space, world_size, messenger.status) if ranking.nearest_miss else None
    return failure_text(ranking, smallest, world_size, space.global_batch)
