"""Has the numbers computed in a process of their own, where MindSpore's operators may be replaced."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from msctx.huggingface.architecture import NotCovered
from msctx.job import Job
from msctx.rehearsal.evidence import NumberEvidence
from msctx.system.files import write_json, write_text
from msctx.system.processes import describe_status


@dataclass(frozen=True)
class Proof:
    """Which process computes the numbers, and what it must know beyond the job and the folder."""

    module: str
    facts: Mapping[str, Any] = field(default_factory=dict)


OF_LOADED_WEIGHTS = Proof("msctx.rehearsal.numbers.child")


@dataclass(frozen=True)
class Request:
    config: str
    ranks: int
    folder: str  # Hugging Face's
    tokens: list[int]  # of a real sample, where there is one
    answer: str  # the file for it
    facts: Mapping[str, Any] = field(default_factory=dict)


def compute_numbers(
    job: Job,
    folder: Path,
    tokens: Sequence[int],
    work: Path,
    environ: Mapping[str, str],
    seconds: float,
    proof: Proof = OF_LOADED_WEIGHTS,
) -> NumberEvidence:
    """Raises NotCovered with the reason why they are unproven. `work` gets the log."""
    if not job.task.trains:
        raise NotCovered("a prediction's kernels run only on Ascend")
    if job.config.is_pynative_file:
        raise NotCovered("MindFormers 2's PyNative trainer does not run on the CPU")
    config = str(work / "config.yaml")
    request = Request(
        config, job.world_size, str(folder.absolute()), list(tokens), str(work / "answer.json"), proof.facts
    )
    write_text(request.config, job.config.to_yaml())
    write_json(work / "request.json", asdict(request))
    variables = {"MS_JIT": "0", "LOCAL_DEFAULT_PATH": str(work), "LOG_MF_PATH": str(work), "MS_OM_PATH": str(work)}
    command = [sys.executable, "-u", "-m", proof.module, os.fspath(work / "request.json")]
    with (work / "numbers.log").open("w") as log:
        try:
            ended = subprocess.run(
                command, env={**environ, **variables}, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            raise NotCovered(f"they took more than the time limit of {seconds:g} s") from None
    if not os.path.exists(request.answer):
        raise NotCovered(f"their process {describe_status(ended.returncode)}; see {work / 'numbers.log'}")
    answer = json.loads(Path(request.answer).read_bytes())
    if "unproven" in answer:
        raise NotCovered(answer["unproven"])
    return NumberEvidence(**answer["numbers"])
