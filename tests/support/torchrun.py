"""Two CPU ranks on loopback."""

import contextlib
import os
import subprocess
import sys

from support.deployment import free_port
from support.paths import TESTS


@contextlib.contextmanager
def two_ranks(log, module, *arguments):
    """Gives the launcher of a module of `support`, and stops it afterwards."""
    with log.open("w") as output:
        launcher = subprocess.Popen(
            [
                *(sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node", "2"),
                *("--master-addr", "127.0.0.1", "--master-port", str(free_port())),
                *("-m", f"support.{module}", *arguments),
            ],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=TESTS,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        )
    try:
        yield launcher
    finally:
        launcher.terminate()  # Unlike a kill, this lets it stop its ranks.
        launcher.wait()
