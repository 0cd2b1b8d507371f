import click

from msctx.cli import common
from msctx.diagnosis import signatures
from msctx.diagnostics import nearest
from msctx.rules import reference
from msctx.rules.engine import known_codes

_REFERENCES = {
    "rules": reference.rule_reference,
    "options": reference.option_reference,
    "failures": signatures.reference,
}


@click.command()
@click.argument("rule", required=False)
@click.option("--reference", "page", type=click.Choice(list(_REFERENCES)), help="Print a whole page of the manual.")
def explain(rule: str | None, page: str | None) -> None:
    """Explain a rule of `check`, or a failure of `diagnose`.

    A rule comes with a bad and a good example. Without RULE, all rules are listed.
    """
    codes = known_codes()
    if page:
        click.echo(_REFERENCES[page](), nl=False)
    elif rule is None:
        rows = ((code, reference.severity(code), reference.summary(code)) for code in codes)
        common.print_table(("rule", "severity", "finds"), rows)
    elif rule in codes:
        click.echo(reference.explanation(rule), nl=False)
    elif rule in signatures.SIGNATURES:
        click.echo(signatures.explanation(rule), nl=False)
    else:
        near = nearest(rule, [*codes, *signatures.SIGNATURES])
        raise click.UsageError(
            f"no rule is called {rule}; " + (f"did you mean {near}?" if near else "omit RULE for a list")
        )
