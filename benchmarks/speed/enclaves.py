"""An `enclave serve` for the rows that speak to it directly, and its client."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def serving(package: Path, file: Path, environment: Mapping[str, str] = {}) -> Iterator[int]:
    """Its process id, once it has written its connection `file`."""
    # In a deep checkout, the default socket's path would be too long.
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        process = subprocess.Popen(
            [
                *(sys.executable, "-P", "-m", "semiopen", "enclave", "serve", package),
                *("--connection-file", file, "--listen", f"unix:{folder}/socket"),
            ],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **environment},
        )
        try:
            while not file.exists():
                if process.poll() is not None:
                    raise RuntimeError(f"The enclave stopped:\n{Path(log.name).read_text()}")
                time.sleep(0.05)
            yield process.pid
        finally:
            process.terminate()
            process.wait()
            file.unlink(missing_ok=True)


def client_and_width(package: str, file: str) -> tuple[Any, int]:
    from semiopen.formats.package.signed import open_package
    from semiopen.runtime.client.calls import EnclaveClient
    from semiopen.runtime.client.remote_enclaves import RemoteEnclaves

    client = EnclaveClient(RemoteEnclaves([Path(file)], open_package(Path(package)), None))
    return client, json.loads(Path(package, "config.json").read_text())["hidden_size"]
