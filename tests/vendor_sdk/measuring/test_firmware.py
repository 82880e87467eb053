"""The rule for firmware, and the edit that Debian's needs, as far as they need no emulation."""

import hashlib

import pytest

from semiopen import FormatError, IntegrityError
from semiopen.vendor_sdk.measuring import firmware
from semiopen.vendor_sdk.measuring.ovmf import unpack_drivers
from semiopen.vendor_sdk.measuring.restriction import restrict
from support.boot_files import (
    LOADER,
    PCI_BUS,
    RTMRS,
    SNP_SECTIONS,
    TPM,
    driver,
    made_up_firmware,
    noise,
    write_boot_files,
)

SHIM = "shim\0".encode("utf-16-le")


@pytest.fixture
def known(monkeypatch):
    monkeypatch.setitem(firmware.KNOWN, hashlib.sha256(made_up_firmware()).hexdigest(), "made up")


def test_without_qemu_only_a_known_firmware_is_accepted(tmp_path, monkeypatch, known):
    monkeypatch.setenv("PATH", str(tmp_path))
    firmware.require_enforcing(write_boot_files(tmp_path))
    with pytest.raises(IntegrityError, match=r"could not be tried.*needs QEMU.*ovmf-amdsev"):
        firmware.require_enforcing(write_boot_files(tmp_path, snp=made_up_firmware(name="new")))


def test_a_qemu_that_fails_is_no_refusal(tmp_path, monkeypatch):
    qemu = tmp_path / "qemu-system-x86_64"
    qemu.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo "QEMU emulator version 9.2" && exit\n'
        'echo "No accelerator." >&2\n'
    )
    qemu.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(IntegrityError, match=r"could not be tried\. QEMU ended.* No accelerator\."):
        firmware.require_enforcing(write_boot_files(tmp_path))


def test_a_firmware_with_no_measured_table_gets_no_trial(tmp_path):
    folder = write_boot_files(tmp_path, snp=made_up_firmware(snp=SNP_SECTIONS[:3]))
    with pytest.raises(FormatError, match="would fit any kernel"):
        firmware.require_enforcing(folder)


def test_the_firmware_for_tdx_must_measure_into_the_rtmrs_and_nowhere_else(tmp_path, known):
    with pytest.raises(IntegrityError, match="no driver that measures into the RTMRs"):
        firmware.require_enforcing(write_boot_files(tmp_path, tdx=made_up_firmware()))
    stock = made_up_firmware(LOADER + driver(RTMRS) + driver(TPM, noise("tpm", 200)))
    with pytest.raises(IntegrityError, match="a TPM of the host's"):
        firmware.require_enforcing(write_boot_files(tmp_path, tdx=stock))
    firmware.require_enforcing(write_boot_files(tmp_path, tdx=restrict(stock)))


def test_restricting_changes_only_the_drivers_and_names_that_it_means_to():
    kept = LOADER + driver(RTMRS)
    stock = made_up_firmware(kept + driver(PCI_BUS, noise("pci", 200)) + SHIM + kept)
    restricted = restrict(stock)
    place, code = unpack_drivers(restricted)
    deleted = driver(PCI_BUS, bytes(200)).replace(b"\xf8", b"\xe8")
    assert code == kept + deleted + "shi∅\0".encode("utf-16-le") + kept
    assert restricted[: place.start] == stock[: place.start]
    assert restricted[place.stop :] == stock[place.stop :]
    assert restrict(restricted) == restricted


@pytest.mark.parametrize(
    ("code", "message"), [(None, "cannot be unpacked"), (SHIM * 50 + b"shi", "has no room")]
)
def test_a_firmware_that_cannot_be_restricted_is_refused(code, message):
    with pytest.raises(FormatError, match=message):
        restrict(made_up_firmware(code))
