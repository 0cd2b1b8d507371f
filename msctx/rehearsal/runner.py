"""Starts a child for each rank, and turns what it leaves into a result."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import psutil

from msctx.config import read_config
from msctx.config.paths import moved_paths, owned_paths
from msctx.diagnostics import SetupError
from msctx.dialects.rehearsal import DATASET
from msctx.dialects.script import ScriptCommand
from msctx.files import write_text
from msctx.host.process import CONFIG_VARIABLE, LAUNCHER_VARIABLES, REHEARSAL_VARIABLE
from msctx.job import Job
from msctx.launch.rank_wrapper import KEEP_BUILDER_VARIABLE
from msctx.logs.exception import source_line, summarise
from msctx.logs.failure import failure_in
from msctx.logs.reader import last_lines, last_words
from msctx.rehearsal.guard import guard_variables, refused_paths
from msctx.rehearsal.keys import config_key
from msctx.rehearsal.parts import Parts, parts_of, trainer_config
from msctx.rehearsal.standin import cann_variables
from msctx.sizing.cluster import cluster_of, memory_cap_mib
from msctx.system.processes import describe_status, owning_descendants, user_command

TRAINER_CONFIG = "trainer.yaml"
_QUANTISER = "mindspore_gs"
_BYTES_A_CHILD = 8 * 2**30
# The compiler makes and frees millions of small nodes, and spends up to half of its time in malloc.
_FASTER_MALLOC = "glibc.malloc.tcache_count=60000:glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864"


@dataclass(frozen=True)
class Result:
    rank: int
    passed: bool
    error: str | None = None
    peak_mib: int | None = None  # without fragments
    reserved_mib: int | None = None  # with them
    crashed: bool = False
    key: str | None = None
    source: str | None = None
    note: str | None = None
    graphs: int = 0
    seconds: float = 0
    slices: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)  # whole and local shapes
    log: str | None = None
    strategy_file: str | None = None
    code: str | None = None  # of a failure that `msctx diagnose` knows
    help: str | None = None
    real: Sequence[str] = ()  # the parts of a MindFormers job that were its own
    made_up: Mapping[str, str] = field(default_factory=dict)  # the others, each with the reason


@dataclass(frozen=True)
class Rehearsal:
    job: Job
    folder: Path
    script: Sequence[str] = ()
    memory: bool = False
    steps: int = 2
    time_limit: float = 3600
    is_cut: bool = False
    keep_builder: bool = False
    command: ScriptCommand | None = None  # `script`, where that is run_mindformer.py


def default_ranks(job: Job) -> list[int]:
    """One of the first stage and one of the last: they hold the embedding and the loss."""
    return sorted({0, job.mesh.group("pp", 0)[-1]})


def rehearse(rehearsal: Rehearsal, ranks: Sequence[int], progress: Callable[[str], None]) -> list[Result]:
    """Ranks run side by side as far as cores and memory allow. Raises Interrupted on a signal."""
    script = _script(rehearsal)
    results: dict[int, Result] = {}
    with owning_descendants(grace_seconds=0.5):
        progress("preparing")
        environ = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}
        environ |= cann_variables(environ)
        rehearsal = replace(rehearsal, job=rehearsal.job.with_values(moved_paths(rehearsal.job.config)))
        config = rehearsal.job.config
        environ |= guard_variables(owned_paths(config.tree), environ)
        environ |= {KEEP_BUILDER_VARIABLE: "1"} if rehearsal.keep_builder else {}
        folders = [os.path.abspath(source) for source in rehearsal.job.registry.sources if os.path.isdir(source)]
        environ |= {"REGISTER_PATH": folders[0]} if folders else {}
        # Megatron's loader builds its helper with whichever `python3` is on the PATH.
        environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environ.get("PATH", os.defpath)])
        write_text(rehearsal.folder / "config.yaml", config.to_yaml())
        room = max(1, min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // _BYTES_A_CHILD))
        waiting, running = list(ranks), list[_Child]()
        while waiting or running:
            while waiting and len(running) < room:
                running.append(_Child(rehearsal, waiting.pop(0), script, environ))
            progress("; ".join(f"rank {child.rank}: {child.report().get('phase', 'starting')}" for child in running))
            time.sleep(0.2)
            results |= {child.rank: result for child in running if (result := child.result())}
            running = [child for child in running if child.rank not in results]
    return [results[rank] for rank in ranks]


def _script(rehearsal: Rehearsal) -> list[str]:
    job = rehearsal.job
    if rehearsal.memory and job.is_mindformers and job.task.predicts and (rehearsal.command or not rehearsal.script):
        raise SetupError(
            "a dry run cannot plan a prediction's memory: its shapes depend on values that are never computed; "
            "rehearse it without --memory"
        )
    if rehearsal.script:
        words = user_command(rehearsal.script)
        if not words[0].endswith(".py"):
            raise SetupError(f"a rehearsal runs a Python script, not {rehearsal.script[0]}: write `-- train.py ARGS`")
        return words
    if not _has_stand_ins(job):
        raise SetupError(
            "this is no graph-mode training or prediction of MindFormers; name your script: `-- train.py ARGS`"
        )
    if not find_spec("mindformers"):
        raise SetupError("without a script, a rehearsal needs MindFormers: install MindSpore and 'mindformers==1.9.*'")
    return []


def _has_stand_ins(job: Job) -> bool:
    return job.is_mindformers and (job.task.trains or job.task.run_mode.value == "predict")


class _Child:
    def __init__(self, rehearsal: Rehearsal, rank: int, script: list[str], environ: Mapping[str, str]) -> None:
        self.rehearsal, self.rank = rehearsal, rank
        self.folder = rehearsal.folder / f"rank_{rank}"
        self.folder.mkdir()
        self.log, self.report_path = self.folder / "rehearsal.log", self.folder / "report.json"
        variables = {
            "MS_SIMULATION_LEVEL": str(int(rehearsal.memory)),
            "RANK_SIZE": str(rehearsal.job.world_size),
            "RANK_ID": str(rank),
            "GLOG_v": "2",
            "GLOG_logtostderr": "1",
            # The dry run cannot plan memory for inlined branches.
            "MS_DEV_RUNTIME_CONF": ",".join(filter(None, (environ.get("MS_DEV_RUNTIME_CONF"), "switch_inline:False"))),
            CONFIG_VARIABLE: str(rehearsal.folder / "config.yaml"),
        }
        variables["GLIBC_TUNABLES"] = ":".join(filter(None, (_FASTER_MALLOC, environ.get("GLIBC_TUNABLES"))))
        writes_to = (REHEARSAL_VARIABLE, "LOCAL_DEFAULT_PATH", "MS_OM_PATH", "MS_COMPILER_CACHE_PATH")
        variables |= dict.fromkeys((*writes_to, "LOG_MF_PATH", "ASCEND_PROCESS_LOG_PATH"), str(self.folder))
        script = self._with_stand_ins(script)
        imports = [environ.get("PYTHONPATH"), *self._import_folders()]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, imports))
        arguments = [str(self.report_path), cluster_of(rehearsal.job).device, str(rehearsal.steps), *script]
        self.started = time.monotonic()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", "msctx.rehearsal.child", *arguments],
                env={**environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _with_stand_ins(self, script: list[str]) -> list[str]:
        """Writes the config that MindFormers' trainer gets. run_mindformer.py can take no made-up dataset."""
        rehearsal, job, command = self.rehearsal, self.rehearsal.job, self.rehearsal.command
        self.parts = Parts()
        if script and not command:
            return script
        if command and not _has_stand_ins(job):
            return user_command(command.with_config(str(rehearsal.folder / "config.yaml")))
        has_prompt = bool(command and command.flags.predict_data) and not rehearsal.memory
        self.parts = parts_of(
            job, self.rank, plans_memory=rehearsal.memory, is_cut=rehearsal.is_cut, has_prompt=has_prompt
        )
        path = self.folder / TRAINER_CONFIG
        write_text(path, read_config(trainer_config(job, self.parts, self.folder)).to_yaml())
        if command and DATASET in self.parts.real and not rehearsal.memory:
            return user_command(command.with_config(str(path)))
        if command:
            self.parts.made_up["script"] = "its trainer was called directly, to give it the made-up parts"
        return []

    def _import_folders(self) -> Iterator[str]:
        """A registered model imports from beside the script. MindFormers wants all that its files name installed."""
        if command := self.rehearsal.command:
            yield os.path.dirname(os.path.abspath(command.words[-1]))
        sources = (file for folder in self.rehearsal.job.registry.sources for file in Path(folder).glob("*.py"))
        if not find_spec(_QUANTISER) and any(_QUANTISER.encode() in file.read_bytes() for file in sources):
            write_text(self.folder / f"python/{_QUANTISER}.py", "")
            self.parts.made_up[_QUANTISER] = "it is not installed here; the real job needs it"
            yield str(self.folder / "python")

    def report(self) -> dict[str, Any]:
        return dict(json.loads(self.report_path.read_text())) if self.report_path.exists() else {}

    def result(self) -> Result | None:
        seconds = time.monotonic() - self.started
        status = self.process.poll()
        if status is None and seconds < self.rehearsal.time_limit:
            return None
        self.process.kill()
        self.process.wait()
        report, log = self.report(), last_lines(self.log)
        result = Result(
            self.rank,
            passed=False,
            note=report.get("note"),
            graphs=report.get("graphs", 0),
            seconds=round(seconds, 1),
            slices=report.get("slices", {}),
            log=str(self.log),
            strategy_file=next(map(str, self.folder.glob("strategy/*.ckpt")), None),
            real=self.parts.real,
            made_up=self.parts.made_up,
        )
        phase = report.get("phase", "starting")
        if refused := refused_paths(self.folder):
            text = f"it tried to change {refused[0]}, which belongs to the real job; write under `ctx.output_dir`"
            return replace(result, error=text, source=source_line("", report.get("frames", ())))
        if error := report.get("error"):
            text = summarise(error, log)
            source = source_line(error, report["frames"])
            if (
                known := failure_in([f"[ERROR] {line}" for line in text.splitlines()])
            ) and known.signature.role == "first":
                result = replace(result, code=known.signature.code, help=known.signature.help)
            return replace(result, error=text, source=source, key=config_key(text, self.rehearsal.job))
        if phase == "done":
            return self._with_memory(result, log) if self.rehearsal.memory else replace(result, passed=True)
        if status is None:
            return replace(result, error=f"the time limit of {self.rehearsal.time_limit:g} s ended while {phase}")
        lines = [f"the process crashed while {phase}: it {describe_status(status)}", *last_words(log, most=12)]
        return replace(result, error="\n".join(lines), crashed=True)

    def _with_memory(self, result: Result, log: list[str]) -> Result:
        figures = dict(re.findall(r"peak memory usage \((with|without) fragments\): (\d+)M", "\n".join(log)))
        if len(figures) < 2:
            return replace(result, error="MindSpore reported no peak: nothing ran on the simulated device")
        peak, reserved = int(figures["without"]), int(figures["with"])
        result = replace(result, peak_mib=peak, reserved_mib=reserved)
        states = (local for name, (_, local) in result.slices.items() if name.startswith(("adam_m.", "adam_v.")))
        if moments := sum(map(prod, states)) * 4 // 2**20:
            note = f"a dry run holds Adam's moments only while it updates them: expect up to {moments:,} MiB more"
            result = replace(result, note=note)
        if reserved <= (cap := memory_cap_mib(self.rehearsal.job)):
            return replace(result, passed=True)
        error = f"out of memory: the peak with fragments is {reserved:,} MiB, and the limit {cap:,.0f} MiB"
        return replace(result, error=error, key=self.rehearsal.job.device.max_memory.key)
