"""Fetching the pinned wheels, from wherever the builder's pip is set to look."""

import importlib.util
import shutil
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from semiopen.formats.errors import SourceError
from semiopen.vendor_sdk.image.inputs.fetcher import run_fetcher
from semiopen.vendor_sdk.image.inputs.pins import PLATFORMS, TORCH, TORCH_HINT, Pin
from semiopen.vendor_sdk.image.recipe import PYTHON_VERSION


def fetch_wheels(pins: Collection[Pin], folder: Path) -> None:
    # torch goes alone, since its failure has a remedy of its own.
    if torch := [pin for pin in pins if pin.name == TORCH]:
        _download(torch, folder, TORCH_HINT)
    others = [pin for pin in pins if pin.name != TORCH]
    _download(others, folder, "Check pip's index, or pass --inputs.")


def _download(pins: Collection[Pin], folder: Path, hint: str) -> None:
    command = [*_pip(), "download", "--quiet", "--no-input", "--dest", str(folder), "--no-deps"]
    command += ["--only-binary", ":all:", "--implementation", "cp"]
    command += ["--python-version", "{}.{}".format(*PYTHON_VERSION)]
    command += [f"--platform={platform}" for platform in PLATFORMS]
    with tempfile.NamedTemporaryFile("w", prefix="semiopen-pins-") as listing:
        for pin in pins:
            print(pin, *(f"--hash=sha256:{each}" for each in pin.digests), file=listing, flush=True)
        run_fetcher([*command, "--requirement", listing.name], "pip cannot fetch a wheel", hint)


def _pip() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-P", "-m", "pip"]
    if program := shutil.which("pip3") or shutil.which("pip"):  # uv's environments have none.
        return [program]
    raise SourceError("This machine has no pip, to fetch wheels.", "Install it, or pass --inputs.")
