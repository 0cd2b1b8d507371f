"""The earliest real error in one process's log, after which it did not go on."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from msctx.run.logs import cann
from msctx.run.logs.progress import is_closing, last_steps
from msctx.run.logs.reader import TRACEBACK, Log, time_of
from msctx.run.logs.signatures import OTHER_JOB_WARNINGS, SIGNATURES, FailureSignature

_WINDOW_BYTES = 2**16
_END_BYTES = 2**13
_STRIDE_BYTES = 2**15
_MOST_WINDOWS = 128
_MARKERS = (b"ERROR", b"Traceback (most")
_PROGRESS = re.compile(r"\b(?:loss|step|epoch|iter)\w*\W{1,8}\d", re.IGNORECASE)
_COUNT = re.compile(r"(?:step|epoch|iter)\w*\W{1,8}(\d+)", re.IGNORECASE)
_HARMLESS = re.compile(r"\[(WARNING|INFO|EVENT|DEBUG)\] | - (WARNING|INFO) - ")
_SERIOUS = re.compile(r"\[(ERROR|CRITICAL|EXCEPTION)\]| - (ERROR|CRITICAL) - ")
_LOOKS_WRONG = re.compile(r"(?i:error|fail|fault|abort|terminate)|\bE[A-Z\d]\d{4}\b|\[(CRITICAL|EXCEPTION)\]")
_EXCEPTION = re.compile(r"([\w<>]+\.)*[A-Za-z_]\w*(: |:?$)")
_ERROR = re.compile(r"(\w+\.)*[A-Z]\w*(Error|Exception): ")  # after frames whose first line was cut out
_EXCEPTION_NAME = re.compile(r"[A-Z]\w+: ")  # as MindSpore puts it before a dataset's traceback
_CHAINED = re.compile(r"The above exception was|During handling of the above|^- Python Call Stack")
_ADVICE = re.compile(r"Possible Cause:|Solution:")
_AFTER_ADVICE = re.compile(r"^\s*$|TraceBack|Traceback|^-{10}|\[[A-Z]+\] |\bE[A-Z\d]\d{4}[:\[)]")
_FRAME = re.compile(r'\s+File "(.*)", line (\d+)')
# From the most telling down. A bare number may be only the return value of a call that a coded line explains.
_ORDER = ("first", "number", "coded", "echo", "wrapper", "exception")
_SHORT_OF_MEMORY = ("limit-too-high", "out-of-memory", "no-memory-for-hccl")


@dataclass(frozen=True)
class Failure:
    signature: FailureSignature
    line: str
    time: float | None = None
    source: str | None = None  # the innermost Python frame
    exception: str | None = None  # the first of its chain
    coded_line: str | None = None  # CANN's own explanation
    kernel: str | None = None
    offset: int = 0  # in the log, at or before the line

    @property
    def details(self) -> list[str]:
        """What its line does not say already."""
        lines = {"exception": self.exception, "CANN": self.coded_line}
        details = [f"{name}: {line}" for name, line in lines.items() if line and line[:200] not in self.line]
        code = cann.code_in(self.coded_line or "")
        if code and self.signature.code in ("cann-error", "device-error"):
            details.append(f"{code}: {cann.family_of(code)}")
        return details + ([f"kernel: {self.kernel}"] if self.kernel else [])


def failure_in(lines: Sequence[str]) -> Failure | None:
    """An error after which the process went on working is none."""
    return _earliest(lines[_after_progress(lines) :])


def failure_of(log: Log) -> Failure | None:
    start = _since_it_went_on(log)
    failures: list[Failure] = []
    for offset, lines in _windows(log, start):
        if failure := failure_in(lines):
            failures.append(replace(failure, offset=offset))
        if failure and (failure.exception or failure.signature.role == "first"):
            break
    failure = min(failures, key=lambda each: _ORDER.index(_weight(each.signature, "")), default=None)
    return _with_other_job(log, failure) if failure and failure.signature.code in _SHORT_OF_MEMORY else failure


def survived_cause(log: Log) -> Failure | None:
    """A known first cause, wherever it stands."""
    for offset, lines in _windows(log, 0):
        if (failure := _earliest(lines)) and failure.signature.phrases and failure.signature.role == "first":
            return replace(failure, offset=offset)
    return None


def _since_it_went_on(log: Log) -> int:
    """The offset of its last step but one. A single line may be only a tracker's summary."""
    for start in (log.size() - _END_BYTES, None):
        start = log.find(_MARKERS) if start is None else start
        if start is None:
            return log.size() - _END_BYTES
        numbers = defaultdict(set)
        for offset, line, step in last_steps(log, start):
            numbers[_form(line)].add(step.number)
            if len(numbers[_form(line)]) > 1:
                return offset
    return min(start or 0, log.size() - _END_BYTES)


def _windows(log: Log, start: int) -> Iterator[tuple[int, list[str]]]:
    """The lines that may matter, earliest first: those that follow an error, and the log's end."""
    size = log.size()
    for count in range(_MOST_WINDOWS + 1):
        # Among endless errors, a traceback is still worth the search.
        place = log.find(_MARKERS if count < _MOST_WINDOWS else _MARKERS[1:], max(start, 0))
        if place is None or place >= size - _END_BYTES:
            break
        first = log.line_start(max(log.line_start(place) - 1, 0))  # the line before may hold the only time stamp
        yield first, list(log.lines(first, min(place + _WINDOW_BYTES, size)))
        start = place + _STRIDE_BYTES
    if start < size:
        first = log.line_start(max(log.line_start(max(start, size - _END_BYTES, 0)) - 1, 0))
        yield first, list(log.lines(first))


def _with_other_job(log: Log, failure: Failure) -> Failure:
    """MindSpore only warns of it, when the job starts."""
    held = SIGNATURES["device-held"]
    for phrase in OTHER_JOB_WARNINGS:
        for offset, line in log.lines_with(phrase.encode(), 0, 2**22):
            return replace(failure, signature=held, line=line.strip()[:500], offset=offset)
    return failure


def _after_progress(lines: Sequence[str]) -> int:
    """Any progress cancels a logged error. Only two different steps cancel a traceback."""
    after_last = 0
    has_traceback = False
    steps = defaultdict(set)
    for index in reversed(range(len(lines))):
        line = lines[index][:300]
        if TRACEBACK in line and not _is_ignored(lines, index):
            after_last = 0
            has_traceback = True
        elif _shows_progress(line):
            after_last = after_last or index + 1
            steps[_form(line)].add(tuple(_COUNT.findall(line)))
            if has_traceback or len(steps[_form(line)]) > 1:
                break
    return after_last


def _is_ignored(lines: Sequence[str], index: int) -> bool:
    return index > 0 and lines[index - 1].startswith(("Exception ignored", "--- Logging error"))


def _shows_progress(line: str) -> bool:
    if line.startswith((" ", "[WARNING] ", "[ERROR] ", "[CRITICAL] ")) or not (
        _PROGRESS.search(line) or is_closing(line)
    ):
        return False
    names_an_error = re.search(r"Error|Exception|Traceback|\bE[A-Z\d]\d{4}\b", line)
    return not (names_an_error or _SERIOUS.search(line) or _ADVICE.search(line))


def _form(line: str) -> str:
    """What the lines of one print statement share."""
    return re.sub(r"nan|inf|True|False|\de|[^A-Za-z]", "", line[:300])


def _earliest(lines: Sequence[str]) -> Failure | None:
    """Up to the end of the first traceback: a known cause there beats an echo, and an echo a plain exception."""
    found: dict[str, Failure] = {}
    errors: list[str] = []
    time = None
    source = None
    awaits_exception = False
    has_code = False
    for line in _first_episode(lines):
        time = time_of(line) or time
        if line.startswith("- Python Call Stack"):  # of a dataset's function, which failed first
            found.pop("exception", None)
        if TRACEBACK in line:
            awaits_exception = True
        elif frame := _FRAME.match(line):
            source = source if "exception" in found else f"{frame[1]}:{frame[2]}"
        elif _SERIOUS.search(line) or not (_HARMLESS.search(line[:300]) or (awaits_exception and line.startswith(" "))):
            here = Failure(SIGNATURES["exception"], line.strip()[:500], time)
            if (awaits_exception and _EXCEPTION.match(line)) or (source and _ERROR.match(line)):
                awaits_exception = False
                found.setdefault("exception", here)
            # A script may print any word or number, so elsewhere the line must look like an error.
            if "exception" in found or _LOOKS_WRONG.search(line):
                errors.append(line)
                for weight, signature in _meanings(line, is_first_code=not has_code):
                    found.setdefault(weight, replace(here, signature=signature))
                has_code = has_code or _telling_code(line)
    if awaits_exception:  # the log was cut
        found.setdefault("exception", Failure(SIGNATURES["exception"], TRACEBACK, time))
    failure = _most_telling(found, lines)
    exception = found["exception"].line if "exception" in found else None
    coded_line = cann.telling_line(errors)
    return failure and replace(
        failure, source=source, exception=exception, coded_line=coded_line, kernel=cann.kernel_in(errors)
    )


def _most_telling(found: dict[str, Failure], lines: Sequence[str]) -> Failure | None:
    if "echo" in found and "first" not in found and (line := _failed_bind(lines)):
        return Failure(SIGNATURES["port-in-use"], line.strip()[:500], time_of(line))
    return next((found[weight] for weight in _ORDER if weight in found), None)


def _telling_code(line: str) -> bool:
    code = cann.code_in(line)
    return bool(code and not cann.is_internal(code))


def _meanings(line: str, *, is_first_code: bool) -> Iterator[tuple[str, FailureSignature]]:
    if "Exception Location" in line or "ExceptionType" in line:  # this describes another rank
        return
    matches = (pair for pair in _phrases() if pair[0] in line and _stands_alone(pair[0], line))
    if match := next(matches, None):
        yield _weight(match[1], match[0]), match[1]
    if is_first_code and _telling_code(line) and not (match and match[1].role == "echo"):
        yield "coded", SIGNATURES["cann-error"]
    elif not match and cann.code_in(line) and not _telling_code(line):
        yield "wrapper", SIGNATURES["device-error"]


def _weight(signature: FailureSignature, phrase: str) -> str:
    if signature.code == "exception":
        return "exception"
    is_vague = phrase.isdecimal() or signature.may_follow_another
    return "number" if is_vague and signature.role == "first" else signature.role


def _failed_bind(lines: Sequence[str]) -> str | None:
    """A failed bind is only a warning, since a worker goes on to try another port and to wait for the cluster."""
    steps = [line for line in lines if "Failed to call bind" in line or "Topology build timed out" in line]
    return steps[-1] if steps and "Failed to call bind" in steps[-1] else None


def _first_episode(lines: Sequence[str]) -> Iterator[str]:
    """Leaves out CANN's advice, which names other errors than the one that has occurred."""
    tracebacks = 0
    in_advice = False
    for line in _without_unknown_prefix(_without_ignored(lines)):
        tracebacks += (TRACEBACK in line) - bool(tracebacks and _CHAINED.search(line))
        if tracebacks > 1:
            return
        in_advice = in_advice and not _AFTER_ADVICE.search(line)
        if not in_advice:
            yield _ADVICE.split(line[:4000])[0]
        in_advice = in_advice or bool(_ADVICE.search(line))


def _without_ignored(lines: Sequence[str]) -> Iterator[str]:
    """Python prints some tracebacks and goes on, such as those of a destructor."""
    is_skipping = False
    for index, line in enumerate(lines):
        if TRACEBACK in line and _is_ignored(lines, index):
            is_skipping = True
        elif is_skipping:
            is_skipping = line.startswith(" ")
        else:
            yield line


def _without_unknown_prefix(lines: Iterable[str]) -> Iterator[str]:
    """Whatever stands before the word Traceback may stand before the next lines too, with other numbers."""
    prefix = None
    for line in lines:
        before, traceback, _ = line.partition(TRACEBACK)
        if traceback and before.strip() and not _EXCEPTION_NAME.fullmatch(before):
            prefix = re.compile(re.sub(r"\d+", r"\\d+", re.escape(before.rstrip())) + " ?")
        yield line[match.end() :] if prefix and (match := prefix.match(line)) else line


def _stands_alone(phrase: str, line: str) -> bool:
    """An error's number may also be part of a longer one, or a process id."""
    if not phrase.isdecimal():
        return True
    without_ids = re.sub(r"\w+\(\d+[,:][^)]*\):|\[PID: \d+\]|\[\d{4,}\](?=[A-Za-z ])", "", line)
    return bool(re.search(rf"(?<![\w.:]){phrase}(?![\w,]\w|\.\d)|ret:{phrase}\b", without_ids))


@cache
def _phrases() -> list[tuple[str, FailureSignature]]:
    return [(phrase, signature) for signature in SIGNATURES.values() for phrase in signature.phrases]
