import click

from msctx import api
from msctx.cli import common
from msctx.run.explain import REFERENCES


@click.command()
@click.argument("rule", required=False)
@click.option("--reference", type=click.Choice(list(REFERENCES)), help="Print a whole page of the manual.")
def explain(rule: str | None, reference: str | None) -> None:
    """Explain a rule of `check`, or a failure of `diagnose`.

    A rule comes with a bad and a good example. Without RULE, all rules are listed.
    """
    result = api.explain(rule, reference=reference)
    if result.rules:
        common.print_table(("rule", "severity", "finds"), result.rules)
    click.echo(result.text, nl=False)
