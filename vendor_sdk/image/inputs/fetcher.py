"""Running apt or pip."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from semiopen.formats.errors import SourceError


def run_fetcher(command: Sequence[str], failure: str, hint: str, folder: Path | None = None) -> str:
    """Its output. If it fails, the error is `failure` with the program's own reason."""
    ended = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, "LC_ALL": "C.UTF-8"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if ended.returncode:
        lines = ended.stderr.strip().splitlines() or [f"exit status {ended.returncode}"]
        reason = next((line for line in lines if line.startswith(("E:", "ERROR:"))), lines[-1])
        reason = re.sub(r"(?<=://)[^/\s]*@", "", reason)  # A mirror's password.
        raise SourceError(f"{failure}: {reason[:400].rstrip('.')}.", hint)
    return ended.stdout
