"""The work of `msctx explain`. A code may be a rule's, a failure's or a finding's."""

from dataclasses import asdict, dataclass
from typing import Any

from msctx.diagnostics import UsageError, nearest
from msctx.rules import reference as rule_pages
from msctx.rules.engine import known_codes
from msctx.run.logs import findings, signatures
from msctx.system.files import as_json


def _failures() -> str:
    heading = "# Failures\n\nMade by `msctx explain --reference failures`; edit the signatures, not this page.\n"
    return "\n".join([heading, signatures.reference(), "## Findings\n", *map(findings.explanation, findings.FINDINGS)])


REFERENCES = {
    "rules": rule_pages.rule_reference,
    "options": rule_pages.option_reference,
    "failures": _failures,
}


@dataclass(frozen=True)
class ExplainResult:
    """The text of an explanation or of a page, or else the list of rules."""

    text: str = ""  # in Markdown
    rules: tuple[tuple[str, str, str], ...] = ()  # the code, severity and summary of each

    def to_dict(self) -> dict[str, Any]:
        return as_json(asdict(self))


def explanation_of(rule: str | None, reference: str | None) -> ExplainResult:
    codes = known_codes()
    if reference:
        return ExplainResult(REFERENCES[reference]())
    if rule is None:
        return ExplainResult(rules=tuple((code, rule_pages.severity(code), rule_pages.summary(code)) for code in codes))
    if rule in codes:
        return ExplainResult(rule_pages.explanation(rule))
    if rule in signatures.SIGNATURES:
        return ExplainResult(signatures.explanation(rule))
    if rule in findings.FINDINGS:
        return ExplainResult(findings.explanation(rule))
    near = nearest(rule, [*codes, *signatures.SIGNATURES, *findings.FINDINGS])
    raise UsageError(f"no rule is called {rule}; " + (f"did you mean {near}?" if near else "omit RULE for a list"))
