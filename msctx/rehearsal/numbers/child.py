"""The process that computes the numbers, and writes them or the reason why it could not.

python -m msctx.rehearsal.numbers.child REQUEST
"""

import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import yaml

from msctx.config import read_config
from msctx.dialects import make_job
from msctx.huggingface.architecture import Architecture, NotCovered, read_architecture
from msctx.huggingface.differences import all_differences
from msctx.huggingface.reference import ReferenceModel, Trace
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


def numbers_of(job: Job, folder: Path, real_tokens: list[int], scratch: Path) -> NumberEvidence:
    """Raises NotCovered where nothing can be shown."""
    whole = read_architecture(folder)
    sample, cut, expected = _reference(job, folder, fewer_layers(whole, job), real_tokens)
    write_cut_folder(folder, cut, scratch / "weights")
    config = on_cpu(job, cut, scratch / "weights", scratch)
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
        settings=[] if agrees else [each.message for each in all_differences(job, folder, whole)],
        turned_off=config.turned_off,
        not_shown=list(_not_shown(job, whole)),
    )


def _reference(job: Job, folder: Path, model: Architecture, real_tokens: list[int]) -> tuple[Sample, Cut, Trace]:
    """Where two experts score alike, rounding would choose between them. Another sample is then drawn."""
    reference = ReferenceModel(folder, model)
    special = special_tokens(folder)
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


def answer(request: Request) -> None:
    try:
        job = make_job(
            read_config(request.config), request.ranks, mindformers=installed_release(), sources=own_sources()
        )
        with TemporaryDirectory(dir=Path(request.answer).parent) as scratch:
            numbers = numbers_of(job, Path(request.folder), request.tokens, Path(scratch))
        write_json(request.answer, {"numbers": asdict(numbers)})
    except Exception as error:
        traceback.print_exc()
        write_json(request.answer, {"unproven": _reason(error)})


if __name__ == "__main__":
    answer(Request(**json.loads(Path(sys.argv[1]).read_bytes())))
    sys.stdout.flush()
    os._exit(0)  # MindSpore takes seconds to shut down
