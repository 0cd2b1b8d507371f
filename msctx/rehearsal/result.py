"""What the rehearsal of one rank has shown."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from msctx.rehearsal.evidence import (
    DataEvidence,
    Evidence,
    ModelEvidence,
    NumberEvidence,
    ScheduleEvidence,
    TrainingEvidence,
    WeightEvidence,
)


@dataclass(frozen=True)
class RankResult:
    rank: int
    passed: bool
    error: str | None = None
    peak_mib: int | None = None  # without fragmentation
    reserved_mib: int | None = None  # with it
    needed_mib: int | None = None  # with the optimizer's moments too, where the dry run did not allocate them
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
    weights: WeightEvidence | None = None  # the evidence; each part is None where it was not real
    data: DataEvidence | None = None
    model: ModelEvidence | None = None
    schedule: ScheduleEvidence | None = None
    numbers: NumberEvidence | None = None
    training: TrainingEvidence | None = None
    warnings: Sequence[str] = ()

    @property
    def evidence(self) -> Evidence:
        return Evidence(self.weights, self.data, self.model, self.schedule, self.numbers, self.training)

    def showing(self, evidence: Evidence) -> "RankResult":
        return replace(self, **vars(evidence), warnings=tuple(evidence.warnings()))

    def judged(self, ignored: Collection[str]) -> "RankResult":
        """Fails the rank for each fault of its evidence that is not ignored."""
        faults = [(code, message) for code, message in self.evidence.faults() if code not in ignored]
        if not faults:
            return self
        code = faults[0][0]
        help = f"see `msctx explain {code}`; if this is meant, add `--ignore {code}`"
        return replace(self, passed=False, error="\n".join(message for _, message in faults), code=code, help=help)
