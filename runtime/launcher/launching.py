"""`enclave launch`: serving a package from the vendor's image."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from semiopen.formats.errors import EnclaveError, SemiOpenError
from semiopen.formats.files import StrPath, user_path, write_private
from semiopen.formats.home import statements_folder
from semiopen.formats.image.channel import ENCLAVE_PORT, METRICS_PORT
from semiopen.formats.licensing.key_release import SIMULATED
from semiopen.formats.licensing.license import License, read_license
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.signed import SignedPackage, open_package
from semiopen.formats.wire.connection_file import join_address, parse_address
from semiopen.runtime.doctor.findings import Finding, Notes
from semiopen.runtime.doctor.tee_checks import check_report
from semiopen.runtime.enclave.attestation.machine import describe_report
from semiopen.runtime.enclave.lease.grant_sources import GrantSource
from semiopen.runtime.enclave.standalone import (
    choose_access_token,
    choose_route,
    describe_enclave,
)
from semiopen.runtime.launcher import ports
from semiopen.runtime.launcher.command import qemu_command
from semiopen.runtime.launcher.data_disk import data_disk, gather_cargo
from semiopen.runtime.launcher.errands import start_errand
from semiopen.runtime.launcher.host import Host
from semiopen.runtime.launcher.plan import Plan, VmOptions, make_plan
from semiopen.runtime.launcher.vm import Vm, running, wiring_in
from semiopen.runtime.process.sockets import reachable_at

_log = logging.getLogger("semiopen.launcher")

LISTEN = f"127.0.0.1:{ENCLAVE_PORT}"


def launch_enclave(
    image: StrPath,
    package: StrPath,
    connection_file: StrPath = "enclave.json",
    *,
    license: StrPath,
    listen: str = LISTEN,
    advertise: Sequence[str] = (),
    exchange: StrPath | None = None,
    broker: str | None = None,
    metrics: str | None = None,
    access_token_file: StrPath | None = None,
    log_file: StrPath | None = None,
    emulate: bool = False,
    tee: str | None = None,
    vcpus: int = VmOptions.vcpus,
    cpu: str | None = None,
    memory_gib: int | None = None,
    qemu: StrPath | None = None,
    boot_seconds: int = VmOptions.boot_seconds,
) -> None:
    """Run the vendor's image under QEMU as a package's enclave, until interrupted or it ends.

    Clients find it through the `connection_file`, which is written when it is ready. Each keyword
    is the option of `semiopen enclave launch` that has the same name. On KeyboardInterrupt, the
    enclave first hands back its unused tokens.

    Raises:
        EnclaveError: The host lacks something, or the VM did not start or ended unexpectedly.
        SemiOpenError: The enclave stopped for this reason, such as a refusal of its key.
    """
    launch = _prepare(dict(locals()))
    plan, signed, licensed = launch.plan, launch.package, launch.license
    forwards = dict(launch.forwards)
    for inner, place in forwards.items():
        with Notes("enclave", plan.findings).catching("Choose another port."):
            forwards[inner] = ports.try_out(place)
    _tell_or_refuse(plan.findings)
    path = user_path(connection_file).absolute()
    token = choose_access_token(path, signed, access_token_file)
    addresses = advertise or [reachable_at(*forwards[ENCLAVE_PORT])]
    for address in addresses:
        parse_address(address)
    kind = SIMULATED if emulate else plan.tee
    described = describe_enclave(signed, licensed, kind, addresses, token)
    if exchange is None and not licensed.brokers_at(broker):
        exchange = path.parent / "exchange"
    source = choose_route(license, licensed, exchange, broker, statements_folder())
    cargo = gather_cargo(signed, license, token, source.is_manual)
    log = user_path(log_file or path.with_name(f"{path.stem}.log")).absolute()

    def on_ready() -> None:
        write_private(path, described.to_bytes(indent=1))
        if metrics:
            _log.info(
                "Health and metrics are at http://%s/.", join_address(*forwards[METRICS_PORT])
            )
        _log.info("Ready on %s. Clients need %s.", ", ".join(addresses), path)

    with (
        data_disk(path.parent, cargo, signed.folder / SHARD_FILE) as disk,
        running(plan, disk, forwards, log) as vm,
    ):
        _log.info("%s, is starting. Its log is %s.", plan.shape, log)
        started = vm.await_start(plan.boot_seconds)
        disk.unlink()
        if started.evidence is not None:  # The vendor decides, but this may explain a refusal.
            notes = Notes("tee", [])
            with notes.catching("Run `semiopen enclave probe`."):
                check_report(notes, describe_report(started.evidence), licensed)
            _warn(notes.findings)
        _attend_until_stopped(vm, source, on_ready)


def preview_launch(**given: Any) -> list[str]:
    """The command that `launch_enclave` would run with these keywords, on a host that could."""
    launch = _prepare(given)
    _warn(launch.plan.findings)
    folder = user_path(given.get("connection_file", "enclave.json")).absolute().parent
    scratch = Path(tempfile.gettempdir(), "semiopen-XXXXXXXX")
    wiring = wiring_in(scratch, folder / ".semiopen-XXXXXXXX.disk", launch.forwards)
    return qemu_command(launch.plan, wiring)


@dataclass(frozen=True)
class _Launch:
    plan: Plan
    package: SignedPackage
    license: License
    forwards: dict[int, tuple[str, int]]


def _prepare(given: dict[str, Any]) -> _Launch:
    options = VmOptions.among(given)
    package = open_package(user_path(given["package"]).absolute())
    license = read_license(given["license"])
    license.require_covers(package)
    addresses = {ENCLAVE_PORT: given.get("listen", LISTEN), METRICS_PORT: given.get("metrics")}
    forwards = {inner: ports.resolve(each) for inner, each in addresses.items() if each is not None}
    return _Launch(
        make_plan(given["image"], package, license, options, Host()), package, license, forwards
    )


def _tell_or_refuse(findings: list[Finding]) -> None:
    _warn(each for each in findings if each.status == "warning")
    if problems := [each for each in findings if each.status == "problem"]:
        raise EnclaveError(
            " ".join(["The VM cannot start.", *(each.message for each in problems)]),
            " ".join(dict.fromkeys(each.hint for each in problems if each.hint)) or None,
        )


def _warn(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.status != "ok":
            _log.warning("%s", f"{finding.message} {finding.hint or ''}".strip())


def _attend_until_stopped(vm: Vm, source: GrantSource, on_ready: Callable[[], None]) -> None:
    try:
        failure = _attend(vm, source, on_ready)
    except BaseException:
        # Whatever went wrong on this side, the lease's unused tokens should go back.
        try:
            _attend(vm, source, lambda: None, vm.ask_to_stop())
        except TimeoutError:
            _log.warning("The VM did not stop in time, so its unused tokens may be lost.")
        except SemiOpenError:
            pass  # It has gone already, and the first error says so.
        raise
    raise failure or EnclaveError("The enclave stopped, though nobody asked it to.")


def _attend(
    vm: Vm, source: GrantSource, on_ready: Callable[[], None], deadline: float | None = None
) -> SemiOpenError | None:
    """Until the guest has ended. Returns the cause, if it failed."""
    while (message := vm.receive(deadline)).kind != "ended":
        if message.kind == "ready":
            on_ready()
        elif message.kind != "started":
            start_errand(vm, source, message)
    vm.await_halt()
    return message.problem.to_error() if message.problem else None
