"""`semiopen run`."""

import sys
from typing import Any

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.output import json_option, note, print_json_line
from semiopen.runtime.process.console import harmless


@click.command()
@click.argument("package")
@click.argument("prompt", required=False)
@click.option("--system", help="A system message for the chat template.")
@click.option("--max-new-tokens", type=click.IntRange(1), default=256, show_default=True)
@click.option(
    "--temperature",
    type=click.FloatRange(0, 100),
    help="0 picks the likeliest token.  [default: the package's]",
)
@click.option(
    "--dtype",
    type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
    default="auto",
    show_default=True,
)
@options.device
@click.option(
    "--enclave", metavar="FILE", multiple=True, help="A running enclave's connection file."
)
@click.option("--license", metavar="FILE", help="A licence for a simulated enclave.")
@options.vendor_key
@options.allow_derived
@options.revision
@options.endpoint
@json_option
def run(
    package: str,
    prompt: str | None,
    max_new_tokens: int,
    temperature: float | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Answer PROMPT, or chat a line at a time until the end of input (Ctrl-D).

    With --json, each reply is one line that holds `prompt` and `reply`.
    """
    chat = semiopen.Chat(package, **given | {"enclave": given["enclave"] or None})

    def answer(text: str) -> None:
        pieces = chat.reply(text, max_new_tokens=max_new_tokens, temperature=temperature)
        if as_json:
            print_json_line({"prompt": text, "reply": "".join(pieces)})
            return
        for piece in pieces:
            click.echo(harmless(piece), nl=False)
        click.echo()

    if prompt is not None:
        answer(prompt)
    elif not sys.stdin.isatty():
        while (line := _read_line()) is not None:
            if line.strip():
                answer(line)
    else:
        note("Ctrl-C stops a reply. Ctrl-D ends the chat.")
        while (typed := _read_line("> ")) is not None:
            try:
                if typed.strip():
                    answer(typed)
            except KeyboardInterrupt:
                click.echo(err=as_json)
            except semiopen.SemiOpenError as error:
                note(f"Error: {error}")


def _read_line(prompt: str = "") -> str | None:
    click.echo(prompt, nl=False, err=True)
    line = sys.stdin.buffer.readline()
    return line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n") if line else None
