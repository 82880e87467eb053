"""Follows each tutorial as its reader would, in one shell.

An `sh` block is run. A block titled "Output" shows lines that the one before it must print,
in which `...` stands for anything. Any other block is saved as a file, under its title.
"""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sysconfig

import pytest
from markdown_it import MarkdownIt

from support.paths import ROOT

pytestmark = [pytest.mark.system, pytest.mark.real_model]

BROKER_PORT = "8750"
NEXT_BLOCK = "-- next block --"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def read_steps(text):
    """Each block as a shell command, with the lines that it must print."""
    steps = []
    for block in MarkdownIt().parse(text):
        if block.type != "fence":
            continue
        if block.info == "sh":
            # `set -e` would overlook a failure to the left of `&&`.
            steps.append((f"{block.content}[ $? = 0 ]", []))
        elif block.info == 'text title="Output"':
            steps[-1][1].extend(block.content.splitlines())
        else:
            name = re.fullmatch(r'\w+ title="(.+)"', block.info)[1]
            steps.append((f"printf %s {shlex.quote(block.content)} >{name}", []))
    return steps


def run_in_one_shell(commands, folder):
    """What each command printed. No server that they start outlives the call."""
    script = f"\necho {shlex.quote(NEXT_BLOCK)}\n".join(commands)
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    log = folder / "shell.log"
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "-c", script],
            cwd=folder,
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(timeout=900)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert shell.wait() == 0, log.read_text()
    return log.read_text().split(NEXT_BLOCK)


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tutorials/*.md")), ids=lambda p: p.stem)
def test_a_tutorial_prints_what_it_shows(page, tmp_path):
    # The reader's broker takes the usual port, which may be in use on this machine.
    steps = read_steps(page.read_text().replace(BROKER_PORT, free_port()))
    assert any(shown for _, shown in steps)
    outputs = run_in_one_shell([command for command, _ in steps], tmp_path)
    for (command, shown), output in zip(steps, outputs, strict=True):
        assert "Traceback" not in output, command
        printed = [" ".join(line.split()) for line in output.splitlines()]
        for line in shown:
            pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
            assert any(re.fullmatch(pattern, found) for found in printed), f"{line}\n{output}"
