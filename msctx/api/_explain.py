from msctx.api._common import own_errors, require_choice
from msctx.run.explain import REFERENCES, ExplainResult, explanation_of

__all__ = ["ExplainResult", "explain"]


@own_errors()
def explain(rule: str | None = None, *, reference: str | None = None) -> ExplainResult:
    """Explain a rule or a failure, or give a whole page of the manual. With neither, list the rules."""
    require_choice("reference", reference, REFERENCES)
    return explanation_of(rule, reference)
