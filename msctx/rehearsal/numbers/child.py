"""The process that computes the numbers, and writes them or the reason why it could not.

python -m msctx.rehearsal.numbers.child REQUEST
"""

import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import yaml

from msctx.config import read_config
from msctx.dialects import make_job
from msctx.huggingface.architecture import Architecture, NotCovered, read_architecture
from msctx.huggingface.differences import all_differences
from msctx.huggingface.reference import ReferenceModel, Trace
from msctx.huggingface.tensors import TensorFiles
from msctx.huggingface.tokens import special_tokens
from msctx.job import Job
from msctx.job.registry import installed_release, own_sources
from msctx.rehearsal.columns import columns_of
from msctx.rehearsal.evidence import NumberEvidence
from msctx.rehearsal.numbers.comparison import compare
from msctx.rehearsal.numbers.cut import Cut, cut_for, fewer_layers, write_cut_folder
from msctx.rehearsal.numbers.on_cpu import on_cpu
from msctx.rehearsal.numbers.request import Request
from msctx.rehearsal.numbers.sample import LENGTH, Sample, make_sample
from msctx.system.files import write_json

_MISSING_OPERATOR = re.compile(r"Unsupported op \[([^]]+)\]|The kernel (\w+) unregistered|\[(\w+)\].{0,80}not support")
_BYTES_A_PARAMETER = 10  # float32, and the copies that loading makes
_ROUTING_TIE = 1e-4
_MOST_DRAWS = 4


@dataclass(frozen=True)
class Subject:
    """A model in Hugging Face's form, and how MindFormers gets the weights that should make it the same."""

    folder: Path
    model: Architecture
    tensors: TensorFiles
    write_weights: Callable[[Cut, Path], dict[str, Any]]  # into a new folder; it returns the settings that load it


SubjectOf = Callable[[Job, Request], Subject]


def _loaded_folder(job: Job, request: Request) -> Subject:
    folder = Path(request.folder)

    def write_weights(cut: Cut, target: Path) -> dict[str, Any]:
        assert job.weights
        write_cut_folder(folder, cut, target)
        return {job.weights.setting.key: str(target)}

    return Subject(folder, read_architecture(folder), TensorFiles.of_folder(folder), write_weights)


def numbers_of(job: Job, subject: Subject, real_tokens: list[int], scratch: Path) -> NumberEvidence:
    """Raises NotCovered where nothing can be shown."""
    whole = subject.model
    sample, cut, expected = _reference(job, subject, real_tokens)
    config = on_cpu(job, cut, subject.write_weights(cut, scratch / "weights"), scratch)
    (scratch / "job.yaml").write_text(yaml.safe_dump(config.tree, sort_keys=False))
    from msctx.rehearsal.numbers.forward import mindformers_trace

    found = compare(mindformers_trace(job, scratch / "job.yaml", cut, sample), expected, sample.compared)
    begins = found.begins
    has_its_layers = job.model.layers.value == len(whole.layers)
    if found.agrees and not has_its_layers:
        begins = f"layer {min(job.model.layers.value, len(whole.layers))}, which only one of the two has"
    agrees = found.agrees and has_its_layers
    return NumberEvidence(
        agrees=agrees,
        largest_difference=found.largest_difference,
        layers=len(cut.model.layers),
        tokens=sample.compared,
        largest_logit=found.largest_logit,
        of_layers=len(whole.layers),
        vocabulary_rows=cut.rows,
        experts=cut.model.experts if cut.model.experts < whole.experts else None,
        begins=begins,
        settings=[] if agrees else [each.message for each in all_differences(job, subject.folder, whole)],
        turned_off=config.turned_off,
        not_shown=list(_not_shown(job, whole)),
    )


def _reference(job: Job, subject: Subject, real_tokens: list[int]) -> tuple[Sample, Cut, Trace]:
    """Where two experts score alike, rounding would choose between them. Another sample is then drawn."""
    model = fewer_layers(subject.model, job)
    reference = ReferenceModel(subject.tensors, model)
    special = special_tokens(subject.folder)
    is_packed = "actual_seq_len" in columns_of(job) or job.data.loader.mask_column == "attention_mask"
    for seed in range(_MOST_DRAWS):
        pad = job.model.pad_token.if_known()
        sample = make_sample(real_tokens, special, pad, model.vocab, is_packed=is_packed, seed=seed)
        cut = cut_for(model, sample.tokens)
        _refuse_if_too_large(cut)
        trace = reference.forward(sample.parts, cut.vocabulary)
        if not 0 < trace.routing_margin < _ROUTING_TIE:
            break
    return sample, cut, trace


def _refuse_if_too_large(cut: Cut) -> None:
    needed = cut.parameters * _BYTES_A_PARAMETER
    if needed > psutil.virtual_memory().available:
        layers = f"its first {len(cut.model.layers)} layers"
        raise NotCovered(
            f"{layers} need about {needed / 2**30:.0f} GiB of memory, which this machine does not have free"
        )


def _not_shown(job: Job, model: Architecture) -> Iterator[str]:
    """Yields what a short sample cannot show."""
    sequence = job.model.sequence.value
    window = job.model.window.if_known()
    windows = [kind.window for kind in model.layers if kind.window]
    if isinstance(window, tuple) and window and type(window[0]) is int:
        windows.append(window[0])
    if longer := [each for each in windows if LENGTH // 3 <= each < sequence]:
        yield f"a sliding window of {longer[0]} tokens is longer than the sample"
    if LENGTH // 3 <= (model.rope.changes_past or 0) < sequence:
        yield f"`{model.rope.kind}` RoPE scaling begins past {model.rope.changes_past} tokens, beyond the sample"


def _reason(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, NotCovered):
        error = error.__cause__
    if isinstance(error, NotCovered):
        return str(error)
    if missing := _MISSING_OPERATOR.search(str(error)):
        return f"the CPU has no operator {next(filter(None, missing.groups()))}"
    first_line = str(error).strip().partition("\n")[0]
    return f"the model did not run on the CPU ({type(error).__name__}: {first_line[:200]})"


def answer(request: Request, subject_of: SubjectOf = _loaded_folder) -> None:
    try:
        job = make_job(
            read_config(request.config), request.ranks, mindformers=installed_release(), sources=own_sources()
        )
        with TemporaryDirectory(dir=Path(request.answer).parent) as scratch:
            numbers = numbers_of(job, subject_of(job, request), request.tokens, Path(scratch))
        write_json(request.answer, {"numbers": asdict(numbers)})
    except Exception as error:
        traceback.print_exc()
        write_json(request.answer, {"unproven": _reason(error)})


def main(subject_of: SubjectOf) -> None:
    answer(Request(**json.loads(Path(sys.argv[1]).read_bytes())), subject_of)
    sys.stdout.flush()
    os._exit(0)  # MindSpore takes seconds to shut down


if __name__ == "__main__":
    main(_loaded_folder)
