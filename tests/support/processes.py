"""Real child processes, as a user would start them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

SEMIOPEN = [sys.executable, "-P", "-m", "semiopen"]


def cli(*arguments, home=None, stdin="", check=True, **options):
    """Run `semiopen` with no terminal, so that it can never wait for a passphrase."""
    environment = {**os.environ, **({"SEMIOPEN_HOME": str(home)} if home else {})}
    result = subprocess.run(
        [*SEMIOPEN, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=environment,
        start_new_session=True,
        timeout=600,
        **options,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == check, result.stderr
    return result


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def enclave_process(model):
    return model._stitch.boundary.locator.process
