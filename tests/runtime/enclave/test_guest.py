"""What a guest makes of a hostile host's disk and messages."""

import contextlib
import hashlib
import io
import socket
import struct
import threading

import pytest

import semiopen
from semiopen.formats.image.channel import GuestMessage, HostMessage, as_line, read_message
from semiopen.formats.image.disk import DiskHeader, read_header, write_disk
from semiopen.formats.package.signed import open_package
from semiopen.formats.signing import SigningKey
from semiopen.runtime.enclave.guest.host_link import HostLink
from semiopen.runtime.enclave.guest.init import describe_fault
from semiopen.runtime.enclave.guest.memory import limits_within
from semiopen.runtime.enclave.guest.service import unload
from semiopen.runtime.launcher.data_disk import gather_cargo
from support.paths import TESTS

RELEASE = TESTS / "vectors/release-0.1"
PACKAGE = open_package(RELEASE / "package")
SHARD = (RELEASE / "package/sealed.safetensors").read_bytes()
CARGO = gather_cargo(PACKAGE, RELEASE / "license.json", "t" * 32, False)


def disk_of(cargo=CARGO, shard=SHARD):
    disk = io.BytesIO()
    write_disk(disk, DiskHeader(cargo=cargo), io.BytesIO(shard))
    return disk.getvalue()


def load(data, folder, root=PACKAGE.manifest.root):
    disk = io.BytesIO(data)
    return unload(disk, read_header(disk).cargo, folder, root)


def test_a_good_disk_gives_the_very_files(tmp_path):
    identity = load(disk_of(), tmp_path / "memory")
    assert identity.package.manifest == PACKAGE.manifest
    assert (tmp_path / "memory/sealed.safetensors").read_bytes() == SHARD


def test_no_changed_byte_or_early_end_goes_unnoticed(tmp_path):
    good = disk_of()
    used = good.index(SHARD) + len(SHARD)
    for place in {*range(50), *range(0, used, used // 40), used - 1}:
        changed = good[:place] + bytes([good[place] ^ 0x40]) + good[place + 1 :]
        for kind, data in (("changed", changed), ("cut", good[:place])):
            with pytest.raises(semiopen.IntegrityError, match="The data disk is damaged"):
                load(data, tmp_path / f"{kind}-{place}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"manifest": CARGO.manifest.replace(b"{", b"{ ", 1)}, "changed after it was signed"),
        ({"signature": b"{}"}, "model.sig"),
        ({"license": b"[" * 100_000}, "not valid JSON"),
        ({"license": bytes(2 << 20)}, "larger than the limit"),
        ({"shard_bytes": len(SHARD) - 1}, "not the one that the vendor signed"),
        ({"shard_bytes": 2**52}, "ends too soon"),
    ],
)
def test_a_well_formed_disk_with_bad_cargo_is_refused(tmp_path, change, cause):
    with pytest.raises(semiopen.SemiOpenError, match=cause):
        load(disk_of(CARGO.model_copy(update=change)), tmp_path / "memory")


def test_only_the_images_own_root_is_accepted(tmp_path):
    with pytest.raises(semiopen.SignerError):
        load(disk_of(), tmp_path / "memory", SigningKey.generate().public)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b'{"format":"semiopen.disk","format_version":1,"cargo":null,"env":{}}', "at 'env'"),
        (b'{"format":"semiopen.disk","format_version":2}', "format version 2"),
    ],
)
def test_the_disk_has_no_place_for_a_setting(header, cause):
    prefix = b"semiopen" + struct.pack(">Q", len(header)) + hashlib.sha256(header).digest()
    with pytest.raises(semiopen.FormatError, match=cause):
        read_header(io.BytesIO(prefix + header))


def test_the_limits_fit_in_the_memory_and_a_shard_that_does_not_is_refused():
    available, shard = 8 << 30, 1 << 30
    limits = limits_within(available, shard)
    assert 7 << 30 < 2 * shard + limits.cache_bytes + 2 * limits.step_bytes < available
    with pytest.raises(semiopen.EnclaveError, match="too little memory"):
        limits_within(available, 3 << 30)


@pytest.mark.parametrize(
    "sent",
    [b"", b"nonsense\n", b"x" * (1 << 20), as_line(HostMessage(kind="stop")) * 3],
    ids=["gone", "nonsense", "endless", "stop"],
)
def test_whatever_the_host_does_amiss_stops_the_guest_once(sent):
    guest, host = socket.socketpair()
    stops = threading.Semaphore(0)
    with guest, host:
        HostLink(guest.fileno(), GuestMessage(kind="started"), stops.release)
        host.settimeout(0.5)
        with contextlib.suppress(TimeoutError):
            host.sendall(sent)
        if not sent or b"stop" in sent:
            host.shutdown(socket.SHUT_WR)
        assert stops.acquire(timeout=30)
        assert not stops.acquire(timeout=0.2)


def test_a_reply_goes_only_to_the_errand_that_it_names():
    guest, host = socket.socketpair()
    with guest, host, host.makefile("rb") as lines:
        link = HostLink(guest.fileno(), GuestMessage(kind="started"), lambda: None)

        def answer():
            asked = [read_message(lines, GuestMessage) for _ in range(2)][1]
            for number, body in ((asked.number + 1, b"wrong"), (asked.number, asked.body[::-1])):
                host.sendall(as_line(HostMessage(kind="reply", number=number, body=body)))

        threading.Thread(target=answer).start()
        assert link.ask("exchange", b"abc", 30) == b"cba"
        with pytest.raises(semiopen.GrantError, match="did not answer"):
            link.ask("report", b"", 0.05)


def test_a_fault_is_placed_without_its_words():
    with pytest.raises(RuntimeError) as caught:
        raise RuntimeError("node /layers.0/secret_scale is 0.37")
    said = describe_fault(caught.value)
    assert "RuntimeError" in said
    assert f"{__file__}:" in said
    assert "secret" not in said
