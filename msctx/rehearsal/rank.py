"""One rehearsed rank: starts its process, and turns what that leaves into a result."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msctx.authoring.stand_ins import CHECKPOINT, DATASET
from msctx.config import read_config
from msctx.host.process import CONFIG_VARIABLE, REHEARSAL_VARIABLE
from msctx.rehearsal.evidence import evidence_in
from msctx.rehearsal.guard import refused_paths
from msctx.rehearsal.keys import config_key
from msctx.rehearsal.options import Rehearsal, has_stand_ins
from msctx.rehearsal.parts import Parts, for_pynative_trainer, trainer_config
from msctx.rehearsal.pynative import LOADED_WEIGHTS
from msctx.rehearsal.result import RankResult
from msctx.run.logs.exception import source_line, summarise
from msctx.run.logs.failure import failure_in
from msctx.run.logs.reader import last_lines, last_words
from msctx.sizing.cluster import cluster_of, memory_cap_mib
from msctx.system.files import write_json, write_text
from msctx.system.processes import describe_status, user_command

TRAINER_CONFIG = "trainer.yaml"
OBSERVED = "observed.json"
WATCH_VARIABLE = "MSCTX_REHEARSAL_WATCHES"
_QUANTISER = "mindspore_gs"
# The compiler makes and frees millions of small nodes, and spends up to half of its time in malloc.
_FASTER_MALLOC = "glibc.malloc.tcache_count=60000:glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864"


class RankProcess:
    def __init__(self, rehearsal: Rehearsal, rank: int, script: list[str], environ: Mapping[str, str]) -> None:
        self.rehearsal = rehearsal
        self.rank = rank
        self.folder = rehearsal.folder / f"rank_{rank}"
        self.folder.mkdir()
        self.log = self.folder / "rehearsal.log"
        self.report_path = self.folder / "report.json"
        variables = {
            "MS_SIMULATION_LEVEL": str(int(rehearsal.options.memory or rehearsal.runs_pynative_trainer)),
            "RANK_SIZE": str(rehearsal.job.world_size),
            "RANK_ID": str(rank),
            "GLOG_v": "2",
            "GLOG_logtostderr": "1",
            # The dry run cannot plan memory for inlined branches.
            "MS_DEV_RUNTIME_CONF": ",".join(filter(None, (environ.get("MS_DEV_RUNTIME_CONF"), "switch_inline:False"))),
            CONFIG_VARIABLE: str(rehearsal.folder / "config.yaml"),
            WATCH_VARIABLE: rehearsal.options.watches or "",
        }
        variables["GLIBC_TUNABLES"] = ":".join(filter(None, (_FASTER_MALLOC, environ.get("GLIBC_TUNABLES"))))
        writes_to = (REHEARSAL_VARIABLE, "LOCAL_DEFAULT_PATH", "MS_OM_PATH", "MS_COMPILER_CACHE_PATH")
        variables |= dict.fromkeys((*writes_to, "LOG_MF_PATH", "ASCEND_PROCESS_LOG_PATH"), str(self.folder))
        variables["SHARED_PATHS"] = str(self.folder)  # past 8 ranks, MindFormers wants a folder that all hosts share
        script = self._with_stand_ins(script)
        imports = [environ.get("PYTHONPATH"), *self._import_folders()]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, imports))
        steps = 0 if rehearsal.options.build_only and not rehearsal.runs_pynative_trainer else rehearsal.options.steps
        arguments = [str(self.report_path), cluster_of(rehearsal.job).device, str(steps), *script]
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
        rehearsal = self.rehearsal
        job = self.rehearsal.job
        command = self.rehearsal.options.command
        self.parts = Parts()
        if script and not command:
            return script
        if rehearsal.runs_pynative_trainer:
            return self._for_pynative_trainer()
        if command and not has_stand_ins(job):
            return user_command(command.with_config(str(rehearsal.folder / "config.yaml")))
        self.parts = rehearsal.parts(self.rank)
        write_json(self.folder / OBSERVED, {"real": self.parts.real, "ignored": list(rehearsal.options.ignored)})
        path = self.folder / TRAINER_CONFIG
        write_text(path, read_config(trainer_config(job, self.parts, self.folder)).to_yaml())
        has_input = command and (job.task.trains or command.flags.predict_data)
        if command and has_input and DATASET in self.parts.real and not rehearsal.options.memory:
            return user_command(command.with_config(str(path)))
        if command:
            self.parts.made_up["script"] = "its trainer was called directly, to give it the made-up parts"
        return []

    def _for_pynative_trainer(self) -> list[str]:
        job = self.rehearsal.job
        steps = 0 if self.rehearsal.options.build_only else self.rehearsal.options.steps
        path = self.folder / TRAINER_CONFIG
        has_weights = bool(job.weights and job.weights.path)
        write_text(path, read_config(for_pynative_trainer(job.config, self.folder, steps, loads=has_weights)).to_yaml())
        parts = ["model", "layout", "dataset"]
        if has_weights:
            parts.append(CHECKPOINT)
        if steps:
            parts.append("step")
        if find_spec("hyper_parallel"):
            absent = {CHECKPOINT: f"{job.weights.name} is not here"} if job.weights and not has_weights else {}
            self.parts = Parts(["loader", *parts], absent)
        else:
            self.parts = Parts(
                ["loader"], dict.fromkeys(parts, "hyper-parallel is not installed, so only the loader ran")
            )
        return [str(Path(__file__).with_name("pynative.py")), str(path), str(steps)]

    def _import_folders(self) -> Iterator[str]:
        """A registered model imports from beside the script. MindFormers wants all that its files name installed."""
        if command := self.rehearsal.options.command:
            yield os.path.dirname(os.path.abspath(command.words[-1]))
        sources = (file for folder in self.rehearsal.job.registry.sources for file in Path(folder).glob("*.py"))
        if not find_spec(_QUANTISER) and any(_QUANTISER.encode() in file.read_bytes() for file in sources):
            write_text(self.folder / f"python/{_QUANTISER}.py", "")
            self.parts.made_up[_QUANTISER] = "it is not installed here; the real job needs it"
            yield str(self.folder / "python")

    def report(self) -> dict[str, Any]:
        return dict(json.loads(self.report_path.read_text())) if self.report_path.exists() else {}

    def result(self) -> RankResult | None:
        seconds = time.monotonic() - self.started
        status = self.process.poll()
        if status is None and seconds < self.rehearsal.options.time_limit:
            return None
        self.process.kill()
        self.process.wait()
        report = self.report()
        log = last_lines(self.log)
        strategies = map(str, self.folder.glob("strategy/*.ckpt"))
        result = RankResult(
            self.rank,
            passed=False,
            note=report.get("note"),
            graphs=report.get("graphs", 0),
            seconds=round(seconds, 1),
            slices=report.get("slices", {}),
            log=str(self.log),
            strategy_file=None if self.rehearsal.options.build_only else next(strategies, None),
            real=self.parts.real,
            made_up=self.parts.made_up,
        )
        phase = report.get("phase", "starting")
        seen = report.get("evidence", {})
        if (self.folder / LOADED_WEIGHTS).exists():
            seen["weights"] = json.loads((self.folder / LOADED_WEIGHTS).read_bytes())
        result = result.showing(evidence_in(seen))
        if refused := refused_paths(self.folder):
            text = f"it tried to change {refused[0]}, which belongs to the real job; write under `ctx.output_dir`"
            return replace(result, error=text, source=source_line("", report.get("frames", ())))
        result = result.judged(self.rehearsal.options.ignored)
        if result.error:
            return result
        if error := report.get("error"):
            text = summarise(error, log)
            source = source_line(error, report["frames"])
            if (
                known := failure_in([f"[ERROR] {line}" for line in text.splitlines()])
            ) and known.signature.role == "first":
                result = replace(result, code=known.signature.code, help=known.signature.help)
            return replace(result, error=text, source=source, key=config_key(text, self.rehearsal.job))
        if phase == "done":
            return (
                self._with_memory(result, report, log)
                if self.rehearsal.options.memory
                else replace(result, passed=True)
            )
        if status is None:
            return replace(
                result, error=f"the time limit of {self.rehearsal.options.time_limit:g} s ended while {phase}"
            )
        lines = [f"the process crashed while {phase}: it {describe_status(status)}", *last_words(log, most=12)]
        return replace(result, error="\n".join(lines), crashed=True)

    def _with_memory(self, result: RankResult, report: dict[str, Any], log: list[str]) -> RankResult:
        figures = dict(re.findall(r"peak memory usage \((with|without) fragments\): (\d+)M", "\n".join(log)))
        if len(figures) < 2:
            return replace(result, error="MindSpore reported no peak: nothing ran on the simulated device")
        peak = int(figures["without"])
        reserved = int(figures["with"])
        moments = report.get("unallocated_state_bytes", 0) // 2**20
        result = replace(result, peak_mib=peak, reserved_mib=reserved, needed_mib=reserved + moments)
        cap = memory_cap_mib(self.rehearsal.job)
        if reserved + moments <= cap:
            return replace(result, passed=True)
        parts = f"a peak of {reserved:,} with fragmentation"
        if moments:
            parts += f", and {moments:,} for the optimizer's moments"
        error = f"out of memory: it needs {reserved + moments:,} MiB ({parts}), and the limit is {cap:,.0f} MiB"
        return replace(result, error=error, key=self.rehearsal.job.device.max_memory.key)
