"""Carrying the guest's requests to the vendor, by the route that an enclave would take itself."""

import threading

from semiopen.formats.errors import GrantError, SemiOpenError
from semiopen.formats.image.channel import GuestMessage, HostMessage
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.enclave.lease.grant_sources import GrantSource
from semiopen.runtime.launcher.vm import Vm


def start_errand(vm: Vm, source: GrantSource, message: GuestMessage) -> None:
    """In a thread, since across an air gap one can take days, and the guest may stop meanwhile."""
    threading.Thread(target=lambda: vm.send(_reply(source, message)), daemon=True).start()


def _reply(source: GrantSource, message: GuestMessage) -> HostMessage:
    body, problem = b"", None
    try:
        if message.kind == "challenge":
            body = source.challenge()
        elif message.kind == "exchange":
            body = source.exchange(message.body)
        else:
            source.report(message.body)
    except SemiOpenError as error:
        problem = Problem.from_error(error)
    except OSError as error:
        problem = Problem.from_error(GrantError(f"The launcher could not carry it: {error}."))
    return HostMessage(kind="reply", number=message.number, body=body, problem=problem)
