"""What is predicted of a folder of boot files, and the files of which nothing is."""

import hashlib
import os

import pytest
from sevsnpmeasure import guest, vcpu_types
from sevsnpmeasure.sev_hashes import SevHashes
from sevsnpmeasure.sev_mode import SevMode

from semiopen import FormatError, SourceError
from semiopen.vendor_sdk.measuring import tdx
from semiopen.vendor_sdk.measuring.kernel import authenticode
from semiopen.vendor_sdk.measuring.prediction import predict
from support.boot_files import (
    PAGE,
    SNP_SECTIONS,
    TABLE_ADDRESS,
    TDX_SECTIONS,
    made_up_firmware,
    made_up_kernel,
    write_boot_files,
)


def test_each_launch_digest_is_what_sev_snp_measure_makes_of_the_files(tmp_path):
    predicted = predict(write_boot_files(tmp_path))
    firmware, *files = (str(tmp_path / name) for name in ("ovmf-snp.fd", "vmlinuz", "initrd"))
    files.append("quiet panic=-1")
    assert {(each.cpu, each.vcpus, each.guest_features) for each in predicted.sev_snp} == {
        (f"EPYC-{model}", 2**power, 1)
        for model in ("v4", "Milan", "Genoa", "Turin")
        for power in range(7)
    }
    for each in predicted.sev_snp:
        cpu = vcpu_types.CPU_SIGS[each.cpu]
        digest = guest.calc_launch_digest(SevMode.SEV_SNP, each.vcpus, cpu, firmware, *files, 1)
        assert each.measurement == digest.hex()
    assert predicted.hashes_table.address == TABLE_ADDRESS
    assert predicted.hashes_table.table == SevHashes(*files).construct_table()


def test_mrtd_is_what_the_algorithm_of_td_shim_gave_for_the_same_file(tmp_path):
    (tmp_path / "firmware").write_bytes(made_up_firmware(code=None))
    assert tdx.TdxFirmware.read(tmp_path / "firmware").mrtd() == (
        "d5a9ac7056fc65724ba57eaebd0b472b1399653e616e10d1"
        "25611bfb056096b7c1ecc6dd636e6bf610aff6912916ef57"
    )


@pytest.mark.parametrize(
    ("change", "registers", "moves_snp"),
    [
        ({"snp": made_up_firmware(name="new")}, set(), True),
        ({"tdx": made_up_firmware(name="new")}, {"mrtd"}, False),
        ({"kernel": made_up_kernel("6.13.0")}, {"rtmr1"}, True),
        ({"kernel": made_up_kernel(signature=b"another signature")}, set(), True),
        ({"initrd": b"new"}, {"rtmr2"}, True),
        ({"cmdline": b"new"}, {"rtmr2"}, True),
    ],
    ids=["snp", "tdx", "kernel", "signature", "initrd", "cmdline"],
)
def test_each_file_moves_just_the_measurements_that_cover_it(
    tmp_path, change, registers, moves_snp
):
    old = predict(write_boot_files(tmp_path))
    new = predict(write_boot_files(tmp_path, **change))
    assert {name for name, value in old.tdx if getattr(new.tdx, name) != value} == registers
    assert {a != b for a, b in zip(old.sev_snp, new.sev_snp, strict=True)} == {moves_snp}


@pytest.mark.parametrize(
    ("words", "line"),
    [(b"initrd=initrd ", "initrd=initrd quiet"), (b" initrd=initrd", "quiet initrd=initrd")],
)
def test_the_firmware_decides_where_the_initrds_option_goes(tmp_path, words, line):
    firmware = made_up_firmware(b"\0" + words + b"\0etc/boot/\0")
    predicted = predict(write_boot_files(tmp_path, tdx=firmware, cmdline=b"quiet", initrd=b"data"))
    measured = (line.encode("utf-16-le") + b"\0\0", b"data")
    assert predicted.tdx.rtmr2 == tdx.replay(hashlib.sha384(each).digest() for each in measured)


def test_authenticode_leaves_out_only_the_checksum_and_the_signature():
    kernel = made_up_kernel(signature=b"signed")
    covered = kernel[:0x98] + kernel[0x9C:0xE8] + kernel[0xF0 : -len(b"signed")]
    assert authenticode(kernel) == hashlib.sha384(covered).digest()


@pytest.mark.parametrize("version", ["6.9.0", "6.12.1+deb12", "7.0.0", "10.1"])
def test_a_kernel_from_6_9_on_is_measured(tmp_path, version):
    assert predict(write_boot_files(tmp_path, kernel=made_up_kernel(version))).tdx.rtmr1


REFUSED = {
    "old kernel": ({"kernel": made_up_kernel("6.8.12")}, r"Linux 6\.8, .* Use Linux 6\.9"),
    "not a kernel": ({"kernel": b"text"}, "not a Linux bzImage"),
    "no EFI stub": ({"kernel": b"\0\0" + made_up_kernel()[2:]}, "not an EFI program"),
    "cut kernel": ({"kernel": made_up_kernel()[: PAGE + 100]}, "cut short"),
    "empty initrd": ({"initrd": b""}, "initrd is empty"),
    "empty line": ({"cmdline": b""}, "one line of ASCII"),
    "line break": ({"cmdline": b"quiet\n"}, "no line break"),
    "not ASCII": ({"cmdline": "é".encode()}, "one line of ASCII"),
    "long line": ({"cmdline": b"x" * 2034}, "limit of 2,033 bytes"),
    "empty firmware": ({"snp": b""}, "not a whole build of OVMF"),
    "cut firmware": ({"tdx": made_up_firmware()[:-1]}, "not a whole build of OVMF"),
    "zeros for SNP": ({"snp": bytes(PAGE)}, "not firmware for SEV-SNP"),
    "zeros for TDX": ({"tdx": bytes(PAGE)}, "not firmware for TDX"),
    "no hashes section": ({"snp": made_up_firmware(snp=SNP_SECTIONS[:3])}, "fit any kernel"),
    "no table": ({"snp": made_up_firmware(table_address=0)}, "fit any kernel"),
    "unmeasured table": ({"snp": made_up_firmware(table_address=0x800C00)}, "fit any kernel"),
    "table over the edge": ({"snp": made_up_firmware(table_address=0x810FF0)}, "fit any kernel"),
    "unknown section": (
        {"snp": made_up_firmware(snp=(*SNP_SECTIONS, (0, PAGE, 99)))},
        "not firmware for SEV-SNP",
    ),
    "endless SNP section": (
        {"snp": made_up_firmware(snp=(*SNP_SECTIONS, (0, 1 << 31, 1)))},
        "not firmware for SEV-SNP",
    ),
    "endless TDX section": (
        {"tdx": made_up_firmware(tdx=(*TDX_SECTIONS, (0, 0, 0, 1 << 50, 3, 0)))},
        "not firmware for TDX",
    ),
    "section past the end": (
        {"tdx": made_up_firmware(tdx=[(2 * PAGE, *TDX_SECTIONS[0][1:])])},
        "not firmware for TDX",
    ),
    "nothing measured": ({"tdx": made_up_firmware(tdx=TDX_SECTIONS[1:])}, "not firmware for TDX"),
    "no drivers": ({"tdx": made_up_firmware(code=None)}, "RTMR 2 cannot be predicted"),
    "both orders": (
        {"tdx": made_up_firmware(b" initrd=initrd\0initrd=initrd \0etc/boot/")},
        "RTMR 2 cannot be predicted",
    ),
    "old firmware": ({"tdx": made_up_firmware(b" initrd=initrd\0")}, "RTMR 1 cannot be predicted"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_files_whose_measurement_would_be_a_guess_are_refused(tmp_path, case):
    change, message = REFUSED[case]
    with pytest.raises(FormatError, match=message):
        predict(write_boot_files(tmp_path, **change))


@pytest.mark.parametrize("name", ["ovmf-snp.fd", "ovmf-tdx.fd", "vmlinuz", "initrd", "cmdline"])
def test_a_file_that_is_missing_or_a_pipe_is_named(tmp_path, name):
    (write_boot_files(tmp_path) / name).unlink()
    with pytest.raises(SourceError, match=f"{name} cannot be read"):
        predict(tmp_path)
    os.mkfifo(tmp_path / name)
    with pytest.raises(FormatError, match=f"{name} is not a regular file"):
        predict(tmp_path)


def test_an_initrd_too_large_to_boot_is_refused_unread(tmp_path):
    os.truncate(write_boot_files(tmp_path) / "initrd", 1 << 40)
    with pytest.raises(FormatError, match="larger than the 2 GiB"):
        predict(tmp_path)
