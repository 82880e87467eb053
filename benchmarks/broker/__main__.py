"""Time grants from two real brokers in turn, one new and one grown, and back the grown one up.

python -m benchmarks.broker [--grants N] [--grants-each N] [--ledgers URL URL]

Both key stores have a passphrase. With --ledgers, they use those two empty PostgreSQL databases.
"""

import argparse
import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import semiopen
from benchmarks.broker.homes import fill
from semiopen.formats.licensing.key_release import Demand
from semiopen.formats.licensing.license import Broker, read_license
from semiopen.formats.package.signed import open_package
from semiopen.runtime.enclave.attestation.attesters import SimulatedAttester
from semiopen.runtime.enclave.lease.grant_sources import HttpGrantSource
from semiopen.runtime.enclave.lease.key_request import Identity, KeyRequest
from semiopen.vendor_sdk.home.home import Home

TARGET_RATIO, TARGET_MIB = 1.5, 200
ROUNDS, WARM_UP = 200, 10
# The kernel's own figure for a child would include this process's size at the fork.
WITH_PEAK = """
import atexit
from semiopen.cli import main
atexit.register(lambda: print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]))
main()
"""


class Customer:
    """One enclave that uses a hundred tokens between renewals."""

    def __init__(self, folder: Path, url: str) -> None:
        package, license = open_package(folder / "package"), read_license(folder / "license")
        self._identity = Identity(package, license.root, license, SimulatedAttester())
        self._source = HttpGrantSource(Broker(url=url))
        self._held = self._used = 0

    def renew(self) -> float:
        demand = Demand(used_tokens=self._used, wanted_tokens=0)
        pending = KeyRequest(self._identity, self._source.challenge(), self._held, demand)
        request, began = pending.request.to_bytes(), time.perf_counter()
        answer = self._source.exchange(request)
        seconds = time.perf_counter() - began
        lease = pending.accept(answer).grant.lease
        assert lease is not None
        self._held, self._used = self._held + lease.tokens - 100, self._used + 100
        return seconds


def environment(home: Home) -> dict[str, str]:
    return os.environ | {
        "SEMIOPEN_HOME": str(home.folder),
        "SEMIOPEN_LEDGER": home.ledger_url or "",
    }


@contextlib.contextmanager
def broker(home: Home) -> Iterator[str]:
    serve = [sys.executable, "-m", "semiopen", "broker", "serve", "--port", "0", "--no-download"]
    serve += ["--max-requests-per-second", "10000"]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(serve, env=environment(home), stderr=log)
        try:
            while not (found := re.search(r"Ready on (http://[\d.:]+\d)", _whole(log))):
                assert process.poll() is None, _whole(log)
                time.sleep(0.1)
            yield found[1]
        finally:
            process.terminate()
            process.wait()


def _whole(log: IO[str]) -> str:
    return os.pread(log.fileno(), 1 << 22, 0).decode()


def make_homes(folder: Path, urls: list[str | None]) -> list[Home]:
    (folder / "passphrase").write_text("a benchmark's passphrase")
    os.environ["SEMIOPEN_HOME"] = str(folder / "first")
    os.environ["SEMIOPEN_PASSPHRASE_FILE"] = str(folder / "passphrase")
    semiopen.pack("HuggingFaceTB/SmolLM2-135M", folder / "package", layers=1)
    semiopen.Licensing().issue(
        folder / "package",
        folder / "license",
        customer="Acme",
        expires="90d",
        tokens="unlimited",
        tee="simulated",
        disclose_weights=True,
        broker="http://127.0.0.1",
    )
    homes = []
    for name, url in zip(("new", "grown"), urls, strict=True):
        shutil.copytree(folder / "first", folder / name)
        if url:
            semiopen.move_ledger(url, home=folder / name)
        homes.append(Home(folder / name, ledger=url))
    return homes


def back_up(home: Home, path: Path) -> tuple[float, float]:
    began = time.perf_counter()
    command = [sys.executable, "-c", WITH_PEAK, "keys", "backup", str(path)]
    peak = subprocess.check_output(command, env=environment(home), text=True).split()[-1]
    return int(peak) / 1024, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--grants", type=int, default=100_000)
    parser.add_argument("--grants-each", type=int, default=20, help="for each enclave")
    parser.add_argument("--ledgers", nargs=2, metavar="URL", default=[None, None])
    given = parser.parse_args()
    warnings.simplefilter("ignore", semiopen.SemiOpenWarning)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        new, grown = make_homes(folder, given.ledgers)
        with broker(new) as one, broker(grown) as other:
            customers = [Customer(folder, url) for url in (one, other)]
            for customer in customers:
                customer.renew()
            fill(grown, 1000, 1000, given.grants, given.grants_each)
            times = [[each.renew() for each in customers] for _ in range(WARM_UP + ROUNDS)]
        small, large = map(statistics.median, zip(*times[WARM_UP:], strict=True))
        print(f"A grant: {small * 1000:.1f} ms when new, {large * 1000:.1f} ms when grown")
        print(f"Ratio: {large / small:.2f} (target {TARGET_RATIO})")
        peak, seconds = back_up(grown, folder / "backup")
        size = (folder / "backup").stat().st_size / 2**20
        print(f"A backup: {peak:.0f} MiB at its peak (target {TARGET_MIB}), {seconds:.1f} s")
        print(f"The backup's file: {size:.0f} MiB")
        if grown.ledger_url is None:
            print(f"The ledger's file: {os.path.getsize(grown.ledger.where) / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
