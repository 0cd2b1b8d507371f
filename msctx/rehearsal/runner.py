"""Runs the ranks of a rehearsal side by side."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec

import psutil

from msctx.authoring.stand_ins import CHECKPOINT, DATASET
from msctx.config.paths import moved_paths, owned_paths
from msctx.config.schema.releases import RELEASES, TESTED_RELEASE
from msctx.diagnostics import SetupError
from msctx.host.process import LAUNCHER_VARIABLES, REHEARSAL_VARIABLE
from msctx.huggingface.architecture import NotCovered, read_architecture
from msctx.huggingface.differences import hugging_face_folder
from msctx.job import Job
from msctx.job.registry import installed_release
from msctx.rehearsal.guard import guard_variables
from msctx.rehearsal.numbers.request import compute_numbers
from msctx.rehearsal.options import Rehearsal, has_stand_ins
from msctx.rehearsal.rank import RankProcess
from msctx.rehearsal.result import RankResult
from msctx.rehearsal.standin import cann_variables
from msctx.run.launch.rank_wrapper import KEEP_BUILDER_VARIABLE
from msctx.system.files import write_text
from msctx.system.processes import owning_descendants, user_command

NUMBERS = "numbers"

_BYTES_A_CHILD = 8 * 2**30


def default_ranks(job: Job, *, build_only: bool = False) -> list[int]:
    """The first stage holds the embedding, and the last the loss. A build needs one rank, which builds all."""
    return [0] if build_only else sorted({0, job.mesh.group("pp", 0)[-1]})


def rehearse(rehearsal: Rehearsal, ranks: Sequence[int], progress: Callable[[str], None]) -> list[RankResult]:
    """Raises Interrupted on a signal."""
    script = _script(rehearsal)
    with owning_descendants(grace_seconds=0.5):
        progress("preparing")
        rehearsal = _prepared(rehearsal)
        environ = _guarded_environment(rehearsal)
        environ |= cann_variables(environ)
        tasks = [(rehearsal, rank) for rank in ranks]
        if build := _separate_build(rehearsal, ranks):
            tasks.insert(0, (_prepared(build), 0))
        results = _run(tasks, script, environ, progress, stops_with_first=bool(build))
        results = _joined_with_build(results, ranks) if build else _sharing_data(results)
        return _with_numbers(rehearsal, results, progress)


def _sharing_data(results: list[RankResult]) -> list[RankResult]:
    """Only rank 0 is sure to read the data itself."""
    first = next((result for result in results if result.rank == 0), results[0])
    return [result.showing(replace(result.evidence, data=first.data, schedule=first.schedule)) for result in results]


def _joined_with_build(results: list[RankResult], ranks: Sequence[int]) -> list[RankResult]:
    built, *compiled = results
    if not built.passed:
        return [replace(built, rank=rank) for rank in ranks]
    return [_joined(result, built) for result in compiled]


def _with_numbers(rehearsal: Rehearsal, results: list[RankResult], progress: Callable[[str], None]) -> list[RankResult]:
    """They are the same for every rank, since the CPU computes the whole model."""
    job = rehearsal.whole_job or rehearsal.job
    first = results[0]
    folder = hugging_face_folder(job)
    if not folder or CHECKPOINT not in first.real or not all(result.passed for result in results):
        return results
    progress("computing the numbers on the CPU")
    work = rehearsal.folder / NUMBERS
    environ = _guarded_environment(rehearsal) | {REHEARSAL_VARIABLE: str(work)}
    tokens = first.data.first_tokens if first.data else ()
    try:
        read_architecture(folder)  # which may refuse it at once
        numbers = compute_numbers(job, folder, tokens, work, environ, rehearsal.options.time_limit)
    except NotCovered as reason:
        return [replace(result, made_up={**result.made_up, NUMBERS: str(reason)}) for result in results]
    unproven = {NUMBERS: "; ".join(numbers.not_shown)} if numbers.not_shown else {}
    shown = (result.showing(replace(result.evidence, numbers=numbers)) for result in results)
    return [replace(each, made_up={**each.made_up, **unproven}).judged(rehearsal.options.ignored) for each in shown]


def _separate_build(rehearsal: Rehearsal, ranks: Sequence[int]) -> Rehearsal | None:
    """The evidence is of the whole job, as rank 0 sees it. Where the ranks cannot give that, one more builds it."""
    if not rehearsal.runs_trainer:
        return None
    whole = rehearsal.whole_job or rehearsal.job
    options = replace(rehearsal.options, build_only=True, memory=False)
    build = Rehearsal(whole, rehearsal.folder / "build", options)
    is_loaded = [CHECKPOINT in rehearsal.parts(rank).real for rank in ranks]
    loads_more = CHECKPOINT in build.parts(0).real and not all(is_loaded)
    reads_more = 0 not in ranks and DATASET in build.parts(0).real
    return build if rehearsal.whole_job or loads_more or reads_more else None


def _joined(result: RankResult, built: RankResult) -> RankResult:
    """A rank that has loaded its own slices has seen more of the weights."""
    real = list(dict.fromkeys([*result.real, *(part for part in built.real if part == CHECKPOINT)]))
    made_up = {part: built.made_up.get(part, reason) for part, reason in result.made_up.items() if part not in real}
    evidence = replace(built.evidence, weights=result.weights or built.weights)
    return replace(result, real=real, made_up=made_up).showing(evidence)


def _prepared(rehearsal: Rehearsal) -> Rehearsal:
    job = rehearsal.job.with_values(moved_paths(rehearsal.job.config))
    write_text(rehearsal.folder / "config.yaml", job.config.to_yaml())
    whole = rehearsal.whole_job and rehearsal.whole_job.with_values(moved_paths(rehearsal.whole_job.config))
    return replace(rehearsal, job=job, whole_job=whole)


def _guarded_environment(rehearsal: Rehearsal) -> dict[str, str]:
    environ = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}
    environ |= guard_variables(owned_paths(rehearsal.job.config.tree), environ)
    if rehearsal.options.keep_builder:
        environ[KEEP_BUILDER_VARIABLE] = "1"
    folders = [os.path.abspath(source) for source in rehearsal.job.registry.sources if os.path.isdir(source)]
    if folders:
        environ["REGISTER_PATH"] = folders[0]
    # Megatron's loader builds its helper with whichever `python3` is on the PATH.
    environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environ.get("PATH", os.defpath)])
    return environ


def _run(
    tasks: Sequence[tuple[Rehearsal, int]],
    script: list[str],
    environ: Mapping[str, str],
    progress: Callable[[str], None],
    *,
    stops_with_first: bool,
) -> list[RankResult]:
    """Runs as many at once as cores and memory allow."""
    room = max(1, min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // _BYTES_A_CHILD))
    waiting = list(enumerate(tasks))
    running = dict[int, RankProcess]()
    results = dict[int, RankResult]()
    while waiting or running:
        while waiting and len(running) < room:
            place, (rehearsal, rank) = waiting.pop(0)
            running[place] = RankProcess(rehearsal, rank, script, environ)
        progress("; ".join(f"rank {each.rank}: {each.report().get('phase', 'starting')}" for each in running.values()))
        time.sleep(0.2)
        results |= {place: result for place, each in running.items() if (result := each.result())}
        running = {place: each for place, each in running.items() if place not in results}
        if stops_with_first and 0 in results and not results[0].passed:
            return [results[0]]
    return [results[place] for place in sorted(results)]


def _script(rehearsal: Rehearsal) -> list[str]:
    job = rehearsal.job
    if rehearsal.options.memory and rehearsal.runs_trainer and job.task.predicts:
        raise SetupError(
            "a dry run cannot plan a prediction's memory: its shapes depend on values that are never computed; "
            "rehearse it without --memory"
        )
    if rehearsal.runs_pynative_trainer:
        if not RELEASES[installed_release() or TESTED_RELEASE].since("2.0"):
            raise SetupError("this PyNative file needs MindFormers 2: `pip install --no-deps 'mindformers>=2'`")
        if rehearsal.options.memory and not find_spec("hyper_parallel"):
            raise SetupError("--memory needs the trainer, and that needs hyper-parallel; `msctx estimate` does not")
        return []
    if rehearsal.options.script:
        words = user_command(rehearsal.options.script)
        if not words[0].endswith(".py"):
            raise SetupError(
                f"a rehearsal runs a Python script, not {rehearsal.options.script[0]}: write `-- train.py ARGS`"
            )
        return words
    if not has_stand_ins(job):
        raise SetupError(
            "this is no graph-mode training or prediction of MindFormers; name your script: `-- train.py ARGS`"
        )
    if not find_spec("mindformers"):
        raise SetupError("without a script, a rehearsal needs MindFormers: install MindSpore and 'mindformers==1.9.*'")
    return []
