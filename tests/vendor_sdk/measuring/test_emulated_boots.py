"""Debian's firmware and kernel under QEMU: what the firmware refuses, and what it measures."""

import hashlib
import itertools
import mmap
import re
import socket
import struct
import subprocess
import tempfile
from contextlib import contextmanager

import pytest

from semiopen import IntegrityError
from semiopen.formats.files import sha256_file
from semiopen.formats.image.description import open_image
from semiopen.runtime.launcher.qemu import Qemu, hashes_table_options
from semiopen.vendor_sdk.measuring import emulation, firmware, probe, restriction, tdx, trial
from semiopen.vendor_sdk.measuring.emulation import Outcome, emulate
from semiopen.vendor_sdk.measuring.kernel import authenticode, with_rewritten_header
from semiopen.vendor_sdk.measuring.ovmf import TPM_DRIVER, unpack_drivers
from semiopen.vendor_sdk.measuring.snp import KernelHashes
from support.boot_files import debian_firmware, write_boot_files
from support.event_logs import LOG_MARK, read_events

pytestmark = pytest.mark.system


@pytest.fixture
def folder(image, tmp_path):
    """The image's files, but for a small initrd, which the emulated firmware hashes quickly."""
    names = {"snp": "ovmf-snp.fd", "tdx": "ovmf-tdx.fd", "kernel": "vmlinuz", "cmdline": "cmdline"}
    files = {key: (image / name).read_bytes() for key, name in names.items()}
    return write_boot_files(tmp_path / "files", **files)


def outcome(*options):
    with emulate(Qemu.find(), list(map(str, options))) as vm:
        return vm.outcome()


def direct_boot(folder):
    cmdline = (folder / "cmdline").read_text()
    return Qemu.find().kernel_options(folder / "vmlinuz", folder / "initrd", cmdline)


def test_the_images_firmware_passes_the_trial(folder, monkeypatch):
    seen = []
    judge = firmware._judge
    monkeypatch.setattr(firmware, "_judge", lambda *both: seen.append(both[1]) or judge(*both))
    monkeypatch.setattr(firmware, "KNOWN", {})
    firmware.require_enforcing(folder)
    assert seen == [Outcome.KERNEL_STARTED] + 9 * [Outcome.FIRMWARE_STOPPED]


def test_the_firmware_that_is_listed_as_known_is_the_one_that_was_tried(image):
    [package] = (image / "inputs").glob("ovmf-amdsev_*")
    name = " ".join(package.name.split("_")[:2])
    if name not in firmware.KNOWN.values():
        pytest.skip(f"Debian has moved on to {name}, which every build must now try")
    assert firmware.KNOWN.get(sha256_file(image / "ovmf-snp.fd")) == name


def test_the_generic_firmware_has_the_table_and_fails_the_trial(image, folder):
    (folder / "ovmf-snp.fd").write_bytes(debian_firmware(image, "ovmf-generic", "OVMF.fd"))
    with pytest.raises(IntegrityError, match="not measured when it was given a changed initrd"):
        firmware.require_enforcing(folder)


def test_unrestricted_the_firmware_runs_four_of_the_trials_programs(image, folder, tmp_path):
    """So those boots can fail, and the restriction is needed."""
    (folder / "ovmf-snp.fd").write_bytes(debian_firmware(image, "ovmf-amdsev", "OVMF.amdsev.fd"))
    assert sha256_file(folder / "ovmf-snp.fd") not in firmware.KNOWN
    offers = itertools.islice(trial.boots(Qemu.find(), folder, tmp_path), 5, 9)
    assert [outcome(*boot.options) for boot in offers] == 4 * [Outcome.PROBE_RAN]


def test_the_firmware_for_tdx_forgets_the_file_of_variables_that_debians_obeys(image, tmp_path):
    stock = debian_firmware(image, "ovmf-generic", "OVMF.fd")
    (tmp_path / "stock").write_bytes(stock)
    offer = trial.variables_offer(tmp_path)
    assert outcome("-bios", tmp_path / "stock", "-m", 256, *offer) is Outcome.PROBE_RAN
    # With nothing to boot, this build waits for a key, so no boot can show that it has stopped.
    name, edited = "NvVars".encode("utf-16-le"), (image / "ovmf-tdx.fd").read_bytes()
    assert [name in unpack_drivers(each).code for each in (stock, edited)] == [True, False]


def test_a_firmware_that_boots_nothing_fails_the_trial(folder, monkeypatch):
    (folder / "vmlinuz").write_bytes(b"\0\0" + (folder / "vmlinuz").read_bytes()[2:])
    monkeypatch.setattr(firmware, "KNOWN", {})
    with pytest.raises(IntegrityError, match="does not boot the image's own files"):
        firmware.require_enforcing(folder)


def test_a_long_wait_is_not_taken_for_a_refusal(image, folder, tmp_path, monkeypatch):
    # For 2**31 ticks of the counter it spins on a PAUSE, with no register seen to change.
    wait = bytes.fromhex(
        "0f31 48c1e220 4809d0 488d98ffffff7f"  # rdtsc; shl rdx, 32; or rax, rdx; rbx = the end.
        "0f31 48c1e220 4809d0 4839d8"  # The same again, and cmp rax, rbx.
        "b800000000 ba00000000 7304 f390 ebe4"  # Clear rax and rdx; leave, or pause and repeat.
    )
    monkeypatch.setattr(probe, "_CODE", wait + probe._CODE)
    monkeypatch.setattr(emulation, "_LOOP_CPU_SECONDS", 0.05)
    (tmp_path / "rom").write_bytes(probe.option_rom())
    (tmp_path / "stock").write_bytes(debian_firmware(image, "ovmf-amdsev", "OVMF.amdsev.fd"))
    card = f"virtio-rng-pci,romfile={tmp_path / 'rom'}"
    table = table_options(image, folder, (folder / "vmlinuz").read_bytes())
    options = ("-bios", tmp_path / "stock", "-m", 256, "-device", card, *table)
    assert outcome(*options, *direct_boot(folder)) is Outcome.PROBE_RAN


def test_running_out_of_time_is_not_taken_for_a_refusal(folder, monkeypatch):
    monkeypatch.setattr(firmware, "KNOWN", {})
    monkeypatch.setattr(emulation, "_LIMIT_SECONDS", 0.2)
    with pytest.raises(IntegrityError, match=r"could not be tried.*neither started a kernel nor"):
        firmware.require_enforcing(folder)


def table_options(image, folder, kernel):
    digests = (hashlib.sha256(each).digest() for each in (kernel, (folder / "initrd").read_bytes()))
    hashes = KernelHashes(*digests, (folder / "cmdline").read_text())
    (folder / "table").write_bytes(hashes.construct_table())
    address = open_image(image).description.hashes_table.address
    return hashes_table_options(folder / "table", address)


def test_an_older_qemu_rewrites_the_kernel_as_a_mismatch_supposes(image, folder):
    if Qemu.find().version >= (10, 0):
        pytest.skip("this QEMU offers the kernel unchanged")
    kernel, size = (folder / "vmlinuz").read_bytes(), (folder / "initrd").stat().st_size
    table = table_options(image, folder, with_rewritten_header(kernel, size, 512 << 20))
    options = ("-bios", folder / "ovmf-snp.fd", "-m", 512, *table, *direct_boot(folder)[:6])
    assert outcome(*options) is Outcome.KERNEL_STARTED


def test_the_kernels_authenticode_digest_is_the_one_that_debian_signed(image):
    kernel = (image / "vmlinuz").read_bytes()
    assert authenticode(kernel, "sha256") in kernel[-8192:]


@contextmanager
def tpm(folder):
    """Yields the address of a software TPM. It is short, as that of a Unix socket must be."""
    with tempfile.TemporaryDirectory() as short, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{short}/tpm")
        listener.listen()
        control = f"type=unixio,fd={listener.fileno()}"
        command = ["swtpm", "socket", "--tpm2", "--tpmstate", f"dir={folder}", "--ctrl", control]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield f"{short}/tpm"
            finally:
                process.kill()


def logged_events(firmware_file, files, scratch):
    """The longest event log in the memory of a VM with a TPM, once its kernel has started."""
    memory = scratch / "memory"
    with tpm(scratch) as address:
        options = [
            *("-bios", str(firmware_file), "-m", "512", "-machine", "memory-backend=ram"),
            *("-object", f"memory-backend-file,id=ram,size=512M,share=on,mem-path={memory}"),
            *("-chardev", f"socket,id=tpm,path={address}"),
            *("-tpmdev", "emulator,id=tpm,chardev=tpm", "-device", "tpm-tis,tpmdev=tpm"),
        ]
        with emulate(Qemu.find(), [*options, *direct_boot(files)]) as vm:
            assert vm.outcome() is Outcome.KERNEL_STARTED
    opening = struct.pack("<II20x", 0, 3)  # The first event is in no register, and is no action.
    with memory.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        starts = [found.start() - 32 for found in re.finditer(LOG_MARK, data)]
        logs = [list(read_events(data, at)) for at in starts if data[at : at + 28] == opening]
    memory.unlink()
    return max(logs, key=len, default=[])


def test_rtmr_1_and_2_are_what_a_boot_of_the_image_logs_to_a_tpm(image, tmp_path, monkeypatch):
    """Outside TDX nothing is measured without a TPM, so here its driver is left in."""
    deleted = [guid for guid in restriction._DELETED_DRIVERS if guid != TPM_DRIVER]
    monkeypatch.setattr(restriction, "_DELETED_DRIVERS", deleted)
    stock = debian_firmware(image, "ovmf-generic", "OVMF.fd")
    (tmp_path / "firmware").write_bytes(restriction.restrict(stock))
    events = logged_events(tmp_path / "firmware", image, tmp_path)

    def register(pcrs):
        # A TPM gets a separator in each PCR, and TDX gets one in each RTMR.
        separator = hashlib.sha384(bytes(4)).digest()
        kept = [each for each in events if each.sha384 != separator or each.register == 4]
        return tdx.replay(each.sha384 for each in kept if each.register in pcrs)

    predicted = open_image(image).description.tdx
    assert register(range(2, 7)) == predicted.rtmr1
    assert register(range(8, 16)) == predicted.rtmr2


def test_the_images_firmware_for_tdx_boots_and_offers_linux_no_tpm(folder, tmp_path):
    events = logged_events(folder / "ovmf-tdx.fd", folder, tmp_path)
    assert [each for each in events if each.register == 9] == []
