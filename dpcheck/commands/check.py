"""`dpcheck TARGET...`"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence

import click

from dpcheck.commands.options import target_options
from dpcheck.errors import CannotCheckError
from dpcheck.loading.inputs import InputSpec
from dpcheck.loading.targets import Target
from dpcheck.reporting.findings import Report
from dpcheck.reporting.outcomes import Outcome, exit_code
from dpcheck.reporting.progress import ProgressLine
from dpcheck.subject import ENGINE_NAMES, Options, Subject

# Each costs seconds, which every target would otherwise pay. Any optimizer imports `torch._dynamo`.
_SHARED_IMPORTS = ("torch", "dpcheck.loading.subjects", "dpcheck.checking", "opacus", "torch._dynamo")


@click.command(short_help="Check models. This is the default command.")
@click.argument("targets", metavar="TARGET...", nargs=-1, required=True)
@click.option(
    "--engine",
    type=click.Choice(ENGINE_NAMES),
    default=Options().engine,
    show_default=True,
    help="The engine whose verdict decides the exit code.",
)
@target_options
@click.option(
    "--output-format",
    type=click.Choice(["full", "json"]),
    default="full",
    show_default=True,
    help="A report for people, or one for programs.",
)
def check(
    targets: tuple[str, ...],
    engine: str,
    inputs: tuple[InputSpec, ...],
    loss: str | None,
    batch_first: bool | None,
    loss_reduction: str | None,
    output_format: str,
) -> None:
    """Find what breaks per-sample gradients in a PyTorch model before DP-SGD training.

    Checking a file runs it. A TARGET is one of:

    \b
      model.py                 make_model(), or the file's one model or class
      'model.py:Net(depth=2)'  an expression in that file
      package.module:factory   the same, in an importable module

    Exits 0 for a pass, 1 for a fault, and 2 if a target could not be checked.
    """
    options = Options(engine=engine, batch_first=batch_first, loss_reduction=loss_reduction)
    arriving = _check_each([Target(text, inputs, loss, options) for text in targets])
    outcomes = _print_json(arriving) if output_format == "json" else _print_full(arriving, len(targets))
    sys.exit(exit_code(outcomes))


def _print_json(arriving: Iterator[Outcome]) -> list[Outcome]:
    from dpcheck.reporting.json_format import json_text

    outcomes = list(arriving)
    click.echo(json_text(outcomes))
    return outcomes


def _print_full(arriving: Iterator[Outcome], targets: int) -> list[Outcome]:
    from rich.console import Console

    from dpcheck.reporting.terminal import TerminalReporter

    reporter = TerminalReporter(Console(), targets)
    outcomes = []
    for outcome in arriving:
        reporter.add(outcome)
        outcomes.append(outcome)
    reporter.finish(outcomes)
    return outcomes


def _check_each(targets: Sequence[Target]) -> Iterator[Outcome]:
    from dpcheck.isolation import preload

    line = ProgressLine(sys.stderr)
    try:
        if len(targets) > 1:
            line.show("importing torch")
            preload(_SHARED_IMPORTS)
        for number, target in enumerate(targets, 1):
            position = f"[{number}/{len(targets)}] " if len(targets) > 1 else ""
            outcome = _check_one(target, line, f"{position}{target.text}: ")
            line.clear()
            yield outcome
    finally:
        line.clear()


def _check_one(target: Target, line: ProgressLine, prefix: str) -> Outcome:
    from dpcheck.loading.isolated import run_on_target

    engine = target.options.engine
    progress = (lambda phase: line.show(prefix + phase)) if line.enabled else None
    try:
        report = run_on_target(target, _check_subject, progress, imports=["dpcheck.checking"])
    except CannotCheckError as error:
        return Outcome(target=target.text, engine=engine, cause=str(error), place=error.place)
    return Outcome(target=target.text, engine=engine, report=report)


def _check_subject(subject: Subject, options: Options, progress: Callable[[str], None]) -> Report:
    from dpcheck.checking import check_subject

    return check_subject(subject, options, progress)
