"""Running a step in a fork, so that its crash, hang or leftovers touch no other family."""

import io
import json
import multiprocessing
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

SECONDS = 180


class StepFailed(Exception):
    pass


def in_fork(step: Callable[[], Any], *, verbose: bool) -> Any:
    """What `step` returns, by way of JSON."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")

        def run() -> None:
            if not verbose:  # Some models print as they run.
                sys.stdout = sys.stderr = io.StringIO()
            try:
                report.write_text(json.dumps({"value": step()}))
            except Exception as error:
                traceback.print_exc()
                words = " ".join(f"{type(error).__name__}: {error}".split())
                report.write_text(json.dumps({"error": words[:200]}))

        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join(SECONDS)
        if child.is_alive():
            child.kill()
            child.join()
            raise StepFailed(f"It took over {SECONDS} s.")
        if child.exitcode or not report.exists():
            raise StepFailed(f"Its process ended with status {child.exitcode}.")
        reported = json.loads(report.read_text())
    if "error" in reported:
        raise StepFailed(reported["error"])
    return reported["value"]
