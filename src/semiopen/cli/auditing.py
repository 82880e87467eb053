"""`semiopen audit` and `semiopen study`."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.output import json_option, note, print_json, print_table, progress_display
from semiopen.cli.reports import percent
from semiopen.runtime.process.console import one_line

if TYPE_CHECKING:
    from semiopen import AuditReport

_STUDIES = ("depth", "window", "epsilon", "queries", "dd", "amplification", "tuning")

attack_options = options.together(
    click.option(
        "--attack",
        "attacks",
        metavar="NAME",
        multiple=True,
        help="skip, donor, table, sem, sem+ft, ft-closed or ft-all. May be repeated.  "
        "[default: all]",
    ),
    click.option(
        "--train-from",
        "train_from",
        metavar="NAME",
        multiple=True,
        help="Train only from donor, table or random. May be repeated.  [default: each]",
    ),
    click.option(
        "--donor",
        "donors",
        metavar="MODEL",
        multiple=True,
        help="A public base or earlier release, from which to fill the sealed layers.",
    ),
    click.option(
        "--private-base",
        is_flag=True,
        default=None,
        help="No thief has the adapter's base, so do not use it as a donor.",
    ),
    click.option(
        "--queries",
        metavar="TOKENS",
        multiple=True,
        help="The most that a thief sends to the seal. May be repeated.  [default: 128k]",
    ),
    click.option(
        "--train-tokens", metavar="TOKENS", help="How long to train.  [default: up to two epochs]"
    ),
    click.option(
        "--eval", metavar="FILE", multiple=True, help="Held-out text, or a benchmark, to score."
    ),
    click.option("--eval-tokens", metavar="TOKENS", help="Of held-out text.  [default: 4096]"),
    click.option("--eval-items", type=int, help="Of each benchmark.  [default: 500]"),
    click.option(
        "--task",
        "tasks",
        metavar="NAME",
        multiple=True,
        help="An lm-evaluation-harness task or task file, or `paper` for the paper's sixteen.",
    ),
    click.option(
        "--allow-code-execution", is_flag=True, default=None, help="Let tasks run generated code."
    ),
    click.option("--seeds", type=int, help="Train each attack this many times.  [default: 1]"),
    click.option(
        "--preset", type=click.Choice(["tuned", "paper"]), help="The recipe.  [default: tuned]"
    ),
    click.option("--learning-rate", type=float, help="In place of the search."),
    click.option("--batch-size", type=int, help="Rows in a step, over all processes."),
    click.option("--length", type=int, help="Tokens in a row.  [default: 128]"),
    click.option(
        "--max-recovery", type=float, help="The most that a thief may rebuild, such as 0.5."
    ),
    click.option(
        "--measure",
        type=click.Choice(["ratio", "adr", "gain"]),
        help="What recovery is a share of: accuracy on text, benchmark scores above chance, or "
        "the improvement over --donor.  [default: ratio]",
    ),
    click.option(
        "--ignore-packed",
        is_flag=True,
        default=None,
        help="Do not count layers that an earlier package left open as known.",
    ),
)

_audit_options = options.together(
    click.argument("source"),
    click.option("--layers", type=int, multiple=True, help="Attack this many bottom layers."),
    click.option(
        "--deployment",
        "deployments",
        metavar="NAME",
        multiple=True,
        help="solid, darknetz, sap-dp, full, layers:3-5,9 or matrices:0.self_attn.q_proj.",
    ),
    click.option("--data", metavar="FILE", multiple=True, help="Text to query with."),
    attack_options,
    click.option("-o", "--output", metavar="DIR", help="For the report, and for resuming."),
    options.source_options,
    json_option,
)


@click.command()
@_audit_options
@click.option("--epsilon", type=float, help="For the solid deployment.  [default: 0.05]")
def audit(source: str, as_json: bool, **given: Any) -> None:
    """Measure how much of a model a thief could rebuild.

    SOURCE is your plaintext model or LoRA adapter, as a folder or hub repo id. With neither
    --layers nor --deployment, SOLID chooses the depth, and --max-recovery then looks for a deeper
    one if that fails. Run the same command again to resume.
    """
    _run(semiopen.audit, [source], "audit", as_json, given)


@click.command()
@click.argument("name", type=click.Choice(_STUDIES))
@_audit_options
@click.option("--epsilon", "epsilons", type=float, multiple=True, help="For the epsilon study.")
@click.option("--window", type=int, help="Layers in the window study's window.  [default: 1]")
def study(name: str, source: str, as_json: bool, **given: Any) -> None:
    """Run one of the paper's studies on SOURCE.

    Those that attack use sem unless told otherwise; dd uses ft-all.
    """
    _run(semiopen.study, [name, source], name, as_json, given)


def _run(
    function: Callable[..., "AuditReport"],
    arguments: list[str],
    kind: str,
    as_json: bool,
    given: dict[str, Any],
) -> None:
    from semiopen.vendor_sdk.audit.auditing import report_folder

    with progress_display() as progress:
        report = function(*arguments, progress=progress, **options.chosen(given))
    if os.environ.get("RANK", "0") != "0":
        return
    folder = report_folder(arguments[-1], given["output"], kind)
    if as_json:
        print_json(report.model_dump(mode="json") | {"output": str(folder)})
    else:
        _print_report(report)
    note(f"The report is {folder / 'audit.html'}, and audit.json beside it.")


def _print_report(report: "AuditReport") -> None:
    if report.summaries:
        _print_summaries(report)
    if report.study:
        click.echo(one_line(report.study.title))
        rows = ([_cell(value) for value in row] for row in report.study.rows)
        print_table(report.study.columns, rows)
        click.echo()
    for sentence in report.verdict:
        click.echo(one_line(sentence))
    for caveat in report.caveats:
        click.echo(f"- {one_line(caveat)}")


def _print_summaries(report: "AuditReport") -> None:
    rows = [
        {
            "Deployment": each.deployment,
            "Attack": each.label,
            "Queries": f"{each.query_tokens:,}",
            "Ratio": percent(each.ratio),
            "95%": "-".join(f"{100 * end:.0f}" for end in each.interval or ()),
            "Gain": percent(each.gain),
            "Agrees": percent(each.agreement),
            "Perplexity": f"{each.perplexity:,.1f}" if each.perplexity < 1e6 else "> 1M",
            "ADR": percent(each.adr),
            "Over chance": percent(each.adr_corrected),
            "Delta": percent(each.delta_adr),
            "Rising": "yes" * each.still_rising,
        }
        for each in report.summaries
    ]
    headings = list(rows[0])
    if len(report.runs[0].benchmarks) == 1:
        headings = [heading for heading in headings if heading not in ("ADR", "Over chance")]
    if report.measure != "gain":
        headings.remove("Gain")
    if all(each.delta_adr is None for each in report.summaries):
        headings.remove("Delta")
    print_table(headings, ([row[heading] for heading in headings] for row in rows))
    victim = report.victim
    click.echo(
        f"The model itself: {victim.accuracy:.1%} accuracy and perplexity {victim.perplexity:,.1f} "
        f"on {victim.held_out_tokens:,} held-out tokens.\n"
    )


def _cell(value: object) -> str:
    return "n/a" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
