"""Takes QEMU's command, and runs the guest's real service as a plain process, on its back ends.

It boots nothing, so it is quick, and it can play hardware: see `support.vms.stand_in`.
"""

import os
import re
import socket
import sys
from pathlib import Path

_ANSWERS = {
    "--version": "QEMU emulator version 10.1.0",
    "-object": "sev-snp-guest tdx-guest",
    "-cpu": "EPYC-v4 EPYC-Milan EPYC-Genoa",
}


def main(folder, before):
    if len(sys.argv) <= 3:
        print(_ANSWERS[sys.argv[1]])
        return
    from semiopen.runtime.enclave.attestation import tsm
    from semiopen.runtime.enclave.guest import service
    from semiopen.runtime.process.sockets import listening

    def back_end(pattern):
        found = next(filter(None, (re.search(pattern, each) for each in sys.argv)))
        return found[1].replace(",,", ",")

    command = " ".join(sys.argv)
    forwards = {inner: outer for outer, inner in re.findall(r"tcp:(\S+?)-([\d.]+:\d+)", command)}
    channel = socket.socket(socket.AF_UNIX)
    channel.connect(back_end("id=channel,path=(.*)"))
    disk = os.open(back_end("id=disk.*?,file=(.*)"), os.O_RDONLY)
    Path(folder, "pid").write_text(str(os.getpid()))

    service.open_channel = channel.fileno
    service.await_device = lambda _: Path(f"/proc/self/fd/{disk}")
    service.join_network = service.forbid_memory_dumps = lambda: None
    service.listening = lambda address: listening(forwards.get(address, "127.0.0.1:0"))
    service.ROOT_KEY = Path(folder, "root.pem")
    service._FOLDER = Path(folder, f"memory-{os.getpid()}")
    exec(before, {"tsm": tsm, "service": service, "channel": channel, "sys": sys})
    service.run()
