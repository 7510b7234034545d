"""`dpcheck rule [CODE]`"""

from __future__ import annotations

import difflib
import sys

import click


@click.command(short_help="Explain a rule, or list them all.")
@click.argument("code", required=False)
def rule(code: str | None) -> None:
    """Explain the rule with this CODE, such as DP101. Without a code, list the rules."""
    from dpcheck.rules import catalogue

    rules = catalogue()
    if code is None:
        width = max(len(known.kind) for known in rules.values())
        for known in rules.values():
            click.echo(f"{known.code}  {known.kind:<{width}}  {known.name}")
        return
    found = rules.get(code.strip().upper())
    if found is None:
        # A rule's name is as good a clue to the code as a mistyped code is.
        codes = {known.name.upper(): known.code for known in rules.values()} | {key: key for key in rules}
        (nearest,) = difflib.get_close_matches(code.upper(), codes, n=1, cutoff=0)
        raise click.UsageError(
            f"There is no rule {code!r}. The nearest is {codes[nearest]} ({rules[codes[nearest]].name}); "
            "`dpcheck rule` lists them all."
        )
    _print_markdown(f"# {found.code}: {found.name}\n\nKind: `{found.kind}`\n\n{found.explanation.strip()}")


def _print_markdown(text: str) -> None:
    if not sys.stdout.isatty():
        click.echo(text)
        return
    from rich.console import Console
    from rich.markdown import Markdown

    console = Console()
    console.print(Markdown(text, code_theme="ansi_dark"), width=min(console.width, 110))
