"""Running `npu-smi`, and reading its tables."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from msctx.diagnostics import SetupError
from msctx.host.cpulist import parse_list

TIME_LIMIT_SECONDS = 15
A2_NOMINAL_MIB = 65536

_BUS_ID = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d", re.IGNORECASE)


@dataclass(frozen=True)
class Npu:
    """One chip. `id` is its logical id: the one that DEVICE_ID and ASCEND_RT_VISIBLE_DEVICES use."""

    id: int
    name: str = ""
    bus: str = ""
    card: int = 0
    health: str = "OK"
    memory_mib: int = 0
    used_mib: int = 0
    processes: tuple[int, ...] = ()
    node: int | None = None

    @property
    def is_first_generation(self) -> bool:
        return bool(re.fullmatch(r"910(Pro|Premium)?[AB]", self.name))

    @property
    def is_a2_or_later(self) -> bool:
        return not self.is_first_generation and not self.name.startswith("310")

    @property
    def nominal_mib(self) -> int:
        """MindSpore takes a `max_device_memory` above this to mean no limit, whatever the card really has."""
        if self.is_a2_or_later:
            return max(A2_NOMINAL_MIB, self.memory_mib)
        return 1024 * (43 if self.name.startswith("310P") else 32)


def chip_number(device: Npu) -> str:
    """Such as 9382. The table calls every A3 "Ascend910"."""
    with suppress(SetupError):
        board = run_npu_smi("-t", "board", "-i", str(device.card), "-c", "0")
        if number := re.search(r"NPU Name\s*:\s*(\d+)", board):
            return number[1]
    return device.name.partition("_")[2]


def run_npu_smi(*arguments: str) -> str:
    """The output of `npu-smi info`, or nothing on a host without the tool."""
    if (program := shutil.which("npu-smi")) is None:
        return ""
    try:
        result = subprocess.run(
            [program, "info", *arguments],
            env=os.environ | {"LC_ALL": "C", "LANG": "C", "LANGUAGE": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIME_LIMIT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"npu-smi did not answer: {error}") from error
    if result.returncode:
        last_line = (result.stdout + result.stderr).strip().rpartition("\n")[2]
        raise SetupError(f"npu-smi failed with status {result.returncode}: {last_line}")
    return result.stdout


def parse_info(text: str) -> list[Npu]:
    """A chip has two rows, the second with its bus id. Column widths vary, so only the bars are trusted."""
    lines = [[cell.split() for cell in line.split("|")[1:-1]] for line in text.splitlines() if "|" in line]
    rows = [row for row in lines if len(row) >= 3]
    # Since version 25.7 the name has a column of its own, and a card's only chip has no number.
    if any(row[:2] == [["NPU", "ID"], ["Name"]] for row in rows):
        rows = list(map(_as_before_25_7, rows))
    rows = [row for row in rows if row[0] and row[0][0].isdecimal() and row[1]]
    users = [row for row in rows if len(row) >= 4 and row[1][0].isdecimal()]
    devices: list[Npu] = []
    for first, second in pairwise(rows):
        if not _BUS_ID.fullmatch(second[1][0]):
            continue
        card = first[0][0]
        chip = second[0][0]
        used, total = (re.findall(r"(\d+) ?/ ?(\d+)", " ".join(second[-1])) or [(0, 0)])[-1]
        device = Npu(
            id=len(devices),
            name=" ".join(first[0][1:]),
            bus=second[1][0].lower(),
            card=int(card),
            health=first[1][0],
            memory_mib=int(total),
            used_mib=int(used),
            processes=tuple(int(row[1][0]) for row in users if row[0] in ([card, chip], [card])),
        )
        devices.append(device)
    if len(devices) < len(_BUS_ID.findall(text)):
        raise SetupError("npu-smi lists devices in a table that msctx cannot read; please report its output")
    return devices


def _as_before_25_7(row: list[list[str]]) -> list[list[str]]:
    is_of_a_process = len(row[1]) == 1 and row[1][0].isdecimal() and not _BUS_ID.fullmatch("".join(row[2]))
    return row if is_of_a_process else [[*row[0], *row[1]] or ["0"], *row[2:]]


def parse_topo(text: str) -> dict[int, list[int]]:
    """The CPUs next to each NPU in `npu-smi info -t topo`. An A3 does not tell."""
    rows = re.findall(r"^\s*NPU(\d+)\s.*\s(\d[\d,-]*)\s*$", text, re.MULTILINE)
    return {int(npu): parse_list(cpus) for npu, cpus in rows}
