from dataclasses import asdict, dataclass
from typing import Any

from msctx.api._common import as_json, require_choice
from msctx.diagnostics import UsageError, nearest
from msctx.rules import reference as rule_pages
from msctx.rules.engine import known_codes
from msctx.run.logs import findings, signatures


def _failures() -> str:
    heading = "# Failures\n\nMade by `msctx explain --reference failures`; edit the signatures, not this page.\n"
    return "\n".join([heading, signatures.reference(), "## Findings\n", *map(findings.explanation, findings.FINDINGS)])


REFERENCES = {
    "rules": rule_pages.rule_reference,
    "options": rule_pages.option_reference,
    "failures": _failures,
}


@dataclass(frozen=True)
class Explanation:
    text: str = ""  # in Markdown
    rules: tuple[tuple[str, str, str], ...] = ()  # the code, severity and summary of each

    def to_dict(self) -> dict[str, Any]:
        return as_json(asdict(self))


def explain(rule: str | None = None, *, reference: str | None = None) -> Explanation:
    """Explain a rule or a failure, or give a whole page of the manual. With neither, list the rules."""
    require_choice("reference", reference, REFERENCES)
    codes = known_codes()
    if reference:
        return Explanation(REFERENCES[reference]())
    if rule is None:
        return Explanation(rules=tuple((code, rule_pages.severity(code), rule_pages.summary(code)) for code in codes))
    if rule in codes:
        return Explanation(rule_pages.explanation(rule))
    if rule in signatures.SIGNATURES:
        return Explanation(signatures.explanation(rule))
    if rule in findings.FINDINGS:
        return Explanation(findings.explanation(rule))
    near = nearest(rule, [*codes, *signatures.SIGNATURES, *findings.FINDINGS])
    raise UsageError(f"no rule is called {rule}; " + (f"did you mean {near}?" if near else "omit RULE for a list"))
