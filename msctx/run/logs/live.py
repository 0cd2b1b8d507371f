"""The findings of a job that runs, for `launch` to give as they happen."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msctx.diagnostics import SetupError
from msctx.job import Job
from msctx.run.folder import JobFolder
from msctx.run.logs.alarms import Alarms
from msctx.run.logs.findings import LogFinding, findings_in
from msctx.run.logs.likely_causes import facts_of, with_likely_cause
from msctx.run.logs.prefixes import without_prefix
from msctx.run.logs.progress import reader_for, step_in
from msctx.run.logs.reader import Log
from msctx.run.logs.series import Series
from msctx.run.record import read_record

_EARLIER_BYTES = 2**23
# A series is looked at again when it has grown by this much.
_GROWTH = 1.1
_MOST_LINES = 500


class LiveFindings:
    """It gives each kind of finding once."""

    def __init__(self, job: Job | None, ranks: Sequence[int]) -> None:
        self._job = job
        self._facts = facts_of(job, ranks)
        self._alarms = {rank: Alarms(rank) for rank in ranks}
        self._series = {rank: Series() for rank in ranks}
        self._looked_at = 0
        self._given: set[str] = set()

    def read(self, rank: int, lines: list[str]) -> None:
        self._alarms[rank].read(lines)
        series = self._series[rank]
        printed = [without_prefix(line) for line in lines]
        if not series.reader and (reader := reader_for(filter(step_in, printed))):
            series.read_attempt(self._earlier_lines(rank), reader)
            series.begin_attempt(reader)
        series.read(printed)

    def new(self) -> Iterator[LogFinding]:
        found = [each for alarms in self._alarms.values() for each in alarms.findings()]
        lead = max(self._series.values(), key=lambda each: (any(each.loss.values[-1:]), len(each.loss.values)))
        if (
            not self._looked_at
            <= len(lead.loss.values)
            <= min(self._looked_at * _GROWTH, self._looked_at + _MOST_LINES)
        ):
            self._looked_at = len(lead.loss.values)
            found += findings_in(lead, self._facts)
        for finding in found:
            if finding.code not in self._given:
                self._given.add(finding.code)
                yield with_likely_cause(finding, self._job)

    def _earlier_lines(self, rank: int) -> list[str]:
        """The end of this rank's log in the start before, whose steps a resume repeats."""
        with suppress(SetupError):
            starts = read_record(JobFolder.of(self._job)).starts if self._job else []
            if len(starts) > 1 and starts[-1].parent is not None and starts[-2].logs:
                with Log(Path(starts[-2].logs, f"worker_{rank}.log")) as log:
                    return log.last_lines(_EARLIER_BYTES)
        return []
