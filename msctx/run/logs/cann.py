"""CANN's error codes. A code's second character names the part of CANN; codes from 9000 on are internal errors."""

import re
from collections.abc import Iterable

_CODE = re.compile(r"(?<![\w/.=-])E([1-9A-Z])(\d{4})(?=[:\[)'\" ]|$)")
_KERNEL = re.compile(
    r"Launch kernel failed: *(?:name:)?([\w/.-]+)|\b(aclnn\w+?)(?:GetWorkspaceSize)? call failed"
    r"|fault (?:op|kernel)_name=([\w/.-]+)|'op_name': '(\w+)'"
)
_OPERATOR_CHECK = (
    "A check of an operator refused its shapes, types or attributes. If no model could cause that, as with the "
    "type of `kernel_name`, CANN and MindSpore are of releases that do not go together."
)
_OPERATOR_COMPILER = (
    "The compiler of operators (TBE) failed: look at the operator's inputs, and at CANN's Python packages."
)
FAMILIES = {
    "1": "The graph engine (GE) refused a graph, an option or a file.",
    "2": "The fusion engine (FE) could not choose or join operators.",
    "3": "An operator that runs on the device's own CPUs (AICPU) failed, or the service that starts them did.",
    "4": "Compiling fused operators failed, often because of CANN's Python packages or its cache folder.",
    **dict.fromkeys("5678", _OPERATOR_CHECK),
    **dict.fromkeys("9B", _OPERATOR_COMPILER),
    "C": "The tuning tool could not start, often because of a missing Python module.",
    "E": "The runtime refused a call, or a task on the device failed.",
    "H": "The AscendCL interface refused an argument or a file.",
    "I": "Communication between devices (HCCL) failed.",
    "J": "The process that drives the device's network port (HCCP) failed.",
    "K": "The profiler refused an option, or could not write its files.",
    "L": "The driver refused a request: the device is absent, busy, forbidden, or out of some resource.",
    "N": "The tool that tunes operators (AOE) refused an argument or a file.",
    "Z": "An operator refused its arguments, is not in this CANN, or failed on the device.",
}


def code_in(line: str) -> str | None:
    code = _CODE.search(line)
    return code[0] if code and code[1] in FAMILIES else None


def is_internal(code: str) -> bool:
    return code[2] == "9"


def family_of(code: str) -> str:
    return FAMILIES[code[1]]


def telling_line(lines: Iterable[str]) -> str | None:
    """The first line with a code. "Inner Error!" only announces the line after it."""
    heading = None
    for line in map(str.strip, lines):
        if code_in(line) and "Inner Error" in line:
            heading = heading or line
        elif code_in(line) or (heading and re.search(r"\[FUNC:|failed", line) and "Error: " not in line):
            line = re.sub(r"\[(FUNC|FILE|LINE|THREAD):[^\]]*\]", "", line)
            return (line if code_in(line) else f"{code_in(heading or '')}: {line}")[:500]
    return heading and heading[:500]


def kernel_in(lines: Iterable[str]) -> str | None:
    matches = filter(None, map(_KERNEL.search, lines))
    return next((next(filter(None, match.groups())) for match in matches), None)
