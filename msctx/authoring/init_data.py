"""What `init --data` names: a corpus, a prepared file, or data that is prepared now or later."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from msctx.authoring.starter import Starter
from msctx.authoring.starter.data import Corpus, PreparedFile
from msctx.diagnostics import MsctxError
from msctx.huggingface.data.options import INSTALL_ADVICE, DataOptions, missing_libraries
from msctx.huggingface.data.result import PrepareResult
from msctx.huggingface.tokens import has_tokenizer
from msctx.job.prepared import is_prepared, prepared_data
from msctx.system import headers
from msctx.system.messages import Messenger
from msctx.system.outputs import OutputFile

_CORPUS_ENDINGS = (".bin", ".idx")
_ENOUGH_STEPS = 100
_SHORTEST_ROW = 128


@dataclass(frozen=True)
class DataRequest:
    paths: Sequence[str]
    options: DataOptions
    output: Path  # for the rows
    least_batch: int
    force: bool = False


@dataclass(frozen=True)
class ChosenData:
    starter: Starter  # with the data, and its length
    write: Callable[[], PrepareResult] | None = None
    command: str | None = None  # that prepares the data, where `init` cannot


@contextmanager
def chosen_data(starter: Starter, request: DataRequest, messenger: Messenger) -> Iterator[ChosenData]:
    """Nothing is written before `write` is called."""
    paths = request.paths
    if not paths:
        yield ChosenData(starter)
    elif len(paths) == 1 and (corpus := _corpus_at(paths[0])):
        yield ChosenData(replace(starter, data=corpus))
    elif not starter.release.since("1.7"):
        raise MsctxError(
            f"MindFormers {starter.release.name} has no HFDataLoader, so --data must be a corpus in Megatron's format; "
            "make one with its `preprocess_indexed_dataset.py`, and name the .bin"
        )
    elif len(paths) == 1 and is_prepared(Path(paths[0])):
        yield ChosenData(_with_prepared_file(starter, paths[0]))
    elif reason := _why_not_now(starter, paths):
        messenger.warn(f"the data is not prepared yet, because {reason}")
        yield ChosenData(replace(starter, data=PreparedFile(str(request.output))), command=_command(starter, request))
    else:
        with _prepared_now(starter, request, messenger) as chosen:
            yield chosen


def _corpus_at(path: str) -> Corpus | None:
    """A path that is not here is a corpus on the cluster, unless it has another ending."""
    prefix = path[: -len(".bin")] if path.endswith(_CORPUS_ENDINGS) else path
    index = Path(f"{prefix}.idx")
    if index.exists() and Path(f"{prefix}.bin").exists():
        try:
            return Corpus(prefix, headers.megatron_corpus(index))
        except ValueError as error:
            raise MsctxError(f"{index} {error}; make or copy it again") from error
    is_elsewhere = not os.path.exists(path) and not Path(path).suffix
    return Corpus(prefix) if is_elsewhere or prefix != path else None


def _with_prepared_file(starter: Starter, path: str) -> Starter:
    record = prepared_data(Path(path))
    assert record
    if starter.seq_length not in (None, record.length):
        raise MsctxError(f"{path} has rows of {record.length} tokens; leave --seq-length out, or prepare it again")
    file = PreparedFile(path, record.rows, record.samples, record.is_packed)
    return replace(starter, data=file, seq_length=record.length)


def _why_not_now(starter: Starter, paths: Sequence[str]) -> str | None:
    if absent := [path for path in paths if not os.path.exists(path)]:
        return f"{absent[0]} is not here"
    if not has_tokenizer(starter.folder):
        return f"{starter.folder} holds no tokenizer"
    if missing := missing_libraries():
        return f"it needs libraries that are not here ({', '.join(missing)}); {INSTALL_ADVICE}"
    return None


def _command(starter: Starter, request: DataRequest) -> str:
    words = ["msctx", "prepare", str(starter.folder), *request.paths, "--output", str(request.output)]
    return shlex.join([*words, "--seq-length", str(starter.sequence), *request.options.as_flags()])


@contextmanager
def _prepared_now(starter: Starter, request: DataRequest, messenger: Messenger) -> Iterator[ChosenData]:
    from msctx.huggingface.data.prepare import tokenized

    paths = list(map(Path, request.paths))
    file = OutputFile(request.output, "init --data", request.force, paths)
    with tokenized(starter.folder, paths, file, request.options, messenger) as tokens:
        length = starter.seq_length or _row_length(starter, tokens.total_tokens, tokens.longest, request.least_batch)
        plan = tokens.plan(length)
        prepared = PreparedFile(str(request.output), len(plan.rows), len(plan.lengths))
        yield ChosenData(replace(starter, data=prepared, seq_length=length), write=lambda: tokens.write(plan))


def _row_length(starter: Starter, tokens: int, longest: int, least_batch: int) -> int:
    """Little data gets shorter rows, and so more steps. A row packs well while it holds the longest sample twice."""
    length = starter.sequence
    while length % (2 * _SHORTEST_ROW) == 0:
        steps = tokens // (length * least_batch)
        shortest = 2 * longest if steps else longest
        if steps >= _ENOUGH_STEPS or length // 2 < shortest:
            break
        length //= 2
    return length
